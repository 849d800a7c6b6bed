"""Softmax and the norms. Statistics are float32, or float64 if the data or `stash_type` is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.requirements import fixed, require, require_shape
from tedsl.frontend.graph.values import (
    Operand,
    Quantized,
    Reshaped,
    Value,
    as_tensor,
    broadcast_read,
    cast,
    conformed,
    elementwise,
    reshaped,
    rounded,
    widened_tensor,
)
from tedsl.frontend.onnx.element_types import carrier
from tedsl.frontend.onnx.functions import kind_of
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.convolutions import convolution
from tedsl.frontend.onnx.operators.lifting import Declare, lazily_reshaped
from tedsl.frontend.onnx.operators.reductions import extreme_position, reduced
from tedsl.ops.axes import checked_axis, reduce_along, replaced, widened, without
from tedsl.ops.normalization import batch_norm, moments
from tedsl.ops.sizes import product, same, same_shape
from tedsl.te import Tensor


def _softmax_axes(node: Node) -> list[int]:
    rank = node.value(0).ndim
    axis = checked_axis(node.proto.op_type, node.attributes["axis"], rank)
    return [axis] if node.opset >= 13 else [*range(axis, rank)]


def softmax_of(operator: Callable[..., Tensor]) -> Declare:
    """A long row's weights are subnormal in float16, so a product takes them unrounded."""

    def declare(node: Node) -> Value:
        x = node.value(0)
        return rounded(operator(widened_tensor(x), _softmax_axes(node)), x.dtype)

    return declare


def hardmax(node: Node) -> Value:
    x, axes = node.value(0), _softmax_axes(node)
    found = extreme_position(x, axes, te.max, is_last=False)
    flat = lambda i: sum(i[at] * product(x.shape[k] for k in axes if k > at) for at in axes)
    element = lambda *i: found(*without(i, axes)).equal(flat(i)).astype(x.dtype)
    return te.compute(x.shape, element, "hardmax")


def _stashed(node: Node, x: Value) -> Tensor:
    is_double = node.attributes.get("stash_type") == onnx.TensorProto.DOUBLE
    return cast(x, "float64") if is_double else widened_tensor(x)


def _trailing_axes(node: Node) -> list[int]:
    """The axes from `axis` on. The scale and the bias must broadcast to the data."""
    x = node.value(0)
    for each in filter(None, map(node.optional, (1, 2))):
        sizes = x.shape[max(0, x.ndim - each.ndim) :]
        wanted = [1 if same(a, 1) else b for a, b in zip(each.shape, sizes, strict=False)]
        require_shape(each.shape, wanted, "its scale or bias")
    return [*range(checked_axis(node.proto.op_type, node.attributes["axis"], x.ndim), x.ndim)]


def layer_normalization(node: Node) -> tuple[Value, ...]:
    x, axes, bias = _stashed(node, node.value(0)), _trailing_axes(node), node.optional(2)
    mean, _, scale = moments(x, axes, node.attributes["epsilon"])

    def element(*i: Any) -> Any:
        row = without(i, axes)
        value = (x(*i) - mean(*row)) * scale(*row) * broadcast_read(node.value(1), i)
        return (value if bias is None else value + broadcast_read(bias, i)).astype(
            node.value(0).dtype
        )

    def statistic(tensor: Tensor, position: int) -> Tensor:
        dtype = carrier(node.output_types[position] or "float32")
        return reduced(x.shape, axes, True, lambda *i: tensor(*i).astype(dtype))

    extras = map(statistic, (mean, scale), range(1, len(node.output_types)))
    return te.compute(x.shape, element, "layer_norm"), *extras


def rms_normalization(node: Node) -> Value:
    x, axes, weight = _stashed(node, node.value(0)), _trailing_axes(node), node.value(1)
    count, epsilon = product(x.shape[at] for at in axes), node.attributes["epsilon"]
    squares = reduce_along(te.sum, lambda *i: x(*i) * x(*i), x.shape, axes, "squares")
    scale = te.compute(squares.shape, lambda *i: te.rsqrt(squares(*i) / count + epsilon), "scale")
    element = lambda *i: x(*i) * scale(*without(i, axes)) * broadcast_read(weight, i)
    return te.compute(x.shape, lambda *i: element(*i).astype(carrier(node.output_type)), "rms_norm")


