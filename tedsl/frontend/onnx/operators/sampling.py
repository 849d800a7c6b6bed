"""Operators that read an image at coordinates which are data: GridSample, RoiAlign, DeformConv."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.frontend.graph.requirements import fixed, require, require_shape
from tedsl.frontend.graph.values import Value, as_tensor, cast, reshaped, widened_tensor
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.convolutions import convolved
from tedsl.frontend.onnx.operators.resize import cubic_weight
from tedsl.frontend.onnx.operators.windows import fitted_windows, is_inside
from tedsl.ops.axes import widened
from tedsl.ops.conv.choose import conv2d
from tedsl.ops.pooling import Window
from tedsl.ops.sizes import Size, simplified

# The positions along one axis that a sample mixes, each with its weight.
Taps = list[tuple[Any, Any]]


def _whole(place: Any) -> Any:
    """A whole float as an int32, with room to step from it."""
    return te.max(te.min(place, 2.0**30), -(2.0**30)).astype("int32")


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
    return [functools.reduce(operator.mul, weights, pixel(*place)) for place, weights in corners]


def _mixed(pixel: Callable[..., Any], taps: Sequence[Taps]) -> Any:
    return functools.reduce(operator.add, _terms(pixel, taps))


def _clamped(place: Sequence[Any], sizes: Sequence[Size]) -> list[Any]:
    return [te.max(te.min(at, size - 1), 0) for at, size in zip(place, sizes, strict=True)]


def _zero_outside(x: Value, n: Any, c: Any) -> Callable[..., Any]:
    sizes = x.shape[2:]
    value = lambda *at: widened(x(n, c, *_clamped(at, sizes)))
    return lambda *at: te.if_then_else(
        is_inside(at, sizes), value(*at), te.const(0, value(*at).dtype)
    )


def grid_sample(node: Node) -> Value:
    x, grid, is_aligned = node.value(0), node.value(1), bool(node.attributes["align_corners"])
    sizes, rank = x.shape[2:], x.ndim - 2
    require_shape(
        [grid.shape[0], grid.ndim, grid.shape[-1]], [x.shape[0], x.ndim, rank], "its grid"
    )
    mode = node.choice("mode", ("nearest", "linear", "bilinear", "cubic", "bicubic")).removeprefix(
        "bi"
    )
    padding = node.choice("padding_mode", ("zeros", "border", "reflection"))

    def reflected(at: Any, size: Size) -> Any:
        period = te.max(2 * size - 2, 1) if is_aligned else 2 * size
        return te.min(at % period, period - (not is_aligned) - at % period)

    def taps(unit: Any, size: Size) -> Taps:
        place = (unit + 1) / 2 * (size - 1) if is_aligned else ((unit + 1) * size - 1) / 2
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


def roi_align(node: Node) -> Value:
    x, rois, images, get = *node.values(), node.attributes.get
    require_shape(rois.shape, [images.shape[0], 4], "its regions")
    is_mean = node.choice("mode", ("avg", "max")) == "avg"
    modes = "half_pixel", "output_half_pixel"
    is_centred = node.choice("coordinate_transformation_mode", modes, modes[1]) == modes[0]
    counts = node.attributes["output_height"], node.attributes["output_width"]

    def extent(r: Any, axis: int) -> tuple[Any, Any]:
        """A region's start, and the size of one of its bins."""
        start, end = (
            widened(rois(r, at - axis)) * get("spatial_scale") - is_centred / 2 for at in (1, 3)
        )
        return start, (end - start if is_centred else te.max(end - start, 1)) / counts[axis]

    def per_bin(axis: int) -> Callable[[Any], Any]:
        if node.attributes["sampling_ratio"] > 0:
            return lambda _: get("sampling_ratio")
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
        value = functools.reduce(operator.add if is_mean else te.max, terms)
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


def deform_conv(node: Node) -> Value:
    """Samples each window's taps into channels, which a 1x1 convolution then mixes."""
    x, weight, offset, bias, mask = *map(node.value, range(3)), node.optional(3), node.optional(4)
    filters, depth, *kernel = (fixed(each, "the shape of its weights") for each in weight.shape)
    windows = fitted_windows(node, kernel)
    groups, shares = node.attributes["group"], node.attributes["offset_group"]
    taps, rank, channels = math.prod(kernel), len(kernel), depth * groups
    require(x.shape[1], "eq", channels, "its data does not fit its weights")
    counts = [simplified(w.count(size)) for w, size in zip(windows, x.shape[2:], strict=True)]
    require_shape(offset.shape, [x.shape[0], shares * taps * rank, *counts], "its offsets")

    def sample(n: Any, column: Any, *place: Any) -> Any:
        c, tap = column // taps, column % taps
        own = c // (channels // shares) * taps + tap
        at = [
            w.position(place[k], tap // math.prod(kernel[k + 1 :]) % kernel[k])
            + widened(offset(n, own * rank + k, *place))
            for k, w in enumerate(windows)
        ]
        value = _mixed(_zero_outside(x, n, c), [_linear_taps(each) for each in at])
        return value if mask is None else value * mask(n, own, *place)

    columns = te.compute((x.shape[0], channels * taps, *counts), sample, "columns")
    mixing = as_tensor(reshaped(widened_tensor(weight), [filters, depth * taps, *[1] * rank]))
    added = None if bias is None else widened_tensor(bias)
    return cast(
        convolved(node, [Window(1)] * rank, groups, conv2d, columns, mixing, added), x.dtype
    )
