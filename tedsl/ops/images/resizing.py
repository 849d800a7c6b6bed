"""`resize`. Axes are resized one after another, each by a table of taps and weights."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tedsl import te
from tedsl.ops.declaring.axes import checked_axes, replaced
from tedsl.ops.declaring.broadcasting import elementwise
from tedsl.ops.declaring.checks import check_tensor, one_of, refusal
from tedsl.ops.declaring.operands import converted
from tedsl.ops.declaring.requirements import fixed, operator, require
from tedsl.ops.declaring.sizes import Size, product, quotient, same
from tedsl.te import Tensor

_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
# Each rounds down `sign * (x + half)`, and multiplies that by the sign again.
_ROUNDINGS = {
    "round_prefer_floor": (-1, -0.5),
    "round_prefer_ceil": (1, 0.5),
    "floor": (1, 0),
    "ceil": (-1, 0),
}
# With a whole scale, each of these repeats every element that many times.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((a, f"round_prefer_{b}") for a in _COORDINATES[:3] for b in ("floor", "ceil")),
}


@dataclass(frozen=True)
class _Axis:
    """`size` elements become `count`. `scale` is None if it is their ratio, and a float if the
    caller gave it."""

    size: Size
    count: Size
    scale: float | Fraction | None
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
        scale = count / size if self.scale is None else te.const(float(self.scale), dtype)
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

    def ratio(self, i: Any) -> tuple[Any, Any] | None:
        """The coordinate as an integer over a positive one, unless it depends on a float."""
        is_given = isinstance(self.scale, float) and self.mode != "align_corners"
        if is_given or self.mode == "tf_crop_and_resize":
            return None
        i, size, count = (te.const(each, "int64") for each in (i, self.size, self.count))
        p, q = self.scale.as_integer_ratio() if isinstance(self.scale, Fraction) else (count, size)
        centred = (2 * i + 1) * q - p
        match self.mode:
            case "asymmetric":
                return i * q, p
            case "tf_half_pixel_for_nn":
                return centred + p, 2 * p
            case "pytorch_half_pixel":
                return te.if_then_else(count > 1, centred, 0), 2 * p
            case "half_pixel_symmetric":
                return centred + size * p - count * q, 2 * p
            case "align_corners":
                return i * (size - 1), te.max(count - 1, 1)
        return centred, 2 * p

    def nearest(self, i: Any, rounding: str) -> Any:
        """Given a scale, it works in float32 as PyTorch and onnxruntime do, so that ties agree."""
        sign, half = _ROUNDINGS[rounding]
        if (exact := self.ratio(i)) is None:
            position = sign * te.floor(sign * (self.coordinate(i, "float32") + half))
        else:
            top, bottom = exact
            position = sign * (sign * (2 * top + int(2 * half) * bottom) // (2 * bottom))
        return self.clamped(position.astype("int32"))

    def clamped(self, position: Any) -> Any:
        return te.max(te.min(position, self.size - 1), 0)


@operator
def resize(
    data: Tensor,
    sizes: Sequence[Size] | None = None,
    scales: Sequence[float] | None = None,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    aspect: str = "stretch",
    regions: Sequence[tuple[float, float]] | None = None,
    fill: float = 0.0,
) -> Tensor:
    """Resizes the last axes, or `axes`, to `sizes` or by `scales`: `nearest`, `linear` or `cubic`.

    Given both, the scales place the samples and the sizes count them.
    The rest are the attributes of ONNX's Resize. `coordinates` is its transformation mode,
    `rounding` its nearest mode, and `aspect` its policy. `regions` and `fill` are for its crop.
    """
    check_tensor("resize", "data", data)
    given = sizes if scales is None else scales
    if not isinstance(given, list | tuple) or len(sizes or given) != len(given):
        raise refusal("resize", f"it has sizes {sizes} and scales {scales}", "give one list")
    chosen = checked_axes("resize", [*range(-len(given), 0)] if axes is None else axes, data.ndim)
    require(len(given), "eq", len(chosen), f"it has {len(given)} values for {len(chosen)} axes")
    one_of("resize", "coordinates", coordinates, _COORDINATES)
    one_of("resize", "rounding", rounding, _ROUNDINGS)
    olds = [data.shape[at] for at in chosen]
    counts, factors = (
        _by_sizes(olds, given, aspect) if scales is None else _by_scales(olds, scales, sizes)
    )
    sides = zip(chosen, counts, factors, regions or [(0, 1)] * len(chosen), strict=True)
    found = {at: _Axis(data.shape[at], n, scale, part, coordinates) for at, n, scale, part in sides}
    changed = {at: x for at, x in found.items() if x.repeats != 1 or x.region != (0, 1)}
    if one_of("resize", "mode", mode, ("nearest", "linear", "cubic")) == "nearest":
        result = _nearest(data, changed, rounding)
    else:
        kernel = _Kernel(mode == "cubic", cubic_coefficient, antialias, exclude_outside)
        result = converted(
            data, "float64" if data.dtype.bits == 64 or data.dtype == "int32" else "float32"
        )
        # Shrinking first leaves the later steps less to do. Rows are cheaper to mix than columns.
        for at in sorted(changed, key=lambda at: (changed[at].repeats is not None, -at)):
            result = _interpolated(result, at, changed[at], kernel)
        result = converted(
            result if data.dtype.is_float else elementwise(te.nearbyint, result), data.dtype
        )
    return _extrapolated(result, changed, fill) if coordinates == "tf_crop_and_resize" else result


def _by_scales(
    sizes: Sequence[Size], scales: Sequence[float], counts: Sequence[Size] | None
) -> tuple[list[Size], list[Any]]:
    if not all(isinstance(each, numbers.Real) and 0 < float(each) < math.inf for each in scales):
        raise refusal("resize", f"its scales are {scales}", "give positive numbers")
    factors = list(map(float, scales))
    return list(counts or map(_scaled, sizes, factors)), factors


def _scaled(size: Size, scale: float) -> Size:
    if (count := scaled_size(size, scale)) is None:
        return _scaled(fixed(size, f"a dimension that is scaled by {scale:g}"), scale)
    return count


def scaled_size(size: Size, scale: float) -> Size | None:
    """None if it has no formula. The product is rounded to float32, so that 10 times the float
    nearest to 0.7 is 7."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if (ratio := Fraction(scale)).denominator > 2**8:
        # As with a 300th of `600*n`. An error under half a unit of any float32 is rounded away.
        ratio = ratio.limit_denominator(2**12)
        is_near = np.float32(ratio) == np.float32(scale) and scale >= ratio * (1 - 2**-25)
        if not is_near or not same(size % ratio.denominator, 0):
            return None
    return quotient(size * ratio.numerator, ratio.denominator)


