"""Direct convolution with lanes along a row, for groups with too few filters to fill a vector."""

from typing import Any

from tedsl import te
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import estimate, parallelize, register_tiles
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor


def planar(conv: Convolution, knobs: Knobs) -> Tensor:
    batch, filters, height, width = conv.shape
    depth, bits = conv.weight.shape[1], max(32, conv.data.dtype.bits)
    per_group = filters // conv.groups
    channels, pixels = knobs.choice(
        "planar.tile", register_tiles(conv.target, per_group, width, bits)
    )
    data = te.compute(
        (*conv.data.shape[:2], *conv.padded_size),
        lambda n, c, h, w: conv.padded(n, c, h, w),
        "data_pad",
    )
    ci, kh, kw = conv.reduce_axes()

    def accumulate(n: Any, g: Any, h: Any, co: Any, w: Any) -> Any:
        row = h * conv.stride[0] + kh * conv.dilation[0]
        column = w * conv.stride[1] + kw * conv.dilation[1]
        weight = conv.weight[g * per_group + co, ci, kh, kw]
        return te.sum(data[n, g * depth + ci, row, column] * weight, axis=[ci, kh, kw])

    sums = te.compute((batch, conv.groups, height, per_group, width), accumulate, "sums")

    def apply(s: Schedule, group: Group) -> None:
        parallelize(s[data], data.op.axis[:3], estimate(*data.shape))
        s[data].vectorize(data.op.axis[3])
        stage = s[group.last]
        n, c, h, w = stage.op.axis
        g, c = stage.split(c, per_group)
        co, wo, vc, vw = stage.tile(c, w, channels, pixels)
        stage.reorder(n, g, h, co, wo, vc, vw)
        parallelize(stage, [n, g, h], conv.multiply_adds // conv.target.lanes(bits))
        stage.unroll(vc)
        stage.vectorize(vw)
        tile = s[sums]
        tile.compute_at(stage, wo)
        *_, tile_c, tile_w = tile.op.axis
        tile.reorder(ci, kh, kw, tile_c, tile_w)
        tile.unroll(tile_c)
        tile.vectorize(tile_w)

    recipe = Recipe((data, sums), conv.target, apply)
    return conv.result(lambda n, c, h, w: sums[n, c // per_group, h, c % per_group, w], recipe)
