"""Keeps Winograd local: a value affects only the outputs whose window holds it.

The transforms mix all the data under a tile, so its rounding error grows with the tile's largest
value, and a NaN spreads over it. A tile is summed directly if that value is not finite, or dwarfs
the largest in one of its windows. A window of zeros gives exactly zero, so it needs no direct sum.

Magnitudes are compared as integers: a float's bits are in the order of its size, with NaN last.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tedsl import te, tir
from tedsl.ops.conv.problem import Convolution
from tedsl.te import Tensor

# A tile's largest value may be 2**7 times a window's: the error is then about 5e-4 of the latter.
_RANGE_BITS = 7
# Each channel counts by its largest weight, or by this. Below `_HUGE` no transform then overflows.
_LEAST_WEIGHT, _HUGE = 2.0**-30, 2.0**80


def guarded(
    conv: Convolution, data: Tensor, m: int, fast: Callable[..., Any]
) -> Callable[..., Any]:
    """The result at `n, c, h, w`: `fast`'s, unless that would be spoilt. `data` is padded."""
    window = _window_magnitudes(conv, data)
    is_unsafe = _unsafe_tiles(window, m, np.dtype(str(data.dtype)))
    axes = conv.reduce_axes()

    def total(n: Any, c: Any, h: Any, w: Any) -> Any:
        term = data(n, *conv.window(c, h, w, *axes)) * conv.weight(c, *axes)
        return te.sum(term, axis=axes, where=is_unsafe[n, h // m, w // m] != 0)

    direct = te.compute(conv.shape, total, "direct")

    def element(n: Any, c: Any, h: Any, w: Any) -> Any:
        # Where the tile is safe, the direct sum has no terms, and so is the zero that is needed.
        is_fast = (window[n, h, w] & ~is_unsafe[n, h // m, w // m]) != 0
        return tir.Select(is_fast, fast(n, c, h, w), direct[n, c, h, w])

    return element


def _window_magnitudes(conv: Convolution, data: Tensor) -> Tensor:
    """For each output, the bits of the largest weighted value in its window."""
    batch, depth, height, width = data.shape
    weight, bits = conv.weight, f"int{data.dtype.bits}"
    magnitude = lambda value: tir.reinterpret(bits, te.abs(value))
    axes = [te.reduce_axis((0, each), "r") for each in (weight.shape[0], 3, 3)]
    largest = te.compute(
        (depth,), lambda c: te.max(magnitude(weight(axes[0], c, *axes[1:])), axes), "weight_max"
    )
    least = magnitude(te.const(_LEAST_WEIGHT, data.dtype))
    scale = te.compute(
        (depth,), lambda c: tir.reinterpret(data.dtype, te.max(largest[c], least)), "weight_scale"
    )
    c = te.reduce_axis((0, depth), "c")
    pixel = te.compute(
        (batch, height, width),
        lambda n, h, w: te.max(magnitude(data[n, c, h, w] * scale[c]), c),
        "pixel_max",
    )
    taps = [(y, x) for y in range(3) for x in range(3)]
    return te.compute(
        (batch, height - 2, width - 2),
        lambda n, h, w: functools.reduce(te.max, (pixel[n, h + y, w + x] for y, x in taps)),
        "window_max",
    )


def _unsafe_tiles(window: Tensor, m: int, dtype: np.dtype) -> Tensor:
    """All ones for a tile that needs a direct sum, else zero."""
    batch, height, width = window.shape
    huge = int(np.array(_HUGE, dtype).view(str(window.dtype)))
    reach = _RANGE_BITS << np.finfo(dtype).nmant

    def element(n: Any, th: Any, tw: Any) -> Any:
        values = [window[n, th * m + y, tw * m + x] for y in range(m) for x in range(m)]
        loud = functools.reduce(te.max, values)
        quiet = functools.reduce(te.min, (tir.Select(each == 0, loud, each) for each in values))
        return -te.any(loud >= huge, loud - quiet > reach).astype(window.dtype)

    return te.compute((batch, height // m, width // m), element, "unsafe_tiles")
