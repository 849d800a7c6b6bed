"""The fused and blockwise operators that onnxruntime's optimiser and 4-bit quantiser write."""

import operator
from typing import Any

import numpy as np

from tedsl import ops, te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Value, as_tensor, as_value
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import Declare
from tedsl.ops.blockwise import level
from tedsl.ops.declaring.axes import checked_axis, replaced
from tedsl.ops.declaring.broadcasting import elementwise
from tedsl.ops.declaring.operands import ceil_div
from tedsl.ops.declaring.requirements import require
from tedsl.ops.declaring.sizes import product
from tedsl.ops.moving.indexing import position
from tedsl.ops.moving.movement import reshaped
from tedsl.ops.normalization import standardized
from tedsl.te import Tensor


def typed_as(position: int, declare: Declare) -> Declare:
    """ONNX has no schema for it, so its results are said here to have the type of this input."""

    def declare_node(node: Node) -> Any:
        node.output_types = [node.input_types[position]] * len(node.proto.output)
        return declare(node)

    return declare_node


def _plus(x: Value, *others: Value | None) -> Tensor:
    for each in (x for x in others if x is not None):
        x = elementwise(operator.add, x, each)
    return as_tensor(x)


def _regrouped(x: Tensor, shape: tuple[Any, ...], what: str) -> Tensor:
    require(product(x.shape), "eq", product(shape), f"its {what} need the shape {list(shape)}")
    return reshaped(x, shape)


