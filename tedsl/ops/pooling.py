"""Pooling: the greatest or the mean value in each window, in whatever layout the data has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.checks import check_tensor, integers, refusal
from tedsl.ops.generic import schedule_generic
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import estimate, parallelize, store_tile, unroll
from tedsl.target.target import as_target
from tedsl.te import Schedule, Tensor

# A window of up to this many elements is unrolled.
_SMALL_WINDOW = 9


@dataclass(frozen=True)
class Window:
    """How a window slides along one dimension, with `before` and `after` elements of padding."""

    kernel: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, size: Any) -> Any:
        """How many windows there are. Rounding up adds one only if it starts inside the data."""
        slack = self.before + self.after - self.span
        if self.ceil_mode:
            slack = max(slack, min(slack + self.stride - 1, self.before - 1))
        return (size + (slack + self.stride)) // self.stride

    def position(self, window: Any, offset: Any) -> Any:
        return window * self.stride + offset * self.dilation - self.before

    def overlap(self, window: Any, start: Any, stop: Any) -> Any:
        """How many of a window's elements lie in `range(start, stop)`."""
        origin = self.position(window, 0)
        first, last = ((end - origin + self.dilation - 1) // self.dilation for end in (start, stop))
        return te.max(te.min(last, self.kernel) - te.max(first, 0), 0)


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
    windows = _windows("max_pool2d", data, kernel_size, stride, padding, dilation, ceil_mode)
    return max_pool(data, windows, "max_pool2d")


def avg_pool2d(
    data: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of NCHW data. That of integers is rounded, with halves going up."""
    windows = _windows("avg_pool2d", data, kernel_size, stride, padding, 1, ceil_mode)
    return avg_pool(data, windows, count_include_pad, data.dtype, "avg_pool2d")


def _windows(
    name: str, data: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Window]:
    check_tensor(name, "data", data, "NCHW")
    kernel = integers(name, "kernel_size", kernel, 2, 1)
    stride = kernel if stride is None else integers(name, "stride", stride, 2, 1)
    padding = integers(name, "padding", padding, 4, 0)
    dilation = integers(name, "dilation", dilation, 2, 1)
    sides = zip(kernel, stride, padding[:2], padding[2:], dilation, strict=True)
    return [Window(*side, ceil_mode=bool(ceil_mode)) for side in sides]


def max_pool(data: Tensor, windows: Sequence[Window], name: str) -> Tensor:
    """Pools data of any rank: it has a batch, channels, and a dimension for each window."""
    lowest = te.const(-math.inf, data.dtype) if data.dtype.is_float else te.min_value(data.dtype)
    return _pool(name, data, windows, te.max, lowest, lambda greatest, _: greatest)


def avg_pool(
    data: Tensor, windows: Sequence[Window], counts_padding: bool, dtype: str, name: str
) -> Tensor:
    """Like `max_pool`. The means have the type `dtype`, which may be a float's for integer data."""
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
        inside = [
            te.all(position >= 0, position < size)
            for window, position, size in zip(windows, at, sizes, strict=True)
            if window.before or window.after or window.ceil_mode
        ]
        value = data(n, c, *at).astype(fill.dtype)
        return reducer(te.if_then_else(te.all(*inside), value, fill), axis=offsets)

    pooled = te.compute(shape, combine, "window", varargs_names=names)
    recipe = Recipe(
        (pooled,),
        as_target(),
        lambda s, group: _schedule(s, group, data, pooled),
        follows=data if data.ndim == 4 else None,
    )
    return te.compute(
        shape,
        lambda n, c, *place: finish(pooled(n, c, *place), place),
        name,
        attrs=recipe.attrs,
        varargs_names=names,
    )


def _schedule(s: Schedule, group: Group, data: Tensor, pooled: Tensor) -> None:
    """Lanes run along whatever is contiguous in the data: channels, a row, or a whole window."""
    stage, tile = s[group.last], s[pooled]
    offsets = list(tile.op.reduce_axis)
    window = estimate(*(each.dom.extent for each in offsets))
    work, width = estimate(*pooled.shape) * window, estimate(pooled.shape[-1])
    block = group.blocks.get(data)
    if block is not None:
        n, c, h, w = stage.op.axis
        co, lane = stage.split(c, block)
        wo, vw = stage.split(w, 1 if group.block else max(1, min(width, 8)))
        stage.reorder(n, co, h, wo, vw, lane)
        parallelize(stage, [n, co, h], work // 2)
        if width == 1:
            stage.vectorize(lane)
        else:
            store_tile(s, group, lane, [], vw)
        tile.compute_at(stage, wo)
        *_, tile_w, lanes = tile.transform_layout(lambda n, c, h, w: [n, h, w, c])
        tile.reorder(*offsets, tile_w, lanes)
        tile.unroll(tile_w)
    elif width > 1:
        *outer, w = stage.op.axis
        wo, vw = stage.split(w, 2 * group.target.lanes(pooled.dtype.bits))
        parallelize(stage, outer, work // 2)
        stage.vectorize(vw)
        tile.compute_at(stage, wo)
        lanes = tile.op.axis[-1]
        tile.reorder(*offsets, lanes)
    else:
        schedule_generic(s, Group(pooled, group.blocks, group.target))
        schedule_generic(s, group)
        return
    if window <= _SMALL_WINDOW:
        unroll(tile, offsets)
    tile.vectorize(lanes)
