"""Rounds floats to whole numbers, with plain arithmetic where the target has no instruction."""

from tedsl.backend.math.floats import flip_sign, format_of, like, magnitude, where
from tedsl.ir import builder
from tedsl.ir.expr import Expr
from tedsl.target.target import Target


def nearbyint(target: Target, x: Expr) -> Expr:
    if target.can("float_rounding"):
        return builder.call("nearbyint", x)
    # From here up every float is whole, so adding it rounds the fraction away.
    whole = 2.0 ** format_of(x).fraction_bits
    size = magnitude(x)
    return where(size < whole, flip_sign(size + whole - whole, x), x)


def floor(target: Target, x: Expr) -> Expr:
    if target.can("float_rounding"):
        return builder.call("floor", x)
    nearest = nearbyint(target, x)
    return nearest - where(nearest > x, 1.0, like(x, 0.0))


def ceil(target: Target, x: Expr) -> Expr:
    if target.can("float_rounding"):
        return builder.call("ceil", x)
    return -floor(target, -x)


def trunc(target: Target, x: Expr) -> Expr:
    if target.can("float_rounding"):
        return builder.call("trunc", x)
    return flip_sign(floor(target, magnitude(x)), x)


def round_(target: Target, x: Expr) -> Expr:
    # Adding a half itself would carry the float just below a half up to one.
    almost_half = 0.5 - 2.0 ** -(format_of(x).fraction_bits + 2)
    return flip_sign(trunc(target, magnitude(x) + almost_half), x)
