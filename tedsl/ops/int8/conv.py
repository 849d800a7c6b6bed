"""Convolutions of 8-bit integers, exact in int32."""

from dataclasses import replace
from typing import Any

from tedsl import te
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.convolution.spatial_pack import spatial_pack
from tedsl.ops.declaring.checks import refusal
from tedsl.ops.declaring.operands import padded, round_up
from tedsl.ops.int8 import winograd
from tedsl.ops.int8.operands import Operands, check_operands
from tedsl.te import Tensor


def integer_convolution(
    conv: Convolution, zero_point: int, algorithm: str = "auto", tile: Any = None
) -> Tensor:
    """`sum((data - zero_point) * weight) + bias`. Padding counts as the zero point."""
    check_operands("conv2d", conv.data, conv.bias, zero_point)
    as_given = Operands(conv.target, conv.data.dtype, int(zero_point), conv.data.dtype)
    if algorithm == "spatial_pack":
        return spatial_pack(_with_offsets(conv, as_given), tile, as_given.zero)
    operands, along = _operands(conv, as_given)
    exact = [each for each in winograd.exact_sizes(conv) if tile in (None, each)]
    if algorithm == "winograd" and not exact:
        raise refusal(
            "conv2d",
            "winograd would not be exact: it needs constant int8 weights, and sums that stay "
            "under 2**25 with a tile of 4, or 2**29 with a tile of 2",
            'use a smaller tile, or algorithm="direct"',
        )
    options = {"auto": [0, *exact], "direct": [0], "winograd": exact}[algorithm]
    options.sort(key=lambda each: winograd.cost(conv, each, operands))
    if outputs := conv.knobs.choice("int8.winograd", options):
        return winograd.in_integers(_with_offsets(conv, as_given), as_given.zero, outputs)
    return _direct(_with_offsets(conv, operands), operands, along, conv.attrs)


def _operands(conv: Convolution, as_given: Operands) -> tuple[Operands, int]:
    """The operands' types, and the dimension of the weights along which an instruction sums."""
    _, depth, _, width = conv.weight.shape
    if depth == 1 < conv.groups:
        # Each lane has a channel of its own, so there is nothing to sum across.
        return as_given, 0
    # With few channels, as in a network's first layer, less is wasted on neighbouring columns.
    is_planar = conv.dilation[1] == 1 and depth * round_up(width, 4) < round_up(depth, 4) * width
    along = 3 if is_planar else 1
    given = conv.data.dtype, as_given.zero_point
    return Operands.choose(conv.target, conv.weight, along, *given), along


def _with_offsets(conv: Convolution, operands: Operands) -> Convolution:
    offsets, bias = operands.offsets(conv.weight, [1, 2, 3]), conv.bias
    if offsets is not None and bias is not None:
        return replace(conv, bias=te.compute(bias.shape, lambda c: offsets[c] + bias[c], "biases"))
    return conv if offsets is None else replace(conv, bias=offsets)


def _direct(conv: Convolution, operands: Operands, along: int, attrs: dict[str, Any]) -> Tensor:
    """The weights get zeros along `along`, up to a whole number of instructions."""
    if conv.kernel == (1, 1) and conv.stride != (1, 1) and not any(conv.padding):
        # Only the pixels that the kernel lands on are converted.
        given, (down, across) = conv.data, conv.stride
        pick = lambda n, c, h, w: given[n, c, h * down, w * across]
        pixels = te.compute((*given.shape[:2], *conv.shape[2:]), pick, "pixels")
        return _direct(replace(conv, data=pixels, stride=(1, 1)), operands, along, attrs)
    shape = list(conv.weight.shape)
    is_whole = along == 0 or (along == 1 and conv.groups > 1 and shape[1] % operands.run)
    operands = replace(operands, group=1) if is_whole else operands
    shape[along] = shape[along] if is_whole else round_up(shape[along], operands.run)
    weight = padded(operands.weights(conv.weight), [0] * 4, shape, name="weight_pad")
    wide = replace(conv, data=operands.data(conv.data), weight=weight)
    height, width = conv.padded_size
    size = height, width + (shape[3] - conv.kernel[1])
    data = wide.padded(size, operands.zero, conv.groups * shape[1])
    shape[along] //= operands.group
    axes = [te.reduce_axis((0, n), x) for n, x in zip(shape[1:], ("ci", "kh", "kw"), strict=True)]

    def total(n: Any, c: Any, h: Any, w: Any) -> Any:
        def factors(k: Any) -> tuple[Any, Any]:
            place = [k if each is axes[along - 1] else each for each in axes]
            return data(n, *wide.window(c, h, w, *place)), weight(c, *place)

        return te.sum(operands.term(factors, axes[along - 1]), axis=axes)

    return conv.result(te.compute(conv.shape, total, "sums", attrs=attrs))