def _unpacked(packed: Tensor, length: int, bits: int) -> Tensor:
    """The first levels of each row of bytes."""
    per_byte = 8 // bits
    element = lambda *i: level(packed(*i[:-1], i[-1] // per_byte), i[-1] % per_byte, bits).astype(
        "uint8"
    )
    return te.compute((*packed.shape[:-1], length), element, "unpacked")


def _bits(node: Node) -> int:
    if (bits := node.attributes.get("bits", 4)) not in (2, 4, 8):
        raise ModelError(f"its levels have {bits} bits", "quantise the model to 2, 4 or 8")
    return int(bits)


def mat_mul_n_bits(node: Node) -> Value:
    """Only `accuracy_level` 4 lets the activations be rounded to 8 bits."""
    depth, width, block = (node.attributes[name] for name in ("K", "N", "block_size"))
    bits, count, x = _bits(node), ceil_div(depth, block), node.tensor(0)
    order = None if node.optional(4) is None else node.array(4)
    if order is not None and not np.array_equal(order, np.arange(order.size) // block):
        raise ModelError("its rows are reordered by g_idx", "quantise the model without act_order")
    require(x.shape[-1], "eq", depth, f"its input needs {depth} columns")
    levels = _regrouped(node.tensor(1), (width, count, block * bits // 8), "weights")
    scales, zero = _regrouped(node.tensor(2), (width, count), "scales"), node.optional_tensor(3)
    if zero is not None and zero.dtype == "uint8":
        zero = _unpacked(
            _regrouped(zero, (width, ceil_div(count * bits, 8)), "zero points"), count, bits
        )
    elif zero is not None:
        zero = _regrouped(zero, (width, count), "zero points")
    is_rounded = node.attributes.get("accuracy_level") == 4
    return _plus(ops.blockwise_dense(x, levels, scales, zero, bits, is_rounded), node.optional(5))


def gather_block_quantized(node: Node) -> Value:
    data, indices, scales, zero = *map(node.tensor, range(3)), node.optional_tensor(3)
    get, name = node.attributes.get, node.proto.op_type
    axis = checked_axis(name, get("gather_axis", 0), data.ndim)
    along, block = checked_axis(name, get("quantize_axis", 1), data.ndim), get("block_size", 128)
    # Only bytes are packed by hand, and only they are centred by default.
    is_packed = node.input_types[0] == "uint8"
    bits = _bits(node) if is_packed else 8
    per_byte, middle = 8 // bits, is_packed << bits - 1
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    at = lambda x, i: level(x(*i[:-1], i[-1] // per_byte), i[-1] % per_byte, bits).astype("int32")

    def element(*i: Any) -> Any:
        own = i[axis : axis + indices.ndim]
        place = [*i[:axis], position(indices, own, shape[axis]), *i[axis + indices.ndim :]]
        group = replaced(place, along, place[along] // block)
        return (at(data, place) - (middle if zero is None else at(zero, group))) * scales(*group)

    return te.compute(replaced(shape, axis, *indices.shape), element, "gathered")


def simplified_layer_normalization(node: Node) -> Value:
    x, axis = node.tensor(0), node.attributes.get("axis", -1)
    axes = [*range(checked_axis(node.proto.op_type, axis, x.ndim), x.ndim)]
    return ops.rms_norm(x, node.tensor(1), axes, node.attributes.get("epsilon", 1e-5))


def skip_normalization(node: Node) -> tuple[Value | None, ...]:
    """Gives the norm, the mean, one over the deviation, and the sum that is normalised."""
    is_simplified, epsilon = (
        "Simplified" in node.proto.op_type,
        node.attributes.get("epsilon", 1e-12),
    )
    total = _plus(node.value(0), node.value(1), node.optional(3 if is_simplified else 4))
    if not is_simplified:
        parameters = node.tensor(2), node.optional_tensor(3)
        return *standardized(total, *parameters, [total.ndim - 1], epsilon), total
    if node.wants(1) or node.wants(2):
        raise ModelError("its statistics are read, as in training", "export it for inference")
    return ops.rms_norm(total, node.tensor(2), -1, epsilon), None, None, total


def embed_layer_normalization(node: Node) -> tuple[Value, ...]:
    ids, words, places = node.tensor(0), node.tensor(2), node.tensor(3)
    given, mask = node.optional_tensor(8), node.optional_tensor(7)
    counted = lambda: te.compute(
        (ids.shape[1], places.shape[1]), lambda s, d: places[s, d], "places"
    )
    kinds = None if node.optional(1) is None else ops.take(node.tensor(4), node.tensor(1), 0)
    total = _plus(
        ops.take(words, ids, 0), counted() if given is None else ops.take(places, given, 0), kinds
    )
    norm = ops.layer_norm(
        total, node.tensor(5), node.tensor(6), -1, node.attributes.get("epsilon", 1e-12)
    )
    node.output_types[1:2] = ["int32"]
    lengths = ops.sum(ids * 0 if mask is None else mask.equal(1), 1, dtype="int32")
    return norm, lengths, total


def fused_mat_mul(node: Node) -> Value:
    operands = []
    for x, side in zip(node.values(), "AB", strict=True):
        order = [*range(x.ndim)]
        if node.attributes.get(f"transBatch{side}") and x.ndim > 2:
            order = [*order[1:-1], 0, order[-1]]
        if node.attributes.get(f"trans{side}") and x.ndim > 1:
            order[-2:] = order[-1], order[-2]
        operands.append(x if order == sorted(order) else node.apply("Transpose", x, perm=order))
    result = as_tensor(as_value(node.apply("MatMul", *operands)))
    return result * node.attributes.get("alpha", 1.0)


def _gelu(approximation: str) -> Declare:
    return lambda node: ops.gelu(_plus(node.value(0), node.optional(1)), approximation)


def quick_gelu(node: Node) -> Value:
    return elementwise(
        lambda x: x * te.sigmoid(node.attributes.get("alpha", 1.702) * x), node.value(0)
    )


CONTRIBUTED = {
    "BiasGelu": typed_as(0, _gelu("none")),
    "EmbedLayerNormalization": typed_as(2, embed_layer_normalization),
    "FastGelu": typed_as(0, _gelu("tanh")),
    "FusedMatMul": typed_as(0, fused_mat_mul),
    "GatherBlockQuantized": typed_as(2, gather_block_quantized),
    "Gelu": typed_as(0, _gelu("none")),
    "MatMulNBits": typed_as(0, mat_mul_n_bits),
    "QuickGelu": typed_as(0, quick_gelu),
    "SkipLayerNormalization": typed_as(0, skip_normalization),
    "SkipSimplifiedLayerNormalization": typed_as(0, skip_normalization),
}
