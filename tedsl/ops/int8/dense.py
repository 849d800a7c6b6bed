"""`int8_dense`: the weights are packed in panels, and each tile is summed in registers."""

from typing import Any

from tedsl import te
from tedsl.ops.int8.product import Product, check_operands, offsets
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize
from tedsl.records.knobs import knobs_for
from tedsl.target import Target
from tedsl.te import Schedule, Tensor


def int8_dense(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Target, zero_point: int = 0
) -> Tensor:
    """`(x - zero_point) @ weight.T + bias` in int32, for a matrix and weights of constant shape."""
    check_operands("dense", x, bias, zero_point)
    height, (columns, depth) = x.shape[0], weight.shape
    product = Product.choose(target, weight, 1, columns, height)
    terms, rows = product.instruction.depth, product.instruction.rows
    workload = f"dense({x.dtype}{list(x.shape)}, {weight.dtype}{list(weight.shape)})"
    tiles = product.tiles(height, max(1, columns), 1)
    count, channels = knobs_for(workload, target).choice("int8.tile", tiles)
    steps = product.instruction.steps * ceil_div(depth, terms * product.instruction.steps)
    zero = product.packed_zero(x, zero_point)

    def packed_data(i: Any, k: Any) -> Any:
        value = product.packed(x[i, k], zero_point)
        return te.if_then_else(k < depth, value, te.const(zero, value.dtype))

    def packed_weight(panel: Any, step: Any, lane: Any, k: Any) -> Any:
        j, term = panel * channels + lane, step * terms + k
        value = weight[j, term].astype(product.weight_type)
        return te.if_then_else(te.all(j < columns, term < depth), value, te.const(0, value.dtype))

    panels = ceil_div(columns, channels)
    data = te.compute((height, steps * terms), packed_data, "data_packed")
    packed = te.compute((panels, steps, channels, terms), packed_weight, "weight_packed")
    step = te.reduce_axis((0, steps), "step")
    sums = te.compute(
        (panels, ceil_div(height, rows), channels, rows),
        lambda panel, i, lane, row: product.instruction.total(
            lambda k: (data[i * rows + row, step * terms + k], packed[panel, step, lane, k]), [step]
        ),
        "sums",
    )
    added = offsets(weight, bias, zero)
    offset = added[-1] if added else bias
    # A band of rows stays in the second cache while all the panels pass it.
    strip_bytes = max(1, count * depth * data.dtype.bytes)
    band = count * max(1, target.cache_bytes(2) // 2 // strip_bytes)

    def apply(s: Schedule, group: Group) -> None:
        parallelize(s[data], s[data].op.axis[:1], estimate(*data.shape) // 8)
        s[data].vectorize(s[data].op.axis[1])
        parallelize(s[packed], s[packed].op.axis[:1], estimate(*packed.shape))
        stage = s[group.last]
        i, j = stage.op.axis
        bands, i = stage.split(i, band)
        strip, panel, row, lane = stage.tile(i, j, count, channels)
        stage.reorder(bands, panel, strip, row, lane)
        parallelize(stage, [bands, panel], estimate(height, depth, columns) // 16)
        stage.unroll(row)
        stage.vectorize(lane)
        s[sums].compute_at(stage, strip)
        product.tensorize(s[sums], s[sums].op.axis[1], count, steps * terms, product.unrollings[0])

    def element(i: Any, j: Any) -> Any:
        total = sums[j // channels, i // rows, j % channels, i % rows]
        return total if offset is None else total + offset[j]

    recipe = Recipe((data, packed, sums, *added), target, apply)
    return te.compute((height, columns), element, "dense", attrs=recipe.attrs)
