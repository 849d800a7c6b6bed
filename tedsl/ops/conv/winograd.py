"""Winograd convolution: transform tiles of data, multiply matrices, and transform back."""

from typing import Any

from tedsl import te
from tedsl.ops.conv.cook_toom import apply_row, transforms
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize, register_tiles, unroll, unroll_factors
from tedsl.records import Knobs
from tedsl.te import Schedule, Tensor

# Multiply-adds that a core makes in the time that it takes to stream one weight, per lane.
_STREAMING_COST = 1.0


def applies(conv: Convolution) -> bool:
    plain = conv.kernel == (3, 3) and conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    sized = all(isinstance(each, int) for each in conv.shape[2:])
    return (
        plain
        and sized
        and conv.data.dtype == conv.weight.dtype
        and conv.data.dtype in ("float32", "float64")
    )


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
    batch, filters, height, width = conv.shape
    depth, bits = conv.data.shape[1], conv.data.dtype.bits
    lanes = conv.target.lanes(bits)
    m = outputs or knobs.choice(
        "winograd.outputs", sorted((4, 2), key=lambda each: cost(conv, each))
    )
    size, matrices = m + 2, transforms(m, 3, whole=False)
    down, across = ceil_div(height, m), ceil_div(width, m)

    # A band is some rows of tiles. If the weights stay in cache, each band is transformed just
    # before it is multiplied; if not, there is one band, and the weights are read once.
    cache = conv.target.cache_bytes(2)
    row_bytes = size * size * across * depth * bits // 8
    is_banded = size * size * depth * filters * bits // 8 <= 2 * cache and down * row_bytes > cache
    fitting = max(1, cache // 2 // row_bytes)
    rows = knobs.choice(
        "winograd.rows",
        list(
            dict.fromkeys(
                [min(fitting, down) if is_banded else down, down, 1, min(2, down), min(4, down)]
            )
        ),
    )
    count, channels = knobs.choice(
        "winograd.tile", register_tiles(conv.target, rows * across, min(filters, 2 * lanes), bits)
    )

    prefetches = knobs.choice("winograd.prefetch", [not is_banded, is_banded])

    data = conv.blocked_data(lanes, (down * m + 2, across * m + 2))
    blocks, panels = data.shape[1], ceil_div(filters, channels)
    tiles = down * across

    def data_columns(n: Any, t: Any, c: Any, x: Any, a: Any, lane: Any) -> Any:
        top, left = t // across * m, t % across * m
        return apply_row(matrices.data, a, lambda y: data[n, c, top + y, left + x, lane])

    half_data = te.compute((batch, tiles, blocks, size, size, lanes), data_columns, "data_half")
    data_points = te.compute(
        (batch, size, size, tiles, blocks, lanes),
        lambda n, a, b, t, c, lane: apply_row(
            matrices.data, b, lambda x: half_data[n, t, c, x, a, lane]
        ),
        "data_points",
    )
    weight_points = _transformed_weights(conv, matrices.weight, channels)
    ci = te.reduce_axis((0, depth), "ci")
    sums = te.compute(
        (batch, panels, size, size, tiles, channels),
        lambda n, co, a, b, t, vc: te.sum(
            data_points[n, a, b, t, ci // lanes, ci % lanes] * weight_points[co, a, b, ci, vc],
            axis=ci,
        ),
        "sums",
    )
    products = te.compute(
        sums.shape, lambda n, co, a, b, t, vc: sums[n, co, a, b, t, vc], "products"
    )
    vectors = channels // lanes

    def output_columns(n: Any, c: Any, th: Any, tw: Any, b: Any, y: Any, lane: Any) -> Any:
        vc = c % vectors * lanes + lane
        return apply_row(
            matrices.output, y, lambda a: products[n, c // vectors, a, b, th * across + tw, vc]
        )

    half_output = te.compute(
        (batch, panels * vectors, down, across, size, m, lanes), output_columns, "output_half"
    )
    output = te.compute(
        (batch, panels * vectors, height, width, lanes),
        lambda n, c, h, w, lane: apply_row(
            matrices.output, w % m, lambda b: half_output[n, c, h // m, w // m, b, h % m, lane]
        ),
        "output_blocked",
    )

    def apply(s: Schedule, group: Group) -> None:
        conv.schedule_blocked_data(s, group, data)
        parallelize(s[weight_points], s[weight_points].op.axis[:1], estimate(*weight_points.shape))
        stage = s[group.last]
        n, c, h, w = stage.op.axis
        co, c = stage.split(c, channels)
        cv, lane = stage.split(c, lanes)
        band, h = stage.split(h, rows * m)
        th, y = stage.split(h, m)
        wo, x = stage.split(w, lanes if group.block is None else m)
        work = conv.multiply_adds // lanes
        if group.block is None:
            stage.reorder(n, band, co, cv, th, y, wo, lane, x)
            stage.unroll(lane)
            stage.vectorize(x)
            s[output].compute_at(stage, th)
            *_, out_h, out_w, out_lane = s[output].op.axis
            host = s[output]
            wo, x = host.split(out_w, m)
            y, lane = out_h, out_lane
            host.reorder(wo, y, x, lane)
        else:
            s[output].compute_inline()
            host = stage
            stage.reorder(n, band, co, cv, th, wo, y, x, lane)
        unroll(host, [y, x])
        host.vectorize(lane)
        _schedule_half(s, half_output, host, wo)

        points = s[data_points]
        point_n, a, b, t, point_c, point_lane = points.op.axis
        points.reorder(point_n, t, point_c, a, b, point_lane)
        unroll(points, [a, b])
        points.vectorize(point_lane)
        # Rows a power of two apart would all fall in one set of the cache.
        points.storage_align(b, 32, 16)
        s[products].storage_align(s[products].op.axis[3], 32, 16)
        if rows < down:
            points.compute_at(stage, parallelize(stage, [n, band], work))
        else:
            co = parallelize(stage, [n, band, co], work)
            parallelize(points, [point_n, t], work)
        _schedule_half(s, half_data, points, point_c)

        s[products].compute_at(stage, co)
        *_, product_t, product_c = s[products].op.axis
        strip, within = s[products].split(product_t, count)
        s[products].unroll(within)
        s[products].vectorize(product_c)
        tile = s[sums]
        tile.compute_at(s[products], strip)
        *_, tile_t, tile_c = tile.op.axis
        steps, step = tile.split(ci, unroll_factors(conv.target)[0])
        tile.reorder(steps, step, tile_t, tile_c)
        unroll(tile, [step, tile_t])
        tile.vectorize(tile_c)
        if prefetches:
            s[products].prefetch(weight_points, s[products].op.axis[3], 1)

    stages = data, half_data, data_points, weight_points, sums, products, half_output, output
    recipe = Recipe(stages, conv.target, apply, lanes)
    return conv.result(lambda n, c, h, w: output[n, c // lanes, h, w, c % lanes], recipe)


def _schedule_half(s: Schedule, half: Tensor, host: te.Stage, axis: Any) -> None:
    """A transform is separable. Its first half is done for one tile at a time, in registers."""
    *_, outer, inner, lane = s[half].op.axis
    s[half].compute_at(host, axis)
    unroll(s[half], [outer, inner])
    s[half].vectorize(lane)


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
