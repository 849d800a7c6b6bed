"""The right operand is packed in panels of columns, and each tile is summed in registers."""

from typing import Any

from tedsl import te
from tedsl.ops.checks import is_constant
from tedsl.ops.product.problem import Product, batched, own_batch
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize, register_tiles, unroll, unroll_factors
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor


def by_panels(product: Product, knobs: Knobs) -> Tensor:
    rows, depth, columns = product.sizes
    target, bits = product.target, product.bits
    # More rows than the first cache has ways would evict each other when they are 4 KB apart.
    tiles = sorted(register_tiles(target, rows, columns, bits), key=lambda tile: tile[0] > 8)
    height, width = knobs.choice("tile", tiles)
    # A band of rows stays in the second cache while all the panels pass it.
    fitting = max(1, target.cache_bytes(2) // 2 // max(1, height * estimate(depth) * bits // 8))
    strips = ceil_div(estimate(rows), height) or 1
    even = ceil_div(strips, ceil_div(strips, fitting))
    band = height * knobs.choice(
        "band", list(dict.fromkeys([even, ceil_div(even, 2), 2 * even, strips]))
    )
    panels = ceil_div(columns, width)

    def packed_element(*indices: Any) -> Any:
        *own, panel, k, lane = indices
        return product.right(own, k, panel * width + lane)

    packed = batched(
        product.b.shape[:-2], {"panel": panels, "k": depth, "lane": width}, packed_element, "packed"
    )
    k = te.reduce_axis((0, depth), "k")

    def accumulate(*indices: Any) -> Any:
        *outer, i, panel, lane = indices
        right = packed[(*own_batch(outer, product.b), panel, k, lane)]
        return te.sum(product.left(outer, i, k) * right, axis=k)

    sums = batched(product.batch, {"i": rows, "panel": panels, "lane": width}, accumulate, "sums")

    def schedule_packing(s: Schedule, host: te.Stage, each_panel: Any) -> None:
        stage = s[packed]
        *outer, along, lane = stage.op.axis
        is_repeated = not is_constant(product.b)
        if is_repeated and strips == 1 and not product.is_transposed:
            # Each element is used once, and is already in a row.
            return stage.compute_inline()
        if is_repeated and band >= estimate(rows):
            # Each panel is used once, so it is packed just in time, and never leaves the cache.
            stage.compute_at(host, each_panel)
        else:
            parallelize(stage, outer, estimate(*packed.shape))
            if estimate(*packed.shape) * bits // 8 > target.cache_bytes(2):
                host.prefetch(packed, each_panel, 1)
        if is_repeated and product.is_transposed:
            # Written out, a square's loads become a transposition.
            stage.unroll(stage.split(along, target.lanes(bits))[1])
        return stage.vectorize(lane)

    def apply(s: Schedule, group: Group) -> None:
        stage = s[group.last]
        *outer, i, j = stage.op.axis
        bands, i = stage.split(i, band)
        strip, panel, row, lane = stage.tile(i, j, height, width)
        stage.reorder(bands, panel, strip, row, lane)
        schedule_packing(s, stage, parallelize(stage, [*outer, bands, panel], product.work))
        stage.unroll(row)
        stage.vectorize(lane)
        tile = s[sums]
        tile.compute_at(stage, strip)
        *_, tile_row, tile_panel, tile_lane = tile.op.axis
        steps, step = tile.split(k, unroll_factors(target)[0])
        tile.reorder(tile_panel, steps, step, tile_row, tile_lane)
        unroll(tile, [step, tile_row])
        tile.vectorize(tile_lane)

    def total(*indices: Any) -> Any:
        *outer, j = indices
        return sums[(*outer, j // width, j % width)]

    return product.result(total, Recipe((packed, sums), target, apply))
