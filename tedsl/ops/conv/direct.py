"""Direct convolution on blocked channels: a row of pixels by a few vectors of output channels."""

from typing import Any

from tedsl import te
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import (
    ceil_div,
    estimate,
    largest_divisor,
    parallelize,
    register_tiles,
    store_tile,
    unroll,
    unroll_factors,
)
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor


def direct(conv: Convolution, knobs: Knobs) -> Tensor:
    batch, filters, height, width = conv.shape
    _, depth, kernel_h, kernel_w = conv.weight.shape
    bits = max(32, conv.data.dtype.bits)
    lanes, per_group = conv.target.lanes(bits), filters // conv.groups
    pixels, channels = knobs.choice(
        "direct.tile", register_tiles(conv.target, width, per_group, bits)
    )
    # Too few channels to fill half a vector stay in planes, where packing them is a plain copy.
    block = largest_divisor(depth, lanes)
    block = block if 2 * block >= lanes else 1
    panels = ceil_div(per_group, channels)

    # A 1x1 kernel makes this a matrix product, and needs only the pixels that it lands on.
    is_pointwise = (kernel_h, kernel_w) == (1, 1)
    step_h, step_w = (1, 1) if is_pointwise else conv.stride
    data = (
        conv.blocked_data(block, (height, width), conv.stride)
        if is_pointwise
        else conv.blocked_data(block)
    )

    def packed_weight(g: Any, co: Any, ci: Any, kh: Any, kw: Any, cb: Any, vc: Any) -> Any:
        within = co * channels + vc
        value = conv.weight[g * per_group + within, ci * block + cb, kh, kw]
        return te.if_then_else(within < per_group, value, te.const(0, value.dtype))

    weight_shape = (conv.groups, panels, depth // block, kernel_h, kernel_w, block, channels)
    weight = te.compute(weight_shape, packed_weight, "weight_packed")
    ci, kh, kw, cb = (
        te.reduce_axis((0, extent), name)
        for name, extent in zip(("ci", "kh", "kw", "cb"), weight_shape[2:6], strict=True)
    )

    def accumulate(n: Any, g: Any, co: Any, h: Any, w: Any, vc: Any) -> Any:
        row, column = h * step_h + kh * conv.dilation[0], w * step_w + kw * conv.dilation[1]
        value = data[n, g * (depth // block) + ci, row, column, cb]
        return te.sum(value * weight[g, co, ci, kh, kw, cb, vc], axis=[ci, kh, kw, cb])

    sums = te.compute((batch, conv.groups, panels, height, width, channels), accumulate, "sums")

    # Weights that fit in cache all pass over each row. Larger ones pass over the whole image a
    # panel at a time, while the next is fetched, if there are panels enough to share out.
    is_small = estimate(*weight_shape) * bits // 8 <= conv.target.cache_bytes(2) * 2 // 3
    orders = ["rows", "panels", "streamed"]
    default = "rows" if is_small else "streamed" if conv.groups * panels >= 16 else "panels"
    order = knobs.choice("direct.order", sorted(orders, key=lambda each: each != default))
    # Each block of channels is a plane away from the last, too far for the hardware to foresee.
    is_scattered = is_pointwise and depth // block >= 16
    ahead = knobs.choice("direct.prefetch", [3, 0, 6] if is_scattered else [0])
    unrolled = knobs.choice("direct.unroll", unroll_factors(conv.target))

    def apply(s: Schedule, group: Group) -> None:
        conv.schedule_blocked_data(s, group, data)
        parallelize(s[weight], s[weight].op.axis[:3], estimate(*weight_shape))
        stage = s[group.last]
        n, c, h, w = stage.op.axis
        g, c = stage.split(c, per_group)
        co, vc = stage.split(c, channels)
        wo, vw = stage.split(w, pixels)
        outer = [n, g, h, co] if order == "rows" else [n, g, co, h]
        stage.reorder(*outer, wo, vc, vw)
        shared = outer[:-1] if order == "streamed" else outer
        fused = parallelize(stage, shared, conv.multiply_adds // lanes)
        if order == "streamed":
            stage.prefetch(weight, fused, 1)
        store_tile(s, group, vc, [], vw)

        tile = s[sums]
        tile.compute_at(stage, wo)
        *_, tile_w, tile_c = tile.op.axis
        steps, step = tile.split(cb, unrolled)
        tile.reorder(ci, kh, kw, steps, step, tile_w, tile_c)
        unroll(tile, [step, tile_w])
        tile.vectorize(tile_c)
        if ahead:
            tile.prefetch(data, ci, ahead)

    def value(n: Any, c: Any, h: Any, w: Any) -> Any:
        within = c % per_group
        return sums[n, c // per_group, within // channels, h, w, within % channels]

    is_aligned = conv.groups == 1 or per_group % lanes == 0
    return conv.result(
        value, Recipe((data, weight, sums), conv.target, apply, lanes if is_aligned else None)
    )
