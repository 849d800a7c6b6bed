"""Attention with heads that share their keys, and the rotation that gives it positions."""

import math
from collections.abc import Callable
from typing import Any

from tedsl import te
from tedsl.ops.declaring.broadcasting import Indexed
from tedsl.ops.declaring.sizes import Size
from tedsl.te import Tensor


def heads_of(x: Indexed, count: int, depth: int, start: int = 0) -> Tensor:
    """(batch, count, length, depth), from the columns of (batch, length, width) after `start`."""
    element = lambda b, h, s, d: x(b, s, start + h * depth + d)
    return te.compute((x.shape[0], count, x.shape[1], depth), element, "heads")


def merged(x: Tensor) -> Tensor:
    """The inverse of `heads_of`."""
    batch, count, length, depth = x.shape
    element = lambda b, s, c: x[b, c // depth, s, c % depth]
    return te.compute((batch, length, count * depth), element, "merged")


def rotated(
    x: Tensor, cos: Tensor, sin: Tensor, position: Callable[[Any, Any], Any], is_interleaved: bool
) -> Tensor:
    """Turns pairs of each head's first values by the angles in the tables' row `position(b, s)`."""
    half = cos.shape[1]
    shape = x.shape[0], x.shape[2], half
    c, s = (
        te.compute(shape, lambda b, t, d: each[position(b, t), d], "angles") for each in (cos, sin)
    )

    def element(b: Any, h: Any, t: Any, d: Any) -> Any:
        gap, angle = (1, d // 2) if is_interleaved else (half, d % half)
        is_first = (d % 2).equal(0) if is_interleaved else d < half
        other = te.if_then_else(is_first, -x[b, h, t, d + gap], x[b, h, t, d - gap])
        turned = x[b, h, t, d] * c[b, t, angle] + other * s[b, t, angle]
        return te.if_then_else(d < 2 * half, turned, x[b, h, t, d])

    return te.compute(x.shape, element, "rotated")


def attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adjusted: Callable[..., Any],
    length: Size,
    is_causal: bool = False,
    sink: Callable[[Any], Any] | None = None,
) -> Tensor:
    """The softmax over the first `length` keys of `adjusted(q . k, b, h, s, t)`, times the values.

    If it `is_causal`, the last query sees the last key, and none sees a later one than its own.
    `sink` gives each head a further score, which has no value.
    """
    batch, heads, count, depth = q.shape
    share, d = heads // k.shape[1], te.reduce_axis((0, depth), "d")
    shape = batch, heads, count, length
    product = lambda b, h, s, t: te.sum(q[b, h, s, d] * k[b, h // share, t, d], d)
    products = te.compute(shape, product, "products")

    def score(b: Any, h: Any, s: Any, t: Any) -> Any:
        value = adjusted(products[b, h, s, t], b, h, s, t)
        return te.if_then_else(t <= s + length - count, value, -math.inf) if is_causal else value

    scores, t = te.compute(shape, score, "scores"), te.reduce_axis((0, length), "t")
    peak = lambda b, h, s: te.max(scores[b, h, s, t], t, init=sink and sink(h))
    peaks = te.compute(shape[:3], peak, "peaks", attrs={"cancels": True})
    powers = te.compute(shape, lambda *i: te.exp(scores(*i) - peaks(*i[:3])), "powers")
    start = lambda b, h, s: sink and te.exp(sink(h) - peaks[b, h, s])
    totals = te.compute(shape[:3], lambda *i: te.sum(powers(*i, t), t, init=start(*i)), "totals")
    mix = lambda b, h, s, c: te.sum(powers[b, h, s, t] * v[b, h // share, t, c], t)
    mixed = te.compute((*shape[:3], v.shape[3]), mix, "mixed")
    return te.compute(mixed.shape, lambda *i: mixed(*i) * (1 / totals(*i[:3])), "attended")
