"""sin, cos and tan: the argument less a multiple of pi/2 goes into two polynomials."""

from collections.abc import Callable

from tedsl.backend.math.coefficients import COS, SIN, TWO_OVER_PI
from tedsl.backend.math.floats import (
    equal,
    fast_sum,
    flip_sign,
    format_of,
    like,
    magnitude,
    muladd,
    nearest_multiple,
    pieces,
    polynomial,
    rarely,
    to_bits,
    where,
)
from tedsl.ir.builder import cast
from tedsl.ir.dtypes import FLOAT64, INT32, UINT32, UINT64
from tedsl.ir.expr import Expr
from tedsl.target.target import Target

_HALF_PI = 1 / TWO_OVER_PI
# (bits, whether multiply-add is fused) -> the arguments below which subtracting multiples of these
# pieces of pi/2 is accurate (Cody and Waite). Unfused, all products but the last must be exact.
_SHORT_REDUCTIONS = {
    (32, True): (2.0**17, pieces(_HALF_PI, 24, 24, 24)),
    (32, False): (2.0**12, pieces(_HALF_PI, 12, 12, 12, 24)),
    (64, True): (2.0**30, pieces(_HALF_PI, 53, 53, 53)),
    (64, False): (2.0**20, pieces(_HALF_PI, 33, 33, 33, 53)),
}
_WORD_MASK = 2**32 - 1
# Words of 2/pi that cover the argument's digits, the result's, and the worst cancellation.
_WINDOW_WORDS = {32: 3, 64: 6}
# Zero bits put before the binary point of 2/pi, where the window of a modest argument starts.
_PADDING = 64


def sin(target: Target, x: Expr) -> Expr:
    return flip_sign(_reduced(target, magnitude(x), 0, _sine_in_quadrant), x)


def cos(target: Target, x: Expr) -> Expr:
    return _reduced(target, magnitude(x), 1, _sine_in_quadrant)


def tan(target: Target, x: Expr) -> Expr:
    return flip_sign(_reduced(target, magnitude(x), 0, _tangent_in_quadrant), x)


def _reduced(
    target: Target, x: Expr, quarter_turns: int, function: Callable[[Expr, Expr], Expr]
) -> Expr:
    """`function` of the quadrant and remainder of `x + quarter_turns * pi/2`, for `x >= 0`."""
    fused = target.can("fused_multiply_add")
    limit, half_pi = _SHORT_REDUCTIONS[x.dtype.bits, fused]
    n, quadrant = nearest_multiple(x, _HALF_PI, offset=quarter_turns)
    r = x
    for piece in half_pi:
        r = muladd(n, -piece, r)

    far_quadrant, far_r = _long_reduction(x)
    far = function(far_quadrant + quarter_turns, far_r) + (x - x)  # NaN at infinity.
    return rarely(x >= limit, far, function(quadrant, r))


def _sine_and_cosine(r: Expr) -> tuple[Expr, Expr]:
    bits, square = r.dtype.bits, r * r
    sine = muladd(r * square, polynomial(square, SIN[bits]), r)
    return sine, polynomial(square, (1.0, *COS[bits]))


def _sine_in_quadrant(quadrant: Expr, r: Expr) -> Expr:
    """`sin(quadrant * pi/2 + r)`."""
    value = where(equal(quadrant & 1, 0), *_sine_and_cosine(r))
    return flip_sign(value, quadrant << r.dtype.bits - 2)


def _tangent_in_quadrant(quadrant: Expr, r: Expr) -> Expr:
    is_even, (sine, cosine) = equal(quadrant & 1, 0), _sine_and_cosine(r)
    return where(is_even, sine, -cosine) / where(is_even, cosine, sine)


def _long_reduction(x: Expr) -> tuple[Expr, Expr]:
    """The quadrant and remainder of any large argument (Payne and Hanek, 1983).

    Multiplies the significand by 2/pi in fixed point, in 32-bit words. The leading digits of 2/pi
    only add whole turns, so the exponent chooses a window that skips them.
    """
    form, bits = format_of(x), to_bits(x)
    implicit = 1 << form.fraction_bits
    significand = cast(UINT64, bits & implicit - 1 | implicit)
    digits = [significand] if x.dtype.bits == 32 else [significand & _WORD_MASK, significand >> 32]
    skipped = _PADDING - 2 - form.bias - form.fraction_bits
    start = cast(UINT32, bits >> form.fraction_bits) + skipped
    window = _window(start, 2 * form.bias + skipped, _WINDOW_WORDS[x.dtype.bits])

    # Least significant word first. What is carried out of the last is whole turns.
    words = [like(significand, 0)] * len(window)
    for place, digit in enumerate(digits):
        carry = like(significand, 0)
        for at in range(place, len(words)):
            total = digit * cast(UINT64, window[at - place]) + words[at] + carry
            words[at], carry = total & _WORD_MASK, total >> 32

    # The top two bits count quarter turns; the rest, taken as signed, is the remainder.
    top, *lower = (cast(UINT32, word) for word in reversed(words))
    quadrant = top + (1 << 29) >> 30
    high = cast(FLOAT64, cast(INT32, top - (quadrant << 30))) * 2.0**-30
    low = like(high, 0.0)
    for place, word in enumerate(lower, start=1):
        high, error = fast_sum(high, cast(FLOAT64, word) * 2.0 ** (-30 - 32 * place))
        low += error
    half_pi, half_pi_low = pieces(_HALF_PI, 53, 53)
    r = muladd(high, half_pi, muladd(high, half_pi_low, low * half_pi))
    return cast(bits.dtype, quadrant), cast(x.dtype, r)


def _window(start: Expr, last_start: int, count: int) -> list[Expr]:
    """`count` words of the padded 2/pi from bit `start` on, least significant first.

    A barrel shifter over constants does the work of a table, and needs no gather.
    """
    stages = (last_start // 32).bit_length()
    words = [
        like(start, int(TWO_OVER_PI * 2 ** (32 * (at + 1)) / 2**_PADDING) & _WORD_MASK)
        for at in range(2**stages + count)
    ]
    for stage in reversed(range(stages)):
        stay = equal(start & 32 << stage, 0)
        words = [where(stay, *pair) for pair in zip(words, words[2**stage :], strict=False)]
    shift = start & 31
    return [words[at] << shift | words[at + 1] >> 1 >> 31 - shift for at in reversed(range(count))]
