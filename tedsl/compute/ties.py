"""Reducers whose result depends on the order of their terms, as an argmax's does on a tie."""

from collections.abc import Sequence

from tedsl.compute.tensor import Combiner, ComputeOp, Operation
from tedsl.ir import builder, index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Cast, Choice, Expr, postorder


def has_ties(op: Operation) -> bool:
    """Whether it chooses one of its values by comparing only the others."""
    if not isinstance(op, ComputeOp) or op.reduction is None or len(op.body) < 2:
        return False
    combiner = op.reduction.combiner
    for result, *sides in zip(combiner.results, combiner.left, combiner.right, strict=True):
        tests = [each.condition for each in postorder(result) if isinstance(each, Choice)]
        if tests and not any(each.free >= set(sides) for each in tests):
            return True
    return False


def position_among(op: Operation) -> int | None:
    """Which of a reduction's values rises with its one axis, and is only ever chosen, if any."""
    if not isinstance(op, ComputeOp) or op.reduction is None or len(op.reduce_axis) != 1:
        return None
    combiner, axis = op.reduction.combiner, op.reduce_axis[0].index
    for at, (value, result) in enumerate(zip(op.body, combiner.results, strict=True)):
        sides = {combiner.left[at], combiner.right[at]}
        if isinstance(value, Cast) and value.dtype.is_integer and value.dtype.bits >= 32:
            linear = index.linear_in(value.value, axis) if value.value.dtype == INDEX else None
            is_chosen = isinstance(result, Choice) and {result.then, result.otherwise} == sides
            if is_chosen and linear and (index.constant(linear[0]) or 0) > 0:
                return at
    return None


def in_order(combiner: Combiner, at: int, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    """Combines two partial results as their terms came, by the position that each has chosen."""
    is_empty = lambda side: builder.compare("eq", side[at], combiner.identities[at])
    is_lower = builder.all_of([builder.negate(is_empty(b)), builder.compare("lt", a[at], b[at])])
    is_first = builder.any_of([is_empty(a), is_lower])
    pairs = zip(combiner(a, b), combiner(b, a), strict=True)
    return [builder.select(is_first, *each) for each in pairs]
