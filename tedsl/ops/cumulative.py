"""Running sums and products."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tedsl import te
from tedsl.ops.declaring.axes import checked_axis, replaced
from tedsl.ops.declaring.checks import check_tensor
from tedsl.ops.declaring.requirements import operator
from tedsl.ops.declaring.sizes import Size, quotient
from tedsl.ops.reductions import product_of, sum_type
from tedsl.te import Tensor

# A running total is found in blocks of this length, or half that for 64-bit values in a fixed row.
_BLOCK = 16
# Levels of blocks for a symbolic length. The last takes time quadratic in what is left, which is
# under the length itself up to 2**32.
_LEVELS = 4


class _Total(NamedTuple):
    reducer: Callable[..., Any]
    identity: int


_SUM, _PRODUCT = _Total(te.sum, 0), _Total(product_of, 1)


@operator
def cumsum(
    data: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False, dtype: Any = None
) -> Tensor:
    """Each element's sum with those before it along an axis, or with `reverse` those after it.

    `exclusive` leaves the element itself out. Integers are summed in 64 bits, or else in `dtype`.
    """
    return _cumulative("cumsum", _SUM, data, axis, exclusive, reverse, dtype)


@operator
def cumprod(
    data: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False, dtype: Any = None
) -> Tensor:
    """The running product, with the arguments of `cumsum`."""
    return _cumulative("cumprod", _PRODUCT, data, axis, exclusive, reverse, dtype)


def _cumulative(
    name: str, total: _Total, data: Tensor, axis: int, exclusive: bool, reverse: bool, dtype: Any
) -> Tensor:
    check_tensor(name, "data", data)
    axis, kind = checked_axis(name, axis, data.ndim), sum_type(data, dtype)

    def turned(i: Sequence[Any]) -> Sequence[Any]:
        return replaced(i, axis, data.shape[axis] - 1 - i[axis]) if reverse else i

    element = lambda *i: data(*turned(i)).astype(kind.widened)
    side = _BLOCK // 2 if kind.bits == 64 and isinstance(data.shape[axis], int) else _BLOCK
    totals = _running(total, element, data.shape, axis, side, bool(exclusive))
    return te.compute(data.shape, lambda *i: totals(*turned(i)).astype(kind), name)


def _running(
    total: _Total,
    element: Callable[..., Any],
    shape: Sequence[Size],
    axis: int,
    side: int,
    is_exclusive: bool = False,
    levels: int = _LEVELS,
) -> Callable[..., Any]:
    """Each position's total over the positions up to it along an axis.

    That is the total of all earlier blocks, found likewise, and of its own block's start. So it
    takes linear time, runs in parallel, and a long sum of floats stays accurate.
    """
    size = shape[axis]
    is_short = size <= side if isinstance(size, int) else levels == 0
    is_before = lambda at, own: at < own if is_exclusive else at <= own
    earlier = None
    if not is_short:
        blocks = replaced(shape, axis, quotient(size + (side - 1), side))

        def block_total(*i: Any) -> Any:
            k = te.reduce_axis((0, side), "k")
            at = i[axis] * side + k
            return total.reducer(element(*replaced(i, axis, at)), axis=k, where=at < size)

        totals = te.compute(blocks, block_total, "blocks")
        earlier = _running(total, totals, blocks, axis, side, True, levels - 1)

    def across_lanes(*i: Any) -> Any:
        k = te.reduce_axis((0, size if is_short else side), "k")
        at = k if is_short else i[axis] // side * side + k
        init = None if earlier is None else earlier(*replaced(i, axis, i[axis] // side))
        term = element(*replaced(i, axis, at))
        return total.reducer(term, axis=k, where=is_before(at, i[axis]), init=init)

    if earlier is None or axis < len(shape) - 1:
        return te.compute(shape, across_lanes, "running")

    def along_lanes(*i: Any) -> Any:
        """A block is a vector, and each of its elements goes to the lanes from its own on."""
        *rows, block, lane = i
        k = te.reduce_axis((0, te.min(side, size - block * side)), "k")
        term = element(*rows, block * side + k)
        term = te.if_then_else(is_before(k, lane), term, te.const(total.identity, term.dtype))
        return total.reducer(term, axis=k, init=earlier(*rows, block))

    running = te.compute((*blocks, side), along_lanes, "running")
    return lambda *i: running(*i[:-1], i[-1] // side, i[-1] % side)
