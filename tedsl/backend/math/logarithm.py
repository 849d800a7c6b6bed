"""The natural logarithm: `log(2**n (1 + f)) = n log(2) + log(1 + f)`, with `f` near zero."""

import math
from collections.abc import Sequence
from fractions import Fraction

from tedsl.backend.math.coefficients import ATANH, ATANH_LONG, ATANH_SHORT, LN2, LN10, LOG
from tedsl.backend.math.exponential import LN2_PIECES
from tedsl.backend.math.floats import (
    equal,
    exact_product,
    fast_sum,
    format_of,
    from_bits,
    like,
    muladd,
    pieces,
    polynomial,
    to_bits,
    where,
)
from tedsl.ir.builder import cast
from tedsl.ir.dtypes import FLOAT64
from tedsl.ir.expr import Expr
from tedsl.target.target import Target


def log(target: Target, x: Expr) -> Expr:
    if x.dtype.bits == 64:
        return log_of_double(x, ATANH[64])
    n, f = _decompose(x)
    near_one = muladd(f * f, polynomial(f, LOG[32]), f)
    return _with_edges(x, muladd(n, float(LN2), near_one))


def log2(target: Target, x: Expr) -> Expr:
    return _to_base(target, x, LN2)


def log10(target: Target, x: Expr) -> Expr:
    return _to_base(target, x, LN10)


def _to_base(target: Target, x: Expr, log_of_base: Fraction) -> Expr:
    """With digits to spare, so that a power of the base gives a whole number."""
    if x.dtype.bits == 32:
        natural = log_of_double(cast(FLOAT64, x), ATANH_SHORT[64])
        return cast(x.dtype, natural * float(1 / log_of_base))
    high, low = log_as_sum(target, x)
    factor, factor_low = pieces(1 / log_of_base, 53, 53)
    product, error = exact_product(target, high, like(x, factor))
    return _with_edges(x, product + muladd(high, factor_low, muladd(low, factor, error)))


def log1p(target: Target, x: Expr) -> Expr:
    """The derivative of the logarithm restores what rounding `1 + x` lost."""
    total = x + 1.0
    rounded = log(target, total)
    restored = where(
        (total > 0.0) & (total < math.inf), rounded + (x - (total - 1.0)) / total, rounded
    )
    return where(equal(total, 1.0), x, restored)


def log_of_double(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By `log(1 + f) = 2 atanh(s)` for `s = f / (2 + f)`: a division saves a dozen terms."""
    n, f = _decompose(x)
    s = f / (f + 2.0)
    square = s * s
    # 2 s = f - s f, and `f` is exact where `s` is not.
    near_one = muladd(s, muladd(square, polynomial(square, coefficients), -f), f)
    return _with_edges(x, muladd(n, float(LN2), near_one))


def log_as_sum(target: Target, x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a float64 to about 64 bits, as a float64 and what that leaves out."""
    n, f = _decompose(x)
    divisor, divisor_low = fast_sum(like(f, 2.0), f)
    inverse = 1.0 / divisor
    s = f * inverse
    back, back_low = exact_product(target, s, divisor)
    s_low = (f - back - back_low - s * divisor_low) * inverse

    square, square_low = exact_product(target, s, s)
    cube, cube_low = exact_product(target, square, s)
    cube_low = muladd(square_low, s, cube_low)
    factor, factor_low = pieces(Fraction(2, 3), 53, 53)
    cubic, cubic_low = exact_product(target, cube, like(cube, factor))
    cubic_low = muladd(cube, factor_low, muladd(cube_low, factor, cubic_low))
    rest = muladd(cube * square, polynomial(square, ATANH_LONG[64]), cubic_low)
    # The derivative of 2 atanh(s) carries the error of `s`.
    rest = muladd(s_low, polynomial(square, (2.0, 2.0, 2.0)), rest)

    ln2, ln2_low = LN2_PIECES[64]
    near_one, near_one_low = fast_sum(s + s, cubic)
    total, total_low = fast_sum(n * ln2, near_one)
    total, total_low = fast_sum(total, muladd(n, ln2_low, rest) + near_one_low + total_low)
    return _with_edges(x, total), total_low


def _decompose(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `f`, with `1 + f` between the square roots of a half and of two."""
    form = format_of(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = to_bits(where(subnormal, x * 2.0**form.fraction_bits, x))
    one = form.bias << form.fraction_bits
    root_half = one - round((2 - math.sqrt(2)) * 2**form.fraction_bits)
    moved = bits + (one - root_half)
    # As the last digits of a float whose last place is 1, the exponent needs no conversion.
    raised = from_bits(
        moved >> form.fraction_bits | one + (form.fraction_bits << form.fraction_bits)
    )
    excess = 2.0**form.fraction_bits + form.bias
    n = raised - where(subnormal, excess + form.fraction_bits, like(x, excess))
    return n, from_bits((moved & (1 << form.fraction_bits) - 1) + root_half) - 1.0


def _with_edges(x: Expr, result: Expr) -> Expr:
    not_positive = where(equal(x, 0.0), -math.inf, like(x, math.nan))
    return where(x > 0.0, where(x < math.inf, result, x), not_positive)
