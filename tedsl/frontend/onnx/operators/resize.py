"""Resize and Upsample. Axes are resized one after another, each by a table of taps and weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.requirements import fixed, require
from tedsl.frontend.graph.values import Quantized, Value, as_tensor, cast, elementwise
from tedsl.frontend.onnx.node import Node
from tedsl.ops.axes import checked_axes, replaced
from tedsl.ops.sizes import Size, product, quotient, same
from tedsl.te import Tensor

_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS: Mapping[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: te.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: te.floor(x + 0.5),
    "floor": te.floor,
    "ceil": te.ceil,
}
# With a whole scale, each of these repeats every element that many times.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((a, f"round_prefer_{b}") for a in _COORDINATES[:3] for b in ("floor", "ceil")),
}


@dataclass(frozen=True)
class _Axis:
    """`size` elements become `count`. `scale` is None if it is their ratio."""

    size: Size
    count: Size
    scale: float | None
    region: tuple[float, float]
    mode: str

    @property
    def repeats(self) -> int | None:
        """The scale, if it is a whole number."""
        times = quotient(self.count, self.size)
        is_whole = isinstance(times, int) and same(product([times, self.size]), self.count)
        return times if is_whole and self.scale in (None, times) else None

    def coordinate(self, i: Any, dtype: str) -> Any:
        """Where in the input an output's position lies."""
        i, size, count = (te.const(each, dtype) for each in (i, self.size, self.count))
        scale = count / size if self.scale is None else te.const(self.scale, dtype)
        centred, (start, end) = (i + 0.5) / scale - 0.5, self.region
        match self.mode:
            case "asymmetric":
                return i / scale
            case "tf_half_pixel_for_nn":
                return (i + 0.5) / scale
            case "pytorch_half_pixel":
                return te.if_then_else(count > 1, centred, 0)
            case "half_pixel_symmetric":
                return centred + size / 2 * (1 - count / (scale * size))
            case "align_corners":
                return te.if_then_else(count > 1, i * (size - 1) / (count - 1), 0)
            case "tf_crop_and_resize":
                spread = start * (size - 1) + i * (end - start) * (size - 1) / (count - 1)
                return te.if_then_else(count > 1, spread, (start + end) / 2 * (size - 1))
        return centred

    def clamped(self, position: Any) -> Any:
        return te.max(te.min(position, self.size - 1), 0)


def resize(node: Node) -> Value:
    """Resize, and Upsample, which has the attributes of Resize's first version."""
    x, axes = node.value(0), _axes(node)
    mode = node.choice("mode", ("nearest", "linear", "bilinear", "cubic"))
    if mode != "nearest":
        result = cast(x, "float64" if x.dtype.bits == 64 or x.dtype == "int32" else "float32")
        # Shrinking first leaves the later steps less to do. Rows are cheaper to mix than columns.
        for at in sorted(axes, key=lambda at: (axes[at].repeats is not None, -at)):
            result = _interpolated(node, result, at, axes[at], mode == "cubic")
        result = cast(result if x.dtype.is_float else elementwise(te.nearbyint, result), x.dtype)
    elif isinstance(x, Quantized) and x.is_uniform:
        return _extrapolated(node, x.with_levels(_nearest(node, x.levels, axes)), axes)
    else:
        result = _nearest(node, as_tensor(x), axes)
    return _extrapolated(node, result, axes)


def _axes(node: Node) -> dict[int, _Axis]:
    """Those that change."""
    shape, get = node.shape(0), node.attributes.get
    axes = checked_axes("Resize", get("axes") or [*range(len(shape))], len(shape))
    is_old = "nearest_mode" not in node.attributes
    mode = node.choice("coordinate_transformation_mode", _COORDINATES, "asymmetric")
    is_given = lambda at: node.optional(at) is not None and not same(product(node.shape(at)), 0)
    sizes = [shape[at] for at in axes]
    scales: Sequence[float | None]
    if is_given(3):
        counts, scales = _counts(node, sizes, node.sizes(3) or [])
    else:
        given = get("scales") or node.array(1 if is_old else 2).tolist()
        if len(given) != len(axes) or not all(0 < each < math.inf for each in given):
            raise ModelError(f"its scales are {given}", f"it needs {len(axes)} positive ones")
        counts, scales = list(map(_scaled, sizes, given)), given
    regions = [(0.0, 1.0)] * len(axes)
    if mode == "tf_crop_and_resize":
        regions = [(a, b) for a, b in node.array(1).astype("float64").reshape(2, -1).T.tolist()]
    found = {}
    for at, count, scale, region in zip(axes, counts, scales, regions, strict=True):
        axis = _Axis(shape[at], count, scale, region, mode)
        if axis.repeats != 1 or axis.region != (0, 1):
            found[at] = axis
    return found


