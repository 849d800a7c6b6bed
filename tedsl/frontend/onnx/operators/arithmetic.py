"""Operators that compute each element from the same element of their inputs."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tedsl import te, tir
from tedsl.errors import ModelError, suggestion
from tedsl.frontend.graph.values import (
    Quantized,
    Value,
    elementwise,
    is_rounded,
    rounded,
    widened_tensor,
)
from tedsl.frontend.onnx.element_types import carrier, converted
from tedsl.frontend.onnx.functions import kind_of
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import Declare, pointwise
from tedsl.ops import functions
from tedsl.ops.axes import widened


def formula(function: Callable[..., Any]) -> Declare:
    """The operator that is `function(*elements, **attributes)`. float16 is computed in float32."""

    def declare(node: Node) -> Value:
        dtype = carrier(node.output_type)
        element = lambda *x: function(*map(widened, x), **node.attributes).astype(dtype)
        return elementwise(element, *node.values())

    return pointwise(declare)


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *x: functools.reduce(function, x)


def _like(x: Any, number: float) -> Any:
    return te.const(number, x.dtype)


def _hard_sigmoid(x: Any, alpha: float = 1 / 6, beta: float = 0.5) -> Any:
    return te.max(te.min(alpha * x + beta, 1), 0)


def _gelu(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        return x * te.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    if approximate != "none":
        raise ModelError(
            f"approximate is {approximate!r}", suggestion(approximate, ["none", "tanh"])
        )
    return 0.5 * x * (1 + te.erf(x * math.sqrt(0.5)))


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return te.if_then_else(x < 0, alpha * functions.expm1(x), x)


def _shift(x: Any, count: Any, direction: str) -> Any:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction is {direction!r}", suggestion(direction, ["LEFT", "RIGHT"]))
    return x << count if direction == "LEFT" else x >> count


def _shrink(x: Any, bias: float, lambd: float) -> Any:
    if not x.dtype.is_float:
        # A whole bias keeps integers exact. The threshold is compared as an integer too.
        bias, lambd = int(bias) if bias.is_integer() else np.float64(bias), math.floor(lambd)
        x = x if x.dtype.bits == 64 else x.astype("int64")
    is_low = x < -lambd if x.dtype.kind != "uint" else False
    return te.if_then_else(is_low, x + bias, te.if_then_else(x > lambd, x - bias, 0))


def _sign(x: Any) -> Any:
    return te.if_then_else(x > 0, _like(x, 1), te.if_then_else(x < 0, _like(x, -1), x))


def _is_infinite(x: Any, detect_negative: int, detect_positive: int) -> Any:
    signs = [-1] * bool(detect_negative) + [1] * bool(detect_positive)
    return te.any(*(x.equal(sign * math.inf) for sign in signs))


# What an activation computes. Defaults are for the recurrent operators, which name these too.
ACTIVATIONS: Mapping[str, Callable[..., Any]] = {
    "Celu": lambda x, alpha: te.if_then_else(x < 0, alpha * functions.expm1(x / alpha), x),
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda x: x * _hard_sigmoid(x),
    "LeakyRelu": lambda x, alpha=0.01: te.if_then_else(x < 0, alpha * x, x),
    "Mish": functions.mish,
    "PRelu": lambda x, slope: te.if_then_else(x < 0, slope * x, x),
    "Selu": lambda x, alpha, gamma: gamma * _elu(x, alpha),
    "Shrink": _shrink,
    "Sigmoid": te.sigmoid,
    "Softplus": functions.softplus,
    "Softsign": lambda x: x / (1 + te.abs(x)),
    "Swish": lambda x, alpha: x * te.sigmoid(alpha * x),
    "Tanh": te.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: te.if_then_else(x <= alpha, 0, x),
}

FORMULAS: Mapping[str, Callable[..., Any]] = {
    **ACTIVATIONS,
    "Abs": te.abs,
    "Acos": functions.acos,
    "Acosh": functions.acosh,
    "Add": operator.add,
    "And": te.all,
    "Asin": functions.asin,
    "Asinh": functions.asinh,
    "Atan": functions.atan,
    "Atanh": functions.atanh,
    "BitShift": _shift,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Ceil": te.ceil,
    "Cos": te.cos,
    "Cosh": functions.cosh,
    "Div": te.div,
    "Equal": lambda a, b: a.equal(b),
    "Erf": te.erf,
    "Exp": te.exp,
    "Expm1": functions.expm1,
    "Floor": te.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsInf": _is_infinite,
    "IsNaN": te.isnan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": te.log,
    "Log1p": functions.log1p,
    "Max": _folded(te.max),
    "Mean": lambda *x: sum((each / len(x) for each in x[1:]), x[0] / len(x)),
    "Min": _folded(te.min),
    "Mod": lambda a, b, fmod: te.truncmod(a, b) if fmod else a % b,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": te.any,
    "Reciprocal": lambda x: 1 / x,
    "Round": te.nearbyint,
    "Sign": _sign,
    "Sin": te.sin,
    "Sinh": functions.sinh,
    "Sqrt": te.sqrt,
    "Sub": operator.sub,
    "Sum": _folded(operator.add),
    "Tan": lambda x: te.sin(x) / te.cos(x),
    "Xor": operator.xor,
}


def tanh(node: Node) -> Any:
    """Exporters write Mish with a Tanh of a Softplus, which together need only one exponential."""
    if node.source is None or kind_of(node.source.proto) != "Softplus":
        return formula(te.tanh)(node)
    return formula(functions.tanh_of_softplus)(replace(node, inputs=node.source.inputs))


@pointwise
def where(node: Node) -> Value:
    condition, *options = node.values()
    if not any(map(is_rounded, options)):
        return elementwise(te.if_then_else, condition, *options)
    chosen = elementwise(te.if_then_else, condition, *map(widened_tensor, options))
    return rounded(chosen, options[0].dtype)


@pointwise
def power(node: Node) -> Value:
    base, exponent = node.values()
    raised = _float_power if base.dtype.is_float else _integer_power
    return elementwise(
        lambda x, y: raised(widened(x), widened(y)).astype(base.dtype), base, exponent
    )


def _float_power(x: Any, y: Any) -> Any:
    if y.dtype.is_float:
        return te.power(x, y)
    # A large exponent loses its parity as a float, and a small base needs all its other bits.
    is_short = not y.free and not y.reads_memory and abs(int(y)) < 2**24
    if is_short:
        return te.power(x, y.astype(x.dtype))
    is_odd = (y & 1).equal(1)
    magnitude = te.power(te.abs(x).astype("float64"), y.astype("float64"))
    return te.if_then_else(te.all(is_odd, te.any(x < 0, 1 / x < 0)), -magnitude, magnitude)


def _integer_power(x: Any, y: Any) -> Any:
    if not y.dtype.is_float:
        return functions.integer_power(x, y)
    # A root that is a whole number may come out a hair under it, and then be truncated.
    root = (te.power(x.astype("float64"), y.astype("float64")) * (1 + 2**-50)).astype(x.dtype)
    whole = functions.integer_power(x, y.astype("int8"))
    return te.if_then_else(te.all(y.equal(te.floor(y)), te.abs(y) < 128), whole, root)


@pointwise
def relu(node: Node) -> Value:
    x = node.value(0)
    if isinstance(x, Quantized) and x.zero_point.size == 1:
        zero = te.const(x.zero_point.item(), x.levels.dtype)
        return Quantized(elementwise(lambda q: te.max(q, zero), x.levels), x.scale, x.zero_point)
    return elementwise(lambda each: te.max(each, _like(each, 0)), x)


@pointwise
def clip(node: Node) -> Value:
    result = node.value(0)
    for position, name, bound in ((1, "min", te.max), (2, "max", te.min)):
        if (limit := node.optional(position)) is not None:
            result = elementwise(bound, result, limit)
        elif name in node.attributes:
            number = te.const(node.attributes[name], result.dtype)
            result = elementwise(lambda x: bound(x, number), result)
    return result


@pointwise
def cast(node: Node) -> Value:
    """Cast and CastLike. `round_mode` is for float8e8m0 alone, which is refused."""
    saturate = bool(node.attributes.get("saturate", True))
    if node.output_type in (node.value(0).dtype, node.input_types[0]):
        return node.value(0)
    return elementwise(lambda x: converted(x, node.output_type, saturate), node.value(0))


def bit_cast(node: Node) -> Value:
    x, old, new = node.value(0), node.input_types[0] or "", node.output_type
    if (
        carrier(old) != old
        or carrier(new) != new
        or np.dtype(old).itemsize != np.dtype(new).itemsize
    ):
        raise ModelError(f"cannot take the bits of {old} for {new}", "use Cast")
    if "bool" in (old, new):
        return elementwise(lambda each: each.astype(new), x)
    return elementwise(lambda each: tir.reinterpret(new, each), x)


def dropout(node: Node) -> tuple[Any, ...]:
    """For inference, where `ratio` and `seed` have no effect."""
    if any(node.integers(2) or []) and (node.optional(1) is None or node.array(1).any()):
        raise ModelError(
            "in training mode it is random", "export the model for inference, with model.eval()"
        )
    kept = te.const(1, "bool" if node.opset >= 10 else node.value(0).dtype)
    return node.inputs[0], te.compute(node.shape(0), lambda *_: kept, "mask")
