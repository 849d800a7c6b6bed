"""Powers, with the special cases of C's `pow`, and the reciprocal square root."""

import math
from collections.abc import Callable

from tedsl.backend.math.coefficients import ATANH_SHORT, EXP
from tedsl.backend.math.exponential import EXP_LIMIT, exp_of_sum
from tedsl.backend.math.floats import (
    at_least,
    at_most,
    equal,
    exact_product,
    flip_sign,
    like,
    magnitude,
    muladd,
    where,
)
from tedsl.backend.math.logarithm import log_as_sum, log_of_double
from tedsl.backend.math.rounding import nearbyint
from tedsl.backend.selection.calls import instruction
from tedsl.ir import builder
from tedsl.ir.dtypes import FLOAT64
from tedsl.ir.expr import Expr
from tedsl.target.instructions import rows_of
from tedsl.target.target import Target

# An exponent this large overflows or underflows with every base but 1.
_HUGE = 2.0**70


def rsqrt(target: Target, x: Expr) -> Expr:
    for row in rows_of(target).get("rsqrt14(a)", ()):
        if row.result == x.dtype.scalar:
            # One step of Newton's method, which gives NaN where the estimate is 0 or infinite.
            guess = instruction(row, [x])
            error = muladd(-(x * guess), guess, 1.0)
            return where(equal(error, error), muladd(guess * 0.5, error, guess), guess)
    return 1.0 / builder.call("sqrt", x)


def _root(x: Expr) -> Expr:
    """Unlike `sqrt`, a power of a half is positive at -0 and at minus infinity."""
    return where(equal(x, -math.inf), math.inf, magnitude(builder.call("sqrt", x)))


_CONSTANT_POWERS: dict[float, Callable[[Expr], Expr]] = {
    -1.0: lambda x: 1.0 / x,
    -0.5: lambda x: 1.0 / _root(x),
    0.5: _root,
    1.0: lambda x: x,
    2.0: lambda x: x * x,
    3.0: lambda x: x * x * x,
    4.0: lambda x: (x * x) * (x * x),
}


def fixed_power(target: Target, x: Expr, y: Expr) -> Expr:
    """A power whose exponent was declared as a number."""
    shortcut = _CONSTANT_POWERS.get(builder.uniform_value(y))
    return shortcut(x) if shortcut else power(target, x, y)


def exp10(target: Target, x: Expr) -> Expr:
    return power(target, like(x, 10.0), x)


def power(target: Target, x: Expr, y: Expr) -> Expr:
    # exp multiplies the logarithm's relative error by up to 745, so that needs extra digits.
    base, exponent = builder.cast(FLOAT64, x), builder.cast(FLOAT64, y)
    bounded = at_least(at_most(exponent, _HUGE), -_HUGE)
    if x.dtype.bits == 32:
        size = exp_of_sum(
            target, bounded * log_of_double(magnitude(base), ATANH_SHORT[64]), None, EXP[32]
        )
    else:
        high, low = log_as_sum(target, magnitude(base))
        product, error = exact_product(target, bounded, high)
        in_range = magnitude(product) < EXP_LIMIT[64]
        tail = where(in_range, muladd(bounded, low, error), like(product, 0.0))
        size = exp_of_sum(target, product, tail, EXP[64])
    return builder.cast(x.dtype, _with_edges(target, base, exponent, size))


def _with_edges(target: Target, x: Expr, y: Expr, size: Expr) -> Expr:
    """The power of `x`, given that of its magnitude."""
    whole = equal(nearbyint(target, y), y)
    odd = whole & ~equal(nearbyint(target, y * 0.5), y * 0.5)
    result = where(odd, flip_sign(size, x), size)
    result = where((x < 0.0) & (x > -math.inf) & ~whole, math.nan, result)
    return where(equal(x, 1.0) | equal(y, 0.0), 1.0, result)
