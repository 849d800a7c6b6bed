"""Depthwise integer convolution: each lane is a channel, so there is nothing to sum across."""

from dataclasses import replace
from typing import Any

from tedsl import te
from tedsl.ops.conv.depthwise import schedule_depthwise
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.int8.images import blocked_data
from tedsl.ops.int8.product import channel_block, offsets
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor


def depthwise(conv: Convolution, knobs: Knobs, zero_point: int) -> Tensor:
    batch, channels, height, width = conv.shape
    block = channel_block(conv.target)
    # Equal tiles, whose sums take up to half the registers.
    most = min(8, conv.target.vector_registers * conv.target.lanes(32) // block // 2)
    even = ceil_div(estimate(width), ceil_div(estimate(width), most))
    pixels = knobs.choice("int8.pixels", list(dict.fromkeys([even, 8, 4, 2])))

    def packed_weight(c: Any, kh: Any, kw: Any, lane: Any) -> Any:
        value = conv.weight[c * block + lane, 0, kh, kw].astype("int16")
        return te.if_then_else(c * block + lane < channels, value, te.const(0, value.dtype))

    blocks = ceil_div(channels, block)
    data = blocked_data(conv, block, conv.padded_size, zero_point)
    weight = te.compute((blocks, *conv.kernel, block), packed_weight, "weight_packed")
    _, kh, kw = conv.reduce_axes()

    # From the casts LLVM sees that the factors fit int16, and picks `pmaddwd` or `smlal`.
    def accumulate(n: Any, c: Any, h: Any, w: Any, lane: Any) -> Any:
        row = h * conv.stride[0] + kh * conv.dilation[0]
        column = w * conv.stride[1] + kw * conv.dilation[1]
        value = data.padded[n, c, row, column, lane].astype("int32")
        return te.sum(value * weight[c, kh, kw, lane].astype("int32"), axis=[kh, kw])

    sums = te.compute((batch, blocks, height, width, block), accumulate, "sums")
    added = offsets(conv.weight, conv.bias, zero_point)

    def apply(s: Schedule, group: Group) -> None:
        data.schedule(s, group)
        schedule_depthwise(s, group, conv, sums, pixels, unroll_taps=conv.kernel[1] <= 3)

    recipe = Recipe((*data.stages, weight, sums, *added), conv.target, apply, block)
    return replace(conv, bias=added[-1] if added else conv.bias).result(
        lambda n, c, h, w: sums[n, c // block, h, w, c % block], recipe
    )
