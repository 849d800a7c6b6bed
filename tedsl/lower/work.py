"""The work of a lowered program, stage by stage, and a remark on any that is wasted."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import Operation
from tedsl.cost.blocks import Block, blocks_of, loop_numbers
from tedsl.cost.operations import Work, add_work, needed_operations
from tedsl.cost.points import Counter
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Address, Var, postorder
from tedsl.ir.printer import printable
from tedsl.ir.rewrite import statements
from tedsl.lower.interface import Interface
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import remark, stage_origin
from tedsl.schedule.state import State
from tedsl.support.limits import QUICKLY_COUNTED_POINTS, bounded_nesting

# A stage, or the name of a copy that lowering added.
Owner = Operation | str

# What a free size is taken to be when work is counted.
USUAL_SIZE = 256
# A stage wastes work if it does over this many times what it needs, or has under this share of
# its lanes live, and the excess is at least this many operations.
_TOO_MANY_TIMES, _TOO_FEW_LANES, _LEAST_EXCESS = 2, 0.5, 1024


class StageWork(NamedTuple):
    operations: float
    needed: float
    live: float

    @property
    def has_dead_lanes(self) -> bool:
        is_most = self.live < _TOO_FEW_LANES * self.operations
        return is_most and self.operations - self.live >= _LEAST_EXCESS

    @property
    def is_repeated(self) -> bool:
        is_twice = self.operations > _TOO_MANY_TIMES * self.needed
        return is_twice and self.operations - self.needed >= _LEAST_EXCESS

    def waste(self) -> tuple[str, str] | None:
        """What is wasted, if much is, and the remedy."""
        if self.has_dead_lanes:
            what = f"{1 - self.live / self.operations:.0%} of its vector lanes are dead"
            return what, "vectorize a longer axis, or split by a smaller factor"
        if not self.is_repeated:
            return None
        times = f"{self.operations / self.needed:,.1f} times the" if self.needed else "all its"
        what = f"it does {times} arithmetic" + (" that it needs" if self.needed else " in vain")
        return what, "compute it, or what is inlined into it, at an outer loop or at the root"


def usual_sizes(interface: Interface, size: int = USUAL_SIZE) -> dict[Var, int]:
    free = (x for x in (*interface.sizes, *interface.scalars) if x.dtype == "index")
    return {x: int(min(max(size, x.bounds[0]), x.bounds[1])) for x in free}


def owner_in(program: Program, nest: Nest) -> Callable[[s.Stmt], Owner]:
    """A function that gives the stage for which a statement of the nest works."""
    # An inner stage wins a buffer that it shares, as a scan's update does the scan's.
    places: dict[Buffer, Operation] = {}
    for key, home in nest.stages.items():
        storage = program.storage[home]
        for at, own in enumerate(storage.buffers):
            places |= dict.fromkeys([own, storage.home(at).base], key)

    # A buffer of no stage is an intrinsic's scratch, or an extern's.
    opaque = [x for x in nest.stages if x in program.needs and program.needs[x].is_opaque]
    default = next(iter([*opaque, *nest.stages]), None)

    def owner(statement: s.Stmt) -> Owner:
        written = (x for x in statements(statement) if isinstance(x, s.Store | s.Evaluate))
        buffers = []
        match next(written, None):
            case s.Store(buffer):
                buffers = [buffer]
            case s.Evaluate(call):
                buffers = [each.buffer for each in postorder(call) if isinstance(each, Address)]
        keys = [key for x in buffers if (key := places.get(x.serves or x))]
        key = min(keys, key=[*nest.stages].index, default=default)
        if key is None:
            return nest.name
        return program.needs[key].owner if key in program.needs else key

    return owner


def nest_blocks(program: Program, nest: Nest, code: s.Stmt, counter: Counter) -> list[Block]:
    """Those of `code`, which is the nest's own or its form for a target."""
    owner = owner_in(program, nest)

    def chance(branch: s.If) -> float:
        key = owner(branch)
        return 0 if isinstance(key, Operation) and hints_of(key).is_unlikely else 0.5

    return blocks_of(code, counter, chance)


def stage_work(
    program: Program, counter: Counter, nests: Iterable[Nest]
) -> Mapping[Owner, StageWork]:
    done: dict[Owner, Work] = {}
    replaced: dict[Owner, Work] = {}
    for nest in nests:
        owner = owner_in(program, nest)
        for totals, code in ((done, nest.code), (replaced, nest.spelt_out)):
            for block in nest_blocks(program, nest, code, counter) if code else ():
                add_work(totals, block, counter, owner)
    needed: Mapping[Operation, Work] = needed_operations(program.needs, counter)
    results: dict[Owner, StageWork] = {}
    for key, work in done.items():
        need = needed.get(key) if isinstance(key, Operation) else None
        need = work if need is None or need.is_guess or work.is_guess else need
        # Folding constants and sharing subexpressions can leave less than was declared.
        results[key] = StageWork(work.operations, min(need.operations, work.operations), work.live)
    for key in (each.owner for each in program.needs.values() if each.is_opaque):
        if not needed.get(key, Work(is_guess=True)).is_guess:
            least = needed[key].operations
            runs = max(replaced.get(key, Work()).operations, least)
            results[key] = StageWork(runs, least, runs)
    return results


def report_waste(program: Program, state: State) -> None:
    sizes = usual_sizes(program.interface)
    counter = Counter(sizes, QUICKLY_COUNTED_POINTS)
    given = ", ".join(f"{printable(each.name)} = {size}" for each, size in sizes.items())
    found = {**stage_work(program, counter, (x for x in program.nests if x.renaming is None))}
    # Nests that share their loops are counted only if the first of them wastes work.
    wasteful = {key for key, work in found.items() if work.waste()}
    bodies = {
        each.body for each in program.nests if not wasteful.isdisjoint(_owners(program, each))
    }
    twins = [each for each in program.nests if each.renaming and each.body in bodies]
    if twins:
        owners = {key for each in twins for key in _owners(program, each)}
        found |= {x: y for x, y in stage_work(program, counter, twins).items() if x in owners}
    for key, work in found.items():
        if isinstance(key, Operation) and (waste := work.waste()):
            stage, origin = state[key], stage_origin(state[key])
            if stage.attachment is not None and not work.has_dead_lanes:
                origin = replace(origin, location=stage.attachment.location or origin.location)
            remark(origin, waste[0] + (given and f", with {given}"), waste[1])


def _owners(program: Program, nest: Nest) -> list[Owner]:
    return [program.needs[key].owner for key in nest.stages if key in program.needs]


class LoopCost(NamedTuple):
    """A loop's busiest stage, how often its body runs, and its modelled cycles, if known."""

    stage: str
    runs: float
    cycles: float = 0


def loop_runs(program: Program) -> list[dict[int, LoopCost]]:
    """For each nest, each loop that runs, by its number. Shared loops have their first nest's."""
    counter = Counter(usual_sizes(program.interface), QUICKLY_COUNTED_POINTS)
    found: dict[s.Stmt | None, dict[int, LoopCost]] = {}
    for nest in program.nests:
        if nest.body not in found:
            owner, numbers = owner_in(program, nest), loop_numbers(nest.code)
            with bounded_nesting():
                blocks = nest_blocks(program, nest, nest.code, counter)
            owners = {x: owner(x.statement) for each in blocks for x in each.loops[-1:]}
            found[nest.body] = {
                numbers[x.statement]: LoopCost(key if isinstance(key, str) else key.name, x.runs)
                for x, key in owners.items()
            }
    return [found[each.body] for each in program.nests]
