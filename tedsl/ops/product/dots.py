"""Dot products with lanes along the depth, for products too thin to repay any packing."""

from typing import Any

from tedsl import te
from tedsl.ops.checks import is_constant, same_extent
from tedsl.ops.product.problem import Product, batched
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import estimate, parallelize, unroll
from tedsl.te import Schedule, Tensor

# How many dot products run side by side, sharing loads and hiding each other's latency.
_AT_ONCE = 8
_THIN = 4


def suits(product: Product) -> bool:
    """Whether both operands are contiguous along the depth, and one has very few rows."""
    rows, _, columns = product.sizes
    if not (product.is_transposed or same_extent(columns, 1)):
        return False
    return estimate(columns) < _THIN or (estimate(rows) <= _THIN and not is_constant(product.b))


def by_dots(product: Product) -> Tensor:
    rows, depth, columns = product.sizes
    k = te.reduce_axis((0, depth), "k")

    def accumulate(*indices: Any) -> Any:
        *outer, i, j = indices
        return te.sum(product.left(outer, i, k) * product.right(outer, k, j), axis=k)

    sums = batched(product.batch, {"i": rows, "j": columns}, accumulate, "sums")
    thin = max(1, min(estimate(rows), estimate(columns), _THIN))
    height, width = (thin, _AT_ONCE // thin) if estimate(rows) <= thin else (_AT_ONCE // thin, thin)

    def apply(s: Schedule, group: Group) -> None:
        stage = s[group.last]
        *outer, i, j = stage.op.axis
        down, across, _, _ = stage.tile(i, j, height, width)
        tile = s[sums]
        tile.compute_at(stage, parallelize(stage, [*outer, down, across], product.work))
        steps, lane = tile.split(k, product.target.lanes(product.bits))
        tile.reorder(steps, *tile.op.axis[-2:], lane)
        unroll(tile, tile.op.axis[-2:])
        tile.vectorize(lane)

    return product.result(lambda *indices: sums[indices], Recipe((sums,), product.target, apply))
