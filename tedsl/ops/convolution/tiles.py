"""Cuts a convolution's result into Winograd's tiles, and prices that against a direct sum."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tedsl.ir import index
from tedsl.ops.convolution.cook_toom import MOST_PRODUCTS
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.declaring.checks import reads_inputs
from tedsl.ops.declaring.operands import BYTES, ceil_div, typical
from tedsl.ops.declaring.sizes import as_index

# Multiply-adds that a core makes in the time that it takes to stream one weight, per lane.
_STREAMING_COST = 1.0
_UNHIDDEN = 0.4
# What transforming one point of one channel costs in multiply-adds, and if it only adds.
_TRANSFORM_COST, _ADDING_COST = 16, 8
# Winograd takes longer to build, so it must take at most this share of a direct sum's time.
_WORTH_IT = 0.95
# With fewer rows than this, a register tile waits for its loads.
_FULL_ROWS = 4
# For weights that are not constant: the least tiles of 4x4, and the work that repays the build.
_MANY_TILES, _WORTH_BUILDING = 48, 1 << 25
# With at most so many tiles, smaller ones or a direct sum are faster: they have half the weights.
_FEW_TILES = 4


class Side(NamedTuple):
    """A tile along one axis: its transform gives `outputs` of a filter with these `taps`.

    Where a stride would make that too long, its `phases` become channels, and it has none.
    """

    outputs: int
    taps: int
    stride: int
    phases: int

    @classmethod
    def of(cls, outputs: int, taps: int, stride: int) -> "Side":
        side = cls(outputs if taps > stride else 1, taps, stride, 1)
        if side.points <= MOST_PRODUCTS:
            return side
        return cls(side.outputs, ceil_div(taps, stride), 1, stride)

    @property
    def points(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps


@dataclass(frozen=True)
class Tiles:
    """A result cut into tiles of `m` outputs, along each axis on which windows overlap."""

    conv: Convolution
    m: int

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        y, x = map(Side.of, [self.m] * 2, self.conv.kernel, self.conv.stride)
        return y, x

    @property
    def points(self) -> int:
        return math.prod(each.points for each in self.sides)

    @property
    def depth(self) -> int:
        """The terms of each product."""
        return self.conv.data.shape[1] * math.prod(each.phases for each in self.sides)

    @property
    def down(self) -> Any:
        return ceil_div(self.conv.shape[2], self.sides[0].outputs)

    @property
    def across(self) -> Any:
        return ceil_div(self.conv.shape[3], self.sides[1].outputs)

    @property
    def is_flat(self) -> bool:
        """Whether one axis runs over all the tiles, which gives the products long rows.

        With a free width that axis is not affine, so the transforms cannot share the products'
        loops. It pays only where each row of tiles would fetch the weights again.
        """
        conv = self.conv
        weights = self.points * self.depth * conv.shape[1] * conv.data.dtype.bytes
        return isinstance(self.across, int) or weights > conv.target.cache_bytes(2)

    @property
    def are_few(self) -> Any:
        """A test that a free image has too few tiles to repay fetching their weights.

        It is None if the image is fixed, or the weights stay in cache or change with each call.
        """
        is_streamed = self.is_flat and not reads_inputs(self.conv.weight)
        if isinstance(self.across, int) or not is_streamed:
            return None
        count = index.mul(as_index(self.down), as_index(self.across))
        return index.compare("le", count, _FEW_TILES) if _is_usual(self.conv) else None

    @property
    def windows(self) -> tuple[int, int]:
        """How many windows, down and across, hold all that a tile's transform reads.

        Phases with fewer taps than the others are filled up with zeros, which reach into the next.
        """
        pairs = zip(self.sides, self.conv.kernel, strict=True)
        y, x = (side.outputs + bool(taps % side.phases) for side, taps in pairs)
        return y, x

    @property
    def data_size(self) -> tuple[Any, Any]:
        """The height and width of the data under all the tiles."""
        conv, counts = self.conv, (self.down, self.across)
        height, width = (
            ((count - 1) * side.outputs + windows - 1) * stride + taps
            for count, side, windows, stride, taps in zip(
                counts, self.sides, self.windows, conv.stride, conv.kernel, strict=True
            )
        )
        return height, width

    @property
    def cost(self) -> float:
        """The time, in multiply-adds."""
        conv, (y, x), depth = self.conv, self.sides, self.depth
        filters, lanes = conv.shape[1], conv.target.lanes(32)
        down, across = (
            ceil_div(typical(n), at.outputs) for n, at in zip(conv.shape[2:], (y, x), strict=True)
        )
        streaming, tiles = _STREAMING_COST * lanes * depth * filters, _images(conv) * down * across
        if not self.is_flat:
            # Each row of tiles then reads the weights again, if from a nearer cache.
            streaming *= (1 + down) / 2
            tiles *= max(1, _FULL_ROWS // across)
        only_adds = all(each.outputs <= 2 and each.taps <= 3 * each.stride for each in self.sides)
        moving = (_ADDING_COST if only_adds else _TRANSFORM_COST) * (max(depth, lanes) + filters)
        stacking = _TRANSFORM_COST * depth * y.outputs * x.outputs * (y.phases * x.phases > 1)
        each = 1.1 * depth * filters + moving + stacking / self.points
        return self.points * _overlapped(tiles * each, streaming)


def possible_tiles(conv: Convolution) -> list[Tiles]:
    """Those that apply, the likely fastest first."""
    is_fixed = all(isinstance(each, int) for each in conv.shape[2:])
    is_exact = conv.data.dtype in BYTES and is_fixed and _is_usual(conv)
    if conv.dilation != (1, 1) or conv.groups != 1 or not (conv.data.dtype.is_float or is_exact):
        return []
    found = [Tiles(conv, each) for each in (4, 2)]
    found = [x for x in found if all(side.points <= MOST_PRODUCTS for side in x.sides)]
    found = [x for x in found if any(side.outputs > 1 for side in x.sides)]
    return sorted(found, key=lambda each: each.cost)


def pays(tiles: Tiles) -> bool:
    """Whether it beats the direct sum, even if the weights must be transformed at every call."""
    conv = tiles.conv
    (filters, depth, *kernel), lanes = conv.weight.shape, conv.target.lanes(32)
    pixels = _images(conv) * math.prod(map(typical, conv.shape[2:]))
    direct = _overlapped(pixels, _STREAMING_COST * lanes) * filters * depth * math.prod(kernel)
    repays = _is_usual(conv) and conv.multiply_adds >= _WORTH_BUILDING
    repays &= pixels / 16 >= max(_MANY_TILES, min(filters, depth) / 3)
    return tiles.cost < _WORTH_IT * direct and (repays or not reads_inputs(conv.weight))


def _is_usual(conv: Convolution) -> bool:
    return conv.kernel == (3, 3) and conv.stride == (1, 1)


def _images(conv: Convolution) -> int:
    return conv.shape[0] if isinstance(conv.shape[0], int) else 1


def _overlapped(arithmetic: float, streaming: float) -> float:
    """The next weights are prefetched while these are multiplied, which hides part of the less."""
    return max(arithmetic, streaming) + _UNHIDDEN * min(arithmetic, streaming)
