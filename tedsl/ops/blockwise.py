"""Weights of 8, 4 or 2 bits with a scale for each block, as language models have them."""

import functools
import weakref
from collections.abc import Callable
from operator import add
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import widened
from tedsl.ops.declaring.checks import check_floats, check_tensor, refusal
from tedsl.ops.declaring.operands import ceil_div, padded
from tedsl.ops.declaring.requirements import fixed, operator, require, require_shape
from tedsl.te import Tensor

# The greatest magnitude of a quantised activation.
_PEAK = 127
# For each input, the stages that prepare it, which all its products share.
_PREPARED: "weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[Any, Tensor]]"
_PREPARED = weakref.WeakKeyDictionary()


def level(byte: Any, position: Any, bits: int) -> Any:
    """The level at this position in a byte. The first is in the lowest bits."""
    shifted = byte >> position * bits
    return shifted & (1 << bits) - 1 if bits < 8 else byte


@operator
def blockwise_dense(
    x: Tensor,
    levels: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    bits: int = 4,
    in_integers: bool = False,
) -> Tensor:
    """`x @ w.T`, where `w` is `(levels - zero_points) * scales`, which is never stored.

    `levels` is uint8 of the shape (out, blocks, bytes), each byte filled from its lowest bits. The
    others are (out, blocks), and a zero point is `2 ** (bits - 1)` by default. With `in_integers`,
    each block of `x` is first rounded to 8 bits, which is several times as fast.
    """
    check_floats("blockwise_dense", x)
    check_floats("blockwise_dense", scales, "scale")
    check_tensor("blockwise_dense", "weight", levels, "OBI")
    if levels.dtype != "uint8" or bits not in (2, 4, 8) or not x.ndim:
        raise refusal(
            "blockwise_dense",
            f"the data is {x!r}, and the levels {levels.dtype} of {bits!r} bits",
            "give rows of floats, and pack levels of 2, 4 or 8 bits into uint8",
        )
    width, count, size = (fixed(each, "the shape of its levels") for each in levels.shape)
    planes, rows = 8 // bits, x.shape[:-1]
    block = size * planes
    require(ceil_div(x.shape[-1], block), "eq", count, f"{count} blocks do not fit {x.shape}")
    for each in (scales, *([] if zero_points is None else [zero_points])):
        require_shape(each.shape, (width, count), "a scale or a zero point")
    is_whole = in_integers and (zero_points is None or zero_points.dtype.is_integer)
    known, key = _PREPARED.setdefault(x.op, weakref.WeakValueDictionary()), (size, planes, is_whole)
    found = [known.get((x.value_index, *key, at)) for at in range(3)]
    if any(each is None for each in found[: 2 + is_whole]):
        found = [*_prepared(x, count, *key)]
        known.update({(x.value_index, *key, at): y for at, y in enumerate(found) if y is not None})
    apart, totals, steps = found
    assert apart is not None and totals is not None
    dtype, j, b = totals.dtype, te.reduce_axis((0, size), "j"), te.reduce_axis((0, count), "b")

    def dot(*i: Any) -> Any:
        *row, n, c = i
        zero = 1 << bits - 1 if zero_points is None else zero_points[n, c].astype(dtype)
        products = (
            level(levels[n, c, j], at, bits).astype(dtype) * apart(*row, c, at, j).astype(dtype)
            for at in range(planes)
        )
        return te.sum(functools.reduce(add, products), j, init=totals(*row, c) * -zero)

    def total(*i: Any) -> Any:
        scale = widened(scales[i[-1], b])
        return te.sum(dots(*i, b) * (scale if steps is None else scale * steps(*i[:-1], b)), b)

    dots = te.compute((*rows, width, count), dot, "dots")
    sums = te.compute((*rows, width), total, "sums")
    return sums if sums.dtype == x.dtype else sums.astype(x.dtype)


def _prepared(
    x: Tensor, count: int, size: int, planes: int, is_whole: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The values by their position in a byte, each block's sum, and its step if it is rounded."""
    rows, block = x.shape[:-1], size * planes
    whole = padded(x, [0] * x.ndim, (*rows, count * block))
    value = lambda *i: widened(whole(*i[:-2], i[-2] * block + i[-1]))
    data, steps = _rounded(value, (*rows, count), block) if is_whole else (value, None)
    spread = lambda *i: data(*i[:-2], i[-1] * planes + i[-2])
    apart = te.compute((*rows, count, planes, size), spread, "planes")
    dtype, k = "int32" if is_whole else apart.dtype, te.reduce_axis((0, block), "k")
    total = lambda *i: te.sum(apart(*i, k // size, k % size).astype(dtype), k)
    return apart, te.compute((*rows, count), total, "totals"), steps


def _rounded(
    value: Callable[..., Any], shape: tuple[Any, ...], block: int
) -> tuple[Tensor, Tensor]:
    """Each block as int8, and the step between its levels, which is NaN if a value is."""
    k = te.reduce_axis((0, block), "k")
    peaks = te.compute(shape, lambda *i: te.max(te.abs(value(*i, k)), k), "peaks")
    steps = te.compute(shape, lambda *i: peaks(*i) / _PEAK, "steps")
    inverse = te.compute(shape, lambda *i: _PEAK / peaks(*i), "inverse")
    nearest = lambda *i: te.nearbyint(value(*i) * inverse(*i[:-1])).astype("int8")
    return te.compute((*shape, block), nearest, "rounded"), steps
