"""The ranges of a stage's reduce axes, and a guess at the length of one that data decide."""

import math

from tedsl.autoschedule.graph import Node
from tedsl.compute.tensor import ComputeOp
from tedsl.ir.expr import Expr
from tedsl.support.limits import TYPICAL_EXTENT

# A row that the data delimit is taken to be at least this long.
_SHORT_ROW = 10


def range_of(node: Node, position: int) -> tuple[Expr, Expr]:
    """In the stage's own axes. The reduce axis of a nested sum names the outer stage's."""
    assert isinstance(node.op, ComputeOp) and node.op.reduction is not None
    return node.op.reduction.ranges[position]


def length_of(node: Node, position: int) -> int:
    """Rows that the data delimit are taken to share out what they index."""
    axis, sizes = node.op.reduce_axis[position], node.sizes
    if not axis.extent.reads_memory:
        return sizes(axis.extent)
    pairs = (x for y in node.reads for x in zip(y.indices, y.tensor.op.extents, strict=True))
    whole = min((sizes(n) for at, n in pairs if at is axis.index), default=TYPICAL_EXTENT)
    start, stop = range_of(node, position)
    rows = math.prod(sizes(x.extent) for x in node.op.axis if x.index in start.free | stop.free)
    return max(whole // rows, _SHORT_ROW)
