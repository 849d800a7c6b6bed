"""Scalar functions that `te` lacks, written with those that it has. Each keeps its argument's type.

The float ones take float32 or float64. They are arranged to keep their relative accuracy near zero,
and not to overflow before their result does.
"""

import math
from typing import Any

from tedsl import te
from tedsl.ir.expr import Const

# From here on, `sqrt(x*x + 1)` is `x` to float64's precision, and `x*x` still fits float32.
_LARGE = 2.0**28


def log1p(x: Any) -> Any:
    """`log(1 + x)`, scaled to make up for the rounding of the sum."""
    rounded = 1 + x
    is_own = te.any(rounded.equal(1), x.equal(math.inf))
    return te.if_then_else(is_own, x, te.log(rounded) * (x / (rounded - 1)))


def expm1(x: Any) -> Any:
    half = te.tanh(x / 2)
    near_zero = te.if_then_else(te.abs(x) < 2.0**-60, x, 2 * half / (1 - half))
    return te.if_then_else(te.abs(x) < 1, near_zero, te.exp(x) - 1)


def softplus(x: Any) -> Any:
    return te.max(x, 0) + log1p(te.exp(-te.abs(x)))


def tanh_of_softplus(x: Any) -> Any:
    """For `e = exp(x)`, that is `1 - 2 / ((1 + e)**2 + 1)`."""
    power = te.exp(te.min(x, 20))
    grown = power * (power + 2)
    return grown / (grown + 2)


def mish(x: Any) -> Any:
    return x * tanh_of_softplus(x)


def _with_sign_of(x: Any, magnitude: Any) -> Any:
    return te.if_then_else(x < 0, -magnitude, te.if_then_else(x > 0, magnitude, x))


def sinh(x: Any) -> Any:
    grown, root = expm1(te.abs(x)), te.exp(te.abs(x) / 2)
    moderate = (grown + grown / (grown + 1)) / 2
    return _with_sign_of(x, te.if_then_else(te.abs(x) < 22, moderate, root / 2 * root))


def cosh(x: Any) -> Any:
    root = te.exp(te.abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


def asinh(x: Any) -> Any:
    size = te.abs(x)
    moderate = log1p(size + size * size / (1 + te.sqrt(size * size + 1)))
    return _with_sign_of(x, te.if_then_else(size < _LARGE, moderate, te.log(size) + math.log(2)))


def acosh(x: Any) -> Any:
    moderate = log1p((x - 1) + te.sqrt(x - 1) * te.sqrt(x + 1))
    return te.if_then_else(x < _LARGE, moderate, te.log(x) + math.log(2))


def atanh(x: Any) -> Any:
    return _with_sign_of(x, log1p(2 * te.abs(x) / (1 - te.abs(x))) / 2)


def atan(x: Any) -> Any:
    """Halves the angle twice, which leaves a tangent under 0.2, and sums its Taylor series."""
    is_steep = te.abs(x) > 1
    tangent = te.if_then_else(is_steep, 1 / te.abs(x), te.abs(x))
    # Four times the halved tangent, so that a subnormal one keeps its bits.
    scaled = tangent
    for _ in range(2):
        shrinkage = 1 + te.sqrt(1 + tangent * tangent)
        tangent, scaled = tangent / shrinkage, scaled * 2 / shrinkage
    series: Any = 0
    for power in reversed(range(11 if x.dtype.bits == 64 else 5)):
        series = series * (tangent * tangent) + te.const((-1) ** power / (2 * power + 1), x.dtype)
    angle = scaled * series
    return _with_sign_of(x, te.if_then_else(is_steep, math.pi / 2 - angle, angle))


def asin(x: Any) -> Any:
    return atan(x / te.sqrt((1 - x) * (1 + x)))


def acos(x: Any) -> Any:
    return 2 * atan(te.sqrt((1 - x) / (1 + x)))


def integer_power(base: Any, exponent: Any) -> Any:
    """By repeated squaring, so it is exact, or wraps. A negative power is truncated."""
    zero, one = (te.const(each, base.dtype) for each in (0, 1))
    result, square = one, base
    # Higher bits change nothing: by then an odd base has wrapped to 1. An even one has to 0.
    bits = min(base.dtype.bits, exponent.dtype.bits)
    is_known = isinstance(exponent, Const)
    for bit in range(min(bits, int(exponent.value).bit_length()) if is_known else bits):
        result = te.if_then_else(((exponent >> bit) & 1).equal(1), result * square, result)
        square = square * square
    is_even = (base & 1).equal(0)
    result = te.if_then_else(te.all(is_even, exponent >= base.dtype.bits), zero, result)
    if not exponent.dtype.is_signed:
        return result
    reciprocal = te.if_then_else((exponent & 1).equal(1), base, one)
    is_unit = te.abs(base).equal(1)
    return te.if_then_else(exponent < 0, te.if_then_else(is_unit, reciprocal, zero), result)
