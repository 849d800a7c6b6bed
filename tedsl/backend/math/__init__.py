"""The math library: each function is an expression of plain arithmetic, for any lane count."""

from collections.abc import Callable

from tedsl.backend.math import exponential, logarithm, power, remainder, rounding, trigonometric
from tedsl.ir.expr import Expr

# Each takes the target, then float32 or float64 operands.
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "trunc": rounding.trunc,
    "round": rounding.round_,
    "nearbyint": rounding.nearbyint,
    "exp": exponential.exp,
    "sigmoid": exponential.sigmoid,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "log": logarithm.log,
    "power": power.power,
    "fixed_power": power.fixed_power,
    "rsqrt": power.rsqrt,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "floordiv": remainder.floordiv,
    "floormod": remainder.floormod,
    "truncdiv": remainder.truncdiv,
    "truncmod": remainder.truncmod,
}
