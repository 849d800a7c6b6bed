"""How the integer convolutions take NCHW images apart into blocks of channels, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.recipe import Group
from tedsl.ops.tiling import ceil_div, estimate, parallelize
from tedsl.te import Schedule, Stage, Tensor

# The side of the squares in which images are transposed.
SQUARE = 8


@dataclass(frozen=True)
class BlockedData:
    """A convolution's data as NCHWc, in two stages so that the transposition tests no border.

    `interior` is written straight into `padded`, and so is a producer that has the same blocks.
    """

    source: Tensor
    interior: Tensor
    padded: Tensor

    @property
    def stages(self) -> tuple[Tensor, Tensor]:
        return self.interior, self.padded

    def schedule(self, s: Schedule, group: Group) -> None:
        for tensor in self.stages:
            stage = s[tensor]
            n, c, h, w, lane = stage.op.axis
            is_border = tensor is self.padded
            parallelize(stage, [n, c] if is_border else [n, c, h], estimate(*tensor.shape) // 8)
            stage.vectorize(w if tensor.shape[-1] == 1 else lane)
            if tensor.shape[-1] > 1 and not is_border and self.source not in group.blocks:
                stage.unroll(stage.split(w, min(SQUARE, estimate(tensor.shape[3]) or 1))[1])


def blocked_data(
    conv: Convolution,
    block: int,
    size: tuple[Any, Any],
    fill: int,
    skip: tuple[int, ...] = (1, 1),
    convert: Callable[[Any], Any] = lambda value: value,
    groups: int = 1,
) -> BlockedData:
    """Every `skip`th row and column of the padded data. Each group starts a new block."""
    batch, channels, *sides = conv.data.shape
    depth = channels // groups
    blocks = ceil_div(depth, block)
    # Along each side: the first position that is not padding, where in the data, and how many.
    firsts = [ceil_div(before, step) for before, step in zip(conv.padding, skip, strict=False)]
    starts = [at * step - pad for at, step, pad in zip(firsts, skip, conv.padding, strict=False)]
    counts = [ceil_div(n - at, step) for n, at, step in zip(sides, starts, skip, strict=True)]

    def interior_element(n: Any, c: Any, h: Any, w: Any, lane: Any) -> Any:
        within = c % blocks * block + lane
        channel = c // blocks * depth + within if depth % block else c * block + lane
        value = convert(conv.data[n, channel, starts[0] + h * skip[0], starts[1] + w * skip[1]])
        return te.if_then_else(within < depth, value, te.const(fill, value.dtype))

    interior = te.compute(
        (batch, groups * blocks, *counts, block), interior_element, "data_blocked"
    )

    def padded_element(n: Any, c: Any, h: Any, w: Any, lane: Any) -> Any:
        row, column = h - firsts[0], w - firsts[1]
        inside = te.all(row >= 0, row < counts[0], column >= 0, column < counts[1])
        value = interior[n, c, row, column, lane]
        return te.if_then_else(inside, value, te.const(fill, value.dtype))

    padded = te.compute((batch, groups * blocks, *size, block), padded_element, "data_padded")
    return BlockedData(conv.data, interior, padded)


def store_planes(stage: Stage, channel: Any, column: Any) -> None:
    """Stores NCHW from values whose channels lie together, a transposed square at a time."""
    channels, channel = stage.split(channel, SQUARE)
    columns, column = stage.split(column, SQUARE)
    stage.reorder(channels, columns, channel, column)
    stage.unroll(channel)
    stage.vectorize(column)