def _by_sizes(
    sizes: Sequence[Size], wanted: Sequence[Size], aspect: str
) -> tuple[list[Size], list[Any]]:
    if one_of("resize", "aspect", aspect, ("stretch", "not_larger", "not_smaller")) == "stretch":
        return list(wanted), [None] * len(sizes)
    what = "a dimension whose aspect ratio is kept"
    ratios = (Fraction(fixed(a, what), fixed(b, what)) for a, b in zip(wanted, sizes, strict=True))
    scale = min(ratios) if aspect == "not_larger" else max(ratios)
    return [int(scale * int(each) + Fraction(1, 2)) for each in sizes], [scale] * len(sizes)


def _nearest(data: Tensor, axes: Mapping[int, _Axis], rounding: str) -> Tensor:
    def source(axis: _Axis) -> Callable[[Any], Any]:
        if axis.repeats and (axis.mode, rounding) in _REPEATING:
            return lambda i: i // axis.repeats
        return te.compute((axis.count,), lambda i: axis.nearest(i, rounding), "sources")

    sources = {at: source(axis) for at, axis in axes.items()}
    shape = [axes[at].count if at in axes else size for at, size in enumerate(data.shape)]
    element = lambda *i: data(*(sources[at](p) if at in axes else p for at, p in enumerate(i)))
    return te.compute(shape, element, "resized")


def cubic_weight(distance: Any, a: float) -> Any:
    """Keys's cubic convolution kernel, at a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return te.if_then_else(distance <= 1, near, te.if_then_else(distance < 2, far, 0))


@dataclass(frozen=True)
class _Kernel:
    is_cubic: bool
    coefficient: float
    is_antialiased: bool
    excludes_outside: bool


def _interpolated(x: Tensor, at: int, axis: _Axis, kernel: _Kernel) -> Tensor:
    shrinkage = 1.0
    if kernel.is_antialiased:
        what = "a dimension that is antialiased"
        shrinkage = min(1.0, float(axis.scale or fixed(axis.count, what) / fixed(axis.size, what)))
    reach = math.ceil((2 if kernel.is_cubic else 1) / shrinkage)
    centre = lambda i: axis.coordinate(i, "float64")
    place = lambda tap, i: te.floor(centre(i)).astype("int32") + (tap + 1 - reach)

    def weight(tap: Any, i: Any) -> Any:
        distance = te.abs(place(tap, i) - centre(i)) * shrinkage
        value = (
            cubic_weight(distance, kernel.coefficient)
            if kernel.is_cubic
            else te.max(1 - distance, 0)
        )
        is_inside = te.all(place(tap, i) >= 0, place(tap, i) < axis.size)
        return te.if_then_else(is_inside, value, 0) if kernel.excludes_outside else value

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


def _extrapolated(y: Tensor, axes: Mapping[int, _Axis], fill: float) -> Tensor:
    """A crop's positions outside the input get `fill`."""

    def element(*i: Any) -> Any:
        places = [(axis.coordinate(i[at], "float32"), axis.size) for at, axis in axes.items()]
        is_inside = te.all(*(te.all(place >= 0, place <= size - 1) for place, size in places))
        return te.if_then_else(is_inside, y(*i), te.const(fill, y.dtype))

    return te.compute(y.shape, element, "extrapolated")
