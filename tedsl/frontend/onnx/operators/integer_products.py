"""Convolutions and matrix products of 8-bit integers, summed exactly in int32.

The int8 operators take one constant zero point, for the data. Any other is multiplied out:

    sum((x - a) * (w - b))  =  sum((x - a) * w) - b * sum(x - a)
    sum((x - a) * w)        =  sum(x * w) - a * sum(w)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.frontend.graph.values import Quantized, Value, as_tensor, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.axes import reduce_along
from tedsl.ops.declaring.broadcasting import broadcast_read, elementwise
from tedsl.ops.declaring.folding import contents
from tedsl.ops.declaring.requirements import decide, require
from tedsl.ops.declaring.tunable import tunable
from tedsl.ops.matmul import dense_around, matmul
from tedsl.te import Tensor

BYTES = ("uint8", "int8")
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Layer:
    """A convolution or a dense layer. The weight's first dimension is the result's `channel`.

    `multiply(data, weight, bias, zero_point)` is `sum((data - zero_point) * weight) + bias`.
    """

    multiply: Callable[[Tensor, Tensor, Tensor | None, int], Tensor]
    channel: int
    groups: int = 1


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None, zero_point: int) -> Tensor:
    return tunable(dense_around, x, weight, bias, zero_point=zero_point)


DENSE = Layer(_dense, -1)


def exact_sums(
    layer: Layer,
    x: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """`x_zero` is one number, and `weight_zero` one or one for each channel.

    If `x_zero` is not constant, the layer must not pad.
    """
    weight, rest = _centred(weight, weight_zero)
    known = contents(x_zero)
    zero_point = 0 if known is None else int(known.item())

    def against(filters: Tensor, added: Tensor | None) -> Tensor:
        sums = layer.multiply(x, filters, added, zero_point)
        if known is not None:
            return sums
        term = lambda *i: filters(*i).astype("int32")
        totals = reduce_along(te.sum, term, filters.shape, range(1, filters.ndim), "weight_sums")
        zero = broadcast_read(x_zero, [0] * x_zero.ndim)
        return te.compute(sums.shape, lambda *i: sums(*i) - zero * totals[i[layer.channel]], "sums")

    if rest is None:
        return against(weight, bias)
    totals = against(te.constant(np.ones((layer.groups, *weight.shape[1:]), "int8"), "ones"), None)
    sums, width = against(weight, bias), weight.shape[0] // layer.groups

    def element(*i: Any) -> Any:
        group = list(i)
        group[layer.channel] //= width
        return sums(*i) - broadcast_read(rest, [i[layer.channel]]) * totals(*group)

    return te.compute(sums.shape, element, "sums")


def _centred(weight: Tensor, zero: Tensor) -> tuple[Tensor, Tensor | None]:
    """Constant weights as int8, less as much of their zero point as fits, and the rest of it."""
    levels, origin = contents(weight), contents(zero)
    if levels is None or origin is None:
        return weight, None if origin is not None and not origin.any() else zero
    origin = origin.astype("int16")
    steps = levels - origin.reshape(-1, *[1] * (levels.ndim - 1))
    if -128 <= steps.min(initial=0) <= steps.max(initial=0) <= 127:
        return te.constant(steps.astype("int8"), "weight"), None
    middle = np.int16(128 if levels.dtype == "uint8" else 0)
    rest = te.constant((origin - middle).astype("int32").reshape(-1), "zero_point")
    return te.constant((levels - middle).astype("int8"), "weight"), rest


def is_bytes(x: Value) -> bool:
    """Whether a value is 8-bit integers on one grid."""
    return isinstance(x, Quantized) and x.is_uniform and x.levels.dtype in BYTES


def in_integers(
    layer: Layer, x: Value, weight: Value, axis: int, bias: Value | None
) -> Value | None:
    """A layer on quantised operands, if its sums surely fit int32. `axis` has the channels."""
    if not (isinstance(x, Quantized) and is_bytes(x) and isinstance(weight, Quantized)):
        return None
    grid = weight.scale, weight.zero_point
    levels = contents(weight.levels)
    if levels is None or levels.dtype not in BYTES or any(a.size != a.shape[axis] for a in grid):
        return None
    steps = np.moveaxis(np.abs(levels - weight.zero_point.astype("int16")), axis, 0)
    reach = 255 * steps.reshape(len(steps), -1).sum(1, "int64")
    scale = x.scale.reshape(1) * weight.scale.reshape(-1)
    if not levels.size or reach.max() > _INT32_MAX or scale.min() < np.finfo("float32").tiny:
        return None
    offset = _on_grid(bias, scale, _INT32_MAX - reach)
    zeros = (te.constant(each.zero_point.reshape(-1)) for each in (x, weight))
    filters = te.constant(np.moveaxis(levels, axis, 0))
    sums = exact_sums(layer, x.levels, next(zeros), filters, next(zeros), offset)
    shape = [1] * sums.ndim
    shape[layer.channel] = -1
    result = Quantized(sums, scale.reshape(shape), np.zeros([1] * sums.ndim, "int32"))
    if bias is None or offset is not None:
        return result
    is_conv = layer.channel == 1
    addend = reshaped(bias, [*bias.shape, *[1] * (sums.ndim - 2)]) if is_conv else bias
    return elementwise(lambda y, b: y + b, result, addend)


def _on_grid(bias: Value | None, scale: np.ndarray, room: np.ndarray) -> Tensor | None:
    """The integers of a bias that has the sums' own scale, if adding them cannot overflow."""
    if not isinstance(bias, Quantized) or bias.shape != room.shape or bias.zero_point.any():
        return None
    levels = contents(bias.levels)
    if levels is None or levels.dtype != "int32" or (np.abs(levels.astype("int64")) > room).any():
        return None
    return bias.levels if np.allclose(bias.scale, scale, rtol=1e-6, atol=0) else None


def batched_sums(a: Tensor, b: Tensor, a_zero: Value, b_zero: Value) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)`. The zero points broadcast to one for each row or column."""
    sums, depth = matmul(a, b), a.shape[-1]

    def total(x: Tensor, axis: int) -> Tensor:
        found = reduce_along(te.sum, lambda *i: x(*i).astype("int32"), x.shape, [axis], "totals")
        return as_tensor(reshaped(found, [*x.shape[:axis], 1, *x.shape[axis + 1 :]]))

    def corrected(value: Any, row: Any, column: Any, za: Any, zb: Any) -> Any:
        za, zb = za.astype("int32"), zb.astype("int32")
        return value - za * column - zb * row + za * zb * depth

    return elementwise(corrected, sums, total(a, a.ndim - 1), total(b, b.ndim - 2), a_zero, b_zero)


def batched_in_integers(a: Value, b: Value) -> Value | None:
    """The product of two quantised activations, as attention has."""
    if not (isinstance(a, Quantized) and isinstance(b, Quantized) and is_bytes(a) and is_bytes(b)):
        return None
    longest = _INT32_MAX // 255**2
    if decide(a.shape[-1], "le", longest) is False:
        return None
    require(a.shape[-1], "le", longest, "")
    zeros = (te.constant(each.zero_point.reshape(())) for each in (a, b))
    sums = batched_sums(a.levels, b.levels, *zeros)
    ones = [1] * sums.ndim
    return Quantized(
        sums, (a.scale.reshape(1) * b.scale.reshape(1)).reshape(ones), np.zeros(ones, "int32")
    )


def zero_point_of(node: Node, position: int) -> Tensor:
    return te.constant(np.int32(0)) if node.optional(position) is None else node.tensor(position)
