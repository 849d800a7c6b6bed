"""Keeps Winograd local: a value affects only the outputs whose window holds it.

The transforms mix all the data under a tile, so its rounding error grows with the tile's largest
value, and a NaN spreads over it. A tile is summed directly if that value is not finite, or dwarfs
the largest in one of its windows. A window of zeros gives exactly zero, so it needs no direct sum.

A value counts by its channel's weights. An outlier is measured by the filter that heeds its channel
most, and a window by the filter that heeds each channel least. So a loud channel cannot hide an
outlier from a filter that has no weights for that channel.

Magnitudes are compared as integers: a float's bits are in the order of its size, with NaN last.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tedsl import te, tir
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.convolution.tiles import Tiles
from tedsl.ops.declaring.axes import reduce_along
from tedsl.ops.declaring.checks import known_contents
from tedsl.te import Tensor

# A tile's largest value may be 2**7 times a window's: the error is then about 5e-4 of the latter.
# A transform of more points than the second number rounds twice as much, and so halves that range.
_RANGE_BITS, _SHORT_TRANSFORM = 7, 6
# A channel counts in a window as at most this many times its weakest link to any filter.
_SLACK = 16
# With links this uneven, ordinary data uses up the range above.
_UNEVEN = 256
# Each channel counts by its largest weight, or by this. Below `_HUGE` no transform then overflows.
_LEAST_WEIGHT, _HUGE = 2.0**-30, 2.0**80


def guarded(tiles: Tiles, data: Tensor, fast: Callable[..., Any]) -> Callable[..., Any]:
    """The result at `n, c, h, w`: `fast`'s, unless that would be spoilt. `data` is padded."""
    conv, (rise, run) = tiles.conv, (each.outputs for each in tiles.sides)
    is_even = (links := link_ratios(conv.weight)) is not None and links.max() <= _SLACK
    window = _window_magnitudes(conv, data, _channel_weights(conv.weight, 1 if is_even else 2))
    is_unsafe = _unsafe_tiles(window, tiles, np.dtype(str(data.dtype)))
    axes = conv.reduce_axes()

    def total(n: Any, c: Any, h: Any, w: Any) -> Any:
        term = data(n, *conv.window(c, h, w, *axes)) * conv.weight(c, *axes)
        return te.sum(term, axis=axes, where=is_unsafe[n, h // rise, w // run] != 0)

    direct = te.compute(conv.shape, total, "direct", attrs={"unlikely": True})

    def element(n: Any, c: Any, h: Any, w: Any) -> Any:
        # Where the tile is safe, the direct sum has no terms, and so is the zero that is needed.
        is_fast = (window[n, 0, h, w] & ~is_unsafe[n, h // rise, w // run]) != 0
        return tir.Select(is_fast, fast(n, c, h, w), direct[n, c, h, w])

    return element


def link_ratios(weight: Tensor) -> np.ndarray | None:
    """For each channel, how many times more one filter heeds it than another, if that is known."""
    if (array := known_contents(weight)) is None:
        return None
    links = np.abs(array).max((2, 3)).astype("float64")
    links = links[links.any(1)]
    with np.errstate(all="ignore"):
        links /= links.max(1, keepdims=True)
        return np.nan_to_num(links.max(0, initial=0) / links.min(0, initial=1), nan=1)


def mostly_trips(weight: Tensor) -> bool:
    """Whether most channels are all but unused by some filter, so that few tiles would be safe."""
    links = link_ratios(weight)
    return links is not None and bool(np.mean(links > _UNEVEN) > 0.5)


def _channel_weights(weight: Tensor, kinds: int) -> Tensor:
    """What each channel counts by: first in an outlier, and last in a window."""
    (filters, depth, *_), magnitude = weight.shape, lambda *i: te.abs(weight(*i))
    links = reduce_along(te.max, magnitude, weight.shape, [2, 3], "weight_max")
    rows = reduce_along(te.max, links, (filters, depth), [1], "filter_max")
    f, other = (te.reduce_axis((0, filters), "filter") for _ in range(2))
    top = te.compute((), lambda: te.max(rows[other], other), "largest_weight")

    def over_filters(reducer: Callable[..., Any], name: str) -> Tensor:
        share = lambda c: reducer(links[f, c] / rows[f], f, where=rows[f] != 0)
        return te.compute((depth,), share, name)

    most, fewest = over_filters(te.max, "strongest_link"), over_filters(te.min, "weakest_link")

    def scale(c: Any, kind: Any) -> Any:
        strongest = te.max(te.max(most[c], 0) * top(), _LEAST_WEIGHT)
        weakest = te.min(strongest, te.min(fewest[c], 1) * top() * _SLACK)
        return strongest if kinds == 1 else tir.Select(kind == 0, strongest, weakest)

    return te.compute((depth, kinds), scale, "weight_scale")


def _window_magnitudes(conv: Convolution, data: Tensor, scale: Tensor) -> Tensor:
    """For each kind of scale, the bits of the largest weighted value in each window."""
    batch, depth, height, width = data.shape
    magnitude = lambda value: tir.reinterpret(f"int{data.dtype.bits}", te.abs(value))
    c = te.reduce_axis((0, depth), "c")
    pixel = te.compute(
        (batch, scale.shape[1], height, width),
        lambda n, k, h, w: te.max(magnitude(data[n, c, h, w] * scale[c, k]), c),
        "pixel_max",
    )
    (rows, columns), (down, right) = conv.kernel, conv.stride
    y, x = te.reduce_axis((0, rows), "y"), te.reduce_axis((0, columns), "x")
    return te.compute(
        (batch, scale.shape[1], (height - rows) // down + 1, (width - columns) // right + 1),
        lambda n, k, h, w: te.max(pixel[n, k, h * down + y, w * right + x], [y, x]),
        "window_max",
    )


def _unsafe_tiles(window: Tensor, tiles: Tiles, dtype: np.dtype) -> Tensor:
    """All ones for a tile that needs a direct sum, else zero."""
    (batch, kinds, *_), (rise, run) = window.shape, (each.outputs for each in tiles.sides)
    huge = int(np.array(_HUGE, dtype).view(str(window.dtype)))
    bits = _RANGE_BITS - sum(each.points > _SHORT_TRANSFORM for each in tiles.sides)
    reach = bits << np.finfo(dtype).nmant

    def element(n: Any, th: Any, tw: Any) -> Any:
        def of_kind(kind: int, counts: tuple[int, int]) -> list[Any]:
            return [window(n, kind, th * rise + y, tw * run + x) for y, x in np.ndindex(counts)]

        loud = functools.reduce(te.max, of_kind(0, tiles.windows))
        pairs = zip(of_kind(0, (rise, run)), of_kind(kinds - 1, (rise, run)), strict=True)
        quiet = functools.reduce(te.min, (tir.Select(x == 0, loud, least) for x, least in pairs))
        return -te.any(loud >= huge, loud - quiet > reach).astype(window.dtype)

    return te.compute((batch, tiles.down, tiles.across), element, "unsafe_tiles")
