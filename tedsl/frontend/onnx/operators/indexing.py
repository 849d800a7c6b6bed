"""Gathers and scatters. An index that is out of range is a `BoundsError` when the model runs."""

from tedsl import ops
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import on_levels
from tedsl.frontend.onnx.operators.windows import windows_of
from tedsl.te import Tensor


@on_levels
def gather(node: Node, x: Tensor) -> Tensor:
    return ops.take(x, node.tensor(1), node.attributes["axis"])


@on_levels
def gather_elements(node: Node, x: Tensor) -> Tensor:
    return ops.take_along_axis(x, node.tensor(1), node.attributes["axis"])


@on_levels
def gather_nd(node: Node, x: Tensor) -> Tensor:
    return ops.gather_nd(x, node.tensor(1), node.attributes.get("batch_dims", 0))


def reverse_sequence(node: Node) -> Value:
    axes = node.attributes["time_axis"], node.attributes["batch_axis"]
    return ops.reverse_sequence(node.tensor(0), node.tensor(1), *axes)


def tensor_scatter(node: Node) -> Value:
    is_circular = node.choice("mode", ("linear", "circular")) == "circular"
    operands = node.tensor(0), node.tensor(1), node.optional_tensor(2)
    return ops.scatter_slices(*operands, node.attributes["axis"], is_circular)


def scatter_nd(node: Node) -> Value:
    data, indices, updates = node.tensors()
    return ops.scatter_nd(data, indices, updates, node.attributes.get("reduction", "none"))


def scatter_elements(node: Node) -> Value:
    (data, indices, updates), get = node.tensors(), node.attributes.get
    return ops.scatter(data, indices, updates, node.attributes["axis"], get("reduction", "none"))


def max_unpool(node: Node) -> Value:
    x = node.tensor(0)
    pairs = zip(windows_of(node), x.shape[2:], strict=True)
    sizes = [(size - 1) * w.stride + w.kernel - w.before - w.after for w, size in pairs]
    shape = node.sizes(2) or [*x.shape[:2], *sizes]
    if len(shape) != x.ndim:
        raise ModelError(f"its output_shape is {shape}, for {x.ndim} dimensions")
    return ops.max_unpool(x, node.tensor(1), shape)
