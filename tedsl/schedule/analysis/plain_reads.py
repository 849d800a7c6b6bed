"""What the bounds of a read's variables settle without isl. That covers most reads of a network."""

from tedsl.compute.tensor import ComputeOp
from tedsl.ir import index
from tedsl.ir.expr import Expr, Read, Var
from tedsl.schedule.analysis.accesses import Access
from tedsl.schedule.sets.affine import within


def is_surely_inside(read: Read) -> bool:
    pairs = zip(read.indices, read.tensor.op.extents, strict=True)
    return not any(each.reads_memory for each in read.indices) and all(
        0 <= index.interval(position)[0] <= index.interval(position)[1] < index.interval(extent)[0]
        or _runs_over(position, extent)
        for position, extent in pairs
    )


def _runs_over(position: Expr, extent: Expr) -> bool:
    """Whether an index is an axis that stays within this very extent."""
    is_axis = isinstance(position, Var) and position.bounds[0] >= 0
    return is_axis and position.__dict__.get("stop") is extent


def surely_reads_all(op: ComputeOp, access: Access) -> bool:
    """Whether a stage that is computed whole meets every element of a tensor through this read."""
    ranges = [(each.index, each.start, each.stop) for each in (*op.axis, *op.reduce_axis)]
    ends = {axis: (index.constant(start), index.constant(stop)) for axis, start, stop in ranges}
    spans = {x: range(a, b) for x, (a, b) in ends.items() if a is not None and b is not None}
    guards = {bound for each in ranges for bound in within(*each)}
    if not all(spans.values()) or not guards >= {*access.guard.conditions}:
        return False
    # If a free extent is 0, nothing is read. That is all there is only if the tensor has it too.
    free = {axis: stop for axis, start, stop in ranges if axis not in spans and start is index.ZERO}
    extents = access.read.tensor.op.extents
    if len(spans) + len(free) < len(ends) or not {*free.values()} <= {*extents}:
        return False
    return all(
        free.pop(position, None) is extent if extent.free else _covers(position, extent, spans)  # type: ignore[call-overload]
        for position, extent in zip(access.read.indices, extents, strict=True)
    )


def _covers(position: Expr, extent: Expr, spans: dict[Var, range]) -> bool:
    """Takes the variables that it uses out of `spans`, since no other index may use them."""
    terms = index.terms(position)
    first, count = terms.pop((), 0), 1
    for (variable, *others), factor in sorted(terms.items(), key=lambda term: term[1]):
        if others or not isinstance(variable, Var) or variable not in spans:
            return False
        if not 0 < factor <= count:
            return False
        span = spans.pop(variable)
        first, count = first + factor * span.start, count + factor * (len(span) - 1)
    return first <= 0 and first + count >= index.interval(extent)[1]
