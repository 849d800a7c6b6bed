"""Direct integer convolution: a row of pixels by a few vectors of output channels."""

from dataclasses import replace
from typing import Any

from tedsl import te
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.int8.images import SQUARE, blocked_data, store_planes
from tedsl.ops.int8.product import Product, channel_block, offsets
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize, store_tile
from tedsl.records.knobs import Knobs
from tedsl.te import Schedule, Tensor


def _round_up(number: int, unit: int) -> int:
    return int(ceil_div(number, unit) * unit)


def direct(conv: Convolution, knobs: Knobs, zero_point: int) -> Tensor:
    batch, filters, height, width = conv.shape
    _, depth, kernel_h, kernel_w = conv.weight.shape
    per_group, liked = filters // conv.groups, channel_block(conv.target)
    # An instruction sums neighbouring channels. With few of those, as in a network's first layer,
    # it wastes less on neighbouring columns, and the data stays in planes.
    is_planar = (
        conv.dilation[1] == 1
        and depth < liked
        and depth * _round_up(kernel_w, 4) < _round_up(depth, 4) * kernel_w
    )
    product = Product.choose(conv.target, conv.weight, 3 if is_planar else 1, per_group, width)
    terms, rows = product.instruction.depth, product.instruction.rows
    if is_planar:
        unit = max(terms, product.instruction.steps)
        block, taps, run = 1, 1, _round_up(kernel_w, unit)
    else:
        sizes = [each for each in (16, 8, 4, 2, 1) if terms <= each <= liked]
        block = run = min(sizes, key=lambda each: _round_up(depth, each) * (1 + 0.5 / each))
        taps = kernel_w
    blocks = ceil_div(depth, block)
    is_aligned = conv.groups == 1 or per_group % liked == 0
    # In planes, neighbouring pixels share data, which stays in a register between its uses.
    tiles = product.tiles(width, per_group, liked, reserved=2 * is_planar)
    pixels, channels = knobs.choice("int8.tile", tiles)
    panels = ceil_div(per_group, channels)

    # A 1x1 kernel needs only the pixels that it lands on.
    is_pointwise = (kernel_h, kernel_w) == (1, 1)
    skip, stride = (conv.stride, (1, 1)) if is_pointwise else ((1, 1), conv.stride)
    data_h, data_w = (height, width) if is_pointwise else conv.padded_size
    data_w += run - kernel_w if is_planar else 0
    zero = product.packed_zero(conv.data, zero_point)
    data = blocked_data(
        conv,
        block,
        (data_h, data_w),
        zero,
        skip,
        lambda value: product.packed(value, zero_point),
        conv.groups,
    )

    def packed_weight(g: Any, co: Any, ci: Any, kh: Any, kw: Any, at: Any, vc: Any, k: Any) -> Any:
        within, term = co * channels + vc, at * terms + k
        channel, column = (ci, term) if is_planar else (ci * block + term, kw)
        value = conv.weight[g * per_group + within, channel, kh, column].astype(product.weight_type)
        inside = te.all(within < per_group, channel < depth, column < kernel_w)
        return te.if_then_else(inside, value, te.const(0, value.dtype))

    weight_shape = (conv.groups, panels, blocks, kernel_h, taps, run // terms, channels, terms)
    weight = te.compute(weight_shape, packed_weight, "weight_packed")
    extents = {"ci": blocks, "kh": kernel_h, "kw": taps, "step": run // terms}
    ci, kh, kw, step = axes = [te.reduce_axis((0, n), name) for name, n in extents.items()]

    def accumulate(n: Any, g: Any, co: Any, h: Any, w: Any, vc: Any, pixel: Any) -> Any:
        row = h * stride[0] + kh * conv.dilation[0]
        column = (w * rows + pixel) * stride[1] + kw * conv.dilation[1]

        def factors(k: Any) -> tuple[Any, Any]:
            term = step * terms + k
            place = (column + term, 0) if is_planar else (column, term)
            value = data.padded[(n, g * blocks + ci, row, *place)]
            return value, weight[g, co, ci, kh, kw, step, vc, k]

        return product.instruction.total(factors, axes)

    sums_shape = (batch, conv.groups, panels, height, ceil_div(width, rows), channels, rows)
    sums = te.compute(sums_shape, accumulate, "sums")
    added = offsets(conv.weight, conv.bias, zero)

    # One of the weights and the data is read again for each part of the other.
    weight_bytes = estimate(*weight_shape) * weight.dtype.bytes
    image_bytes = estimate(*data.padded.shape[1:]) * data.padded.dtype.bytes
    are_small = weight_bytes <= conv.target.cache_bytes(1) // 2 or image_bytes > max(
        weight_bytes, conv.target.cache_bytes(2) // 2
    )
    rows_outside = knobs.choice("int8.rows_outside", [are_small, not are_small])
    unrolled = knobs.choice("int8.unroll", product.unrollings)

    def apply(s: Schedule, group: Group) -> None:
        data.schedule(s, group)
        parallelize(s[weight], s[weight].op.axis[:3], estimate(*weight_shape))
        stage = s[group.last]
        n, c, h, w = stage.op.axis
        g, c = stage.split(c, per_group)
        co, vc = stage.split(c, channels)
        # To be transposed in whole squares, a run of tiles is summed before any is stored.
        wo, vw = stage.split(w, pixels if group.block else pixels * SQUARE * 4)
        outer = [n, g, h, co] if rows_outside else [n, g, co, h]
        stage.reorder(*outer, wo, vc, vw)
        parallelize(stage, outer, conv.multiply_adds // (2 * liked))
        if group.block is None:
            store_planes(stage, vc, vw)
        else:
            store_tile(s, group, vc, [], vw)
        s[sums].compute_at(stage, wo)
        product.tensorize(s[sums], s[sums].op.axis[-3], pixels, run, unrolled)

    def value(n: Any, c: Any, h: Any, w: Any) -> Any:
        within = c % per_group
        return sums[
            n, c // per_group, within // channels, h, w // rows, within % channels, w % rows
        ]

    recipe = Recipe(
        (*data.stages, weight, sums, *added), conv.target, apply, liked if is_aligned else None
    )
    return replace(conv, bias=added[-1] if added else conv.bias).result(value, recipe)