def _scaled(size: Size, scale: float) -> Size:
    """The product is rounded to float32, so that 10 times the float nearest to 0.7 is 7."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio.denominator > 2**8:
        return _scaled(fixed(size, f"a dimension that is scaled by {scale:g}"), scale)
    return quotient(size * ratio.numerator, ratio.denominator)


def _counts(
    node: Node, sizes: Sequence[Size], wanted: Sequence[Size]
) -> tuple[list[Size], list[float | None]]:
    require(len(wanted), "eq", len(sizes), f"it has {len(wanted)} sizes for {len(sizes)} axes")
    policy = node.choice(
        "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch"
    )
    if policy == "stretch":
        return list(wanted), [None] * len(sizes)
    what = "a dimension whose aspect ratio is kept"
    ratios = (fixed(a, what) / fixed(b, what) for a, b in zip(wanted, sizes, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(scale * each + 0.5) for each in sizes], [scale] * len(sizes)


def _nearest(node: Node, x: Tensor, axes: Mapping[int, _Axis]) -> Tensor:
    """Coordinates are float32, as in PyTorch and onnxruntime, so that ties fall the same way."""

    def source(axis: _Axis) -> Callable[[Any], Any]:
        is_shrunk = axis.scale is not None and axis.scale < 1
        rounding = node.choice("nearest_mode", _ROUNDINGS, "ceil" if is_shrunk else "floor")
        if axis.repeats and (axis.mode, rounding) in _REPEATING:
            return lambda i: i // axis.repeats
        nearest = lambda i: _ROUNDINGS[rounding](axis.coordinate(i, "float32")).astype("int32")
        return te.compute((axis.count,), lambda i: axis.clamped(nearest(i)), "sources")

    sources = {at: source(axis) for at, axis in axes.items()}
    shape = [axes[at].count if at in axes else size for at, size in enumerate(x.shape)]
    element = lambda *i: x(*(sources[at](p) if at in axes else p for at, p in enumerate(i)))
    return te.compute(shape, element, "resized")


def cubic_weight(distance: Any, a: float) -> Any:
    """Keys's cubic convolution kernel, at a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return te.if_then_else(distance <= 1, near, te.if_then_else(distance < 2, far, 0))


def _interpolated(node: Node, x: Tensor, at: int, axis: _Axis, is_cubic: bool) -> Tensor:
    get, shrinkage = node.attributes.get, 1.0
    if get("antialias"):
        what = "a dimension that is antialiased"
        shrinkage = min(1.0, axis.scale or fixed(axis.count, what) / fixed(axis.size, what))
    reach = math.ceil((2 if is_cubic else 1) / shrinkage)
    centre = lambda i: axis.coordinate(i, "float64")
    place = lambda tap, i: te.floor(centre(i)).astype("int32") + (tap + 1 - reach)

    def weight(tap: Any, i: Any) -> Any:
        distance = te.abs(place(tap, i) - centre(i)) * shrinkage
        value = (
            cubic_weight(distance, get("cubic_coeff_a", -0.75))
            if is_cubic
            else te.max(1 - distance, 0)
        )
        is_inside = te.all(place(tap, i) >= 0, place(tap, i) < axis.size)
        return te.if_then_else(is_inside, value, 0) if get("exclude_outside") else value

    table, k = (2 * reach, axis.count), te.reduce_axis((0, 2 * reach), "tap")
    totals = te.compute(table[1:], lambda i: te.sum(weight(k, i), axis=k), "totals")
    weights = te.compute(
        table, lambda tap, i: (weight(tap, i) / totals[i]).astype(x.dtype), "weights"
    )
    sources = te.compute(table, lambda tap, i: axis.clamped(place(tap, i)), "sources")

    def element(*i: Any) -> Any:
        term = lambda tap: weights[tap, i[at]] * x(*replaced(i, at, sources[tap, i[at]]))
        return (
            te.sum(term(k), axis=k) if reach > 2 else sum(map(term, range(1, 2 * reach)), term(0))
        )

    return te.compute(replaced(x.shape, at, axis.count), element, "resized")


def _extrapolated(node: Node, y: Value, axes: Mapping[int, _Axis]) -> Value:
    """A crop's positions outside the input get `extrapolation_value`."""
    if node.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        return y

    def element(*i: Any) -> Any:
        places = [(axis.coordinate(i[at], "float32"), axis.size) for at, axis in axes.items()]
        is_inside = te.all(*(te.all(place >= 0, place <= size - 1) for place, size in places))
        return te.if_then_else(
            is_inside, y(*i), te.const(node.attributes["extrapolation_value"], y.dtype)
        )

    return te.compute(y.shape, element, "extrapolated")
