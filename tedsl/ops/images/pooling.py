"""Pooling: the greatest or the mean value in each window."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.declaring.checks import check_rank, check_tensor, refusal
from tedsl.ops.declaring.operands import padded
from tedsl.ops.declaring.requirements import operator
from tedsl.ops.images.windows import Window, checked_windows
from tedsl.te import Tensor


def max_pool2d(
    data: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest value in each window of NCHW data. The stride is by default the kernel's size.

    `padding` is one number, (vertical, horizontal), or (top, left, bottom, right).
    """
    windows = _planar("max_pool2d", data, kernel_size, stride, padding, dilation, ceil_mode)
    return greatest_in(data, windows, "max_pool2d")


def avg_pool2d(
    data: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of NCHW data. That of integers is rounded, with halves going up."""
    windows = _planar("avg_pool2d", data, kernel_size, stride, padding, 1, ceil_mode)
    return mean_in(data, windows, count_include_pad, data.dtype, "avg_pool2d")


@operator
def max_pool(
    data: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` along every dimension after the batch and the channels."""
    check_rank("max_pool", "data", data, 3)
    options = kernel_size, stride, padding, dilation, ceil_mode
    return greatest_in(data, checked_windows("max_pool", data.ndim - 2, *options), "max_pool")


@operator
def avg_pool(
    data: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`avg_pool2d` along every dimension after the batch and the channels."""
    check_rank("avg_pool", "data", data, 3)
    windows = checked_windows("avg_pool", data.ndim - 2, kernel_size, stride, padding, 1, ceil_mode)
    return mean_in(data, windows, count_include_pad, data.dtype, "avg_pool")


def _planar(name: str, data: Tensor, *options: Any) -> list[Window]:
    check_tensor(name, "data", data, "NCHW")
    return checked_windows(name, 2, *options)


def greatest_in(data: Tensor, windows: Sequence[Window], name: str) -> Tensor:
    """Pools data of any rank: it has a batch, channels, and a dimension for each window."""
    lowest = te.const(-math.inf, data.dtype) if data.dtype.is_float else te.min_value(data.dtype)
    return _pool(name, data, windows, te.max, lowest, lambda greatest, _: greatest)


def mean_in(
    data: Tensor, windows: Sequence[Window], counts_padding: bool, dtype: str, name: str
) -> Tensor:
    """Like `greatest_in`. The means have the type `dtype`, which may be a float for integers."""
    if data.dtype.is_float:
        wide = "float64" if data.dtype.bits == 64 else "float32"
    else:
        fits = math.prod(each.kernel for each in windows) << data.dtype.bits < 2**31
        wide = "int32" if fits else "int64"

    def mean(total: Any, place: Sequence[Any]) -> Any:
        count = te.const(1)
        for window, at, size in zip(windows, place, data.shape[2:], strict=True):
            ends = (-window.before, size + window.after) if counts_padding else (0, size)
            is_whole = not window.ceil_mode and (
                counts_padding or window.before == window.after == 0
            )
            count *= window.kernel if is_whole else window.overlap(at, *ends)
        if data.dtype.is_float:
            return (total / count).astype(dtype)
        if dtype.startswith("float"):
            return total.astype(dtype) / count
        return ((total + count // 2) // count).astype(dtype)

    return _pool(name, data, windows, te.sum, te.const(0, wide), mean)


def _pool(
    name: str,
    data: Tensor,
    windows: Sequence[Window],
    reducer: Callable[..., Any],
    fill: Any,
    finish: Callable[[Any, Sequence[Any]], Any],
) -> Tensor:
    sizes = data.shape[2:]
    shape = (*data.shape[:2], *(w.count(size) for w, size in zip(windows, sizes, strict=True)))
    if any(isinstance(each, int) and each < 1 for each in shape[2:]):
        raise refusal(
            name,
            f"the window {tuple(each.span for each in windows)} is larger than the data {sizes}",
            "pad the data more",
        )
    names = ["h", "w"] if len(windows) == 2 else [f"x{at}" for at in range(len(windows))]
    offsets = [te.reduce_axis((0, w.kernel), f"k{x}") for w, x in zip(windows, names, strict=True)]

    def combine(n: Any, c: Any, *place: Any) -> Any:
        at = [w.position(p, k) for w, p, k in zip(windows, place, offsets, strict=True)]
        if is_copied:
            at = [position + window.before for window, position in zip(windows, at, strict=True)]
            return reducer(source(n, c, *at).astype(fill.dtype), axis=offsets)
        inside = [
            te.all(position >= 0, position < n) for position, n in zip(at, sizes, strict=True)
        ]
        value = data(n, c, *at).astype(fill.dtype)
        return reducer(te.if_then_else(te.all(*inside), value, fill), axis=offsets)

    # A border is stored around the data, unless it would be most of what is stored.
    is_copied = all(max(w.before, w.after) < w.span and w.span <= 32 for w in windows)
    is_copied |= not any(w.before or w.after or w.ceil_mode for w in windows)
    ends = [
        size + w.before + w.after + w.ceil_mode * w.stride
        for w, size in zip(windows, sizes, strict=True)
    ]
    before = (0, 0, *(w.before for w in windows))
    source = padded(data, before, (*data.shape[:2], *ends), fill) if is_copied else data
    pooled = te.compute(shape, combine, "window", varargs_names=names)
    return te.compute(
        shape, lambda n, c, *place: finish(pooled(n, c, *place), place), name, varargs_names=names
    )
