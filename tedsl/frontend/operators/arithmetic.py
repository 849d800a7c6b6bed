"""Operators that compute each element from the same element of their inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.element_types import converted
from tedsl.frontend.node import Node
from tedsl.frontend.values import Quantized, Value, elementwise
from tedsl.ops.axes import widened


def formula(function: Callable[..., Any]) -> Callable[[Node], Value]:
    """The operator that is `function(*elements, **attributes)`, in its first input's type."""

    def declare(node: Node) -> Value:
        dtype = node.value(0).dtype
        element = lambda *x: function(*map(widened, x), **node.attributes).astype(dtype)
        return elementwise(element, *node.values())

    return declare


def comparison(function: Callable[..., Any]) -> Callable[[Node], Value]:
    return lambda node: elementwise(function, *node.values())


def folded(function: Callable[[Any, Any], Any]) -> Callable[[Node], Value]:
    """An operator that takes any number of inputs."""
    return formula(lambda *x: functools.reduce(function, x))


def hard_sigmoid(x: Any, alpha: float = 1 / 6, beta: float = 0.5) -> Any:
    return te.max(te.min(alpha * x + beta, 1), 0)


def gelu(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + te.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + te.erf(x * math.sqrt(0.5)))


def remainder(x: Any, y: Any, fmod: int) -> Any:
    if x.dtype.is_float:
        raise ModelError("only the remainder of integers is supported", "cast the operands")
    return te.truncmod(x, y) if fmod else x % y


def power(node: Node) -> Value:
    base, exponent = node.value(0), node.known(1)
    if exponent is not None and exponent.ndim == 0 and exponent == 2:
        return elementwise(lambda x: x * x, base)
    wide = "float32" if base.dtype in ("float16", "float32") else "float64"
    raised = lambda x, y: te.power(x.astype(wide), y.astype(wide))
    # A power that is a whole number may come out a hair under it, and then be truncated.
    exact = raised if base.dtype.is_float else lambda x, y: raised(x, y) * (1 + 2**-50)
    return elementwise(lambda x, y: exact(x, y).astype(base.dtype), *node.values())


def relu(node: Node) -> Value:
    x = node.value(0)
    if isinstance(x, Quantized) and x.zero_point.size == 1:
        zero = te.const(x.zero_point.item(), x.levels.dtype)
        return Quantized(elementwise(lambda q: te.max(q, zero), x.levels), x.scale, x.zero_point)
    return elementwise(lambda each: te.max(each, te.const(0, each.dtype)), x)


def clip(node: Node) -> Value:
    result = node.value(0)
    for position, name, bound in ((1, "min", te.max), (2, "max", te.min)):
        if (limit := node.optional(position)) is not None:
            result = elementwise(bound, result, limit)
        elif name in node.attributes:
            number = te.const(node.attributes[name], result.dtype)
            result = elementwise(lambda x: bound(x, number), result)
    return result


def cast(node: Node) -> Value:
    saturate = bool(node.attributes.get("saturate", True))
    if node.value(0).dtype == node.output_type:
        return node.value(0)
    return elementwise(lambda x: converted(x, node.output_type, saturate), node.value(0))


def dropout(node: Node) -> list[Value]:
    x, ratio = node.value(0), node.known(1)
    if (ratio is None or ratio.any()) and any(node.integers(2) or []):
        raise ModelError(
            "in training mode it is random", "export the model for inference, with model.eval()"
        )
    kept = te.const(1, "bool" if node.opset >= 10 else x.dtype)
    return [x, te.compute(x.shape, lambda *_: kept, "mask")]
