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
from tedsl.frontend.graph.values import Quantized, Value
from tedsl.frontend.onnx.element_types import carrier, converted, stored
from tedsl.frontend.onnx.functions import kind_of
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import Declare, pointwise
from tedsl.ops import activations, functions
from tedsl.ops.declaring.broadcasting import elementwise


def formula(function: Callable[..., Any]) -> Declare:
    """The operator that is `function(*elements, **attributes)`."""

    def declare(node: Node) -> Value:
        dtype = carrier(node.output_type)
        element = lambda *x: function(*x, **node.attributes).astype(dtype)
        return elementwise(element, *node.values())

    return pointwise(declare)


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *x: functools.reduce(function, x)


def _shift(x: Any, count: Any, direction: str) -> Any:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction is {direction!r}", suggestion(direction, ["LEFT", "RIGHT"]))
    return x << count if direction == "LEFT" else x >> count


def _is_infinite(x: Any, detect_negative: int, detect_positive: int) -> Any:
    signs = [-1] * bool(detect_negative) + [1] * bool(detect_positive)
    return te.any(*(x.equal(sign * math.inf) for sign in signs))


FORMULAS: Mapping[str, Callable[..., Any]] = {
    **{name: x for name, x in activations.FORMULAS.items() if name not in ("Affine", "ScaledTanh")},
    "Abs": te.abs,
    "Acos": functions.acos,
    "Acosh": functions.acosh,
    "Add": operator.add,
    "And": te.all,
    "Asin": functions.asin,
    "Asinh": functions.asinh,
    "Atan": te.atan,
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
    "Log1p": te.log1p,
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
    "Sign": functions.sign,
    "Sin": te.sin,
    "Sinh": functions.sinh,
    "Sqrt": te.sqrt,
    "Sub": operator.sub,
    "Sum": _folded(operator.add),
    "Tan": te.tan,
    "Xor": operator.xor,
}


def tanh(node: Node) -> Any:
    """Exporters write Mish with a Tanh of a Softplus, which together need only one exponential."""
    if node.source is None or kind_of(node.source.proto) != "Softplus":
        return formula(te.tanh)(node)
    return formula(functions.tanh_of_softplus)(replace(node, inputs=node.source.inputs))


@pointwise
def where(node: Node) -> Value:
    return elementwise(te.if_then_else, *node.values())


@pointwise
def power(node: Node) -> Value:
    return elementwise(functions.power, *node.values())


@pointwise
def relu(node: Node) -> Value:
    x = node.value(0)
    if isinstance(x, Quantized) and x.zero_point.size == 1:
        zero = te.const(x.zero_point.item(), x.levels.dtype)
        return Quantized(elementwise(lambda q: te.max(q, zero), x.levels), x.scale, x.zero_point)
    return elementwise(lambda each: te.max(each, te.const(0, each.dtype)), x)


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
    # ONNX's own definitions cast to float16 in passing, which the operator itself would not.
    is_half = node.output_type in ("float16", "bfloat16")
    if node.output_type == "float16" and node.scope.owner is not None:
        return elementwise(lambda x: x.astype("float32"), node.value(0))
    if not is_half and node.output_type in (node.value(0).dtype, node.input_types[0]):
        return node.value(0)
    return elementwise(lambda x: converted(x, node.output_type, saturate), node.value(0))


def bit_cast(node: Node) -> Value:
    x, old, new = node.value(0), node.input_types[0] or "", node.output_type
    is_sized_alike = np.dtype(old).itemsize == np.dtype(new).itemsize
    if stored(old) != old or stored(new) != new or not is_sized_alike:
        raise ModelError(f"cannot take the bits of {old} for {new}", "use Cast")
    if "bool" in (old, new):
        return elementwise(lambda each: each.astype(new), x)
    return elementwise(lambda each: tir.reinterpret(new, each.astype(old)), x)


def dropout(node: Node) -> tuple[Any, ...]:
    """For inference, where `ratio` and `seed` have no effect."""
    if any(node.integers(2) or []) and (node.optional(1) is None or node.array(1).any()):
        raise ModelError(
            "in training mode it is random", "export the model for inference, with model.eval()"
        )
    kept = te.const(1, "bool" if node.opset >= 10 else node.value(0).dtype)
    return node.inputs[0], te.compute(node.shape(0), lambda *_: kept, "mask")
