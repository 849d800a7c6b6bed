"""Running sums and products."""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import checked_axis, replaced
from tedsl.ops.declaring.checks import check_tensor
from tedsl.ops.declaring.requirements import operator
from tedsl.ops.declaring.sizes import Size, quotient
from tedsl.ops.reductions import product_of, sum_type
from tedsl.te import Tensor

# A running total is found in blocks of this length.
_BLOCK = 16
# Levels of blocks for a symbolic length. The last takes time quadratic in what is left, which is
# under the length itself up to 2**32.
_LEVELS = 4


@operator
def cumsum(
    data: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False, dtype: Any = None
) -> Tensor:
    """Each element's sum with those before it along an axis, or with `reverse` those after it.

    `exclusive` leaves the element itself out. Integers are summed in 64 bits, or else in `dtype`.
    """
    return _cumulative("cumsum", te.sum, data, axis, exclusive, reverse, dtype)


@operator
def cumprod(
    data: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False, dtype: Any = None
) -> Tensor:
    """The running product, with the arguments of `cumsum`."""
    return _cumulative("cumprod", product_of, data, axis, exclusive, reverse, dtype)


def _cumulative(
    name: str, reducer: Any, data: Tensor, axis: int, exclusive: bool, reverse: bool, dtype: Any
) -> Tensor:
    check_tensor(name, "data", data)
    axis, kind = checked_axis(name, axis, data.ndim), sum_type(data, dtype)

    def turned(i: Sequence[Any]) -> Sequence[Any]:
        return replaced(i, axis, data.shape[axis] - 1 - i[axis]) if reverse else i

    element = lambda *i: data(*turned(i)).astype(kind.widened)
    totals = _running(reducer, element, data.shape, axis, bool(exclusive))
    return te.compute(data.shape, lambda *i: totals(*turned(i)).astype(kind), name)


def _running(
    reducer: Callable[..., Any],
    element: Callable[..., Any],
    shape: Sequence[Size],
    axis: int,
    is_exclusive: bool = False,
    levels: int = _LEVELS,
) -> Tensor:
    """Each position's total over the positions up to it along an axis.

    That is the total of all earlier blocks, found likewise, and of its own block's start. So it
    takes linear time, runs in parallel, and a long sum of floats stays accurate.
    """
    size = shape[axis]
    is_short = size <= _BLOCK if isinstance(size, int) else levels == 0
    earlier = None
    if not is_short:
        blocks = replaced(shape, axis, quotient(size + (_BLOCK - 1), _BLOCK))

        def block_total(*i: Any) -> Any:
            k = te.reduce_axis((0, _BLOCK), "k")
            at = i[axis] * _BLOCK + k
            return reducer(element(*replaced(i, axis, at)), axis=k, where=at < size)

        totals = te.compute(blocks, block_total, "blocks")
        earlier = _running(reducer, totals, blocks, axis, True, levels - 1)

    def total(*i: Any) -> Any:
        k = te.reduce_axis((0, size if is_short else _BLOCK), "k")
        at = k if is_short else i[axis] // _BLOCK * _BLOCK + k
        init = None if earlier is None else earlier(*replaced(i, axis, i[axis] // _BLOCK))
        is_before = at < i[axis] if is_exclusive else at <= i[axis]
        return reducer(element(*replaced(i, axis, at)), axis=k, where=is_before, init=init)

    return te.compute(shape, total, "running")
