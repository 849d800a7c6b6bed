"""Reductions, softmax and the norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.node import Node
from tedsl.frontend.operators.products import convolution
from tedsl.frontend.values import Quantized, Value, cast, elementwise, widened_tensor
from tedsl.ops.axes import checked_axes, checked_axis, reduce_along, widened, without
from tedsl.ops.normalization import batch_norm, layer_norm, moments
from tedsl.ops.pooling import Window, avg_pool
from tedsl.te import Tensor


def reduction(reducer: Callable[..., Any], is_mean: bool = False) -> Callable[[Node], Value]:
    def declare(node: Node) -> Value:
        x, given = node.value(0), node.integers(1, "axes")
        if not given and (node.attributes.get("noop_with_empty_axes") or x.ndim == 0):
            return x
        axes = sorted(checked_axes(node.proto.op_type, given or [*range(x.ndim)], x.ndim))
        keeps, count = node.attributes["keepdims"], math.prod(x.shape[at] for at in axes)
        if is_mean and keeps and count and (x.ndim, axes) == (4, [2, 3]) and x.dtype.is_float:
            # PyTorch writes a global pool so. As a pool, it can read blocked channels.
            return avg_pool(node.tensor(0), [*map(Window, x.shape[2:])], False, x.dtype, "mean")
        total = reduce_along(reducer, lambda *i: widened(x(*i)), x.shape, axes, "total")
        finish = lambda value: (te.div(value, count) if is_mean else value).astype(x.dtype)
        return _kept(total, x.shape, axes, finish) if keeps else elementwise(finish, total)

    return declare


def _kept(
    reduced: Tensor, shape: Sequence[int], axes: Sequence[int], finish: Callable[[Any], Any]
) -> Tensor:
    """A reduction's result, with a dimension of one in the place of each axis."""
    sizes = [1 if at in axes else size for at, size in enumerate(shape)]
    return te.compute(sizes, lambda *i: finish(reduced(*without(i, axes))))


def softmax_of(operator: Callable[..., Tensor]) -> Callable[[Node], Value]:
    def declare(node: Node) -> Value:
        x = node.tensor(0)
        axis = checked_axis(node.proto.op_type, node.attributes["axis"], x.ndim)
        return operator(x, axis if node.opset >= 13 else [*range(axis, x.ndim)])

    return declare


def layer_normalization(node: Node) -> list[Value]:
    x, epsilon = node.tensor(0), node.attributes["epsilon"]
    axes = [*range(checked_axis("LayerNormalization", node.attributes["axis"], x.ndim), x.ndim)]
    affine = lambda y, scale, bias=0: (y * scale + bias).astype(x.dtype)
    parameters = [each for each in node.inputs[1:] if each is not None]
    result = elementwise(
        affine, layer_norm(widened_tensor(x), None, None, axes, epsilon), *parameters
    )
    _, mean, _, scale = moments(x, axes, epsilon)
    stashed = lambda value: value.astype("float32")
    return [result, *(_kept(each, x.shape, axes, stashed) for each in (mean, scale))]


def batch_normalization(node: Node) -> list[Value]:
    x, gamma, beta, mean, variance = map(node.tensor, range(5))
    epsilon = node.attributes["epsilon"]
    if node.attributes.get("training_mode"):
        return _training_norm(node, x, gamma, beta, mean, variance)
    if any(node.proto.output[1:]):
        raise ModelError("it is in an old opset's training mode", "export it with model.eval()")
    if gamma.ndim > 1 or x.ndim == 1:
        # Opset 7's `spatial=0` has statistics for each position, and a vector has one channel.
        element = lambda x, g, b, m, v: ((x - m) / te.sqrt(v + epsilon) * g + b).astype(x.dtype)
        return [elementwise(element, *node.values())]
    folded = _folded_into_convolution(node)
    return [batch_norm(x, gamma, beta, mean, variance, 1, epsilon) if folded is None else folded]


def _folded_into_convolution(node: Node) -> Value | None:
    """The convolution before this norm, declared again with the norm in its weights and bias."""
    conv = node.source
    if conv is None or conv.proto.op_type != "Conv" or isinstance(conv.value(1), Quantized):
        return None
    filters = conv.value(1).shape[0]
    given = [conv.known(1), np.zeros(filters) if conv.optional(2) is None else conv.known(2)]
    arrays = [each for each in (*given, *map(node.known, range(1, 5))) if each is not None]
    if len(arrays) < 6 or any(each.shape != (filters,) for each in arrays[1:]):
        return None
    weight, bias, gamma, beta, mean, variance = arrays
    scale = gamma / np.sqrt(variance.astype("float64") + node.attributes["epsilon"])
    dtype = np.promote_types(weight.dtype, "float32")
    scaled = weight * scale.astype(dtype).reshape(-1, *[1] * (weight.ndim - 1))
    shifted = ((bias.astype("float64") - mean) * scale + beta).astype(dtype)
    node.layer = conv.layer
    return convolution(conv, conv.value(0), te.constant(scaled), te.constant(shifted))


def _training_norm(
    node: Node, x: Tensor, gamma: Tensor, beta: Tensor, *running: Tensor
) -> list[Value]:
    """Uses the batch's own statistics, and moves the running ones towards them."""
    axes, epsilon = without(range(x.ndim), [1]), node.attributes["epsilon"]
    _, mean, squares, _ = moments(x, axes, epsilon)
    variance = elementwise(lambda total: total / math.prod(without(x.shape, [1])), squares)
    momentum = node.attributes["momentum"]
    blend = lambda old, new: old * momentum + new * (1 - momentum)
    pairs = zip(running, (mean, variance), strict=True)
    updated = [cast(elementwise(blend, old, new), old.dtype) for old, new in pairs]
    return [batch_norm(x, gamma, beta, mean, variance, 1, epsilon), *updated]
