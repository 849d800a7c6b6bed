"""Winograd convolution: transform tiles of data, multiply matrices, and transform back.

A transform is separable, so each is two stages. Floats and integers share them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.ops.convolution.cook_toom import Matrix, Transforms, apply_row, transforms
from tedsl.ops.convolution.outliers import guarded
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.declaring.operands import BYTES, ceil_div, typical
from tedsl.te import Tensor

# Multiply-adds that a core makes in the time that it takes to stream one weight, per lane.
_STREAMING_COST = 1.0
_UNHIDDEN = 0.4
# With fewer rows than this, a register tile waits for its loads.
_FULL_ROWS = 4
# For weights that are not constant: the least tiles of 4x4, and the work that repays the build.
_MANY_TILES, _WORTH_BUILDING = 48, 1 << 25


def applies(conv: Convolution) -> bool:
    plain = conv.kernel == (3, 3) and conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    is_fixed = all(isinstance(each, int) for each in conv.shape[2:])
    return plain and (conv.data.dtype.is_float or (conv.data.dtype in BYTES and is_fixed))


def repays_its_weights(conv: Convolution) -> bool:
    """Whether there are tiles enough to transform the weights at every call."""
    batch, _, height, width = conv.shape
    tiles = (batch if isinstance(batch, int) else 1) * typical(height) * typical(width) / 16
    is_large = conv.multiply_adds >= _WORTH_BUILDING
    return is_large and tiles >= max(_MANY_TILES, min(conv.weight.shape[:2]) / 3)


def cost(conv: Convolution, outputs: int | None) -> float:
    """The time of F(outputs, 3), or of the direct algorithm for None, in multiply-adds."""
    batch, filters = conv.shape[:2]
    height, width = map(typical, conv.shape[2:])
    depth, lanes = conv.data.shape[1], conv.target.lanes(32)
    images = batch if isinstance(batch, int) else 1
    streaming = _STREAMING_COST * lanes * depth * filters
    if outputs is None:
        return _overlapped(images * filters * height * width * depth, streaming) * 9
    points = (outputs + 2) ** 2
    tiles = images * ceil_div(height, outputs) * ceil_div(width, outputs)
    if not Tiles(conv, outputs).is_flat:
        # Each row of tiles then reads the weights again, if from a nearer cache.
        streaming *= (1 + ceil_div(height, outputs)) / 2
        tiles *= max(1, _FULL_ROWS // ceil_div(width, outputs))
    each = 1.1 * depth * filters + 16 * (max(depth, lanes) + filters)
    return points * _overlapped(tiles * each, streaming)


def _overlapped(arithmetic: float, streaming: float) -> float:
    """The next weights are prefetched while these are multiplied, which hides part of the less."""
    return max(arithmetic, streaming) + _UNHIDDEN * min(arithmetic, streaming)


@dataclass(frozen=True)
class Tiles:
    """A result cut into squares of `m` by `m` outputs."""

    conv: Convolution
    m: int

    @property
    def down(self) -> Any:
        return ceil_div(self.conv.shape[2], self.m)

    @property
    def across(self) -> Any:
        return ceil_div(self.conv.shape[3], self.m)

    @property
    def is_flat(self) -> bool:
        """Whether one axis runs over all the tiles, which gives the products long rows.

        With a free width that axis is not affine, so the transforms cannot share the products'
        loops. It pays only where each row of tiles would fetch the weights again.
        """
        conv = self.conv
        weights = (self.m + 2) ** 2 * conv.data.shape[1] * conv.shape[1] * conv.data.dtype.bytes
        return isinstance(self.across, int) or weights > conv.target.cache_bytes(2)

    @property
    def data_size(self) -> tuple[Any, Any]:
        """The height and width of the data under all the tiles."""
        return self.down * self.m + 2, self.across * self.m + 2

    def results(
        self, data: Tensor, weight: Tensor, matrices: Transforms, factors: str, sums: str
    ) -> Callable[..., Any]:
        """The result at `n, c, h, w`, from padded data. The types are those of the products."""
        batch, filters = self.conv.shape[:2]
        m, size, depth, across = self.m, self.m + 2, data.shape[1], self.across
        is_flat = self.is_flat
        grid = (self.down * across,) if is_flat else (self.down, across)
        tile_at = lambda down, right: (down * across + right,) if is_flat else (down, right)
        tile_axes = ["t"] if is_flat else ["th", "tw"]

        def columns(n: Any, *at: Any) -> Any:
            *tile, x, a, c = at
            down, right = (tile[0] // across, tile[0] % across) if is_flat else tile
            read = lambda y: data[n, c, down * m + y, right * m + x].astype(factors)
            return apply_row(matrices.data, a, read)

        def rows(n: Any, a: Any, b: Any, *at: Any) -> Any:
            return apply_row(matrices.data, b, lambda x: half(n, *at[:-1], x, a, at[-1]))

        shape, names = (batch, *grid, size, size, depth), ["n", *tile_axes, "x", "a", "c"]
        half = te.compute(shape, columns, "data_half", varargs_names=names[1:])
        shape, names = (batch, size, size, *grid), [*tile_axes, "c"]
        points = te.compute((*shape, depth), rows, "data_points", varargs_names=names)
        weights = _transformed(weight, matrices.weight, factors)
        ci = te.reduce_axis((0, depth), "ci")

        def product(n: Any, a: Any, b: Any, *at: Any) -> Any:
            factor = points(n, a, b, *at[:-1], ci).astype(sums)
            return te.sum(factor * weights[at[-1], a, b, ci].astype(sums), axis=ci)

        products = te.compute(
            (*shape, filters), product, "products", attrs=self.conv.attrs, varargs_names=names
        )
        back = te.compute(
            (batch, self.down, across, size, m, filters),
            lambda n, th, tw, b, y, c: apply_row(
                matrices.output, y, lambda a: products(n, a, b, *tile_at(th, tw), c)
            ),
            "output_half",
        )
        return lambda n, c, h, w: apply_row(
            matrices.output, w % m, lambda b: back[n, h // m, w // m, b, h % m, c]
        )


def _transformed(weight: Tensor, matrix: Matrix, dtype: str) -> Tensor:
    # Floats are transformed in float64, so that each is rounded only once.
    exact = np.array(matrix, "float64" if weight.dtype.is_float else "int32")
    table = te.constant(exact, "weight_transform")

    def element(c: Any, a: Any, b: Any, ci: Any) -> Any:
        def row(y: int) -> Any:
            return sum(table[b, x] * weight[c, ci, y, x] for x in range(3))

        return (table[a, 0] * row(0) + table[a, 1] * row(1) + table[a, 2] * row(2)).astype(dtype)

    shape = weight.shape[0], len(matrix), len(matrix), weight.shape[1]
    return te.compute(shape, element, "weight_points")


def in_floats(conv: Convolution, outputs: int) -> Tensor:
    tiles, dtype = Tiles(conv, outputs), conv.data.dtype
    data = conv.padded(tiles.data_size)
    fast = tiles.results(data, conv.weight, transforms(outputs, 3, whole=False), dtype, dtype)
    return conv.result(guarded(conv, data, outputs, fast))
