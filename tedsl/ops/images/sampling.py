"""Operators that read an image at coordinates which are data."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Any

from tedsl import te
from tedsl.ops.convolution.any_rank import check_operands, convolved, kernel_of
from tedsl.ops.convolution.choose import conv2d
from tedsl.ops.declaring.axes import is_inside, widened
from tedsl.ops.declaring.checks import (
    check_floats,
    check_integers,
    check_rank,
    check_tensor,
    integers,
    one_of,
)
from tedsl.ops.declaring.operands import converted
from tedsl.ops.declaring.requirements import operator, require, require_shape
from tedsl.ops.declaring.sizes import Size
from tedsl.ops.images.resizing import cubic_weight
from tedsl.ops.images.windows import Window, checked_windows, counts_of
from tedsl.ops.moving.movement import reshaped
from tedsl.te import Tensor

# The positions along one axis that a sample mixes, each with its weight.
Taps = list[tuple[Any, Any]]
# At this coordinate of a grid, every tap lies outside an image of any size.
_FAR_OUTSIDE = 16


def _within(value: Any, low: Any, high: Any) -> Any:
    return te.max(te.min(value, high), low)


def _whole(place: Any) -> Any:
    """A whole float as an int32, with room to step from it."""
    return _within(place, -(2.0**30), 2.0**30).astype("int32")


def _linear_taps(place: Any) -> Taps:
    low = te.floor(place)
    return [(_whole(low), 1 - (place - low)), (_whole(low) + 1, place - low)]


def _cubic_taps(place: Any) -> Taps:
    low = te.floor(place)
    return [
        (_whole(low) + at, cubic_weight(te.abs(place - low - at), -0.75)) for at in range(-1, 3)
    ]


def _terms(pixel: Callable[..., Any], taps: Sequence[Taps]) -> list[Any]:
    corners = (zip(*each, strict=True) for each in itertools.product(*taps))
    return [functools.reduce(mul, weights, pixel(*place)) for place, weights in corners]


def _mixed(pixel: Callable[..., Any], taps: Sequence[Taps]) -> Any:
    return functools.reduce(add, _terms(pixel, taps))


def _clamped(place: Sequence[Any], sizes: Sequence[Size]) -> list[Any]:
    return [_within(at, 0, size - 1) for at, size in zip(place, sizes, strict=True)]


def _zero_outside(x: Tensor, n: Any, c: Any) -> Callable[..., Any]:
    sizes = x.shape[2:]
    value = lambda *at: widened(x(n, c, *_clamped(at, sizes)))
    return lambda *at: te.if_then_else(
        is_inside(at, sizes), value(*at), te.const(0, value(*at).dtype)
    )


@operator
def grid_sample(
    data: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Samples images at a grid of coordinates from -1 to 1, the last axis first, as in PyTorch.

    The modes are `nearest`, `linear` and `cubic`; and `zeros`, `border` and `reflection`.
    """
    check_rank("grid_sample", "data", data, 3)
    check_rank("grid_sample", "grid", grid, 3)
    check_floats("grid_sample", grid, "grid")
    x, is_aligned = data, bool(align_corners)
    sizes, rank = x.shape[2:], x.ndim - 2
    require_shape(
        [grid.shape[0], grid.ndim, grid.shape[-1]], [x.shape[0], x.ndim, rank], "its grid"
    )
    one_of("grid_sample", "mode", mode, ("nearest", "linear", "cubic"))
    padding = one_of("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))

    def reflected(at: Any, size: Size) -> Any:
        period = te.max(2 * size - 2, 1) if is_aligned else 2 * size
        return te.min(at % period, period - (not is_aligned) - at % period)

    def taps(unit: Any, size: Size) -> Taps:
        # An infinite coordinate would give its taps weights of NaN.
        unit = unit if padding == "reflection" else _within(unit, -_FAR_OUTSIDE, _FAR_OUTSIDE)
        place = (unit + 1) / 2 * (size - 1) if is_aligned else ((unit + 1) * size - 1) / 2
        if padding == "border" and mode != "cubic":
            place = _within(place, 0, size - 1)
        if mode == "nearest":
            return [(_whole(te.nearbyint(place)), te.const(1, x.dtype))]
        return _linear_taps(place) if mode == "linear" else _cubic_taps(place)

    def element(n: Any, c: Any, *place: Any) -> Any:
        def pixel(*at: Any) -> Any:
            if padding == "zeros":
                return _zero_outside(x, n, c)(*at)
            inside = map(reflected, at, sizes) if padding == "reflection" else _clamped(at, sizes)
            return widened(x(n, c, *inside))

        units = (widened(grid(n, *place, rank - 1 - at)) for at in range(rank))
        return _mixed(pixel, list(map(taps, units, sizes))).astype(x.dtype)

    return te.compute((*x.shape[:2], *grid.shape[1:-1]), element, "sampled")


@operator
def roi_align(
    data: Tensor,
    regions: Tensor,
    images: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    mode: str = "avg",
) -> Tensor:
    """Pools each (x1, y1, x2, y2) of `regions`, in the image that `images` gives.

    The mode is `avg` or `max`. With no `sampling_ratio`, a bin takes a sample for each pixel.
    """
    check_tensor("roi_align", "data", data, "NCHW")
    check_floats("roi_align", regions, "regions")
    check_integers("roi_align", "images", images)
    check_tensor("roi_align", "images", images, "R")
    x, rois, is_centred = data, regions, bool(aligned)
    require_shape(rois.shape, [images.shape[0], 4], "its regions")
    is_mean = one_of("roi_align", "mode", mode, ("avg", "max")) == "avg"
    counts = integers("roi_align", "output_size", output_size, 2, 1)

    def extent(r: Any, axis: int) -> tuple[Any, Any]:
        """A region's start, and the size of one of its bins."""
        start, end = (widened(rois(r, at - axis)) * spatial_scale - is_centred / 2 for at in (1, 3))
        return start, (end - start if is_centred else te.max(end - start, 1)) / counts[axis]

    def per_bin(axis: int) -> Callable[[Any], Any]:
        if sampling_ratio > 0:
            return lambda _: sampling_ratio
        # A bin that is far larger than the image, from a wild box, must not take hours.
        count = lambda r: te.min(
            te.ceil(extent(r, axis)[1]).astype("int32"), 4 * x.shape[2 + axis] + 64
        )
        return te.compute(images.shape, count, "samples")

    samples = per_bin(0), per_bin(1)

    def pooled(r: Any, c: Any, *bins: Any) -> Any:
        steps = [te.reduce_axis((0, each(r)), "sample") for each in samples]
        places, tests = [], []
        for axis, size in enumerate(x.shape[2:]):
            start, width = extent(r, axis)
            place = start + bins[axis] * width + (steps[axis] + 0.5) * width / samples[axis](r)
            tests.append(te.all(place >= -1, place <= size))
            places.append(_linear_taps(te.max(te.min(place, size - 1), 0)))
        terms = _terms(lambda *at: widened(x(images(r), c, *_clamped(at, x.shape[2:]))), places)
        value = functools.reduce(add if is_mean else te.max, terms)
        return (te.sum if is_mean else te.max)(
            te.if_then_else(te.all(*tests), value, 0), axis=steps
        )

    shape = (images.shape[0], x.shape[1], *counts)
    totals = te.compute(shape, pooled, "bins")

    def element(r: Any, *rest: Any) -> Any:
        count = te.max(samples[0](r), 0) * te.max(samples[1](r), 0)
        value = totals(r, *rest) / count if is_mean else totals(r, *rest)
        return te.if_then_else(count > 0, value, 0).astype(x.dtype)

    return te.compute(shape, element, "roi_align")


@operator
def deform_conv(
    data: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    offset_groups: int = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`conv`, with each tap moved by an `offset` and weighted by a `mask`, as in torchvision."""
    groups = check_operands("deform_conv", data, weight, bias, groups)
    check_floats("deform_conv", offset, "offset")
    kernel = kernel_of(data, weight, bias, groups)
    windows = checked_windows("deform_conv", len(kernel), kernel, stride, padding, dilation)
    (shares,) = integers("deform_conv", "offset_groups", offset_groups, 1, 1)
    return deformed(data, offset, weight, bias, mask, windows, groups, shares)


def deformed(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    windows: Sequence[Window],
    groups: int,
    shares: int,
) -> Tensor:
    """Samples each window's taps into channels, which a 1x1 convolution then mixes."""
    filters, depth, *kernel = weight.shape
    taps, rank, channels = math.prod(kernel), len(kernel), depth * groups
    require(channels % shares, "eq", 0, f"{shares} groups do not divide {channels} channels")
    counts = counts_of(windows, x.shape[2:])
    require_shape(offset.shape, [x.shape[0], shares * taps * rank, *counts], "its offsets")
    if mask is not None:
        require_shape(mask.shape, [x.shape[0], shares * taps, *counts], "its mask")

    def sample(n: Any, column: Any, *place: Any) -> Any:
        c, tap = column // taps, column % taps
        own = c // (channels // shares) * taps + tap
        at = [
            w.position(place[k], tap // math.prod(kernel[k + 1 :]) % kernel[k])
            + widened(offset(n, own * rank + k, *place))
            for k, w in enumerate(windows)
        ]
        value = _mixed(
            _zero_outside(x, n, c),
            [
                _linear_taps(_within(p, -2, size + 1))
                for p, size in zip(at, x.shape[2:], strict=True)
            ],
        )
        return value if mask is None else value * mask(n, own, *place)

    columns = te.compute((x.shape[0], channels * taps, *counts), sample, "columns")
    mixing = reshaped(converted(weight, columns.dtype), [filters, depth * taps, *[1] * rank])
    return converted(convolved([Window(1)] * rank, groups, conv2d, columns, mixing, bias), x.dtype)
