"""The parts of a float, and the small operations that the math functions are written with.

A Python number beside an expression takes its type and lanes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from tedsl.ir import builder
from tedsl.ir.dtypes import make_dtype
from tedsl.ir.expr import Expr, IfThenElse
from tedsl.target.target import Target

Operand = Expr | float


@dataclass(frozen=True)
class Format:
    """An IEEE 754 binary format."""

    fraction_bits: int
    bias: int


_FORMATS = {32: Format(23, 127), 64: Format(52, 1023)}


def format_of(x: Expr) -> Format:
    return _FORMATS[x.dtype.bits]


def like(model: Expr, value: Operand) -> Expr:
    """`value`, with the type and lanes of `model` if it is a Python number."""
    return value if isinstance(value, Expr) else builder.const(value, model.dtype)


def _viewed(kind: str, x: Expr) -> Expr:
    return builder.reinterpret(make_dtype(kind, x.dtype.bits, x.dtype.lanes), x)


def to_bits(x: Expr) -> Expr:
    """The same bits as an unsigned integer."""
    return _viewed("uint", x)


def to_signed_bits(x: Expr) -> Expr:
    return _viewed("int", x)


def from_bits(bits: Expr) -> Expr:
    return _viewed("float", bits)


def magnitude(x: Expr) -> Expr:
    return builder.call("abs", x)


def sign_bit(x: Expr) -> Expr:
    """The bits of `x` with all but the highest cleared."""
    return to_bits(x) & (1 << x.dtype.bits - 1)


def flip_sign(x: Expr, sign: Expr) -> Expr:
    """`x`, negated where the sign bit of `sign` is set."""
    return from_bits(to_bits(x) ^ sign_bit(sign))


def equal(a: Expr, b: Operand) -> Expr:
    return builder.compare("eq", a, like(a, b))


def where(condition: Expr, then: Operand, otherwise: Expr) -> Expr:
    return builder.select(condition, like(otherwise, then), otherwise)


def rarely(condition: Expr, costly: Expr, otherwise: Expr) -> Expr:
    """`where`, with a branch around `costly` that is taken only if some lane needs it."""
    needed = condition if condition.dtype.lanes == 1 else builder.call("any", condition)
    return where(condition, IfThenElse(needed, costly, like(costly, 0.0)), otherwise)


def at_most(x: Expr, limit: float) -> Expr:
    """The lesser of the two, keeping a NaN."""
    return where(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    """The greater of the two, keeping a NaN."""
    return where(x < limit, limit, x)


def muladd(a: Expr, b: Operand, c: Operand) -> Expr:
    """`a * b + c`, rounded once if the target has fused multiply-add, and else twice."""
    return builder.call("muladd", a, like(a, b), like(a, c))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, lowest degree first, by Horner's rule."""
    result = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = muladd(result, x, coefficient)
    return result


def pieces(value: Fraction, *widths: int) -> list[float]:
    """Floats of so many significant bits each, whose sum approaches `value`."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        result.append(float(round(value / unit) * unit))
        value -= Fraction(result[-1])
    return result


def nearest_multiple(x: Expr, step: Fraction, offset: int = 0) -> tuple[Expr, Expr]:
    """The whole `n` nearest to `x / step`, and an integer whose low bits hold `n + offset`.

    `n` must have two bits fewer than the fraction.
    """
    shift = 1.5 * 2.0 ** format_of(x).fraction_bits + offset
    shifted = muladd(x, float(1 / step), shift)
    return shifted - shift, to_bits(shifted)


def fast_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its exact error, if `large` is zero or has the greater exponent."""
    total = large + small
    return total, small - (total - large)


def exact_product(target: Target, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The rounded product and its exact error (Dekker, 1971)."""
    product = a * b
    if target.can("fused_multiply_add"):
        return product, muladd(a, b, -product)
    dropped = format_of(a).fraction_bits // 2 + 1
    rounded = (to_bits(each) + (1 << dropped - 1) >> dropped << dropped for each in (a, b))
    a_high, b_high = map(from_bits, rounded)
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
