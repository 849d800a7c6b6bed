"""Spatial packing: each tile of outputs gets its own compact copy of the data under it."""

from typing import Any

from tedsl import te
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.declaring.operands import BYTES, ceil_div, estimate
from tedsl.te import Tensor


def _tiles(conv: Convolution) -> list[tuple[int, int, int]]:
    """Rows of pixels by vectors of channels that fill the registers, the least wasteful first."""
    lanes = conv.target.lanes(max(32, conv.data.dtype.bits))
    filters, width = conv.shape[1], estimate(conv.shape[3])
    most = conv.target.vector_registers * 3 // 4

    def slots(tile: tuple[int, int, int]) -> float:
        _, pixels, channels = tile
        step = max(pixels * channels // lanes, 8) + 0.3 * (pixels + 2 * channels // lanes)
        return step * ceil_div(width, pixels) * ceil_div(filters, channels)

    tiles = [(1, w, v * lanes) for v in range(1, 5) for w in range(1, min(most // v, 16) + 1)]
    return sorted(tiles, key=slots)


def spatial_pack(conv: Convolution, tile: tuple[int, ...] | None, fill: int = 0) -> Tensor:
    batch, filters, height, width = conv.shape
    _, depth, kernel_h, kernel_w = conv.weight.shape
    (step_h, step_w), (gap_h, gap_w) = conv.stride, conv.dilation
    if tile is None:
        options = _tiles(conv)
        tile = conv.knobs.choice("spatial_pack.tile", options[:6], options[6:])
    tile_h, tile_w, tile_c = tile
    tiles = ceil_div(height, tile_h), ceil_div(width, tile_w)
    patch = (
        (tile_h - 1) * step_h + (kernel_h - 1) * gap_h + 1,
        (tile_w - 1) * step_w + (kernel_w - 1) * gap_w + 1,
    )
    data_pad = conv.padded(fill=fill)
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
    dtype = "int32" if conv.data.dtype in BYTES else conv.data.dtype

    def accumulate(n: Any, co: Any, h: Any, w: Any, vh: Any, vw: Any, vc: Any) -> Any:
        value = data_vec[n, h, w, ci, vh * step_h + kh * gap_h, vw * step_w + kw * gap_w]
        weight = kernel_vec[co, ci, kh, kw, vc]
        return te.sum(value.astype(dtype) * weight.astype(dtype), axis=[ci, kh, kw])

    shape = batch, kernel_vec.shape[0], *tiles, tile_h, tile_w, tile_c
    sums = te.compute(shape, accumulate, "conv", attrs=conv.attrs)

    def value(n: Any, c: Any, h: Any, w: Any) -> Any:
        return sums[n, c // tile_c, h // tile_h, w // tile_w, h % tile_h, w % tile_w, c % tile_c]

    return conv.result(value)