def _in_groups(node: Node, x: Value, groups: int) -> Tensor:
    """Normalises groups of channels. The scale and the bias are for each channel, or each group."""
    channels, gamma, beta = fixed(x.shape[1], "the number of channels"), *node.values()[1:]
    require(channels % groups, "eq", 0, f"{groups} groups do not divide {channels} channels")
    width = channels // groups
    step = 1 if same_shape(gamma.shape, [channels]) else width
    for each in (gamma, beta):
        require_shape(each.shape, [channels // step], "its scale or bias")
    wide = _stashed(node, x)
    grouped = as_tensor(reshaped(wide, replaced(x.shape, 1, groups, width))) if width > 1 else wide
    mean, _, scale = moments(grouped, [*range(2, grouped.ndim)], node.attributes["epsilon"])

    def element(n: Any, c: Any, *place: Any) -> Any:
        value = (wide(n, c, *place) - mean[n, c // width]) * scale[n, c // width]
        return (value * gamma(c // step) + beta(c // step)).astype(x.dtype)

    return te.compute(x.shape, element, "group_norm")


def group_normalization(node: Node) -> Value:
    return _in_groups(node, node.value(0), node.attributes["num_groups"])


def instance_normalization(node: Node) -> Operand:
    lazy, groups = node.inputs[0], fixed(node.value(1).shape[0], "the number of channels")
    require(node.shape(0)[1], "eq", groups, "its scale must have one value for each channel")
    if isinstance(lazy, Reshaped) and same(lazy.source.shape[0], lazy.shape[0]):
        # PyTorch writes a group norm as an instance norm of `[batch, groups, -1]`.
        channels = lazy.source.shape[1]
        if isinstance(channels, int) and channels % groups == 0:
            return lazily_reshaped(_in_groups(node, lazy.source, groups), lazy.shape)
    x = conformed(node.tensor(0), replaced(node.shape(0), 1, groups), "its input")
    return _in_groups(node, x, groups)


def mean_variance_normalization(node: Node) -> Value:
    x = node.tensor(0)
    given: Sequence[int] = node.attributes["axes"] or range(x.ndim)
    axes = sorted({checked_axis("MeanVarianceNormalization", each, x.ndim) for each in given})
    mean, squares, _ = moments(x, axes, 0)
    count, epsilon = product(x.shape[at] for at in axes), node.attributes.get("epsilon", 1e-9)

    def element(*i: Any) -> Any:
        row = without(i, axes)
        return ((x(*i) - mean(*row)) / (te.sqrt(squares(*row) / count) + epsilon)).astype(x.dtype)

    return te.compute(x.shape, element, "normalized")


def lp_normalization(node: Node) -> Value:
    x, order = node.value(0), node.attributes["p"]
    axis = checked_axis("LpNormalization", node.attributes["axis"], x.ndim)
    if order not in (1, 2):
        raise ModelError(f"p is {order}", "it must be 1 or 2")
    # float64 holds the square of any float32.
    size = lambda *i: te.abs(x(*i).astype("float64"))
    term = size if order == 1 else lambda *i: size(*i) * size(*i)
    total = reduce_along(te.sum, term, x.shape, [axis], "total")
    norm = te.compute(
        total.shape, lambda *i: total(*i) if order == 1 else te.sqrt(total(*i)), "norm"
    )

    def element(*i: Any) -> Any:
        divisor = norm(*without(i, [axis]))
        return te.if_then_else(divisor.equal(0), 0, x(*i) / divisor).astype(x.dtype)

    return te.compute(x.shape, element, "normalized")


def local_response_normalization(node: Node) -> Value:
    size, alpha, beta, bias = (node.attributes[name] for name in ("size", "alpha", "beta", "bias"))
    x, k = node.value(0), te.reduce_axis((0, size), "k")

    def nearby(n: Any, c: Any, *place: Any) -> Any:
        at = c + k - (size - 1) // 2
        value = widened(x(n, at, *place))
        return te.sum(value * value, axis=k, where=te.all(at >= 0, at < x.shape[1]))

    squares = te.compute(x.shape, nearby, "squares")
    element = lambda *i: x(*i) / te.power(bias + alpha / size * squares(*i), beta)
    return te.compute(x.shape, lambda *i: element(*i).astype(x.dtype), "lrn")


def batch_normalization(node: Node) -> tuple[Value, ...]:
    x, gamma, beta, mean, variance = map(node.tensor, range(5))
    epsilon = node.attributes["epsilon"]
    if node.attributes.get("training_mode"):
        return _training_norm(node, x, gamma, beta, mean, variance)
    if any(node.proto.output[1:]):
        raise ModelError("it is in an old opset's training mode", "export it with model.eval()")
    if gamma.ndim > 1 or x.ndim == 1:
        # Opset 7's `spatial=0` has statistics for each position, and a vector has one channel.
        element = lambda x, g, b, m, v: ((x - m) / te.sqrt(v + epsilon) * g + b).astype(x.dtype)
        return (elementwise(element, *node.values()),)
    folded = _folded_into_convolution(node)
    if folded is not None:
        return (folded,)
    x = conformed(x, replaced(x.shape, 1, gamma.shape[0]), "its input")
    return (batch_norm(x, gamma, beta, mean, variance, 1, epsilon),)


def _folded_into_convolution(node: Node) -> Value | None:
    """The convolution before this norm, declared again with the norm in its weights and bias."""
    conv = node.source
    if (
        conv is None
        or kind_of(conv.proto) != "Conv"
        or conv.schema is None
        or isinstance(conv.value(1), Quantized)
    ):
        return None
    filters = conv.value(1).shape[0]
    given = [conv.known(1), np.zeros(filters) if conv.optional(2) is None else conv.known(2)]
    arrays = [each for each in (*given, *map(node.known, range(1, 5))) if each is not None]
    if len(arrays) < 6 or any(each.shape != (filters,) for each in arrays[1:]):
        return None
    weight, bias, gamma, beta, mean, variance = arrays
    dtype = np.promote_types(weight.dtype, "float32")
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance.astype("float64") + node.attributes["epsilon"])
        scaled = weight * scale.astype(dtype).reshape(-1, *[1] * (weight.ndim - 1))
        shifted = ((bias.astype("float64") - mean) * scale + beta).astype(dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(shifted).all()):
        return None
    node.layer = conv.layer
    return convolution(conv, conv.value(0), te.constant(scaled), te.constant(shifted))


def _training_norm(
    node: Node, x: Tensor, gamma: Tensor, beta: Tensor, *running: Tensor
) -> tuple[Value, ...]:
    """Uses the batch's own statistics, and moves the running ones towards them."""
    axes, epsilon = without(range(x.ndim), [1]), node.attributes["epsilon"]
    mean, squares, _ = moments(x, axes, epsilon)
    variance = elementwise(lambda total: total / product(without(x.shape, [1])), squares)
    momentum = node.attributes["momentum"]
    blend = lambda old, new: old * momentum + new * (1 - momentum)
    pairs = zip(running, (mean, variance), strict=True)
    updated = [cast(elementwise(blend, old, new), old.dtype) for old, new in pairs]
    return batch_norm(x, gamma, beta, mean, variance, 1, epsilon), *updated
