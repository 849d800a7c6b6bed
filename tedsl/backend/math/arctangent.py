"""atan and atan2: the lesser coordinate over the greater goes into one polynomial."""

from tedsl.backend.math.coefficients import ATAN, TWO_OVER_PI
from tedsl.backend.math.floats import (
    equal,
    flip_sign,
    format_of,
    like,
    magnitude,
    muladd,
    pieces,
    polynomial,
    to_signed_bits,
    where,
)
from tedsl.ir.expr import Expr
from tedsl.target.target import Target


def atan(target: Target, x: Expr) -> Expr:
    size = magnitude(x)
    is_steep = size > 1.0
    angle = _up_to_an_eighth_turn(where(is_steep, 1.0 / size, size))
    return flip_sign(where(is_steep, _turns_less(1, angle), angle), x)


def atan2(target: Target, y: Expr, x: Expr) -> Expr:
    rise, run = magnitude(y), magnitude(x)
    is_steep = rise > run
    ratio = where(is_steep, run, rise) / where(is_steep, rise, run)
    # Two zeros and two infinities have an angle, though their ratio is NaN.
    ratio = where(equal(rise, run), where(equal(run, 0.0), 0.0, like(x, 1.0)), ratio)
    angle = _up_to_an_eighth_turn(ratio)
    is_left = to_signed_bits(x) < 0
    steep = _turns_less(1, where(is_left, -angle, angle))
    return flip_sign(where(is_steep, steep, where(is_left, _turns_less(2, angle), angle)), y)


def _up_to_an_eighth_turn(ratio: Expr) -> Expr:
    square = ratio * ratio
    return muladd(ratio * square, polynomial(square, ATAN[ratio.dtype.bits]), ratio)


def _turns_less(quarters: int, angle: Expr) -> Expr:
    """`quarters * pi/2 - angle`."""
    digits = format_of(angle).fraction_bits + 1
    high, low = pieces(quarters / TWO_OVER_PI, digits, digits)
    return like(angle, high) - (angle - like(angle, low))
