"""What the float and the integer Winograd convolutions share: tiles, and their transforms.

A transform is separable. Its first half is a stage of its own, done for one tile at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.conv.cook_toom import Matrix, apply_row
from tedsl.ops.conv.problem import Convolution
from tedsl.ops.recipe import Group
from tedsl.ops.tiling import ceil_div, parallelize, unroll
from tedsl.te import Schedule, Stage, Tensor


def can_be_tiled(conv: Convolution) -> bool:
    plain = conv.kernel == (3, 3) and conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    return plain and all(isinstance(each, int) for each in conv.shape[2:])


@dataclass(frozen=True)
class Tiles:
    """A result cut into squares of `m` by `m` outputs, with channels in blocks of `lanes`.

    Of the two loops over a tile, `unrolled` are written out.
    """

    conv: Convolution
    m: int
    lanes: int
    unrolled: int

    @property
    def size(self) -> int:
        """The side of the data under one tile."""
        return self.m + 2

    @property
    def down(self) -> int:
        return ceil_div(self.conv.shape[2], self.m)

    @property
    def across(self) -> int:
        return ceil_div(self.conv.shape[3], self.m)

    @property
    def count(self) -> int:
        return self.down * self.across

    @property
    def data_size(self) -> tuple[int, int]:
        """The height and width of the data under all the tiles."""
        return self.down * self.m + 2, self.across * self.m + 2

    def band_rows(self, likely: int) -> list[int]:
        """Options for how many rows of tiles are transformed just before they are multiplied."""
        return list(dict.fromkeys([likely, self.down, 1, min(2, self.down), min(4, self.down)]))

    def half_data(self, matrix: Matrix, data: Callable[..., Any]) -> Tensor:
        """Transforms each tile's columns of `data(n, c, h, w, lane)`."""

        def columns(n: Any, t: Any, c: Any, x: Any, a: Any, lane: Any) -> Any:
            top, left = t // self.across * self.m, t % self.across * self.m
            return apply_row(matrix, a, lambda y: data(n, c, top + y, left + x, lane))

        batch, depth = self.conv.data.shape[:2]
        shape = batch, self.count, ceil_div(depth, self.lanes), self.size, self.size, self.lanes
        return te.compute(shape, columns, "data_half")

    def output(
        self,
        matrix: Matrix,
        products: Callable[..., Any],
        channels: int,
        finish: Callable[[Any], Any] = lambda value: value,
    ) -> tuple[Tensor, Tensor]:
        """Both halves of the way back from `products(n, panel, a, b, tile, channel)` to NCHWc."""
        batch, filters, height, width = self.conv.shape
        m, lanes, vectors = self.m, self.lanes, channels // self.lanes
        blocks = ceil_div(filters, channels) * vectors

        def columns(n: Any, c: Any, th: Any, tw: Any, b: Any, y: Any, lane: Any) -> Any:
            t, vc = th * self.across + tw, c % vectors * lanes + lane
            return apply_row(matrix, y, lambda a: products(n, c // vectors, a, b, t, vc))

        shape = batch, blocks, self.down, self.across, self.size, m, lanes
        half = te.compute(shape, columns, "output_half")

        def rows(n: Any, c: Any, h: Any, w: Any, lane: Any) -> Any:
            return finish(
                apply_row(matrix, w % m, lambda b: half[n, c, h // m, w // m, b, h % m, lane])
            )

        return half, te.compute((batch, blocks, height, width, lanes), rows, "output_blocked")

    def schedule_result(
        self,
        s: Schedule,
        group: Group,
        outputs: tuple[Tensor, Tensor],
        rows: int,
        channels: int,
        store_planes: Callable[[Stage, Any, Any], None],
    ) -> None:
        """Loops over bands and panels, and in those transforms a row of tiles back at a time."""
        half, output = outputs
        stage = host = s[group.last]
        n, c, h, w = stage.op.axis
        co, c = stage.split(c, channels)
        cv, lane = stage.split(c, self.lanes)
        band, h = stage.split(h, rows * self.m)
        th, y = stage.split(h, self.m)
        stage.reorder(n, band, co, cv, th, y, w, lane)
        if group.block is None:
            store_planes(stage, lane, w)
            host = s[output]
            host.compute_at(stage, th)
            *_, y, w, lane = host.op.axis
        else:
            s[output].compute_inline()
        wo, x = host.split(w, self.m)
        host.reorder(wo, y, x, lane)
        self.schedule_transform(s, half, host, wo)

    def schedule_transform(self, s: Schedule, half: Tensor, host: Stage, tile: Any) -> None:
        """The innermost loops of `host` finish one tile's transform, which `half` begins."""
        s[half].compute_at(host, tile)
        for stage in (host, s[half]):
            *outer, lane = stage.leaf_iter_vars
            unroll(stage, outer[-self.unrolled :])
            stage.vectorize(lane)

    def share_out(self, stage: Stage, points: Stage, rows: int) -> Any:
        """Gives threads the bands, or if there is only one, the panels. Returns a panel's loop.

        The outermost loops of `points`, the transformed data, must be over images and tiles.
        """
        n, band, co = stage.leaf_iter_vars[:3]
        work = self.conv.multiply_adds // self.lanes
        if rows < self.down:
            points.compute_at(stage, parallelize(stage, [n, band], work))
            return co
        parallelize(points, points.leaf_iter_vars[:2], work)
        return parallelize(stage, [n, band, co], work)
