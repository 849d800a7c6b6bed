"""Schedules the reductions inside a recurrence, and those that run as a scatter."""

import math
from collections.abc import Sequence
from typing import Any

from tedsl.autoschedule.indices import Sizes, ceil_div
from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation
from tedsl.ir import index
from tedsl.ir.expr import Read, postorder
from tedsl.lower.sum_instructions import terms_per_instruction
from tedsl.schedule.analysis.scatter import scatter_keys
from tedsl.schedule.handles import because
from tedsl.schedule.sets import affine, sessions
from tedsl.support.limits import MAX_LANES
from tedsl.target import Target
from tedsl.te import Schedule

# Vectors of results, or rows of them, whose sums are in flight together.
_IN_FLIGHT = 4
# The least terms in one step of a recurrence that repay waking threads for it.
_STEP_WORK = 1 << 17
# A scatter of at least this many terms, into at most this many bytes, uses private copies.
_MANY_TERMS, _SMALL_TABLE = 1 << 16, 4096


def schedule_sum(
    s: Schedule,
    op: Operation,
    rows: Sequence[IterVar],
    target: Target,
    sizes: Sizes,
    cores: int,
    run: int | None = None,
) -> set[Operation]:
    """Schedules a reduction of which one step of a recurrence computes the axes `rows`.

    With `run`, a step has only that many along the last of those, and they take the same terms.

    Returns the stages that it made.
    """
    stage, terms = s[op], list(op.reduce_axis)
    with sessions.session():
        is_plain = all(affine.is_affine(end) for k in terms for end in (k.start, k.stop))
        if not is_plain or scatter_keys(op):
            return set()
    lanes = target.lanes(max(each.dtype.bits for each in op.outputs))
    reads = [x for x in postorder(*op.expressions) if isinstance(x, Read) and x.indices]

    def is_contiguous(axis: IterVar) -> bool:
        moving = [each for each in reads if axis.index in each.free]
        return bool(moving) and not any(
            axis.index in at.free for x in moving for at in x.indices[:-1]
        )

    ends = {each for k in terms for each in k.start.free | k.stop.free}
    is_regular = run is not None or ends.isdisjoint(each.index for each in rows)
    is_across = bool(rows) and is_contiguous(rows[-1]) and sizes(rows[-1].extent) >= lanes // 2
    if not (is_across and is_regular) and not is_contiguous(terms[-1]):
        return set()
    # A tile is a few columns, or vectors of them, of a few rows of the batch.
    outer, tile = list(rows) if is_regular else [], list[IterVar]()
    batch = min(sizes(rows[-2].extent) if len(rows) > 1 else 1, target.vector_registers // 8)
    heights = [_IN_FLIGHT * (lanes * (2 if batch == 1 else 1) if is_across else 1), batch]
    heights[0] = run or heights[0]
    is_packed = is_across and is_regular and run is None
    group = terms_per_instruction(target, op.expressions[0]) if is_packed else 1
    group = group if (index.constant(terms[-1].extent) or 1) % group == 0 else 1
    made = _packed(s, op, rows[-1], heights[0], group, sizes) if is_packed else set()
    within: list[IterVar] = []
    if made and group > 1:
        with because(s, f"one instruction adds {group} terms to each lane"):
            terms[-1], *within = stage.split(terms[-1], group)
    with because(s, "keep a tile of sums in registers"):
        for at, height in zip(reversed(range(len(outer))), heights, strict=False):
            outer[at], inner = stage.split(outer[at], height)
            tile.insert(0, inner)
        if is_across and is_regular:
            tile[-1:] = stage.split(tile[-1], lanes)
        else:
            terms[-1], lane = stage.split(terms[-1], min(lanes if tile else 2 * lanes, MAX_LANES))
            tile.append(lane)
        # Columns go outermost, so that their weights serve the whole batch.
        outer = [*outer[-1:], *outer[:-1]]
        stage.reorder(*outer, *terms, *tile, *within)
    with because(s, "the tile's sums are independent"):
        for each in (*tile[:-1], *within):
            stage.unroll(each)
        stage.vectorize(tile[-1])
    is_fixed = all(index.constant(each.extent) for each in terms)
    work = math.prod(sizes(each.extent) for each in (*rows, *terms))
    if outer and cores > 1 and is_fixed and work >= _STEP_WORK:
        with because(s, "one step is enough work for threads to share"):
            stage.parallel(outer[0])
    return made


def _packed(
    s: Schedule, op: Operation, column: IterVar, width: int, group: int, sizes: Sizes
) -> set[Operation]:
    """Copies each operand that every step reads whole, such as an RNN's weights, into panels."""
    own, made = {each.index for each in (column, *op.reduce_axis)}, set()
    reads = [each for each in postorder(*op.expressions) if isinstance(each, Read)]
    in_panels = lambda *at: [at[-1] // width, *at[:-1], at[-1] % width]
    grouped = lambda *at: [*in_panels(*at[:-2], at[-2] // group, at[-1]), at[-2] % group]
    for read in reads if sizes(column.extent) >= 2 * width else ():
        is_only = sum(each.tensor is read.tensor for each in reads) == 1
        is_matrix = len(read.indices) > 1 and read.indices[-1] is column.index
        if is_only and is_matrix and own.issuperset(read.indices):
            with because(s, "every step reads all of it, so pack it in the order of those reads"):
                copy = s.cache_read(read.tensor, "packed", [op])
                is_grouped = group > 1 and read.indices[-2] is op.reduce_axis[-1].index
                loops = s[copy].transform_layout(grouped if is_grouped else in_panels)
                s[copy].vectorize(loops[-1 - is_grouped])
            made.add(copy.op)
    return made


def schedule_scatter(
    s: Schedule, op: Operation, keys: Sequence[IterVar], sizes: Sizes, cores: int
) -> set[Operation]:
    """Schedules a reduction whose condition picks the axes `keys`. Returns its stages."""
    stage, terms = s[op], list(op.reduce_axis)
    others = [axis for axis in op.axis if axis not in set(keys)]
    counts = [sizes(each.extent) for each in terms]
    table = math.prod(map(sizes, op.extents)) * sum(each.dtype.bytes for each in op.outputs)
    is_long = math.prod(counts) >= _MANY_TERMS or any(each.extent.free for each in terms)
    if others or not is_long or table > _SMALL_TABLE or any(each.free for each in op.extents):
        if others and others[-1] is op.axis[-1]:
            with because(s, "scatter whole rows, with lanes along them"):
                first = min(at for at, axis in enumerate(op.axis) if axis in set(keys))
                stage.reorder(*terms, *keys, *(x for x in op.axis[first:] if x in set(others)))
                stage.vectorize(others[-1])
        return {op}
    with because(s, "neighbouring terms often hit one element, so they take turns among copies"):
        copies = _first(s.rfactor(op.outputs[0], stage.split(terms[-1], _IN_FLIGHT)[1]))
    made, outer = {op, copies}, list[IterVar]()
    if cores > 1:
        with because(s, "each thread has copies of its own"):
            leading, inner = copies.reduce_axis[0], math.prod(counts[1:])
            share = max(
                ceil_div(_MANY_TERMS // _IN_FLIGHT, inner),
                ceil_div(sizes(leading.extent), 4 * cores),
            )
            copies = _first(s.rfactor(copies.outputs[0], s[copies].split(leading, share)[0]))
            made.add(copies)
            outer = [copies.axis[0]]
            s[copies].parallel(copies.axis[0])
    with because(s, "one pass over the terms updates the copies in turn"):
        turn, *bins = copies.axis[len(outer) :]
        step = s[copies].split(copies.reduce_axis[-1], _IN_FLIGHT)
        s[copies].reorder(*copies.reduce_axis[:-1], *step, turn, *bins)
        s[copies].unroll(step[1])
        s[copies].unroll(turn)
    with because(s, "add the copies up, with lanes along the elements"):
        for each in (x for x in sorted(made, key=lambda x: x.serial) if x is not copies):
            s[each].reorder(*s[each].op.reduce_axis, s[each].op.axis[-1])
            s[each].vectorize(s[each].op.axis[-1])
    return made


def _first(result: Any) -> Operation:
    return (result[0] if isinstance(result, tuple) else result).op
