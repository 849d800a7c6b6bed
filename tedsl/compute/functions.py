"""The scalar functions that declarations are written with. They take whole tensors too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tedsl.compute.whole_tensors import on_tensors_too
from tedsl.ir import builder
from tedsl.ir.dtypes import BOOL, as_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.promote import as_condition, as_expr, as_float, convert, operate, unary, unify


def const(value: Any, dtype: object = None) -> Expr:
    """A constant of the given type, or of the type that a Python number takes."""
    if dtype is None:
        return as_expr(value)
    return convert(value.item() if isinstance(value, np.generic) else value, dtype)


def _extreme(dtype: object, end: int) -> Expr:
    kind = as_dtype(dtype)
    if kind.is_float:
        return builder.const(kind.largest if end else -kind.largest, kind)
    return builder.const(kind.range[end], kind)


def min_value(dtype: object) -> Expr:
    """The lowest finite value of a type."""
    return _extreme(dtype, 0)


def max_value(dtype: object) -> Expr:
    """The highest finite value of a type."""
    return _extreme(dtype, 1)


@on_tensors_too
def if_then_else(cond: Any, t: Any, f: Any) -> Expr:
    """`t` where the condition holds, else `f`. Only the branch taken is evaluated."""
    return builder.if_then_else(*_choice(cond, t, f))


@on_tensors_too
def select(condition: Any, true_value: Any, false_value: Any) -> Expr:
    """Like `if_then_else`, but both values are evaluated, so it cannot guard a read."""
    return builder.select(*_choice(condition, true_value, false_value))


def _choice(condition: Any, then: Any, otherwise: Any) -> list[Expr]:
    test = as_condition(condition)
    values = unify(then, otherwise)
    if test.dtype.lanes == 1:
        return [test, *values]
    return [test, *(convert(value, value.dtype.with_lanes(test.dtype.lanes)) for value in values)]


@on_tensors_too
def all_(*args: Any) -> Expr:
    """Whether every condition holds. All of them are evaluated."""
    return builder.all_of(map(as_condition, args))


@on_tensors_too
def any_(*args: Any) -> Expr:
    """Whether some condition holds. All of them are evaluated."""
    return builder.any_of(map(as_condition, args))


def _binary(op: str, doc: str) -> Callable[[Any, Any], Expr]:
    def function(a: Any, b: Any) -> Expr:
        return operate(op, a, b)

    function.__name__, function.__doc__ = op, doc
    return on_tensors_too(function)


floordiv = _binary("floordiv", "`a // b`: rounds down, and is 0 for an integer divisor of 0.")
floormod = _binary("floormod", "`a % b`: has the sign of `b`, and is 0 for an integer `b` of 0.")
truncdiv = _binary("truncdiv", "Division that rounds towards zero, as in C.")
truncmod = _binary("truncmod", "The remainder of `truncdiv`: it has the sign of `a`.")


@on_tensors_too
def power(x: Any, y: Any) -> Expr:
    """`x` to the power `y`."""
    return operate("power", x, y)


@on_tensors_too
def div(a: Any, b: Any) -> Expr:
    """C's division: exact on floats, towards zero on integers."""
    return operate("div" if unify(a, b)[0].dtype.is_float else "truncdiv", a, b)


@on_tensors_too
def popcount(x: Any) -> Expr:
    """The number of bits set."""
    return unary("popcount", x)


@on_tensors_too
def clz(x: Any) -> Expr:
    """The number of zero bits before the highest one, as an int32."""
    return convert(unary("clz", x), "int32")


@on_tensors_too
def fmod(x: Any, y: Any) -> Expr:
    """The remainder of floats that has the sign of `x`, as in C."""
    return operate("truncmod", *map(as_float, unify(x, y)))


@on_tensors_too
def atan2(x1: Any, x2: Any) -> Expr:
    """The angle of the point whose y is `x1` and whose x is `x2`, between -pi and pi."""
    return builder.call("atan2", *map(as_float, unify(x1, x2)))


@on_tensors_too
def abs_(x: Any) -> Expr:
    """The magnitude. That of the lowest integer wraps to itself."""
    return unary("abs", x)


def _math(name: str, doc: str) -> Callable[[Any], Expr]:
    def function(x: Any) -> Expr:
        return builder.call(name, as_float(x))

    function.__name__, function.__doc__ = name, doc
    return on_tensors_too(function)


def _rounding(name: str, doc: str) -> Callable[[Any], Expr]:
    def function(x: Any) -> Expr:
        value = as_expr(x)
        return builder.call(name, value) if value.dtype.is_float else value

    function.__name__, function.__doc__ = name, doc
    return on_tensors_too(function)


exp = _math("exp", "e to the power `x`.")
exp2 = _math("exp2", "2 to the power `x`.")
exp10 = _math("exp10", "10 to the power `x`.")
log = _math("log", "The natural logarithm.")
log2 = _math("log2", "The logarithm to base 2.")
log10 = _math("log10", "The logarithm to base 10.")
log1p = _math("log1p", "`log(1 + x)`, accurate for a small `x` too.")
sqrt = _math("sqrt", "The square root.")
rsqrt = _math("rsqrt", "`1 / sqrt(x)`.")
tanh = _math("tanh", "The hyperbolic tangent.")
sigmoid = _math("sigmoid", "`1 / (1 + exp(-x))`.")
erf = _math("erf", "The error function.")
sin = _math("sin", "The sine of `x` radians.")
cos = _math("cos", "The cosine of `x` radians.")
tan = _math("tan", "The tangent of `x` radians.")
atan = _math("atan", "The angle whose tangent is `x`, between -pi/2 and pi/2.")
floor = _rounding("floor", "Rounds down.")
ceil = _rounding("ceil", "Rounds up.")
trunc = _rounding("trunc", "Rounds towards zero.")
round_ = _rounding("round", "Rounds to nearest, with ties away from zero.")
nearbyint = _rounding("nearbyint", "Rounds to nearest, with ties to even.")


@on_tensors_too
def isnan(x: Any) -> Expr:
    """Whether `x` is not a number."""
    value = as_expr(x)
    if not value.dtype.is_float:
        return builder.const(False, BOOL.with_lanes(value.dtype.lanes))
    return builder.compare("ne", value, value)


@on_tensors_too
def isinf(x: Any) -> Expr:
    """Whether `x` is an infinity of either sign."""
    value = as_float(x)
    return builder.compare("eq", abs_(value), builder.const(float("inf"), value.dtype))


@on_tensors_too
def isfinite(x: Any) -> Expr:
    """Whether `x` is neither an infinity nor NaN."""
    value = as_float(x)
    return builder.compare("lt", abs_(value), builder.const(float("inf"), value.dtype))
