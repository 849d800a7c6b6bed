"""Finds the innermost loops of a kernel's assembly, and counts what matters in them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tedsl.backend.compile.compiler import Compiled
from tedsl.backend.emit.functions import Label
from tedsl.lower.work import LoopCost
from tedsl.target.target import Target, as_target
from tedsl.visualize.dialects import DIALECTS, BasicBlock, Instruction, functions

_MULTIPLY_ADD = re.compile(
    r"vfn?m(add|sub).*|v?pmadd.*|vpdp.*"  # x86
    r"|vn?ml[as]l?|vfn?m[as]|v[su]dot"  # ARMv7
    r"|f?ml[as]|fn?m(add|sub)|[suf]ml[as]l2?|(s|u|us|su)(dot|mmla)"  # AArch64
)
# What a kernel's hot loop is made of where the target has no multiply-add for it.
_OTHER_WORK = re.compile(r"v?cnt|v?popcnt.*|v?psadbw|v?p?mul.*|[suf]mul.*")
# A basic block's label, or the comment that stands for one, and then its name in the LLVM IR.
_NAMED_BLOCK = re.compile(
    r"^(?:(?P<label>\.?LBB\w+):|\S+ %bb\.\d+:)(?: *\S+ %(?P<name>\S+))?", re.MULTILINE
)
_POINTER_ARITHMETIC = re.compile(r"(add|sub|mov|lea|or|and|bic|madd|mla|inc|dec).*")


@dataclass(frozen=True, eq=False)
class InnerLoop:
    """A loop with no other inside it.

    `counts` has its mnemonics without their suffixes, and `multiply_adds` is how many of its
    instructions multiply and add in vector registers. `spills` counts those that move a vector
    register to or from the stack: spills, reloads, and accumulators that live there. Walking
    through a buffer on the stack is not a spill. `lines` and `spill_lines` count from zero in the
    assembly, and `depth` is 1 for a loop that no other surrounds. `stage` is the one that it works
    for, and `share` its estimated part of the time of all such loops.
    """

    function: str
    text: str
    counts: Counter[str]
    multiply_adds: int
    depth: int
    lines: tuple[int, ...]
    spill_lines: tuple[int, ...]
    stage: str
    share: float

    @property
    def instructions(self) -> int:
        return self.counts.total()

    @property
    def spills(self) -> int:
        return len(self.spill_lines)

    def __repr__(self) -> str:
        commonest = ", ".join(f"{count} {name}" for name, count in self.counts.most_common(5))
        return (
            f"{self.stage}: {self.instructions} instructions, {self.multiply_adds} "
            f"multiply-adds, {self.spills} spills ({commonest})"
        )


def kernel_loops(
    compiled: Compiled, assembly: str, costs: Mapping[Label, LoopCost]
) -> list[InnerLoop]:
    """The innermost loops of a kernel's assembly, the hottest first."""
    by_function: dict[str, dict[str, LoopCost]] = {}
    for (function, label), cost in costs.items():
        by_function.setdefault(function, {})[label] = cost
    names, label = dict[str, list[str]](), ""
    for found in _NAMED_BLOCK.finditer(compiled.assembly(has_comments=True)):
        label = found["label"] or label
        names.setdefault(label, []).append(found["name"] or "")

    def cost_of(function: str, members: Sequence[BasicBlock]) -> LoopCost | None:
        # LLVM adds suffixes to the names of blocks.
        own = by_function.get(function, {})
        for name in (x for block in members for x in names.get(block.label or "", ())):
            while name and name not in own:
                name = name.rpartition(".")[0]
            if name:
                return own[name]
        return None

    return inner_loops(assembly, compiled.target, cost_of)


