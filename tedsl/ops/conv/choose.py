"""`conv2d`: checks a convolution, and hands it to an algorithm."""

from typing import Any

from tedsl.errors import suggestion
from tedsl.ops.checks import integers, is_constant, refusal
from tedsl.ops.conv import winograd
from tedsl.ops.conv.depthwise import depthwise
from tedsl.ops.conv.direct import direct
from tedsl.ops.conv.planar import planar
from tedsl.ops.conv.problem import Convolution, checked_convolution
from tedsl.ops.conv.spatial_pack import spatial_pack
from tedsl.ops.int8.conv import int8_conv2d
from tedsl.ops.tiling import estimate
from tedsl.records.knobs import knobs_for
from tedsl.target.target import as_target
from tedsl.te import Tensor

_ALGORITHMS = ("auto", "direct", "spatial_pack", "winograd")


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
    if algorithm not in _ALGORITHMS:
        raise refusal(
            "conv2d", f"unknown algorithm {algorithm!r}", suggestion(algorithm, _ALGORITHMS)
        )
    if tile is not None and algorithm not in ("spatial_pack", "winograd"):
        raise refusal("conv2d", f"{algorithm!r} takes no tile", 'add algorithm="spatial_pack"')
    knobs = knobs_for(conv.workload, conv.target)
    if (
        data.dtype in ("uint8", "int8")
        and weight.dtype in ("uint8", "int8")
        and algorithm != "winograd"
    ):
        return int8_conv2d(conv, knobs)
    if not (data.dtype.is_float and data.dtype == weight.dtype) and not (
        data.dtype == weight.dtype == "int32"
    ):
        raise refusal(
            "conv2d",
            f"the data is {data.dtype} and the weight {weight.dtype}",
            "give both one float type, or 8-bit integers to an algorithm other than winograd",
        )
    if algorithm == "auto":
        algorithm = knobs.choice("algorithm", _candidates(conv))
    if algorithm == "winograd":
        if not winograd.applies(conv) or tile not in (None, 2, 4):
            raise refusal(
                "conv2d",
                "winograd needs a float32 or float64 3x3 kernel with no stride, dilation or "
                "groups, a constant height and width, and a tile of 2 or 4",
                'use algorithm="direct"',
            )
        return winograd.winograd(conv, knobs, tile)
    if algorithm == "spatial_pack":
        if conv.groups != 1:
            raise refusal("conv2d", "spatial_pack has no groups", 'use algorithm="direct"')
        return spatial_pack(
            conv, knobs, None if tile is None else integers("conv2d", "tile", tile, 3, 1)
        )
    if 1 < conv.groups == data.shape[1] == weight.shape[0]:
        return depthwise(conv, knobs)
    return (planar if _has_few_filters(conv) else direct)(conv, knobs)


def _has_few_filters(conv: Convolution) -> bool:
    """Whether a group's filters would fill at most half a vector, and less than a row does."""
    filters = conv.shape[1] // conv.groups
    return 2 * filters <= min(conv.target.lanes(32), estimate(conv.shape[3]))


def _candidates(conv: Convolution) -> list[str]:
    """The algorithms that apply, the likely fastest first."""
    names = ["direct", "spatial_pack"] if conv.groups == 1 else ["direct"]
    if not winograd.applies(conv) or _has_few_filters(conv):
        return names
    # Transforming weights costs as much as many tiles, unless it is done once, at build.
    pays = min(winograd.cost(conv, each) for each in (2, 4)) < winograd.cost(conv, None)
    return ["winograd", *names] if pays and is_constant(conv.weight) else [*names, "winograd"]
