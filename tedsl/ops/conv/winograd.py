"""Winograd convolution: transform tiles of data, multiply matrices, and transform back."""

from functools import partial
from typing import Any

from tedsl import te
from tedsl.ops.conv.cook_toom import apply_row, transforms
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.conv.tiles import Tiles, can_be_tiled
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize, register_tiles, unroll, unroll_factors
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Stage, Tensor

# Multiply-adds that a core makes in the time that it takes to stream one weight, per lane.
_STREAMING_COST = 1.0


def applies(conv: Convolution) -> bool:
    is_float = conv.data.dtype in ("float32", "float64")
    return can_be_tiled(conv) and is_float and conv.data.dtype == conv.weight.dtype


def cost(conv: Convolution, outputs: int | None) -> float:
    """The time of F(outputs, 3), or of the direct algorithm for None, in multiply-adds."""
    batch, filters, height, width = conv.shape
    depth, lanes = conv.data.shape[1], conv.target.lanes(32)
    streaming = _STREAMING_COST * lanes * depth * filters
    if outputs is None:
        return conv.multiply_adds + 9 * streaming
    points = (outputs + 2) ** 2
    tiles = estimate(batch) * ceil_div(height, outputs) * ceil_div(width, outputs)
    return points * (
        tiles * (1.1 * depth * filters + 16 * (max(depth, lanes) + filters)) + streaming
    )


def winograd(conv: Convolution, knobs: Knobs, outputs: int | None) -> Tensor:
    batch, filters = conv.shape[:2]
    depth, bits = conv.data.shape[1], conv.data.dtype.bits
    lanes = conv.target.lanes(bits)
    m = outputs or knobs.choice("winograd.outputs", sorted((4, 2), key=partial(cost, conv)))
    tiles, matrices = Tiles(conv, m, lanes, unrolled=2), transforms(m, 3, whole=False)
    size, down, across = tiles.size, tiles.down, tiles.across

    # A band is some rows of tiles. If the weights stay in cache, each band is transformed just
    # before it is multiplied; if not, there is one band, and the weights are read once.
    cache = conv.target.cache_bytes(2)
    row_bytes = size * size * across * depth * bits // 8
    is_banded = size * size * depth * filters * bits // 8 <= 2 * cache and down * row_bytes > cache
    fitting = min(max(1, cache // 2 // row_bytes), down)
    rows = knobs.choice("winograd.rows", tiles.band_rows(fitting if is_banded else down))
    count, channels = knobs.choice(
        "winograd.tile", register_tiles(conv.target, rows * across, min(filters, 2 * lanes), bits)
    )
    prefetches = knobs.choice("winograd.prefetch", [not is_banded, is_banded])

    data = conv.blocked_data(lanes, tiles.data_size)
    half_data = tiles.half_data(matrices.data, data)
    data_points = te.compute(
        (batch, size, size, tiles.count, data.shape[1], lanes),
        lambda n, a, b, t, c, lane: apply_row(
            matrices.data, b, lambda x: half_data[n, t, c, x, a, lane]
        ),
        "data_points",
    )
    weight_points = _transformed_weights(conv, matrices.weight, channels)
    ci = te.reduce_axis((0, depth), "ci")
    sums = te.compute(
        (batch, ceil_div(filters, channels), size, size, tiles.count, channels),
        lambda n, co, a, b, t, vc: te.sum(
            data_points[n, a, b, t, ci // lanes, ci % lanes] * weight_points[co, a, b, ci, vc],
            axis=ci,
        ),
        "sums",
    )
    products = te.compute(
        sums.shape, lambda n, co, a, b, t, vc: sums[n, co, a, b, t, vc], "products"
    )
    half_output, output = tiles.output(matrices.output, products, channels)

    def apply(s: Schedule, group: Group) -> None:
        conv.schedule_blocked_data(s, group, data)
        parallelize(s[weight_points], s[weight_points].op.axis[:1], estimate(*weight_points.shape))
        tiles.schedule_result(
            s, group, (half_output, output), rows, channels, partial(_store_planes, lanes)
        )

        points = s[data_points]
        n, a, b, t, c, lane = points.op.axis
        points.reorder(n, t, c, a, b, lane)
        # Rows a power of two apart would all fall in one set of the cache.
        points.storage_align(b, 32, 16)
        s[products].storage_align(s[products].op.axis[3], 32, 16)
        tiles.schedule_transform(s, half_data, points, c)

        s[products].compute_at(s[group.last], tiles.share_out(s[group.last], points, rows))
        _schedule_products(s[products], s[sums], count, unroll_factors(conv.target)[0])
        if prefetches:
            s[products].prefetch(weight_points, s[products].op.axis[3], 1)

    stages = data, half_data, data_points, weight_points, sums, products, half_output, output
    recipe = Recipe(stages, conv.target, apply, lanes)
    return conv.result(lambda n, c, h, w: output[n, c // lanes, h, w, c % lanes], recipe)


def _store_planes(lanes: int, stage: Stage, channel: Any, column: Any) -> None:
    """Stores NCHW from a block of channels, a transposed square at a time."""
    columns, column = stage.split(column, lanes)
    stage.reorder(columns, channel, column)
    stage.unroll(channel)
    stage.vectorize(column)


def _schedule_products(products: Stage, sums: Stage, count: int, unrolled: int) -> None:
    """Sums `count` tiles by one panel of channels in registers."""
    *_, t, vc = products.op.axis
    strip, within = products.split(t, count)
    products.unroll(within)
    products.vectorize(vc)
    sums.compute_at(products, strip)
    *_, t, vc = sums.op.axis
    steps, step = sums.split(sums.op.reduce_axis[0], unrolled)
    sums.reorder(steps, step, t, vc)
    unroll(sums, [step, t])
    sums.vectorize(vc)


def _transformed_weights(conv: Convolution, matrix: Any, channels: int) -> Tensor:
    filters, depth = conv.weight.shape[:2]
    size, dtype = len(matrix), conv.weight.dtype
    # In float64, so that each transformed weight is rounded only once.
    table = te.constant([list(row) for row in matrix], "winograd_weight_transform")

    def element(co: Any, a: Any, b: Any, ci: Any, vc: Any) -> Any:
        def row(y: int) -> Any:
            return sum(table[b, x] * conv.weight[co * channels + vc, ci, y, x] for x in range(3))

        return (table[a, 0] * row(0) + table[a, 1] * row(1) + table[a, 2] * row(2)).astype(dtype)

    return te.compute(
        (ceil_div(filters, channels), size, size, depth, channels), element, "weight_points"
    )
