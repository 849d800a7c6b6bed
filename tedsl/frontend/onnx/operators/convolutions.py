"""Convolutions of floats, quantised values and integers."""

from collections.abc import Sequence

from tedsl.frontend.graph.values import Value, as_tensor
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.integer_products import (
    Layer,
    exact_sums,
    in_integers,
    zero_point_of,
)
from tedsl.frontend.onnx.operators.windows import fitted_windows, windows_of
from tedsl.ops.convolution.any_rank import convolved, kernel_of
from tedsl.ops.convolution.choose import conv2d, int8_conv2d
from tedsl.ops.convolution.transposed import cropped_transpose, full_size
from tedsl.ops.declaring.broadcasting import broadcast_read
from tedsl.ops.declaring.requirements import fixed
from tedsl.ops.declaring.sizes import Size, simplified
from tedsl.ops.images.windows import Window, explicitly_padded
from tedsl.te import Tensor


def conv(node: Node) -> Value:
    return convolution(node, node.value(0), node.value(1), node.optional(2))


def convolution(node: Node, x: Value, weight: Value, bias: Value | None) -> Value:
    """Convolves these operands as the node's attributes say."""
    groups = node.attributes["group"]
    windows = fitted_windows(node, kernel_of(x, weight, bias, groups))
    result = in_integers(_integer_layer(windows, groups), x, weight, 0, bias)
    if result is not None:
        return result
    offset = None if bias is None else as_tensor(bias)
    return convolved(windows, groups, conv2d, as_tensor(x), as_tensor(weight), offset)


def conv_integer(node: Node) -> Value:
    x, weight, zero = node.tensor(0), node.tensor(1), zero_point_of(node, 2)
    groups = node.attributes["group"]
    windows = fitted_windows(node, kernel_of(x, weight, None, groups))
    if node.optional(2) is not None and node.known(2) is None:
        x, windows = explicitly_padded(x, windows, broadcast_read(zero, [0] * zero.ndim))
    return exact_sums(_integer_layer(windows, groups), x, zero, weight, zero_point_of(node, 3))


def _integer_layer(windows: Sequence[Window], groups: int) -> Layer:
    def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, zero_point: int) -> Tensor:
        return convolved(windows, groups, int8_conv2d, x, weight, bias, zero_point=zero_point)

    return Layer(multiply, 1, groups)


def conv_transpose(node: Node) -> Value:
    x, weight = node.tensor(0), node.tensor(1)
    windows = windows_of(node, [fixed(each, "its kernel") for each in weight.shape[2:]])
    crops, groups = _crops(node, windows, x.shape[2:]), node.attributes["group"]
    return cropped_transpose(x, weight, node.optional_tensor(2), windows, groups, crops)


def _crops(node: Node, windows: Sequence[Window], sizes: Sequence[Size]) -> list[tuple[Size, Size]]:
    """For each axis, how many positions of the full result are dropped first, and how many kept."""
    get, rank = node.attributes.get, len(windows)
    auto, wanted = get("auto_pad", "NOTSET"), (get("output_shape") or [None] * rank)[-rank:]
    crops = []
    for w, size, extra, kept in zip(
        windows, sizes, get("output_padding") or [0] * rank, wanted, strict=True
    ):
        full = simplified(full_size(w, size) + extra)
        if kept is None and not auto.startswith("SAME"):
            before, kept = w.before, simplified(full - w.before - w.after)
        else:
            kept = simplified(size * w.stride) if kept is None else kept
            total = max(0, fixed(full - kept, "its padding"))
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
        crops.append((before, kept))
    return crops
