"""The operators that onnxruntime's quantisers write in the QOperator and dynamic forms.

Each is a float operator between DequantizeLinear and QuantizeLinear. Declared so, it stays in
integers just as the QDQ form does.
"""

from collections.abc import Mapping
from typing import Any

from tedsl import te
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.convolutions import convolution
from tedsl.frontend.onnx.operators.lifting import Declare, by_rows
from tedsl.frontend.onnx.operators.quantization import dequantize, dynamically_quantized, quantize
from tedsl.ops.declaring.broadcasting import broadcast_read, elementwise
from tedsl.ops.elementwise import from_level


def _operand(node: Node, first: int, axis: int = 1) -> Value:
    """The input at `first`, with the scale and the zero point that follow it."""
    x, scale, zero = node.value(first), node.value(first + 1), node.optional(first + 2)
    if scale.ndim > 1:
        origin = te.constant(0) if zero is None else zero
        return elementwise(lambda q, step, z: from_level(q, z) * step, x, scale, origin)
    return dequantize(x, scale, zero, axis)


def _result(node: Node, y: Value, first: int, like: int = 0) -> Value:
    """Quantised by the inputs from `first` on. With no zero point, it has input `like`'s type."""
    zero = node.optional(first + 1)
    dtype = node.output_types[0] or str((node.value(like) if zero is None else zero).dtype)
    return quantize(y, node.value(first), zero, 1, 0, dtype, "float32")


def _bias(node: Node, position: int) -> Value | None:
    """An int32 bias, whose scale is the product of the two operands'."""
    bias = node.optional(position)
    if bias is None:
        return None
    scale = elementwise(lambda a, b: a * b, node.value(1), node.value(4))
    return dequantize(bias, scale, None, -1)


def qlinear_conv(node: Node) -> Value:
    return _result(
        node, convolution(node, _operand(node, 0), _operand(node, 3, 0), _bias(node, 8)), 6
    )


def qlinear_mat_mul(node: Node) -> Value:
    return _result(node, node.apply("MatMul", _operand(node, 0, -2), _operand(node, 3, -1)), 6)


def qgemm(node: Node) -> Value:
    attributes, alpha = node.attributes, node.attributes.get("alpha", 1.0)
    weight = _operand(node, 3, 0 if attributes.get("transB") else 1)
    y = node.apply("Gemm", _operand(node, 0), weight, _bias(node, 6), **attributes, beta=alpha)
    return y if node.optional(7) is None else _result(node, y, 7)


def _binary(kind: str) -> Declare:
    return lambda node: _result(node, node.apply(kind, _operand(node, 0), _operand(node, 3)), 6)


def _unary(kind: str) -> Declare:
    def declare(node: Node) -> Value:
        attributes, x = dict(node.attributes), _operand(node, 0)
        if not attributes.pop("channels_last", 0):
            return _result(node, node.apply(kind, x, **attributes), 3)
        x = node.apply("Transpose", x, perm=[0, x.ndim - 1, *range(1, x.ndim - 1)])
        y = _result(node, node.apply(kind, x, **attributes), 3)
        return node.apply("Transpose", y, perm=[0, *range(2, x.ndim), 1])

    return declare


def qlinear_softmax(node: Node) -> Value:
    x, axis = _operand(node, 0), node.attributes.get("axis", -1)
    if node.attributes.get("opset", 13) >= 13:
        return _result(node, node.apply("Softmax", x, axis=axis), 3)
    rows = node.apply("Softmax", node.apply("Flatten", x, axis=axis))
    return _result(node, node.apply("Reshape", rows, node.apply("Shape", x)), 3)


def qlinear_concat(node: Node) -> Value:
    parts = (_result(node, _operand(node, at), 0, 2) for at in range(2, len(node.inputs), 3))
    return node.apply("Concat", *parts, **node.attributes)


def qlinear_where(node: Node) -> Value:
    return _result(
        node, node.apply("Where", node.value(0), _operand(node, 1), _operand(node, 4)), 7, 1
    )


def _scaled(sums: Value, a_scale: Value, b_scale: Value, bias: Value | None) -> Value:
    def element(*i: Any) -> Any:
        value = sums(*i) * (broadcast_read(a_scale, i) * broadcast_read(b_scale, i))
        return value if bias is None else value + broadcast_read(bias, i)

    return te.compute(sums.shape, element, "scaled")


@by_rows
def mat_mul_integer_to_float(node: Node) -> Value:
    sums = node.apply("MatMulInteger", *map(node.optional, (0, 1, 4, 5)))
    return _scaled(sums, node.value(2), node.value(3), node.optional(6))


@by_rows
def dynamic_quantize_mat_mul(node: Node) -> Value:
    levels, scale, zero = dynamically_quantized(node.value(0))
    sums = node.apply("MatMulInteger", levels, node.value(1), zero, node.optional(3))
    return _scaled(sums, scale, node.value(2), node.optional(4))


# By their names in the domain `com.microsoft`.
CONTRIBUTED: Mapping[str, Declare] = {
    "DynamicQuantizeMatMul": dynamic_quantize_mat_mul,
    "MatMulIntegerToFloat": mat_mul_integer_to_float,
    "QGemm": qgemm,
    "QLinearAdd": _binary("Add"),
    "QLinearAveragePool": _unary("AveragePool"),
    "QLinearConcat": qlinear_concat,
    "QLinearGlobalAveragePool": _unary("GlobalAveragePool"),
    "QLinearLeakyRelu": _unary("LeakyRelu"),
    "QLinearMul": _binary("Mul"),
    "QLinearSigmoid": _unary("Sigmoid"),
    "QLinearSoftmax": qlinear_softmax,
    "QLinearWhere": qlinear_where,
}