def inner_loops(
    assembly: str,
    target: str | Target | None = None,
    cost_of: Callable[[str, Sequence[BasicBlock]], LoopCost | None] = lambda *_: None,
) -> list[InnerLoop]:
    """Those of any assembly. Where costs are unknown or equal, the densest in arithmetic leads."""
    lines = assembly.splitlines()
    ranked = []
    for name, blocks in functions(lines, DIALECTS[as_target(target).architecture.name]):
        on_stack = _stack_pointers(blocks)
        for members, depth in _innermost(blocks):
            code = [each for block in members for each in block.instructions]
            vector = [each.mnemonic for each in code if each.is_vector]
            numbers = sorted(
                [*(block.line for block in members if block.label), *(each.line for each in code)]
            )
            cost = cost_of(name, members) or LoopCost(name, 0)
            loop = InnerLoop(
                name,
                "\n".join(lines[number] for number in numbers),
                Counter(each.mnemonic for each in code),
                sum(bool(_MULTIPLY_ADD.fullmatch(each)) for each in vector),
                depth,
                tuple(numbers),
                tuple(sorted(_spills(code, on_stack))),
                cost.stage,
                cost.cycles or cost.runs * len(code),
            )
            density = _density(code, len(members))
            ranked.append(((loop.share, density, depth, len(vector), len(code)), loop))
    ranked.sort(key=lambda pair: pair[0], reverse=True)
    total = sum(loop.share for _, loop in ranked) or 1
    return [replace(loop, share=loop.share / total) for _, loop in ranked]


def _density(code: Sequence[Instruction], blocks: int) -> float:
    """A kernel's main loop has much arithmetic and little else, and an edge tile's has tests."""
    mnemonics = (each.mnemonic for each in code if each.is_vector or each.mnemonic == "popcnt")
    work = sum(
        any(re.fullmatch(p, each) for p in (_MULTIPLY_ADD, _OTHER_WORK)) for each in mnemonics
    )
    return work * (work / len(code)) ** 2 / blocks


def _innermost(blocks: list[BasicBlock]) -> Iterator[tuple[list[BasicBlock], int]]:
    """Each innermost loop's blocks, from its head on, and its depth."""
    predecessors: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in blocks}
    back_edges: dict[BasicBlock, list[BasicBlock]] = {}
    # Generated code is reducible, so an edge to a block that is still being explored ends a loop.
    path, seen = {blocks[0]: iter(blocks[0].successors)}, {blocks[0]}
    while path:
        block = next(reversed(path))
        if (following := next(path[block], None)) is None:
            del path[block]
            continue
        predecessors[following].append(block)
        if following in path:
            back_edges.setdefault(following, []).append(block)
        elif following not in seen:
            seen.add(following)
            path[following] = iter(following.successors)
    loops: dict[BasicBlock, set[BasicBlock]] = {}
    for head, pending in back_edges.items():
        loops[head] = {head}
        while pending:
            if (block := pending.pop()) not in loops[head]:
                loops[head].add(block)
                pending += predecessors[block]
    for head, members in loops.items():
        if len(members & loops.keys()) == 1:
            order = sorted(members, key=lambda block: (block.line < head.line, block.line))
            yield order, sum(head in each for each in loops.values())


def _stack_pointers(blocks: list[BasicBlock]) -> set[int]:
    """The lines whose memory operand is on the stack, through whichever register."""
    found = set()
    at_entry, pending = {blocks[0]: frozenset(["sp"])}, [blocks[0]]
    while pending:
        block = pending.pop()
        pointers = set(at_entry[block])
        for each in block.instructions:
            if each.address is not None and pointers.intersection(each.pointers):
                found.add(each.line)
            if each.written not in (None, "sp"):
                derives = each.address is None and _POINTER_ARITHMETIC.fullmatch(each.mnemonic)
                is_pointer = derives and pointers & each.sources
                (pointers.add if is_pointer else pointers.discard)(each.written)
        for following in block.successors:
            if not pointers <= at_entry.get(following, frozenset()):
                at_entry[following] = at_entry.get(following, frozenset()) | pointers
                pending.append(following)
    return found


def _spills(code: Sequence[Instruction], on_stack: set[int]) -> Iterator[int]:
    """Vector accesses of the stack that stay put from trip to trip, or that update in place."""
    varying = {each.written for each in code} | {e.pointers[0] for e in code if e.steps_pointer}
    moving: dict[object, list[Instruction]] = {}
    for each in code:
        if each.is_vector and each.line in on_stack:
            if varying.isdisjoint(each.pointers):
                yield each.line
            else:
                moving.setdefault(each.pointers[0], []).append(each)
        if each.written is not None:
            varies = each.address is not None or varying & each.sources
            (varying.add if varies else varying.discard)(each.written)
    for accesses in moving.values():
        places = [re.split(r"\]|!", each.address or "")[0] for each in accesses]
        read = {place for place, each in zip(places, accesses, strict=True) if not each.stores}
        updated = read & {place for place, e in zip(places, accesses, strict=True) if e.stores}
        yield from (e.line for place, e in zip(places, accesses, strict=True) if place in updated)
