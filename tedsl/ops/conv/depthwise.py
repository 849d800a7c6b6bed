"""Depthwise convolution: each lane is a channel, in the data and in the weights alike."""

from typing import Any

from tedsl import te
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize, store_tile, unroll
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor


def depthwise(conv: Convolution, knobs: Knobs) -> Tensor:
    batch, channels, height, width = conv.shape
    lanes = conv.target.lanes(max(32, conv.data.dtype.bits))
    # Equal tiles of up to eight pixels: enough sums in flight to hide their latency.
    even = ceil_div(estimate(width), ceil_div(estimate(width), 8))
    pixels = knobs.choice("depthwise.pixels", list(dict.fromkeys([even, 8, 4, 12])))
    data = conv.blocked_data(lanes)

    def packed_weight(c: Any, kh: Any, kw: Any, lane: Any) -> Any:
        value = conv.weight[c * lanes + lane, 0, kh, kw]
        return te.if_then_else(c * lanes + lane < channels, value, te.const(0, value.dtype))

    weight = te.compute(
        (ceil_div(channels, lanes), *conv.kernel, lanes), packed_weight, "weight_packed"
    )
    _, kh, kw = conv.reduce_axes()

    def accumulate(n: Any, c: Any, h: Any, w: Any, lane: Any) -> Any:
        row = h * conv.stride[0] + kh * conv.dilation[0]
        column = w * conv.stride[1] + kw * conv.dilation[1]
        return te.sum(data[n, c, row, column, lane] * weight[c, kh, kw, lane], axis=[kh, kw])

    sums = te.compute((batch, weight.shape[0], height, width, lanes), accumulate, "sums")

    def apply(s: Schedule, group: Group) -> None:
        conv.schedule_blocked_data(s, group, data)
        schedule_depthwise(s, group, conv, sums, pixels, unroll_taps=conv.kernel[1] <= 7)

    recipe = Recipe((data, weight, sums), conv.target, apply, lanes)
    return conv.result(lambda n, c, h, w: sums[n, c // lanes, h, w, c % lanes], recipe)


def schedule_depthwise(
    s: Schedule, group: Group, conv: Convolution, sums: Tensor, pixels: int, unroll_taps: bool
) -> None:
    """Sums `pixels` of a row by one block of channels in registers. `sums` is NCHWc."""
    stage = s[group.last]
    n, c, h, w = stage.op.axis
    co, lane = stage.split(c, sums.shape[-1])
    wo, vw = stage.split(w, pixels)
    stage.reorder(n, co, h, wo, lane, vw)
    parallelize(stage, [n, co, h], conv.multiply_adds // 4)
    store_tile(s, group, lane, [], vw)
    tile = s[sums]
    tile.compute_at(stage, wo)
    *_, tile_w, tile_lane = tile.op.axis
    kh, kw = tile.op.reduce_axis
    tile.reorder(kh, kw, tile_w, tile_lane)
    unroll(tile, [kw, tile_w] if unroll_taps else [tile_w])
    tile.vectorize(tile_lane)
