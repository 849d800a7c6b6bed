"""Decides where a host graph's arrays live.

One whose size follows from the inputs' shapes is packed in the workspace. After those comes the
scratch that the units take turns in. What only the data can size is on the heap.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tedsl.compute.tensor import Tensor
from tedsl.driver.graph.steps import Graph, Run, Swap, arrays_of, walk
from tedsl.driver.graph.unit import Unit
from tedsl.ir import index
from tedsl.ir.buffer import Buffer, compact
from tedsl.ir.expr import Expr, Var
from tedsl.lower.memory.packing import Block, aligned, largest, live_bytes, pack_arena
from tedsl.lower.memory.report import MemoryPlan, Placement


@dataclass(frozen=True)
class Layout:
    """`offsets` has the arrays in the workspace, and `scratch` is where units' scratch begins.

    `growing` are the arrays whose room is found as they are written, and `on_heap` the units whose
    scratch is.
    """

    offsets: Mapping[Tensor, Expr]
    scratch: Expr
    growing: Collection[Tensor]
    on_heap: Collection[Run]
    plan: MemoryPlan


def buffer_of(array: Tensor) -> Buffer:
    return compact(array.name, array.dtype, array.op.extents)


def lay_out(graph: Graph, units: Mapping[Run, Unit], sizes: set[Var]) -> Layout:
    """`sizes` are the variables that the inputs' shapes give."""
    names = [name for each in units.values() for name in each.signature.stages]
    lives, bases = _lifetimes(graph, units, max(len(names) - 1, 0))
    growing = {each for each in lives if any(not x.free <= sizes for x in each.op.extents)}
    for step in walk(graph.steps):
        if isinstance(step, Swap):
            pair = step.first, step.second
            growing |= {*pair} if growing & {*pair} else set()
            ends = [position for each in pair for position in lives[each]]
            lives |= dict.fromkeys(pair, (min(ends), max(ends)))
    arguments = {*graph.inputs, *graph.outputs}
    blocks = {
        each: Block(buffer_of(each), index.maximum(buffer_of(each).bytes, 0), *life)
        for each, life in lives.items()
        if each not in growing and each not in arguments
    }
    chains = [[each] for each in blocks.values()]
    starts, end = pack_arena(chains, thorough=True)
    scratch = aligned(end)
    plans = {x: y.memory for x, y in units.items() if y.scratch_variables <= sizes}
    buffers = [
        Placement(x.buffer, "workspace", starts[x.buffer], x.first, x.last) for [x] in chains
    ]
    live = [*live_bytes(chains, lambda block: block.size), *[index.ZERO] * len(names)][: len(names)]
    for run, plan in plans.items():
        base = bases[run]
        for each in plan.buffers:
            start = index.add(each.start, scratch) if each.place == "workspace" else each.start
            buffers.append(
                replace(each, start=start, first=each.first + base, last=each.last + base)
            )
        for at, size in enumerate(plan.live, base):
            live[at] = index.add(live[at], size)
    whole = MemoryPlan(
        tuple(buffers),
        tuple(names),
        tuple(view for each in plans.values() for view in each.views),
        tuple(buffer_of(x) for x in (*graph.inputs, *graph.outputs) if x not in growing),
        tuple(buffer for each in units.values() for buffer in each.memory.constants),
        index.add(scratch, largest(each.arena for each in plans.values())),
        largest(each.worker for each in plans.values()),
        largest(each.thread for each in plans.values()),
        tuple(live) if any(each.place == "workspace" for each in buffers) else (),
    )
    offsets = {array: starts[block.buffer] for array, block in blocks.items()}
    return Layout(offsets, scratch, growing, units.keys() - plans.keys(), whole)


def _lifetimes(
    graph: Graph, units: Mapping[Run, Unit], end: int
) -> tuple[dict[Tensor, tuple[int, int]], dict[Run, int]]:
    """Each array's first and last stage, and each unit's first. `end` is the last of all.

    An array that a branch or a loop uses lives for the whole of it. A step with no stages counts
    as part of the next stage.
    """
    lives: dict[Tensor, tuple[int, int]] = {}
    bases, position = {}, 0
    for outermost in graph.steps:
        first, inside = position, list(walk([outermost]))
        for step in inside:
            if isinstance(step, Run) and step in units:
                bases[step] = position
                position += len(units[step].signature.stages)
        last = min(max(first, position - 1), end)
        for array in (array for step in inside for array in arrays_of(step)):
            lives[array] = (lives[array][0] if array in lives else min(first, end)), last
    return lives, bases
