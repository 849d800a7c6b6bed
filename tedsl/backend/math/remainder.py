"""`//` and `%` on floats, as Python has them, and their truncating forms.

All rest on an exact remainder, worked out in float64. `x - floor(x / y) * y` would not do: it can
have the wrong sign, and changes with fused multiply-add.
"""

import math

from tedsl.backend.math.floats import (
    equal,
    exact_product,
    flip_sign,
    from_bits,
    like,
    magnitude,
    rarely,
    to_signed_bits,
    where,
)
from tedsl.backend.math.rounding import nearbyint
from tedsl.ir import builder
from tedsl.ir.builder import cast
from tedsl.ir.dtypes import FLOAT64
from tedsl.ir.expr import Expr
from tedsl.target.target import Target

_SQUARINGS = 6


def truncmod(target: Target, x: Expr, y: Expr) -> Expr:
    return cast(x.dtype, _remainder(target, cast(FLOAT64, x), cast(FLOAT64, y)))


def floormod(target: Target, x: Expr, y: Expr) -> Expr:
    a, b = cast(FLOAT64, x), cast(FLOAT64, y)
    rest = _remainder(target, a, b)
    return cast(x.dtype, flip_sign(magnitude(where(_opposed(rest, b), rest + b, rest)), b))


def truncdiv(target: Target, x: Expr, y: Expr) -> Expr:
    return _quotient(target, x, y, round_down=False)


def floordiv(target: Target, x: Expr, y: Expr) -> Expr:
    return _quotient(target, x, y, round_down=True)


def _quotient(target: Target, x: Expr, y: Expr, round_down: bool) -> Expr:
    a, b = cast(FLOAT64, x), cast(FLOAT64, y)
    rest = _remainder(target, a, b)
    whole = nearbyint(target, (a - rest) / b)
    if round_down:
        whole = where(_opposed(rest, b), whole - 1.0, whole)
    signed = flip_sign(flip_sign(magnitude(whole), a), b)
    return cast(x.dtype, where(equal(b, 0.0), a / b, signed))


def _opposed(rest: Expr, divisor: Expr) -> Expr:
    return flip_sign(rest, divisor) < 0.0


def _remainder(target: Target, x: Expr, y: Expr) -> Expr:
    """C's `fmod`."""
    a, b = magnitude(x), magnitude(y)
    # Either the quotient has too many digits, or its product with `b` may overflow.
    hard = (a >= b * 2.0**51) | (a >= 2.0**1022)
    rest = rarely(hard, _by_squaring(target, a, b), _centred(target, a, b))
    rest = where(rest < 0.0, rest + b, magnitude(rest))
    defined = (a < math.inf) & (b > 0.0)
    return where(defined, where(a < b, x, flip_sign(rest, x)), like(x, math.nan))


def _centred(target: Target, a: Expr, b: Expr) -> Expr:
    """Exactly `a` less about the nearest multiple of `b`."""
    product, error = exact_product(target, nearbyint(target, a / b), b)
    return a - product - error


def _by_squaring(target: Target, a: Expr, b: Expr) -> Expr:
    """`a` modulo a smaller `b`, as `A 2**shift` modulo `B` for their whole significands."""
    (whole, a_exponent), (modulus, b_exponent) = _whole_significand(a), _whole_significand(b)
    shift = a_exponent - b_exponent

    def reduced(value: Expr) -> Expr:
        return _centred(target, value, modulus)

    def times(left: Expr, right: Expr) -> Expr:
        product, error = exact_product(target, left, right)
        return reduced(reduced(product) + error)

    scale = reduced(_two_to(shift >> _SQUARINGS))
    for bit in reversed(range(_SQUARINGS)):
        scale = times(scale, scale)
        scale = where(equal(shift & 1 << bit, 0), scale, reduced(scale + scale))
    return times(scale, reduced(whole)) * 2.0**-52 * _two_to(b_exponent - 1023)


def _whole_significand(x: Expr) -> tuple[Expr, Expr]:
    """The whole `m` and the `e` for which `x = m 2**(e - 1075)`."""
    field = to_signed_bits(x) >> 52
    exponent = builder.binary("max", field, like(field, 1))
    return x * _two_to(1024 - exponent) * 2.0**51, exponent


def _two_to(exponent: Expr) -> Expr:
    return from_bits(exponent + 1023 << 52)
