"""Pools, and the sliding windows that they share with convolutions."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tedsl import ops, te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Quantized, Value, as_tensor
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import on_levels
from tedsl.ops.declaring.requirements import decide, fixed
from tedsl.ops.declaring.sizes import Size, larger, simplified
from tedsl.ops.images.patches import maximum_positions, norms_in
from tedsl.ops.images.pooling import greatest_in, mean_in
from tedsl.ops.images.windows import Window, counts_of, with_constant_padding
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
    counts_of(windows, sizes)
    return windows


def average_pool(node: Node) -> Value:
    x, windows = node.value(0), fitted_windows(node)
    for each in windows:
        fixed(each.before + each.after, "its padding")
    if node.attributes.get("count_include_pad"):
        _refuse_if_ambiguous(windows, x.shape[2:])
    is_padded = any(each.before or each.after for each in windows)
    counts_padding = is_padded and bool(node.attributes.get("count_include_pad"))
    if isinstance(x, Quantized) and x.is_uniform and not (counts_padding and x.zero_point.any()):
        return x.with_levels(mean_in(x.levels, windows, counts_padding, "float32", "avg_pool"))
    return mean_in(node.tensor(0), windows, counts_padding, x.dtype, "avg_pool")


def global_average_pool(node: Node) -> Value:
    x = node.value(0)
    axes, sizes = range(2, x.ndim), x.shape[2:]
    if sizes and all(isinstance(each, int) and each > 0 for each in sizes):
        windows = [Window(each) for each in sizes]
        if isinstance(x, Quantized) and x.is_uniform:
            return x.with_levels(mean_in(x.levels, windows, False, "float32", "avg_pool"))
        return mean_in(node.tensor(0), windows, False, x.dtype, "avg_pool")
    return ops.mean(node.tensor(0), list(axes), keepdims=True)


@on_levels
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return ops.max(x, [*range(2, x.ndim)], keepdims=True)


def lp_pool(node: Node) -> Value:
    """LpPool, and GlobalLpPool, which has no kernel."""
    windows = fitted_windows(node) if "kernel_shape" in node.attributes else None
    return norms_in(node.tensor(0), windows, node.attributes["p"])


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
    return greatest_in(*with_constant_padding(x, fitted_windows(node), lowest), "max_pool")


def maximum_pool(node: Node) -> tuple[Value, ...]:
    maxima = _maxima(node)
    if not node.wants(1):
        return (maxima,)
    operands = node.tensor(0), fitted_windows(node), as_tensor(maxima)
    return maxima, maximum_positions(*operands, bool(node.attributes["storage_order"]))


def col2im(node: Node) -> Value:
    get = node.attributes.get
    options = get("strides") or 1, get("pads") or 0, get("dilations") or 1
    return ops.col2im(node.tensor(0), node.sizes(1) or [], node.integers(2), *options)
