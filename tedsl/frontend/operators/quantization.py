"""Quantising and dequantising, which store no floats where the grid is constant.

DequantizeLinear only labels its integers with their grid. Products, pools and moves then work on
the integers, arithmetic converts them as it reads, and the next QuantizeLinear fuses onto either.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.element_types import carrier, element_type, quantized
from tedsl.frontend.node import Node, contents
from tedsl.frontend.operators.products import convolution
from tedsl.frontend.values import Quantized, Value, as_tensor, broadcast_read, elementwise
from tedsl.ops.axes import checked_axis, replaced
from tedsl.ops.elementwise import from_level


def dequantize_linear(node: Node) -> Value:
    axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    operands = node.value(0), node.value(1), node.optional(2)
    return _dequantize(*operands, axis, block, carrier(node.output_type))


def quantize_linear(node: Node) -> Value:
    get = node.attributes.get
    code = get("precision")
    precision = carrier(element_type(code, "its precision")) if code else None
    operands = node.value(0), node.value(1), node.optional(2)
    grid = get("axis", 1), get("block_size", 0)
    return _quantize(*operands, *grid, node.output_type, precision, bool(get("saturate", True)))


def qlinear_conv(node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = map(node.value, range(8))
    bias = node.optional(8)
    if bias is not None:
        scales = [contents(as_tensor(each)) for each in (x_scale, w_scale)]
        if scales[0] is None or scales[1] is None:
            bias_scale = elementwise(lambda a, b: a * b, x_scale, w_scale)
        else:
            bias_scale = te.constant(scales[0] * scales[1])
        bias = _dequantize(bias, bias_scale, None, 0)
    data, weight = _dequantize(x, x_scale, x_zero, 1), _dequantize(w, w_scale, w_zero, 0)
    return _quantize(convolution(node, data, weight, bias), y_scale, y_zero, 1, 0, node.output_type)


def _dequantize(
    x: Value, scale: Value, zero: Value | None, axis: int, block: int = 0, dtype: str = "float32"
) -> Value:
    read_scale, read_zero = (_reader(each, x, axis, block) for each in (scale, zero))
    grid = None if block or dtype != "float32" else _constant_grid(x, scale, zero, axis)
    if grid is not None:
        return Quantized(as_tensor(x), *grid)
    element = lambda *i: (from_level(x(*i), read_zero(i)) * read_scale(i)).astype(dtype)
    return te.compute(x.shape, element, "dequantize")


def _quantize(
    x: Value,
    scale: Value,
    zero: Value | None,
    axis: int,
    block: int,
    dtype: str,
    precision: str | None = None,
    saturate: bool = True,
) -> Value:
    read_scale, read_zero = (_reader(each, x, axis, block) for each in (scale, zero))
    precision = precision or (scale.dtype if scale.dtype.is_float else "float32")
    steps = lambda i: x(*i).astype(precision) / read_scale(i).astype(precision)
    is_simple = isinstance(x, Quantized) and not block and precision == "float32"
    grid = _constant_grid(x, scale, zero, axis) if is_simple else None
    if isinstance(x, Quantized) and grid is not None:
        if x.levels.dtype == dtype and all(map(np.array_equal, grid, (x.scale, x.zero_point))):
            return x.levels
        if x.levels.dtype == "int32" and not x.zero_point.any():
            # A product's sums go to the next grid in one multiplication, as in QLinearConv.
            sums, ratio = x.levels, te.constant(x.scale / grid[0], "ratio")
            steps = lambda i: sums(*i).astype("float32") * broadcast_read(ratio, i)
    element = lambda *i: quantized(steps(i), read_zero(i), dtype, saturate)
    return te.compute(x.shape, element, "quantize")


def _reader(
    parameter: Value | None, x: Value, axis: int, block: int
) -> Callable[[Sequence[Any]], Any]:
    """A scale or a zero point, for all of `x`, each slice or each block, by the indices of `x`."""
    if parameter is None:
        return lambda _: 0
    if all(extent == 1 for extent in parameter.shape):
        return lambda _: broadcast_read(parameter, [0] * parameter.ndim)
    axis = checked_axis("quantisation", axis, x.ndim)
    shape = replaced(x.shape, axis, -(-x.shape[axis] // block)) if block else [x.shape[axis]]
    if list(parameter.shape) != shape:
        raise ModelError(f"a scale or zero point has the shape {parameter.shape}, not {shape}")
    return lambda i: (
        parameter(*replaced(i, axis, i[axis] // block)) if block else parameter(i[axis])
    )


def _constant_grid(
    x: Value, scale: Value, zero: Value | None, axis: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the zero point, shaped to broadcast, if they are as `Quantized` needs them."""
    step = contents(as_tensor(scale))
    origin = np.zeros((), "int32") if zero is None else contents(as_tensor(zero))
    if step is None or origin is None or origin.dtype.kind == "f" or not (step > 0).all():
        return None

    def shaped(array: np.ndarray) -> np.ndarray:
        ones = [1] * x.ndim
        if np.unique(array).size == 1:
            return array.flat[:1].reshape(ones)
        return array.reshape(replaced(ones, axis % x.ndim, -1))

    return shaped(step.astype("float32")), shaped(origin.astype("int32"))
