"""Softmax and the norms. Statistics are float32, or float64 if the data or `stash_type` is."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from tedsl import ops, te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Operand, Quantized, Reshaped, Value, as_tensor, cast
from tedsl.frontend.onnx.element_types import carrier
from tedsl.frontend.onnx.functions import kind_of
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.convolutions import convolution
from tedsl.frontend.onnx.operators.lifting import Declare, lazily_reshaped
from tedsl.ops.declaring.axes import checked_axis, replaced
from tedsl.ops.declaring.broadcasting import conformed, elementwise
from tedsl.ops.declaring.requirements import fixed, require
from tedsl.ops.declaring.sizes import same
from tedsl.ops.normalization import over_deviation, standardized, training_norm
from tedsl.te import Tensor


def _axes_from(node: Node) -> list[int]:
    rank = node.value(0).ndim
    return [*range(checked_axis(node.proto.op_type, node.attributes["axis"], rank), rank)]


def softmax_of(operator: Callable[..., Tensor]) -> Declare:
    """Before opset 13 it works on all the axes from `axis` on."""
    return lambda node: operator(
        node.tensor(0), _axes_from(node)[: 1 if node.opset >= 13 else None]
    )


def _stashed(node: Node, x: Value) -> Tensor:
    is_double = node.attributes.get("stash_type") == onnx.TensorProto.DOUBLE
    return cast(x, "float64") if is_double else as_tensor(x)


def layer_normalization(node: Node) -> tuple[Value, ...]:
    operands = _stashed(node, node.value(0)), node.tensor(1), node.optional_tensor(2)
    results = standardized(*operands, _axes_from(node), node.attributes["epsilon"])
    pairs = zip(results, [node.output_type, *node.output_types[1:]], strict=False)
    return tuple(cast(each, carrier(kind or "float32")) for each, kind in pairs)


def rms_normalization(node: Node) -> Value:
    x, epsilon = _stashed(node, node.value(0)), node.attributes["epsilon"]
    return cast(
        ops.rms_norm(x, node.tensor(1), _axes_from(node), epsilon), carrier(node.output_type)
    )


def _in_groups(node: Node, x: Value, groups: int) -> Tensor:
    parameters = node.tensor(1), node.tensor(2), node.attributes["epsilon"]
    return cast(ops.group_norm(_stashed(node, x), groups, *parameters), x.dtype)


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
    return over_deviation(x, axes, node.attributes.get("epsilon", 1e-9))


def lp_normalization(node: Node) -> Value:
    return ops.normalize(node.tensor(0), node.attributes["axis"], node.attributes["p"])


def local_response_normalization(node: Node) -> Value:
    options = (node.attributes[name] for name in ("size", "alpha", "beta", "bias"))
    return ops.local_response_norm(node.tensor(0), *options)


def batch_normalization(node: Node) -> tuple[Value, ...]:
    x, gamma, beta, mean, variance = map(node.tensor, range(5))
    epsilon = node.attributes["epsilon"]
    if node.attributes.get("training_mode"):
        return training_norm(x, gamma, beta, (mean, variance), epsilon, node.attributes["momentum"])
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
    return (ops.batch_norm(x, gamma, beta, mean, variance, 1, epsilon),)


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
    count = conv.value(1).shape[0]
    given = [conv.known(1), np.zeros(count) if conv.optional(2) is None else conv.known(2)]
    arrays = [each for each in (*given, *map(node.known, range(1, 5))) if each is not None]
    if len(arrays) < 6 or any(each.shape != (count,) for each in arrays[1:]):
        return None
    weight, bias, gamma, beta, mean, variance = arrays
    dtype = np.promote_types(weight.dtype, "float32")
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance.astype("float64") + node.attributes["epsilon"])
        scaled = weight * scale.astype(dtype).reshape(-1, *[1] * (weight.ndim - 1))
        shifted = ((bias.astype("float64") - mean) * scale + beta).astype(dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(shifted).all()):
        return None
    node.layer, filters = conv.layer, te.constant(scaled)
    if conv.input_types[1] in ("float16", "bfloat16"):
        # As a stage, so that a library holds the weights in their own two bytes.
        factors = te.constant(scale.astype(dtype).reshape(-1, *[1] * (weight.ndim - 1)))
        filters = conv.tensor(1) * factors
    return convolution(conv, conv.value(0), filters, te.constant(shifted))
