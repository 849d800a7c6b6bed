"""Winograd convolution in integers, for targets that multiply int16 about as fast as int8.

Scaled to whole numbers, the transformed data and weights fit int16. The sums may wrap around in
int32, but they end as a known multiple of the result modulo 2**32, which gives the result exactly
if it is small enough. The weights must prove that it is.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tedsl import te
from tedsl.ops.conv.cook_toom import Matrix, Transforms, apply_row, transforms
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.conv.tiles import Tiles, can_be_tiled
from tedsl.ops.int8.images import blocked_data, store_planes
from tedsl.ops.int8.product import FETCH_COST, Product, channel_block, extreme_products, offsets
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor

# The square of the denominators' common multiple in F(outputs, 3).
_MULTIPLES = {2: 2**2, 4: 24**2}
# With rows that sum to no more, int8 weights stay within int16 when both sides are transformed.
_ROW_SUM = 15
# In tiles.
_LONG_BAND = 48


def _whole_transforms(outputs: int) -> Transforms:
    exact, scale = transforms(outputs, 3, whole=True), math.isqrt(_MULTIPLES[outputs])
    weight = np.array([[round(each * scale) for each in row] for row in exact.weight])
    moved = np.where(np.abs(weight).sum(axis=1) > _ROW_SUM, 2, 1)
    matrices = np.array(exact.output) * moved, weight // moved[:, None], np.array(exact.data)
    return Transforms(*(tuple(tuple(map(int, row)) for row in each) for each in matrices))


def _twos(number: int) -> int:
    return (number & -number).bit_length() - 1


def exact_sizes(conv: Convolution) -> list[int]:
    """The outputs along a tile's side with which no data can give a wrong result."""
    if not can_be_tiled(conv) or conv.weight.dtype != "int8":
        return []
    extremes = extreme_products(conv.weight, str(conv.data.dtype))
    if extremes is None:
        return []
    largest = max(np.abs(each.sum(axis=(1, 2, 3))).max() for each in extremes)
    return [size for size, each in _MULTIPLES.items() if largest < 2 ** (31 - _twos(each))]


def instructions(conv: Convolution, outputs: int) -> float:
    """One image's time, in vector instructions: transforms, and products or fetching weights."""
    _, filters, height, width = conv.shape
    depth, block = conv.data.shape[1], channel_block(conv.target)
    tiles = ceil_div(height, outputs) * ceil_div(width, outputs)
    products = Product.of_words(conv.target, filters).instructions(filters, tiles, depth)
    moves = tiles * (8 * ceil_div(depth, block) + 12 * ceil_div(filters, conv.target.lanes(32)))
    return float((outputs + 2) ** 2 * (max(products, 2 * FETCH_COST * depth * filters) + moves))


def winograd(conv: Convolution, knobs: Knobs, zero_point: int, m: int) -> Tensor:
    batch, filters = conv.shape[:2]
    depth, block = conv.data.shape[1], channel_block(conv.target)
    tiles, matrices = Tiles(conv, m, block, unrolled=1), _whole_transforms(m)
    size, down, across = tiles.size, tiles.down, tiles.across
    product = Product.of_words(conv.target, filters)
    terms, blocks = product.instruction.depth, ceil_div(depth, block)

    # A band is some rows of tiles, transformed just before they are multiplied. Each band reads
    # all the weights, so if those do not stay in cache it must be long enough to repay that.
    cache, row_bytes = conv.target.cache_bytes(2), 2 * size * size * across * depth
    is_cached = 2 * size * size * depth * filters <= cache
    fitting = max(cache // 4 // row_bytes, ceil_div(1 if is_cached else _LONG_BAND, across))
    rows = knobs.choice("int8.rows", tiles.band_rows(fitting if down >= 4 * fitting else down))
    count, channels = knobs.choice("int8.tile", product.tiles(rows * across, filters, block))
    unrolled = knobs.choice("int8.unroll", product.unrollings)
    prefetches = knobs.choice("int8.prefetch", [not is_cached, is_cached])

    data = blocked_data(conv, block, tiles.data_size, zero_point)
    half_data = tiles.half_data(matrices.data, lambda *at: data.padded[at].astype("int16"))
    points = te.compute(
        (batch, size, size, tiles.count, blocks * block),
        lambda n, a, b, t, c: apply_row(
            matrices.data, b, lambda x: half_data[n, t, c // block, x, a, c % block]
        ),
        "data_points",
    )
    panels, steps = ceil_div(filters, channels), blocks * block // terms
    weight = _transformed_weights(
        conv, matrices.weight, (panels, size, size, steps, channels, terms)
    )
    step = te.reduce_axis((0, steps), "step")
    sums = te.compute(
        (batch, panels, size, size, tiles.count, channels, 1),
        lambda n, co, a, b, t, vc, _: product.instruction.total(
            lambda k: (points[n, a, b, t, step * terms + k], weight[co, a, b, step, vc, k]), [step]
        ),
        "sums",
    )
    half_output, output = tiles.output(
        matrices.output,
        lambda *at: sums(*at, 0),
        channels,
        lambda multiple: _exact_quotient(multiple, _MULTIPLES[m]),
    )
    added = offsets(conv.weight, conv.bias, zero_point)

    def apply(s: Schedule, group: Group) -> None:
        data.schedule(s, group)
        parallelize(s[weight], s[weight].op.axis[:1], estimate(*weight.shape))
        tiles.schedule_result(s, group, (half_output, output), rows, channels, store_planes)

        transform = s[points]
        n, a, b, t, c = transform.op.axis
        c, lane = transform.split(c, block)
        transform.reorder(n, t, c, a, b, lane)
        # Rows a power of two apart would all fall in one set of the cache.
        transform.storage_align(b, 64, 32)
        s[sums].storage_align(s[sums].op.axis[3], 32, 16)
        tiles.schedule_transform(s, half_data, transform, c)

        s[sums].compute_at(s[group.last], tiles.share_out(s[group.last], transform, rows))
        if prefetches:
            s[sums].prefetch(weight, s[sums].op.axis[3], 1)
        product.tensorize(s[sums], s[sums].op.axis[-3], count, steps * terms, unrolled)

    stages = (*data.stages, half_data, points, weight, sums, half_output, output, *added)
    return replace(conv, bias=added[-1] if added else conv.bias).result(
        lambda n, c, h, w: output[n, c // block, h, w, c % block],
        Recipe(stages, conv.target, apply, block),
    )


def _exact_quotient(multiple: Any, divisor: int) -> Any:
    """An odd factor has an inverse modulo 2**32. A factor of two costs the top bit."""
    twos = _twos(divisor)
    inverse = pow(divisor >> twos, -1, 2**32)
    return (multiple * te.const((inverse + 2**31) % 2**32 - 2**31, "int32")) >> twos


def _transformed_weights(conv: Convolution, matrix: Matrix, shape: tuple[int, ...]) -> Tensor:
    (filters, depth), (channels, terms) = conv.weight.shape[:2], shape[-2:]
    table = te.constant(np.array(matrix, "int32"), "weight_transform")

    def element(co: Any, a: Any, b: Any, step: Any, vc: Any, k: Any) -> Any:
        out, channel = co * channels + vc, step * terms + k

        def row(y: int) -> Any:
            return sum(table[b, x] * conv.weight[out, channel, y, x] for x in range(3))

        value = sum(table[a, y] * row(y) for y in range(3))
        return te.if_then_else(te.all(out < filters, channel < depth), value, 0).astype("int16")

    return te.compute(shape, element, "weight_points")
