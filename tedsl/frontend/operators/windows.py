"""Pools, and the sliding windows that they share with convolutions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tedsl import te
from tedsl.errors import ModelError, suggestion
from tedsl.frontend.node import Node
from tedsl.frontend.operators.movement import on_levels
from tedsl.frontend.values import Quantized, Value
from tedsl.ops.pooling import Window, avg_pool, max_pool
from tedsl.te import Tensor

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def windows_of(node: Node, kernel: Sequence[int] | None = None) -> list[Window]:
    """With no kernel, given or among the attributes, one window covers everything."""
    sizes, get = node.value(0).shape[2:], node.attributes.get
    kernel, rank, auto = kernel or get("kernel_shape", sizes), len(sizes), get("auto_pad", "NOTSET")
    if auto not in _AUTO_PADS:
        raise ModelError(f"auto_pad is {auto!r}", suggestion(auto, _AUTO_PADS))
    pads = get("pads", [0] * 2 * rank) if auto == "NOTSET" else [0] * 2 * rank
    strides, dilations = get("strides", [1] * rank), get("dilations", [1] * rank)
    sides = zip(kernel, strides, pads[:rank], pads[rank:], dilations, strict=True)
    windows = [Window(*side, ceil_mode=bool(get("ceil_mode"))) for side in sides]
    if not auto.startswith("SAME"):
        return windows

    def padded(window: Window, size: int) -> Window:
        total = max(0, (size - 1) // window.stride * window.stride + window.span - size)
        before = total // 2 if auto == "SAME_UPPER" else total - total // 2
        return replace(window, before=before, after=total - before, ceil_mode=False)

    return list(map(padded, windows, sizes))


def average_pool(node: Node) -> Value:
    x, windows = node.value(0), windows_of(node)
    if node.attributes.get("count_include_pad"):
        _refuse_if_ambiguous(windows, x.shape[2:])
    is_padded = any(each.before or each.after for each in windows)
    counts_padding = is_padded and bool(node.attributes.get("count_include_pad"))
    if isinstance(x, Quantized) and x.is_uniform and not (counts_padding and x.zero_point.any()):
        return x.with_levels(avg_pool(x.levels, windows, counts_padding, "float32", "avg_pool"))
    return avg_pool(node.tensor(0), windows, counts_padding, x.dtype, "avg_pool")


def _refuse_if_ambiguous(windows: Sequence[Window], sizes: Sequence[int]) -> None:
    """With `ceil_mode`, a last window may reach past the padding.

    ONNX's reference implementation counts that overhang, and onnxruntime does not. Without
    dilation PyTorch, which such models come from, settles it: the overhang is not counted.
    """
    for window, size in zip(windows, sizes, strict=True):
        reach = window.position(window.count(size) - 1, window.kernel - 1)
        if window.dilation > 1 and reach >= size + window.after:
            raise ModelError(
                "runtimes disagree on the size of a dilated window that reaches past the padding",
                "turn off ceil_mode or count_include_pad, or pad explicitly",
            )


@on_levels
def _maxima(node: Node, x: Tensor) -> Tensor:
    return max_pool(x, windows_of(node), "max_pool")


def maximum_pool(node: Node) -> list[Value]:
    maxima = _maxima(node)
    return [maxima, _positions(node, maxima)] if node.wants(1) else [maxima]


def _positions(node: Node, maxima: Value) -> Tensor:
    """Where each maximum first occurs, as an index into the flattened input."""
    x, windows = node.value(0), windows_of(node)
    sizes = x.shape[2:]
    offsets = [te.reduce_axis((0, each.kernel), f"k{at}") for at, each in enumerate(windows)]
    strides = [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]
    volume = math.prod(sizes)

    def first(n: Any, c: Any, *place: Any) -> Any:
        at = [w.position(p, k) for w, p, k in zip(windows, place, offsets, strict=True)]
        inside = te.all(*(te.all(p >= 0, p < size) for p, size in zip(at, sizes, strict=True)))
        is_peak = te.any(x(n, c, *at).equal(maxima(n, c, *place)), te.isnan(x(n, c, *at)))
        flat = sum(p * stride for p, stride in zip(at, strides, strict=True))
        found = te.if_then_else(inside, te.if_then_else(is_peak, flat, volume), volume)
        return te.min(found.astype("int64"), axis=offsets)

    within = te.compute(maxima.shape, first, "first")

    def index(n: Any, c: Any, *place: Any) -> Any:
        flat = within(n, c, *place)
        if node.attributes["storage_order"]:
            flat = sum(
                flat // strides[k] % sizes[k] * math.prod(sizes[:k]) for k in range(len(sizes))
            )
        return (n * x.shape[1] + c).astype("int64") * volume + flat

    return te.compute(maxima.shape, index, "indices")
