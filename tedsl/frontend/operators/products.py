"""Convolutions and matrix products, of floats or, where both sides are quantised, of integers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.node import Node, contents
from tedsl.frontend.operators.windows import windows_of
from tedsl.frontend.values import Quantized, Value, as_tensor, cast, elementwise, widened_tensor
from tedsl.ops.conv.choose import conv2d
from tedsl.ops.conv.problem import checked_convolution
from tedsl.ops.int8.conv import int8_conv2d
from tedsl.ops.int8.dense import int8_dense
from tedsl.ops.matmul import dense, matmul
from tedsl.ops.movement import reshape, transpose
from tedsl.ops.pooling import Window
from tedsl.records.knobs import knobs_for
from tedsl.target.target import as_target
from tedsl.te import Tensor


def conv(node: Node) -> Value:
    return convolution(node, node.value(0), node.value(1), node.optional(2))


def convolution(node: Node, x: Value, weight: Value, bias: Value | None) -> Value:
    """Convolves these operands as the node's attributes say."""
    windows = windows_of(node, weight.shape[2:])

    def on_integers(data: Tensor, levels: Tensor, offset: Tensor | None, zero_point: int) -> Tensor:
        return _planar(node, windows, _int8_conv2d, data, levels, offset, zero_point=zero_point)

    if len(windows) <= 2 and (result := _in_integers(on_integers, x, weight, 0, bias)) is not None:
        return result
    offset = None if bias is None else widened_tensor(bias)
    operands = widened_tensor(x), widened_tensor(weight), offset
    if len(windows) > 2:
        return cast(_volumetric(windows, node.attributes["group"], *operands), x.dtype)
    return cast(_planar(node, windows, conv2d, *operands), x.dtype)


