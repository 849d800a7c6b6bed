"""The parts of a float, and the small operations that the math functions are written with.

A Python number beside an expression takes its type and lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tedsl.ir import builder
from tedsl.ir.dtypes import make_dtype
from tedsl.ir.expr import Expr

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


def at_most(x: Expr, limit: float) -> Expr:
    """The lesser of the two, keeping a NaN."""
    return where(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    """The greater of the two, keeping a NaN."""
    return where(x < limit, limit, x)


def muladd(a: Expr, b: Operand, c: Operand) -> Expr:
    """`a * b + c`, rounded once or twice as the target likes."""
    return builder.call("muladd", a, like(a, b), like(a, c))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, lowest degree first, by Horner's rule."""
    result = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = muladd(result, x, coefficient)
    return result
