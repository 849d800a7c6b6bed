"""Reductions along axes, and the positions of extremes, with NumPy's arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ir.dtypes import DType, as_dtype
from tedsl.ops.declaring.axes import (
    checked_axes,
    mean_along,
    reduce_along,
    reduced,
    widened,
    without,
)
from tedsl.ops.declaring.checks import check_tensor, refusal
from tedsl.ops.declaring.operands import ceil_div
from tedsl.ops.declaring.requirements import operator, require
from tedsl.ops.declaring.sizes import flat_position, position_type, product
from tedsl.te import Tensor

# A result, as a function of the indices that a reduction leaves.
Element = Callable[..., Any]

# A row of at least so many blocks, of at least so many elements, is searched in one block alone.
_SEARCHED_BLOCKS, _SEARCHED = 8, 256

product_of = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), "product")


def reduced_axes(name: str, data: Tensor, axis: Any) -> list[int]:
    check_tensor(name, "data", data)
    return sorted(range(data.ndim) if axis is None else checked_axes(name, axis, data.ndim))


def _total(
    reducer: Callable[..., Any], term: Callable[[Any], Any], data: Tensor, axes: Sequence[int]
) -> Tensor:
    return reduce_along(reducer, lambda *i: term(widened(data(*i))), data.shape, axes, "total")


def _result(
    data: Tensor, axes: Sequence[int], keepdims: bool, dtype: str, value: Element
) -> Tensor:
    return reduced(data.shape, axes, keepdims, lambda *i: value(*i).astype(dtype))


def _as_float(value: Any) -> Any:
    return value if value.dtype.is_float else value.astype("float64")


def _float_type(data: Tensor, dtype: Any) -> str:
    return as_dtype(dtype or (data.dtype if data.dtype.is_float else "float64"))


def sum_type(data: Tensor, dtype: Any) -> DType:
    """The type given; else, as in NumPy, 64 bits for integers and bools."""
    wide = "uint64" if data.dtype.kind == "uint" else "int64"
    return as_dtype(dtype or (data.dtype if data.dtype.is_float else wide))


def _accumulated(
    name: str, reducer: Callable[..., Any], data: Tensor, axis: Any, keepdims: bool, dtype: Any
) -> Tensor:
    axes, kind = reduced_axes(name, data, axis), sum_type(data, dtype)
    total = _total(reducer, lambda x: x.astype(kind.widened), data, axes)
    return _result(data, axes, keepdims, kind, total)


@operator
def sum_(data: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The sum along an axis, several or all. Integers are summed in 64 bits, or else in `dtype`."""
    return _accumulated("sum", te.sum, data, axis, keepdims, dtype)