def _planar(
    node: Node,
    windows: Sequence[Window],
    operator: Callable[..., Tensor],
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    """A convolution in two dimensions, or in one, as that of an image one row high."""
    if len(windows) == 1:
        data, weight = (reshape(x, (*x.shape[:2], 1, x.shape[2])) for x in (data, weight))
        row = _planar(node, [Window(1), *windows], operator, data, weight, bias, **options)
        return reshape(row, (*row.shape[:2], row.shape[3]))
    return node.tunable(
        operator,
        data,
        weight,
        bias,
        stride=[each.stride for each in windows],
        padding=[*(each.before for each in windows), *(each.after for each in windows)],
        dilation=[each.dilation for each in windows],
        groups=node.attributes["group"],
        **options,
    )


def _int8_conv2d(
    data: Tensor, weight: Tensor, bias: Tensor | None, zero_point: int, **options: Any
) -> Tensor:
    problem = checked_convolution(data, weight, bias, target=as_target(), **options)
    return int8_conv2d(problem, knobs_for(problem.workload, problem.target), zero_point)


def _int8_dense(x: Tensor, weight: Tensor, bias: Tensor | None, zero_point: int) -> Tensor:
    return int8_dense(x, weight, bias, as_target(), zero_point)


def _volumetric(
    windows: Sequence[Window], groups: int, data: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """A convolution in three dimensions or more, as it is defined."""
    (filters, depth), sizes = weight.shape[:2], data.shape[2:]
    if data.shape[1] != depth * groups or filters % groups:
        raise ModelError(f"the data {data.shape} does not fit the weight {weight.shape}")
    channel = te.reduce_axis((0, depth), "ci")
    offsets = [te.reduce_axis((0, each.kernel), f"k{at}") for at, each in enumerate(windows)]

    def element(n: Any, c: Any, *place: Any) -> Any:
        at = [w.position(p, k) for w, p, k in zip(windows, place, offsets, strict=True)]
        inside = te.all(*(te.all(p >= 0, p < size) for p, size in zip(at, sizes, strict=True)))
        value = data(n, c // (filters // groups) * depth + channel, *at)
        term = te.if_then_else(inside, value, 0) * weight(c, channel, *offsets)
        return te.sum(term, axis=[channel, *offsets], init=None if bias is None else bias[c])

    counts = (window.count(size) for window, size in zip(windows, sizes, strict=True))
    return te.compute((data.shape[0], filters, *counts), element, "conv")


def _in_integers(
    product: Callable[[Tensor, Tensor, Tensor | None, int], Tensor],
    x: Value,
    weight: Value,
    axis: int,
    bias: Value | None,
) -> Value | None:
    """The product as exact int32 sums, if the operands allow it. Its channels are dimension 1.

    They are the weight's dimension `axis`, which `product` receives as the first.
    """
    if not (isinstance(x, Quantized) and isinstance(weight, Quantized)):
        return None
    channels = weight.shape[axis]
    is_per_channel = weight.scale.size == weight.scale.shape[axis]
    if not (x.is_uniform and is_per_channel and x.levels.dtype in ("uint8", "int8")):
        return None
    levels = contents(weight.levels)
    if levels is None or levels.dtype.kind == "f":
        return None
    steps = np.moveaxis(levels.astype("int32") - weight.zero_point, axis, 0)
    if not -128 <= steps.min(initial=0) <= steps.max(initial=0) <= 127:
        return None
    scale = x.scale.reshape(1) * weight.scale.reshape(-1)
    is_on_grid = (
        isinstance(bias, Quantized)
        and (bias.levels.dtype, bias.shape) == ("int32", (channels,))
        and not bias.zero_point.any()
        and np.allclose(bias.scale, scale, rtol=1e-6, atol=0)
    )
    offset = bias.levels if is_on_grid and isinstance(bias, Quantized) else None
    packed = te.constant(steps.astype("int8"), "weight")
    sums = product(x.levels, packed, offset, int(x.zero_point.item()))
    trailing = [1] * (sums.ndim - 2)
    result = Quantized(sums, scale.reshape(1, -1, *trailing), np.zeros([1] * sums.ndim, "int32"))
    if bias is None or is_on_grid:
        return result
    addend = reshape(as_tensor(bias), (-1, *trailing)) if trailing else bias
    return elementwise(lambda y, b: y + b, result, addend)


def _linear(node: Node, x: Value, weight: Value, axis: int, bias: Value | None) -> Value:
    """Multiplies the last dimension of `x` by a matrix whose outputs lie along `axis`."""
    if x.shape[-1] != weight.shape[1 - axis]:
        raise ModelError(f"the shapes {x.shape} and {weight.shape} do not fit")
    if x.ndim != 2:
        rows = _linear(
            node, _reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])), weight, axis, None
        )
        result = _reshaped(rows, (*x.shape[:-1], weight.shape[axis]))
    else:

        def on_integers(data: Tensor, levels: Tensor, offset: Tensor | None, zero: int) -> Tensor:
            return node.tunable(_int8_dense, data, levels, offset, zero_point=zero)

        if (exact := _in_integers(on_integers, x, weight, axis, bias)) is not None:
            return exact
        result = node.tunable(matmul if axis else dense, widened_tensor(x), widened_tensor(weight))
    return result if bias is None else elementwise(lambda y, b: y + b, result, bias)


def _reshaped(x: Value, shape: Sequence[int]) -> Value:
    if isinstance(x, Quantized) and x.is_uniform:
        return x.with_levels(reshape(x.levels, shape))
    return reshape(as_tensor(x), shape)


def gemm(node: Node) -> Value:
    x, weight, alpha, beta = *node.values()[:2], node.attributes["alpha"], node.attributes["beta"]
    addend, axis = node.optional(2) if beta else None, 0 if node.attributes["transB"] else 1
    if node.attributes["transA"] and x.ndim > 1:
        x = transpose(as_tensor(x), [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
    if alpha == 1 and (addend is None or beta == 1):
        return _as_type(_linear(node, x, weight, axis, addend), x.dtype)
    product = _linear(node, x, weight, axis, None)
    if addend is None:
        return elementwise(lambda y: (alpha * y).astype(x.dtype), product)
    return elementwise(lambda y, c: (alpha * y + beta * c).astype(x.dtype), product, addend)


def mat_mul(node: Node) -> Value:
    a, b = node.values()
    if b.ndim == 2 and (a.ndim <= 2 or isinstance(a, Quantized)):
        return _as_type(_linear(node, a, b, 1, None), a.dtype)
    # A vector is a matrix of one row on the left and of one column on the right.
    left = widened_tensor(a) if a.ndim > 1 else reshape(widened_tensor(a), (1, *a.shape))
    right = widened_tensor(b) if b.ndim > 1 else reshape(widened_tensor(b), (*b.shape, 1))
    product = cast(node.tunable(matmul, left, right), a.dtype)
    shape = (*product.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:])
    return product if len(shape) == product.ndim else reshape(product, shape)


def _as_type(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else cast(value, dtype)
