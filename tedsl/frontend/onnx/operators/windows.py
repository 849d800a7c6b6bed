"""Pools, and the sliding windows that they share with convolutions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.requirements import decide, fixed, require, require_shape
from tedsl.frontend.graph.values import Quantized, Value, cast
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import on_levels
from tedsl.frontend.onnx.operators.reductions import reduced
from tedsl.ops.axes import mean_along, reduce_along, widened
from tedsl.ops.movement import padded
from tedsl.ops.pooling import Window, avg_pool, max_pool
from tedsl.ops.sizes import Size, larger, product, simplified
from tedsl.te import Tensor

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def windows_of(node: Node, kernel: Sequence[int] | None = None) -> list[Window]:
    """As the attributes give them, before `auto_pad` asks for more padding."""
    rank, get = len(node.shape(0)) - 2, node.attributes.get
    sizes = list(get("kernel_shape") or kernel or ())
    if kernel is not None and sizes != list(kernel):
        raise ModelError(f"kernel_shape is {sizes}, and its weights have {list(kernel)}")
    pads, auto = get("pads") or [0] * 2 * rank, node.choice("auto_pad", _AUTO_PADS, "NOTSET")
    if auto != "NOTSET" and any(pads):
        raise ModelError(f"it has both pads and auto_pad={auto}", "ONNX allows only one of them")
    strides, dilations = get("strides") or [1] * rank, get("dilations") or [1] * rank
    if not len(sizes) == len(strides) == len(dilations) == len(pads) / 2 == rank > 0:
        raise ModelError(f"its kernel, strides, dilations or pads are not for {rank} dimensions")
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ModelError("its kernel, strides and dilations must be positive, and no pad negative")
    sides = zip(sizes, strides, pads[:rank], pads[rank:], dilations, strict=True)
    is_rounded_up = bool(get("ceil_mode")) and not auto.startswith("SAME")
    return [Window(*side, ceil_mode=is_rounded_up) for side in sides]


def fitted_windows(node: Node, kernel: Sequence[int] | None = None) -> list[Window]:
    """The windows with all their padding, which is symbolic if it depends on a free dimension."""
    windows, sizes = windows_of(node, kernel), node.shape(0)[2:]
    auto = node.attributes.get("auto_pad", "NOTSET")

    def same_size(window: Window, size: Size) -> Window:
        total = larger(0, (size - 1) // window.stride * window.stride + window.span - size)
        half, rest = simplified(total // 2), simplified(total - total // 2)
        before, after = (half, rest) if auto == "SAME_UPPER" else (rest, half)
        return replace(window, before=before, after=after)

    if auto.startswith("SAME"):
        windows = list(map(same_size, windows, sizes))
    for window, size in zip(windows, sizes, strict=True):
        require(window.count(size), "ge", 1, f"a window of {window.span} does not fit in {size}")
    return windows


def with_constant_padding(
    x: Tensor, windows: Sequence[Window], fill: Any
) -> tuple[Tensor, list[Window]]:
    """If the padding is symbolic: the data padded, and windows that need no more."""
    if all(isinstance(side, int) for each in windows for side in (each.before, each.after)):
        return x, list(windows)
    return explicitly_padded(x, windows, fill)


def explicitly_padded(
    x: Tensor, windows: Sequence[Window], fill: Any
) -> tuple[Tensor, list[Window]]:
    widths = [(0, 0), (0, 0), *((each.before, each.after) for each in windows)]
    return padded(x, widths, "constant", fill), [replace(w, before=0, after=0) for w in windows]


def average_pool(node: Node) -> Value:
    x, windows = node.value(0), fitted_windows(node)
    for each in windows:
        fixed(each.before + each.after, "its padding")
    if node.attributes.get("count_include_pad"):
        _refuse_if_ambiguous(windows, x.shape[2:])
    is_padded = any(each.before or each.after for each in windows)
    counts_padding = is_padded and bool(node.attributes.get("count_include_pad"))
    if isinstance(x, Quantized) and x.is_uniform and not (counts_padding and x.zero_point.any()):
        return x.with_levels(avg_pool(x.levels, windows, counts_padding, "float32", "avg_pool"))
    return avg_pool(node.tensor(0), windows, counts_padding, x.dtype, "avg_pool")


def global_average_pool(node: Node) -> Value:
    x = node.value(0)
    axes, sizes = range(2, x.ndim), x.shape[2:]
    if sizes and all(isinstance(each, int) and each > 0 for each in sizes):
        windows = [Window(each) for each in sizes]
        if isinstance(x, Quantized) and x.is_uniform:
            return x.with_levels(avg_pool(x.levels, windows, False, "float32", "avg_pool"))
        return avg_pool(node.tensor(0), windows, False, x.dtype, "avg_pool")
    mean = mean_along(x, x.dtype, x.shape, axes, "pool")
    return reduced(x.shape, axes, True, lambda *i: mean(*i).astype(x.dtype))


@on_levels
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    axes = range(2, x.ndim)
    return reduced(x.shape, axes, True, reduce_along(te.max, x, x.shape, axes, "max_pool"))


def lp_pool(node: Node) -> Value:
    """LpPool, and GlobalLpPool, which has no kernel."""
    x, order = node.value(0), node.attributes["p"]
    power = lambda *i: te.power(te.abs(x(*i).astype("float64")), float(order))
    root = lambda total: te.power(total, 1 / order).astype(x.dtype)
    if "kernel_shape" not in node.attributes:
        total = reduce_along(te.sum, power, x.shape, range(2, x.ndim), "powers")
        return reduced(x.shape, range(2, x.ndim), True, lambda *i: root(total(*i)))
    windows, sizes = fitted_windows(node), x.shape[2:]
    offsets = [te.reduce_axis((0, each.kernel), f"k{at}") for at, each in enumerate(windows)]

    def powers(n: Any, c: Any, *place: Any) -> Any:
        at = [w.position(p, k) for w, p, k in zip(windows, place, offsets, strict=True)]
        return te.sum(power(n, c, *at), axis=offsets, where=is_inside(at, sizes))

    counts = (simplified(w.count(size)) for w, size in zip(windows, sizes, strict=True))
    sums = te.compute((*x.shape[:2], *counts), powers, "powers")
    return te.compute(sums.shape, lambda *i: root(sums(*i)), "lp_pool")


def is_inside(place: Sequence[Any], sizes: Sequence[Size]) -> Any:
    return te.all(*(te.all(at >= 0, at < size) for at, size in zip(place, sizes, strict=True)))


def _refuse_if_ambiguous(windows: Sequence[Window], sizes: Sequence[int]) -> None:
    """With `ceil_mode`, a last window may reach past the padding.

    ONNX's reference implementation counts that overhang, and onnxruntime does not. Without
    dilation PyTorch, which such models come from, settles it: the overhang is not counted.
    """
    for window, size in zip(windows, sizes, strict=True):
        reach = window.position(window.count(size) - 1, window.kernel - 1)
        if window.dilation > 1 and decide(reach, "ge", size + window.after) is not False:
            raise ModelError(
                "runtimes disagree on the size of a dilated window that reaches past the padding",
                "turn off ceil_mode or count_include_pad, or pad explicitly",
            )


@on_levels
def _maxima(node: Node, x: Tensor) -> Tensor:
    lowest = -math.inf if x.dtype.is_float else te.min_value(x.dtype)
    return max_pool(*with_constant_padding(x, fitted_windows(node), lowest), "max_pool")


def maximum_pool(node: Node) -> tuple[Value, ...]:
    maxima = _maxima(node)
    return (maxima, _positions(node, maxima)) if node.wants(1) else (maxima,)


def _positions(node: Node, maxima: Value) -> Tensor:
    """Where each maximum first occurs, as an index into the flattened input."""
    x, windows = node.value(0), fitted_windows(node)
    sizes = x.shape[2:]
    offsets = [te.reduce_axis((0, each.kernel), f"k{at}") for at, each in enumerate(windows)]
    strides = [product(sizes[at + 1 :]) for at in range(len(sizes))]
    volume = product(sizes)

    def first(n: Any, c: Any, *place: Any) -> Any:
        at = [w.position(p, k) for w, p, k in zip(windows, place, offsets, strict=True)]
        inside = is_inside(at, sizes)
        is_peak = te.any(x(n, c, *at).equal(maxima(n, c, *place)), te.isnan(x(n, c, *at)))
        flat = sum(p * stride for p, stride in zip(at, strides, strict=True))
        found = te.if_then_else(inside, te.if_then_else(is_peak, flat, volume), volume)
        return te.min(found.astype("int64"), axis=offsets)

    within = te.compute(maxima.shape, first, "first")

    def index(n: Any, c: Any, *place: Any) -> Any:
        flat = within(n, c, *place)
        if node.attributes["storage_order"]:
            flat = sum(
                flat // strides[k] % sizes[k] * product(sizes[:k]) for k in range(len(sizes))
            )
        return (n * x.shape[1] + c).astype("int64") * volume + flat

    return te.compute(maxima.shape, index, "indices")


def col2im(node: Node) -> Value:
    """Each pixel sums the columns' entries that were taken from it."""
    x, image, block = node.value(0), node.sizes(1) or [], node.integers(2) or []
    rank, get = len(image), node.attributes.get
    pads = get("pads") or [0] * 2 * rank
    strides, dilations = (get(name) or [1] * rank for name in ("strides", "dilations"))
    sides = zip(block, strides, pads[:rank], pads[rank:], dilations, strict=True)
    windows = [Window(*side) for side in sides]
    counts = [simplified(w.count(size)) for w, size in zip(windows, image, strict=True)]
    channels = fixed(x.shape[1], "the length of a column") // math.prod(block)
    require_shape(x.shape, [x.shape[0], channels * math.prod(block), product(counts)], "its input")
    offsets = [te.reduce_axis((0, each), f"k{at}") for at, each in enumerate(block)]

    def flat(place: Sequence[Any], sizes: Sequence[Size]) -> Any:
        return sum(at * product(sizes[k + 1 :]) for k, at in enumerate(place))

    def total(n: Any, c: Any, *place: Any) -> Any:
        triples = zip(windows, place, offsets, strict=True)
        starts = [(p + w.before - k * w.dilation, w.stride) for w, p, k in triples]
        at = [start // stride for start, stride in starts]
        is_taken = te.all(is_inside(at, counts), *((a % stride).equal(0) for a, stride in starts))
        value = x(n, c * math.prod(block) + flat(offsets, block), flat(at, counts))
        return te.sum(widened(value), axis=offsets, where=is_taken)

    return cast(te.compute((x.shape[0], channels, *image), total, "image"), x.dtype)
