"""Quantising and dequantising, which store no floats where the grid is constant.

DequantizeLinear only labels its integers with their grid. Products, pools and moves then work on
the integers, arithmetic converts them as it reads, and the next QuantizeLinear fuses onto either.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.frontend.graph.values import Quantized, Value, as_tensor
from tedsl.frontend.onnx.element_types import carrier, element_type, quantized, stored
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import pointwise
from tedsl.ops.declaring.axes import checked_axis, reduce_along, replaced
from tedsl.ops.declaring.broadcasting import broadcast_read
from tedsl.ops.declaring.folding import contents
from tedsl.ops.declaring.requirements import require_shape
from tedsl.ops.declaring.sizes import quotient, same
from tedsl.ops.elementwise import from_level, to_level


@pointwise
def dequantize_linear(node: Node) -> Value:
    axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    operands = node.value(0), node.value(1), node.optional(2)
    return dequantize(*operands, axis, block, carrier(node.output_types[0] or node.value(1).dtype))


@pointwise
def quantize_linear(node: Node) -> Value:
    get = node.attributes.get
    code = get("precision")
    precision = stored(element_type(code, "its precision")) if code else None
    operands = node.value(0), node.value(1), node.optional(2)
    grid = get("axis", 1), get("block_size", 0)
    # onnxruntime's own QuantizeLinear has no schema here to give its type.
    dtype = node.output_types[0] or [*node.input_types, None][2] or "uint8"
    node.output_types[0] = dtype
    return quantize(*operands, *grid, dtype, precision, bool(get("saturate", True)))


@pointwise
def dynamic_quantize_linear(node: Node) -> tuple[Value, ...]:
    return dynamically_quantized(node.value(0))


def dynamically_quantized(x: Value) -> tuple[Value, Value, Value]:
    """Levels, a scale and a zero point that cover the range of the data, widened to hold zero."""

    def extreme(reducer: Callable[..., Any]) -> Any:
        # Rows first, which can be done as they are made, and on all threads.
        rows = reduce_along(reducer, x, x.shape, [*range(x.ndim)][-1:], "row_extremes")
        return reducer(reduce_along(reducer, rows, rows.shape, range(rows.ndim), "extreme")(), 0)

    low, high = extreme(te.min), extreme(te.max)
    scale = te.compute((), lambda: te.if_then_else(high.equal(low), 1, (high - low) / 255), "scale")
    zero = te.compute((), lambda: to_level(-low / scale(), 0, "uint8"), "zero_point")
    element = lambda *i: to_level(x(*i) / scale(), zero(), "uint8")
    return te.compute(x.shape, element, "quantize"), scale, zero


def dequantize(
    x: Value, scale: Value, zero: Value | None, axis: int, block: int = 0, dtype: str = "float32"
) -> Value:
    read_scale, read_zero = (_reader(each, x, axis, block) for each in (scale, zero))
    grid = None if block or dtype != "float32" else _constant_grid(x, scale, zero, axis)
    if grid is not None:
        return Quantized(as_tensor(x), *grid)
    element = lambda *i: (from_level(x(*i), read_zero(i)) * read_scale(i)).astype(dtype)
    return te.compute(x.shape, element, "dequantize")


def quantize(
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
    if all(same(extent, 1) for extent in parameter.shape):
        return lambda _: broadcast_read(parameter, [0] * parameter.ndim)
    axis = checked_axis("quantisation", axis, x.ndim)
    size = x.shape[axis]
    shape = replaced(x.shape, axis, quotient(size + (block - 1), block)) if block else [size]
    require_shape(parameter.shape, shape, "a scale or zero point")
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
    if (x.dtype.is_float and x.dtype.bits != 32) or not np.isfinite(step).all():
        return None

    def shaped(array: np.ndarray) -> np.ndarray:
        ones = [1] * x.ndim
        if np.unique(array).size == 1:
            return array.flat[:1].reshape(ones)
        return array.reshape(replaced(ones, axis % x.ndim, -1))

    return shaped(step.astype("float32")), shaped(origin.astype("int32"))
