"""Activation functions. `FORMULAS` has them on one element, and the operators on whole tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tedsl import te
from tedsl.ops import functions
from tedsl.ops.declaring.axes import widened
from tedsl.ops.declaring.checks import check_floats, one_of
from tedsl.te import Tensor


def _hard_sigmoid(x: Any, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return te.max(te.min(alpha * x + beta, 1), 0)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if one_of("gelu", "approximation", approximate, ("none", "tanh")) == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        return x * te.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + te.erf(x * math.sqrt(0.5)))


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return te.if_then_else(x < 0, alpha * functions.expm1(x), x)


# By their names in ONNX, with its names and defaults for their parameters.
FORMULAS: Mapping[str, Callable[..., Any]] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "Celu": lambda x, alpha=1.0: te.if_then_else(x < 0, alpha * functions.expm1(x / alpha), x),
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": lambda x, alpha=0.01: te.if_then_else(x < 0, alpha * x, x),
    "Mish": functions.mish,
    "PRelu": lambda x, slope: te.if_then_else(x < 0, slope * x, x),
    "Relu": lambda x: te.max(x, 0),
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: alpha * te.tanh(beta * x),
    "Selu": lambda x, alpha, gamma: gamma * _elu(x, alpha),
    "Shrink": functions.shrink,
    "Sigmoid": te.sigmoid,
    "Softplus": functions.softplus,
    "Softsign": lambda x: x / (1 + te.abs(x)),
    "Swish": lambda x, alpha=1.0: x * te.sigmoid(alpha * x),
    "Tanh": te.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: te.if_then_else(x > alpha, x, 0),
}


def _applied(name: str, formula: str, data: Tensor, *parameters: Any) -> Tensor:
    check_floats(name, data)
    element = lambda *i: FORMULAS[formula](widened(data(*i)), *parameters).astype(data.dtype)
    return te.compute(data.shape, element, name)


def gelu(data: Tensor, approximate: str = "none") -> Tensor:
    """`data` times the normal distribution's share below it, or its approximation by `"tanh"`."""
    return _applied("gelu", "Gelu", data, approximate)


def silu(data: Tensor) -> Tensor:
    """`data * sigmoid(data)`."""
    return _applied("silu", "Swish", data)


def leaky_relu(data: Tensor, alpha: float = 0.01) -> Tensor:
    """`data`, times `alpha` where it is negative."""
    return _applied("leaky_relu", "LeakyRelu", data, alpha)


def elu(data: Tensor, alpha: float = 1.0) -> Tensor:
    """`data`, or `alpha * (exp(data) - 1)` where it is negative."""
    return _applied("elu", "Elu", data, alpha)


def softplus(data: Tensor) -> Tensor:
    """`log(1 + exp(data))`, which does not overflow on the way."""
    return _applied("softplus", "Softplus", data)
