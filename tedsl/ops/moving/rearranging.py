"""Operators that pick, repeat or regroup elements by their positions alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tedsl import te
from tedsl.ops.declaring.broadcasting import broadcast_read, broadcast_shape
from tedsl.ops.declaring.checks import check_rank, check_tensor, integers, one_of
from tedsl.ops.declaring.requirements import fixed, operator, require, require_shape
from tedsl.ops.declaring.sizes import Size, product, quotient, same, simplified
from tedsl.te import Tensor

_BLOCK_ORDERS = ("DCR", "CRD")


class Pick(NamedTuple):
    """`count` positions along an axis, from `start`."""

    start: Size
    count: Size
    step: int = 1


def picked(x: Tensor, picks: Mapping[int, Pick]) -> Tensor:
    runs = [picks.get(axis, Pick(0, size)) for axis, size in enumerate(x.shape)]
    pairs = zip(runs, x.shape, strict=True)
    if all(same(run.start, 0) and same(run.count, size) and run.step == 1 for run, size in pairs):
        return x

    def element(*i: Any) -> Any:
        steps = (0 if same(run.count, 1) else run.step for run in runs)
        return x(*(run.start + at * step for run, at, step in zip(runs, i, steps, strict=True)))

    return te.compute([simplified(each.count) for each in runs], element, "slice")


@operator
def broadcast_to(data: Tensor, shape: Sequence[Size]) -> Tensor:
    """The data repeated along new leading dimensions, and along those of one element."""
    check_tensor("broadcast_to", "data", data)
    require_shape(broadcast_shape(data.shape, shape), shape, "the broadcast data")
    return te.compute(shape, lambda *i: broadcast_read(data, i), "expand")


@operator
def tile(data: Tensor, repeats: Sequence[Size]) -> Tensor:
    """The whole of the data, repeated this many times along each dimension."""
    check_tensor("tile", "data", data)
    require(len(repeats), "eq", data.ndim, f"it has {len(repeats)} repeats for {data.ndim} axes")
    pairs = list(zip(data.shape, repeats, strict=True))

    def element(*i: Any) -> Any:
        return data(
            *(at if same(n, 1) else at % size for at, (size, n) in zip(i, pairs, strict=True))
        )

    return te.compute([product(each) for each in pairs], element, "tile")


@operator
def depth_to_space(data: Tensor, block: int, mode: str = "DCR") -> Tensor:
    """Spreads the channels of NCHW data over squares. The mode `CRD` is PyTorch's pixel shuffle."""
    check_tensor("depth_to_space", "data", data, "NCHW")
    (batch, depth, height, width), (block,) = (
        data.shape,
        integers("depth_to_space", "block", block, 1, 1),
    )
    channels = fixed(depth, "the number of channels") // block**2
    require(depth, "eq", channels * block**2, f"{block}**2 does not divide the channels")
    is_depth_first = one_of("depth_to_space", "mode", mode, _BLOCK_ORDERS) == "DCR"

    def element(n: Any, c: Any, h: Any, w: Any) -> Any:
        within = h % block * block + w % block
        source = within * channels + c if is_depth_first else c * block**2 + within
        return data[n, source, h // block, w // block]

    return te.compute((batch, channels, height * block, width * block), element, "to_space")


@operator
def space_to_depth(data: Tensor, block: int, mode: str = "DCR") -> Tensor:
    """The inverse of `depth_to_space`."""
    check_tensor("space_to_depth", "data", data, "NCHW")
    (block,) = integers("space_to_depth", "block", block, 1, 1)
    channels = fixed(data.shape[1], "the number of channels")
    height, width = (quotient(size, block) for size in data.shape[2:])
    for size, count in zip(data.shape[2:], (height, width), strict=True):
        require(size, "eq", count * block, f"{block} does not divide the height and the width")
    is_depth_first = one_of("space_to_depth", "mode", mode, _BLOCK_ORDERS) == "DCR"

    def element(n: Any, c: Any, h: Any, w: Any) -> Any:
        within = c // channels if is_depth_first else c % block**2
        source = c % channels if is_depth_first else c // block**2
        return data[n, source, h * block + within // block, w * block + within % block]

    return te.compute((data.shape[0], channels * block**2, height, width), element, "to_depth")


@operator
def triu(data: Tensor, k: Any = 0) -> Tensor:
    """Each matrix with zeros below its `k`th diagonal."""
    return _triangle("triu", data, lambda diagonal: diagonal >= k)


@operator
def tril(data: Tensor, k: Any = 0) -> Tensor:
    """Each matrix with zeros above its `k`th diagonal."""
    return _triangle("tril", data, lambda diagonal: diagonal <= k)


def _triangle(name: str, data: Tensor, is_kept: Any) -> Tensor:
    check_rank(name, "data", data, 2)
    element = lambda *i: te.if_then_else(is_kept(i[-1] - i[-2]), data(*i), te.const(0, data.dtype))
    return te.compute(data.shape, element, "triangle")
