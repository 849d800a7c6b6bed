"""The math library: each function is an expression of plain arithmetic, for any lane count."""

from collections.abc import Callable

from tedsl.backend.math import (
    arctangent,
    exponential,
    logarithm,
    power,
    remainder,
    rounding,
    trigonometric,
)
from tedsl.ir.expr import Expr

# Each takes the target, then float32 or float64 operands.
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "trunc": rounding.trunc,
    "round": rounding.round_,
    "nearbyint": rounding.nearbyint,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "exp10": power.exp10,
    "sigmoid": exponential.sigmoid,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "power": power.power,
    "fixed_power": power.fixed_power,
    "rsqrt": power.rsqrt,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "atan": arctangent.atan,
    "atan2": arctangent.atan2,
    "floordiv": remainder.floordiv,
    "floormod": remainder.floormod,
    "truncdiv": remainder.truncdiv,
    "truncmod": remainder.truncmod,
}
