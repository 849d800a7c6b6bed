"""Scalar functions that `te` lacks, written with those that it has. Each keeps its argument's type.

The float ones take float32 or float64. They are arranged to keep their relative accuracy near zero,
and not to overflow before their result does.
"""

import math
from typing import Any

import numpy as np

from tedsl import te
from tedsl.ir.expr import Const

# From here on, `sqrt(x*x + 1)` is `x` to float64's precision, and `x*x` still fits float32.
_LARGE = 2.0**28


def expm1(x: Any) -> Any:
    half = te.tanh(x / 2)
    near_zero = te.if_then_else(te.abs(x) < 2.0**-60, x, 2 * half / (1 - half))
    return te.if_then_else(te.abs(x) < 1, near_zero, te.exp(x) - 1)


def softplus(x: Any) -> Any:
    return te.max(x, 0) + te.log1p(te.exp(-te.abs(x)))


def tanh_of_softplus(x: Any) -> Any:
    """For `e = exp(x)`, that is `1 - 2 / ((1 + e)**2 + 1)`."""
    raised = te.exp(te.min(x, 20))
    grown = raised * (raised + 2)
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
    moderate = te.log1p(size + size * size / (1 + te.sqrt(size * size + 1)))
    return _with_sign_of(x, te.if_then_else(size < _LARGE, moderate, te.log(size) + math.log(2)))


def acosh(x: Any) -> Any:
    moderate = te.log1p((x - 1) + te.sqrt(x - 1) * te.sqrt(x + 1))
    return te.if_then_else(x < _LARGE, moderate, te.log(x) + math.log(2))


def atanh(x: Any) -> Any:
    return _with_sign_of(x, te.log1p(2 * te.abs(x) / (1 - te.abs(x))) / 2)


def asin(x: Any) -> Any:
    return te.atan(x / te.sqrt((1 - x) * (1 + x)))


def acos(x: Any) -> Any:
    return 2 * te.atan(te.sqrt((1 - x) / (1 + x)))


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


def sign(x: Any) -> Any:
    return te.if_then_else(
        x > 0, te.const(1, x.dtype), te.if_then_else(x < 0, te.const(-1, x.dtype), x)
    )


def shrink(x: Any, bias: float, lambd: float) -> Any:
    if not x.dtype.is_float:
        # A whole bias keeps integers exact. The threshold is compared as an integer too.
        bias, lambd = int(bias) if bias.is_integer() else np.float64(bias), math.floor(lambd)
        x = x if x.dtype.bits == 64 else x.astype("int64")
    is_low = x < -lambd if x.dtype.kind != "uint" else False
    return te.if_then_else(is_low, x + bias, te.if_then_else(x > lambd, x - bias, 0))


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


def _whole_power(x: Any, y: Any) -> Any:
    if not y.dtype.is_float:
        return integer_power(x, y)
    # A root that is a whole number may come out a hair under it, and then be truncated.
    root = (te.power(x.astype("float64"), y.astype("float64")) * (1 + 2**-50)).astype(x.dtype)
    whole = integer_power(x, y.astype("int8"))
    return te.if_then_else(te.all(y.equal(te.floor(y)), te.abs(y) < 128), whole, root)


def power(x: Any, y: Any) -> Any:
    """`x ** y` for any two types, in that of `x`."""
    return (_float_power if x.dtype.is_float else _whole_power)(x, y).astype(x.dtype)