@operator
def prod(data: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The product, with the arguments of `sum`."""
    return _accumulated("prod", product_of, data, axis, keepdims, dtype)


@operator
def max_(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The greatest element, which is NaN if any is. That of no elements is the type's lowest."""
    axes = reduced_axes("max", data, axis)
    return _result(data, axes, keepdims, data.dtype, _total(te.max, lambda x: x, data, axes))


@operator
def min_(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The least element, as in `max`."""
    axes = reduced_axes("min", data, axis)
    return _result(data, axes, keepdims, data.dtype, _total(te.min, lambda x: x, data, axes))


@operator
def mean(data: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The mean. That of integers is a float64 or, with an integer `dtype`, exact and truncated."""
    axes = reduced_axes("mean", data, axis)
    kind = as_dtype(_float_type(data, dtype))
    if data.dtype.is_float or kind.is_float:
        element = lambda *i: _as_float(data(*i))
        value: Element = mean_along(element, _float_type(data, None), data.shape, axes, "total")
    else:
        value = _integer_mean(data, axes)
    return _result(data, axes, keepdims, kind, value)


def _integer_mean(data: Tensor, axes: Sequence[int]) -> Element:
    wide = sum_type(data, None)
    count = te.const(product(data.shape[at] for at in axes), wide)
    if data.dtype.bits < 64:
        total = _total(te.sum, lambda value: value.astype(wide), data, axes)
        return lambda *i: te.div(total(*i), count)
    # No type is wider, so quotients and remainders are summed apart.
    whole = _total(te.sum, lambda value: value // count, data, axes)
    rest = _total(te.sum, lambda value: value % count, data, axes)

    def truncated(*i: Any) -> Any:
        floor = whole(*i) + rest(*i) // count
        return floor + te.all(floor < 0, rest(*i) % count > 0).astype(wide)

    return truncated


@operator
def norm(
    data: Tensor, axis: Any = None, keepdims: bool = False, order: int = 2, dtype: Any = None
) -> Tensor:
    """The Euclidean length, or with `order=1` the sum of magnitudes. `dtype` is as for `mean`."""
    axes = reduced_axes("norm", data, axis)
    kind = as_dtype(_float_type(data, dtype))
    if order not in (1, 2):
        raise refusal("norm", f"the order is {order!r}", "give 1 or 2")
    read = _as_float if kind.is_float else lambda value: value
    if order == 1:
        return _result(
            data, axes, keepdims, kind, _total(te.sum, lambda x: te.abs(read(x)), data, axes)
        )
    if not kind.is_float and not data.dtype.is_float:
        return _result(data, axes, keepdims, kind, _integer_length(data, axes))
    squares = _total(te.sum, lambda x: read(x) * read(x), data, axes)
    return _result(data, axes, keepdims, kind, lambda *i: te.sqrt(squares(*i)))


def _integer_length(data: Tensor, axes: Sequence[int]) -> Element:
    """The root of a float is close. Up to 2**55 the exact sum, even if wrapped, corrects it."""
    rough = _total(te.sum, lambda value: value.astype("float64") ** 2, data, axes)
    exact = _total(te.sum, lambda value: value.astype("int64") ** 2, data, axes)

    def root(*i: Any) -> Any:
        near = te.nearbyint(te.sqrt(rough(*i))).astype("int64")
        closer = near + (exact(*i) - near * near) // te.max(2 * near, 1)
        floor = closer - (exact(*i) - closer * closer < 0).astype("int64")
        return te.if_then_else(near < 2**55, floor, near)

    return root


@operator
def logsumexp(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(data)))`, which does not overflow on the way."""
    axes = reduced_axes("logsumexp", data, axis)
    peak = _total(te.max, _as_float, data, axes)
    peak.op.attrs = {"cancels": True}
    shift = lambda *i: te.if_then_else(te.isfinite(peak(*i)), peak(*i), 0)
    power = lambda *i: te.exp(_as_float(widened(data(*i))) - shift(*without(i, axes)))
    total = reduce_along(te.sum, power, data.shape, axes, "powers")
    value = lambda *i: te.log(total(*i)) + shift(*i)
    return _result(data, axes, keepdims, _float_type(data, None), value)


@operator
def argmax(data: Tensor, axis: Any = -1, keepdims: bool = False, last: bool = False) -> Tensor:
    """Where the greatest element is, as an int64. The first NaN wins, and else the first of equals.

    With `last`, the last does. Over several axes, or `None` for all, it counts in row-major order.
    """
    return _position("argmax", te.max, data, axis, keepdims, last)


@operator
def argmin(data: Tensor, axis: Any = -1, keepdims: bool = False, last: bool = False) -> Tensor:
    """Where the least element is, as in `argmax`. NaN wins here too."""
    return _position("argmin", te.min, data, axis, keepdims, last)


def _position(
    name: str, reducer: Any, data: Tensor, axis: Any, keepdims: bool, is_last: bool
) -> Tensor:
    axes = reduced_axes(name, data, axis)
    for at in axes:
        require(data.shape[at], "gt", 0, "its axis is empty")
    return _result(data, axes, keepdims, "int64", extreme_position(data, axes, reducer, is_last))


def extreme_position(data: Tensor, axes: Sequence[int], reducer: Any, is_last: bool) -> Tensor:
    """Where along the axes, flattened, the greatest or least element is. NaN beats any number."""
    length = data.shape[-1] if list(axes) == [data.ndim - 1] else 0
    if isinstance(length, int) and length >= _SEARCHED_BLOCKS * _SEARCHED:
        return _position_in_a_long_row(data, reducer, is_last)
    extreme = reduce_along(reducer, lambda *i: widened(data(*i)), data.shape, axes, "extreme")
    sizes = [data.shape[at] for at in axes]
    nowhere = -1 if is_last else te.max_value(position_type(product(sizes)))

    def candidate(*i: Any) -> Any:
        is_extreme = te.any(data(*i).equal(extreme(*without(i, axes))), te.isnan(data(*i)))
        return te.if_then_else(is_extreme, flat_position([i[at] for at in axes], sizes), nowhere)

    return reduce_along(te.max if is_last else te.min, candidate, data.shape, axes, "position")


def _position_in_a_long_row(data: Tensor, reducer: Any, is_last: bool) -> Tensor:
    """Finds each block's extreme in one pass, and then searches the best block again."""
    *rows, length = data.shape
    side, last = _SEARCHED * max(1, math.isqrt(length) // (_SEARCHED // 4)), [len(rows)]
    side = min(side, _SEARCHED * _SEARCHED_BLOCKS // 2)
    # The last block is pulled back to end with the row.
    start = lambda block: te.min(block * side, length - side)
    element = lambda *i: widened(data(*i[:-2], start(i[-2]) + i[-1]))
    shape = (*rows, ceil_div(length, side), side)
    peaks = reduce_along(reducer, element, shape, [len(rows) + 1], "peaks")
    block = extreme_position(peaks, last, reducer, is_last)
    first = lambda *i: start(te.max(block(*i), 0).astype(position_type(length)))
    best = te.compute((*rows, side), lambda *i: data(*i[:-1], first(*i[:-1]) + i[-1]), "block")
    within = extreme_position(best, last, reducer, is_last)
    return te.compute(rows, lambda *i: first(*i) + within(*i), "position")
