"""Spatial packing: each tile of outputs gets its own compact copy of the data under it."""

from typing import Any

from tedsl import te
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize, register_tiles, store_tile, unroll
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor


def spatial_pack(conv: Convolution, knobs: Knobs, tile: tuple[int, ...] | None) -> Tensor:
    batch, filters, height, width = conv.shape
    _, depth, kernel_h, kernel_w = conv.weight.shape
    (step_h, step_w), (gap_h, gap_w) = conv.stride, conv.dilation
    bits = max(32, conv.data.dtype.bits)
    lanes = conv.target.lanes(bits)
    defaults = [(1, *each) for each in register_tiles(conv.target, width, filters, bits)]
    tile_h, tile_w, tile_c = tile or knobs.choice("spatial_pack.tile", defaults)
    tiles = ceil_div(height, tile_h), ceil_div(width, tile_w)
    patch = (
        (tile_h - 1) * step_h + (kernel_h - 1) * gap_h + 1,
        (tile_w - 1) * step_w + (kernel_w - 1) * gap_w + 1,
    )

    data_pad = te.compute(
        (batch, depth, *conv.padded_size), lambda n, c, h, w: conv.padded(n, c, h, w), "data_pad"
    )
    data_vec = te.compute(
        (batch, *tiles, depth, *patch),
        lambda n, h, w, ci, vh, vw: data_pad[
            n, ci, h * tile_h * step_h + vh, w * tile_w * step_w + vw
        ],
        "data_vec",
    )
    kernel_vec = te.compute(
        (ceil_div(filters, tile_c), depth, kernel_h, kernel_w, tile_c),
        lambda co, ci, kh, kw, vc: conv.weight[co * tile_c + vc, ci, kh, kw],
        "kernel_vec",
    )
    ci, kh, kw = conv.reduce_axes()

    def accumulate(n: Any, co: Any, h: Any, w: Any, vh: Any, vw: Any, vc: Any) -> Any:
        value = data_vec[n, h, w, ci, vh * step_h + kh * gap_h, vw * step_w + kw * gap_w]
        return te.sum(value * kernel_vec[co, ci, kh, kw, vc], axis=[ci, kh, kw])

    sums = te.compute(
        (batch, kernel_vec.shape[0], *tiles, tile_h, tile_w, tile_c), accumulate, "conv"
    )
    # Unrolled, neighbouring taps share their loads, and those need registers to wait in.
    accumulators = tile_h * tile_w * ceil_div(tile_c, lanes)
    unroll_taps = 2 * accumulators <= conv.target.vector_registers and kernel_w <= 11
    # A few rows of tiles packed just before their use stay in cache. A tile given by the user
    # gets the classic schedule, which packs all the data first.
    row_bytes = estimate(*data_vec.shape[2:]) * bits // 8
    fitting = max(1, min(conv.target.cache_bytes(2) // 4 // row_bytes, estimate(tiles[0]) // 24))
    rows = (
        0
        if tile
        else knobs.choice("spatial_pack.rows", list(dict.fromkeys([fitting, 1, 2, 4, 8, 0])))
    )

    def apply(s: Schedule, group: Group) -> None:
        s[data_pad].compute_inline()
        parallelize(s[kernel_vec], s[kernel_vec].op.axis[:1], estimate(*kernel_vec.shape))
        stage = s[group.last]
        n, c, h, w = stage.op.axis
        co, vc = stage.split(c, tile_c)
        ho, wo, vh, vw = stage.tile(h, w, tile_h, tile_w)
        if rows:
            band, ho = stage.split(ho, rows)
            stage.reorder(n, band, co, ho, wo, vh, vc, vw)
            s[data_vec].compute_at(
                stage, parallelize(stage, [n, band], conv.multiply_adds // lanes)
            )
        else:
            stage.reorder(n, co, ho, wo, vh, vc, vw)
            parallelize(stage, [n, co, ho], conv.multiply_adds // lanes)
            parallelize(s[data_vec], s[data_vec].op.axis[:2], estimate(*data_vec.shape))
        s[data_vec].vectorize(s[data_vec].op.axis[-1])
        store_tile(s, group, vc, [vh], vw)

        inner = s[sums]
        inner.compute_at(stage, wo)
        *_, inner_h, inner_w, inner_c = inner.op.axis
        inner.reorder(ci, kh, kw, inner_h, inner_w, inner_c)
        unroll(inner, [*[kw] * unroll_taps, inner_h, inner_w])
        inner.vectorize(inner_c)

    def value(n: Any, c: Any, h: Any, w: Any) -> Any:
        return sums[n, c // tile_c, h // tile_h, w // tile_w, h % tile_h, w % tile_w, c % tile_c]

    stages = data_pad, data_vec, kernel_vec, sums
    return conv.result(
        value, Recipe(stages, conv.target, apply, lanes if tile_c % lanes == 0 else None)
    )
