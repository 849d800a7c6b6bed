"""Joins the last axes of a whole program, where they are short or free and always go together.

    y[n, c, h, w] = x[n, c, h, w] / total[n, h, w]   ->   y[n, c, p] = x[n, c, p] / total[n, p]

Vectors are then full whatever the width. The inputs and the output are seen through views.
"""

from collections.abc import Sequence

from tedsl.autoschedule.indices import reads_of
from tedsl.compute.hints import hints_of
from tedsl.compute.shapes import user_extent
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Read
from tedsl.ir.rewrite import folder, rebuild
from tedsl.schedule.handles import because
from tedsl.target import Target
from tedsl.te import Schedule

# A fixed row is worth joining if at least this share of its vectors' lanes would be empty.
_WASTE = 0.1


def join_axes(s: Schedule, fixed: set[Operation], target: Target) -> None:
    """The views that it makes become `fixed`. Several outputs would lose their shared loops."""
    output, *others = s.outputs
    if others or fixed or len(output.extents) < 2 or not _pays(s, output, target):
        return
    for count in range(len(output.extents), 1, -1):
        if places := _places(s, output, count):
            with because(s, "its last axes always go together, so they are one long row"):
                _join(s, places, count, fixed)
            fixed.add(output)
            return


def _pays(s: Schedule, output: Operation, target: Target) -> bool:
    """A plain map is left alone: its loops are fused later, and `binds` may give it strides."""
    width, lanes = index.constant(output.extents[-1]), target.lanes(output.outputs[0].dtype.bits)
    is_short = width is None or -width % lanes >= _WASTE * (width + -width % lanes)
    is_empty = any(x is index.ZERO for each in s.stages for x in each.op.extents)
    return is_short and not is_empty and any(each.op.reduce_axis for each in s.stages)


def _places(s: Schedule, output: Operation, count: int) -> dict[Operation, int]:
    """Where the axes begin in each tensor that has them. Nothing, if any stage parts them."""
    places, whole = {output: len(output.extents) - count}, output.extents[-count:]
    if whole[0] is index.ONE or index.mul(*whole[1:]) is index.ONE:
        return {}
    parted: set[Operation] = set()
    for stage in reversed(s.stages):
        key, op = stage.origin_op, stage.op
        if key not in places:
            parted.update(each.op for each in op.input_tensors)
            continue
        if hints_of(op).has_gaps or (key in parted and isinstance(op, ComputeOp)):
            return {}
        if not isinstance(op, ComputeOp):
            continue
        if type(op) is not ComputeOp or len(op.body) > 1 or not hints_of(op).is_plain:
            return {}
        own, reads = [each.index for each in op.axis[places[key] :][:count]], reads_of(op)
        moving = [each for each in reads if not each.free.isdisjoint(own)]
        parted.update(each.tensor.op for each in reads if each.free.isdisjoint(own))
        blank = folder(rebuild, results={x: builder.const(1, x.dtype) for x in moving})
        if any(not blank(each).free.isdisjoint(own) for each in op.expressions):
            return {}
        for read in moving:
            at = _place_in(read, own, whole)
            if at is None or places.setdefault(read.tensor.op, at) != at:
                return {}
    return places


def _place_in(read: Read, own: Sequence[Expr], whole: Sequence[Expr]) -> int | None:
    found = [at for at, each in enumerate(read.indices) if not each.free.isdisjoint(own)]
    first, extents = found[0], read.tensor.op.extents
    taken = [*read.indices[first:][: len(own)], *extents[first:][: len(own)]]
    is_whole = [*map(id, taken)] == [*map(id, (*own, *whole))] and found[-1] < first + len(own)
    is_inside = all(map(index.is_within, read.indices, extents))
    return first if is_whole and is_inside else None


def _join(s: Schedule, places: dict[Operation, int], count: int, fixed: set[Operation]) -> None:
    def shape_of(op: Operation) -> list[object]:
        before, rest = op.extents[: places[op]], op.extents[places[op] :]
        return [*map(user_extent, (*before, index.mul(*rest[:count]), *rest[count:]))]

    readers: dict[Tensor, list[Tensor]] = {}
    for op in (each for each in reversed(places) if isinstance(each, ComputeOp)):
        work = s.reshape(op.outputs[0], shape_of(op))
        for source in work.op.input_tensors:
            if source.op in places and not isinstance(source.op, ComputeOp):
                readers.setdefault(source, []).append(work)
    for source, users in readers.items():
        fixed.add(s.reshape_read(source, shape_of(source.op), users).op)
