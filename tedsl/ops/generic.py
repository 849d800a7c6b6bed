"""The schedule of a stage that has no recipe: threads outside, vector lanes inside."""

from tedsl.compute.tensor import ComputeOp
from tedsl.ops.graph import is_pointwise, reads
from tedsl.ops.recipe import Group
from tedsl.ops.tiling import estimate, parallelize
from tedsl.te import Schedule

# Elements in one thread's share of a flat loop.
_CHUNK = 4096


def schedule_generic(s: Schedule, group: Group) -> None:
    stage = s[group.last]
    op = stage.op
    assert isinstance(op, ComputeOp)
    axes, reduce_axes = list(op.axis), list(op.reduce_axis)
    work = estimate(*op.shape, *(axis.dom.extent for axis in reduce_axes))
    if group.block is not None:
        batch, channel, row, column = axes
        outer, lane = stage.split(channel, group.block)
        stage.reorder(batch, outer, row, column, *reduce_axes, lane)
        parallelize(stage, [batch, outer, row], work)
        stage.vectorize(lane)
    elif reduce_axes:
        _schedule_reduction(s, group, work)
    elif len(axes) == 1 or (axes and all(is_pointwise(op, each) for each in reads(op))):
        if any(each.tensor in group.blocks for each in reads(op)):
            return _schedule_rows(s, group, work)
        outer, inner = stage.split(stage.fuse(*axes), _CHUNK)
        parallelize(stage, [outer], work)
        stage.vectorize(inner)
    elif axes:
        _schedule_rows(s, group, work)
    return None


def _schedule_rows(s: Schedule, group: Group, work: int) -> None:
    stage = s[group.last]
    axes = list(stage.op.axis)
    # Trailing dimensions of one element are no use as lanes.
    inner = max((at for at, each in enumerate(group.last.shape) if estimate(each) > 1), default=0)
    if inner:
        parallelize(stage, axes[:inner], work)
    stage.vectorize(axes[inner])


def _schedule_reduction(s: Schedule, group: Group, work: int) -> None:
    """Lanes go along whichever axis the reads are contiguous in."""
    stage = s[group.last]
    op = stage.op
    axes, innermost = list(op.axis), op.reduce_axis[-1]
    last_indices = [each.indices[-1] for each in reads(op) if each.indices]
    if axes and any(axes[-1].index in position.free for position in last_indices):
        outer, lanes = stage.split(axes[-1], 4 * group.target.lanes(32))
        stage.reorder(outer, *op.reduce_axis, lanes)
        parallelize(stage, [*axes[:-1], outer], work)
        stage.vectorize(lanes)
        return
    if axes:
        parallelize(stage, axes, work)
    # With several results, such as argmax's, the order decides ties.
    if group.last.op.num_outputs == 1:
        stage.vectorize(innermost)
