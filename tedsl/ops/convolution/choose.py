"""`conv2d`: checks a convolution, and hands it to an algorithm."""

from dataclasses import replace
from typing import Any

from tedsl.errors import suggestion
from tedsl.ops.convolution import winograd
from tedsl.ops.convolution.backward import with_gradient
from tedsl.ops.convolution.direct import direct
from tedsl.ops.convolution.outliers import mostly_trips
from tedsl.ops.convolution.problem import Convolution, checked_convolution
from tedsl.ops.convolution.spatial_pack import spatial_pack
from tedsl.ops.convolution.tiles import Tiles, pays, possible_tiles
from tedsl.ops.declaring.checks import integers, refusal
from tedsl.ops.declaring.operands import BYTES, converted
from tedsl.ops.declaring.precision import factor
from tedsl.ops.int8.conv import integer_convolution
from tedsl.target.target import as_target
from tedsl.te import Tensor

_ALGORITHMS = ("auto", "direct", "spatial_pack", "winograd")
# With fewer channels than this in a filter, products in 16 bits gain nothing.
_NARROW_DEPTH = 8


def conv2d(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    algorithm: str = "auto",
    tile: Any = None,
) -> Tensor:
    """Convolves NCHW data with OIHW weights. 8-bit integers give exact int32.

    `padding` is one number, (vertical, horizontal), or (top, left, bottom, right). `tile` is
    (VH, VW, VC) for `spatial_pack`, and the outputs along a tile's side, 2 or 4, for `winograd`.
    """
    conv = checked_convolution(data, weight, bias, stride, padding, dilation, groups, as_target())
    _check_algorithm(conv, algorithm, tile)
    if algorithm == "spatial_pack" and tile is not None:
        tile = integers("conv2d", "tile", tile, 3, 1)
    if data.dtype in BYTES and weight.dtype in BYTES:
        return integer_convolution(conv, 0, algorithm, tile)
    if data.dtype != weight.dtype or not (data.dtype.is_float or data.dtype == "int32"):
        raise refusal(
            "conv2d",
            f"the data is {data.dtype} and the weight {weight.dtype}",
            "give both one float type, or 8-bit integers",
        )
    # Sums of 16-bit floats are kept in float32, and rounded once.
    wide = replace(
        conv, data=converted(data, data.dtype.widened), weight=converted(weight, data.dtype.widened)
    )
    if algorithm == "auto":
        algorithm = wide.knobs.choice("algorithm", _candidates(wide))
    if algorithm == "direct" and weight.shape[1] >= _NARROW_DEPTH:
        result = direct(replace(conv, data=factor(data), weight=factor(weight)), wide.attrs)
    else:
        result = _by_algorithm(wide, algorithm, tile)
    is_half = data.dtype.is_half and (bias is None or bias.dtype == data.dtype)
    return converted(result, data.dtype, "conv2d") if is_half else result


def int8_conv2d(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    zero_point: int = 0,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`sum((data - zero_point) * weight) + bias` in int32. Padding counts as the zero point."""
    conv = checked_convolution(data, weight, bias, stride, padding, dilation, groups, as_target())
    return integer_convolution(conv, zero_point)


def _check_algorithm(conv: Convolution, algorithm: Any, tile: Any) -> None:
    if not isinstance(algorithm, str) or algorithm not in _ALGORITHMS:
        raise refusal(
            "conv2d", f"unknown algorithm {algorithm!r}", suggestion(algorithm, _ALGORITHMS)
        )
    if tile is not None and algorithm not in ("spatial_pack", "winograd"):
        raise refusal("conv2d", f"{algorithm!r} takes no tile", 'add algorithm="spatial_pack"')
    if algorithm == "spatial_pack" and conv.groups != 1:
        raise refusal("conv2d", "spatial_pack has no groups", 'use algorithm="direct"')
    fits = lambda tiles: tile is None or (isinstance(tile, int) and tile == tiles.m)
    if algorithm == "winograd" and not any(map(fits, possible_tiles(conv))):
        raise refusal(
            "conv2d",
            "winograd needs floats or bytes, overlapping windows with no dilation or groups, and a "
            "tile of 4 (for kernels up to 5 strides long) or 2 (up to 7). Bytes need a 3x3 kernel "
            "with no stride, and a constant height and width",
            'use algorithm="direct"',
        )


def _by_algorithm(conv: Convolution, algorithm: str, tile: Any) -> Tensor:
    if algorithm == "winograd":
        sides = [each.m for each in possible_tiles(conv)]
        tiles = Tiles(conv, tile or conv.knobs.choice("winograd.outputs", sides))
        return with_gradient(winograd.in_floats(tiles, tile is None), conv, conv2d)
    if algorithm == "spatial_pack":
        return spatial_pack(conv, tile)
    return direct(conv, conv.attrs)


def _candidates(conv: Convolution) -> list[str]:
    """The algorithms that apply, the likely fastest first."""
    names = ["direct", "spatial_pack"] if conv.groups == 1 else ["direct"]
    if not (tiles := possible_tiles(conv)) or 2 * conv.shape[1] <= conv.target.lanes(32):
        return names
    is_first = pays(tiles[0]) and not mostly_trips(conv.weight)
    return ["winograd", *names] if is_first else [*names, "winograd"]
