"""Lays out a kernel's constants in one block, and compiles the set-up that fills it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tedsl.backend.compile.compiler import Effort
from tedsl.backend.emit.module import emit_module
from tedsl.compute.tensor import ConstantOp
from tedsl.driver.artifact import Expansion, Recipe, Setup
from tedsl.driver.units.modules import compile_module
from tedsl.ir.buffer import Buffer
from tedsl.lower.interface import Interface
from tedsl.lower.memory.packing import aligned, typical_size
from tedsl.lower.memory.plan import plan_memory
from tedsl.lower.program import Program
from tedsl.target import Target

# Unoptimised code may give every value a place on the stack, which a long function would overflow.
_UNOPTIMISED_LINES = 2000
# A library holds the declared constants in place of the block, if the block is this many times
# their size and this many bytes more.
_EXPANSION_FACTOR, _EXPANSION_BYTES = 1.15, 2**17


def constant_offsets(program: Program) -> tuple[dict[Buffer, int], int]:
    """Where each constant that the kernel reads lies in the block, and the block's size."""
    return _laid_out(program.memory.constants, 0)


def _laid_out(buffers: Iterable[Buffer], end: int) -> tuple[dict[Buffer, int], int]:
    offsets = {}
    for buffer in buffers:
        offsets[buffer] = end
        end += typical_size(aligned(buffer.bytes))
    return offsets, end


def recipe_for(program: Program, declared: Sequence[ConstantOp], scope: str | None) -> Recipe:
    """With an expansion, the declared constants follow those that the kernel reads."""
    numbers = {op: at for at, op in enumerate(declared)}
    given = {buffer: numbers[op] for buffer, op in program.constants.items()}
    offsets, size = constant_offsets(program)
    sources, whole = _laid_out(given, size)
    expands = size > _EXPANSION_FACTOR * (whole - size) + _EXPANSION_BYTES
    placed = *offsets.items(), *(sources.items() if expands else ())
    copies = [(given[buffer], start) for buffer, start in placed if buffer in given]
    recipe = Recipe(size, whole if expands else size, copies)
    if not program.setup:
        return recipe
    unread = [each for each in program.precomputed if each not in offsets]
    pointers: dict[Buffer, Any] = {x: ("block", start) for x, start in offsets.items()}
    pointers |= {each: ("spare", typical_size(each.bytes)) for each in unread}
    pointers |= {each: ("declared", at) for each, at in given.items()}
    alone, here = _alone(program), Target("llvm")
    module = emit_module(replace(alone, target=here), list(pointers), {})
    functions = (text for x in alone.nests for _, text in x.emitted[here].definitions)
    is_short = max(each.count("\n") for each in functions) < _UNOPTIMISED_LINES
    _, objects = compile_module(
        module.parts, here, (), Effort.LEAST if is_short else Effort.SUPPORT
    )
    arena, worker = typical_size(aligned(alone.memory.arena)), typical_size(alone.memory.worker)
    recipe = replace(
        recipe,
        objects=objects,
        pointers=list(pointers.values()),
        workspace=(arena, worker),
        messages=module.messages,
    )
    if not expands:
        return recipe
    module = emit_module(alone, list(pointers), {}, f"{scope or 'kernel'}.setup")
    spare, end = _laid_out(unread, size)
    places = offsets | spare
    moved = [(True, sources[x] - size) if x in sources else (False, places[x]) for x in pointers]
    expansion = Expansion(
        [Setup(module.entry, module.parts, moved)],
        [
            (sources[each] - size, start, typical_size(aligned(each.bytes)))
            for each, start in offsets.items()
            if each in sources
        ],
        sources_start=size,
        block_bytes=end,
        workspace_bytes=arena + worker,
    )
    return replace(recipe, expansion=expansion)


def _alone(program: Program) -> Program:
    """The stages that depend on constants alone, as a kernel with a pointer for each buffer."""
    bare = replace(program, interface=Interface((), {}), arguments={}, preconditions=(), imports=())
    return plan_memory(replace(bare, nests=program.setup, setup=(), overwrites={}))
