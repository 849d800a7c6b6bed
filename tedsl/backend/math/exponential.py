"""exp, and the functions made from it: exp2, sigmoid, tanh and erf.

All write the argument as `n log(2) + r`, take `exp(r)` from one polynomial and scale by `2**n`.
"""

from collections.abc import Sequence
from fractions import Fraction

from tedsl.backend.math.coefficients import EXP, LN2, LOG_ERFC
from tedsl.backend.math.floats import (
    at_least,
    at_most,
    flip_sign,
    format_of,
    from_bits,
    like,
    magnitude,
    muladd,
    nearest_multiple,
    pieces,
    polynomial,
    where,
)
from tedsl.backend.selection.calls import instruction
from tedsl.ir.expr import Expr
from tedsl.target.instructions import rows_of
from tedsl.target.target import Target

# Well past overflow and underflow, yet 2**(n/2) is still a normal float.
EXP_LIMIT = {32: 170.0, 64: 1400.0}
# The first piece is short enough for its product with any `n` to be exact.
LN2_PIECES = {32: pieces(LN2, 16, 24), 64: pieces(LN2, 42, 53)}
# From here on the functions round to 1.
_TANH_LIMIT = {32: 10.0, 64: 20.0}
_ERF_LIMIT = {32: 4.0, 64: 6.0}


def exp(target: Target, x: Expr) -> Expr:
    return exp_of_sum(target, x, None, EXP[x.dtype.bits])


def exp2(target: Target, x: Expr) -> Expr:
    limit = 1.4 * EXP_LIMIT[x.dtype.bits]
    x = at_least(at_most(x, limit), -limit)
    n, exponents = nearest_multiple(x, Fraction(1), offset=2 * format_of(x).bias)
    return _scaled_exp(target, (x - n) * like(x, float(LN2)), n, exponents, EXP[x.dtype.bits])


def exp_of_sum(target: Target, x: Expr, tail: Expr | None, coefficients: Sequence[float]) -> Expr:
    """`exp(x + tail)`, where `tail` holds digits too low for `x`."""
    limit = EXP_LIMIT[x.dtype.bits]
    return _bounded_exp(target, at_least(at_most(x, limit), -limit), tail, coefficients)


def _bounded_exp(target: Target, x: Expr, tail: Expr | None, coefficients: Sequence[float]) -> Expr:
    form = format_of(x)
    n, exponents = nearest_multiple(x, LN2, offset=2 * form.bias)
    high, low = LN2_PIECES[x.dtype.bits]
    r = muladd(n, -high, x)
    r = muladd(n, -low, r) if tail is None else r + muladd(n, -low, tail)
    return _scaled_exp(target, r, n, exponents, coefficients)


def _scaled_exp(
    target: Target, r: Expr, n: Expr, exponents: Expr, coefficients: Sequence[float]
) -> Expr:
    """`exp(r) * 2**n`, where the low bits of `exponents` hold `n` and twice the bias."""
    form, unscaled = format_of(r), polynomial(r, (1.0, 1.0, *coefficients))
    for row in rows_of(target).get("a * 2**b", ()):
        if row.result == r.dtype.scalar and r.dtype.bytes >= row.variants[-1].bytes:
            return instruction(row, [unscaled, n])
    # Scaling in two halves reaches subnormals and infinity with one rounding.
    half = exponents >> 1
    first, second = (from_bits(each << form.fraction_bits) for each in (half, exponents - half))
    return unscaled * first * second


def _one_minus_exp(x: Expr) -> Expr:
    """`1 - exp(x)` without cancellation, for `x` between -80 and 0."""
    form = format_of(x)
    n, exponent = nearest_multiple(x, LN2, offset=form.bias)
    # One piece of log(2) is enough: its error grows as `n` and is then scaled by `2**n`.
    r = muladd(n, -float(LN2), x)
    excess = muladd(r * r, polynomial(r, EXP[x.dtype.bits]), r)
    scale = from_bits(exponent << form.fraction_bits)
    return muladd(-scale, excess, 1.0 - scale)


def sigmoid(target: Target, x: Expr) -> Expr:
    # exp(-x) would overflow where the result is still a subnormal.
    bits = x.dtype.bits
    small = _bounded_exp(target, -at_most(magnitude(x), EXP_LIMIT[bits]), None, EXP[bits])
    return where(x > 0.0, 1.0, small) / (small + 1.0)


def tanh(target: Target, x: Expr) -> Expr:
    rise = _one_minus_exp(at_most(magnitude(x), _TANH_LIMIT[x.dtype.bits]) * -2.0)
    return flip_sign(rise / (2.0 - rise), x)


def erf(target: Target, x: Expr) -> Expr:
    size = at_most(magnitude(x), _ERF_LIMIT[x.dtype.bits])
    log_erfc = muladd(size, polynomial(size, LOG_ERFC[x.dtype.bits]), -size)
    return flip_sign(_one_minus_exp(log_erfc), x)
