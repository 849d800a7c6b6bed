"""What the bounds of a read's variables settle without isl. That covers most reads of a network."""

from tedsl.compute.tensor import ComputeOp
from tedsl.ir import index
from tedsl.ir.expr import Expr, Read, Var
from tedsl.schedule.analysis.accesses import Access
from tedsl.schedule.sets.polyhedra import within


def is_surely_inside(read: Read) -> bool:
    pairs = zip(read.indices, read.tensor.op.extents, strict=True)
    return not any(each.reads_memory for each in read.indices) and all(
        0 <= index.interval(position)[0] <= index.interval(position)[1] < index.interval(extent)[0]
        for position, extent in pairs
    )


def surely_reads_all(op: ComputeOp, access: Access) -> bool:
    """Whether a stage that is computed whole meets every element of a tensor through this read."""
    ranges = [(each.index, each.start, each.stop) for each in (*op.axis, *op.reduce_axis)]
    ends = {axis: (index.constant(start), index.constant(stop)) for axis, start, stop in ranges}
    spans = {x: range(a, b) for x, (a, b) in ends.items() if a is not None and b is not None}
    guards = {bound for each in ranges for bound in within(*each)}
    if (
        len(spans) < len(ends)
        or not all(spans.values())
        or not guards >= {*access.guard.conditions}
    ):
        return False
    pairs = zip(access.read.indices, access.read.tensor.op.extents, strict=True)
    return all(_covers(position, extent, spans) for position, extent in pairs)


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
