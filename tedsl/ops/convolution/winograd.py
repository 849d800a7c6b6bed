"""Winograd convolution: transform tiles of data, multiply matrices, and transform back.

A transform is separable, so each is two stages. Floats and integers share them.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.ops.convolution.cook_toom import Matrix, Transforms, apply_row, transforms
from tedsl.ops.convolution.direct import window_sum
from tedsl.ops.convolution.outliers import guarded
from tedsl.ops.convolution.tiles import Tiles
from tedsl.ops.declaring.operands import padded
from tedsl.te import Tensor


def in_floats(tiles: Tiles, may_shrink: bool) -> Tensor:
    """If it `may_shrink` them, an image that turns out to be small has smaller tiles, or none."""
    conv, data = tiles.conv, tiles.conv.padded(tiles.data_size)
    fast = large = _in_floats(tiles, data)
    if may_shrink and (is_small := tiles.are_few) is not None:
        # Each small tile lies inside a large one, whose guard serves both.
        element = _in_floats(Tiles(conv, 2), data) if tiles.m > 2 else window_sum(conv, data)
        small = te.compute(conv.shape, element, "small_image")
        fast = lambda *at: te.if_then_else(is_small, small(*at), large(*at))
    return conv.result(guarded(tiles, data, fast))


def _in_floats(tiles: Tiles, data: Tensor) -> Callable[..., Any]:
    matrices = [transforms(each.outputs, each.taps, each.stride) for each in tiles.sides]
    return results(tiles, *_in_phases(tiles, data), matrices, data.dtype, data.dtype)


def _in_phases(tiles: Tiles, data: Tensor) -> tuple[Tensor, Tensor]:
    """The data and the weights, with the pixels of one stride as channels of one pixel."""
    (y, x), weight = tiles.sides, tiles.conv.weight
    if y.phases == x.phases == 1:
        return data, weight

    def stacked(source: Tensor, size: Sequence[Any], name: str) -> Tensor:
        def element(n: Any, c: Any, h: Any, w: Any) -> Any:
            row, column = h * y.phases + c // x.phases % y.phases, w * x.phases + c % x.phases
            return source[n, c // (y.phases * x.phases), row, column]

        return te.compute((source.shape[0], tiles.depth, *size), element, name)

    shape = *weight.shape[:2], y.taps * y.phases, x.taps * x.phases
    counts = (tiles.down, y), (tiles.across, x)
    size = [(count - 1) * side.outputs * side.stride + side.points for count, side in counts]
    weight = padded(weight, [0] * 4, shape, name="weight_pad")
    return stacked(data, size, "data_phases"), stacked(weight, (y.taps, x.taps), "weight_phases")


def results(
    tiles: Tiles,
    data: Tensor,
    weight: Tensor,
    matrices: Sequence[Transforms],
    factors: str,
    sums: str,
) -> Callable[..., Any]:
    """The result at `n, c, h, w`, from padded data. The types are those of the products."""
    (batch, filters), depth, across = tiles.conv.shape[:2], data.shape[1], tiles.across
    (tall, wide), (vertical, horizontal), is_flat = tiles.sides, matrices, tiles.is_flat
    grid = (tiles.down * across,) if is_flat else (tiles.down, across)
    tile_at = lambda down, right: (down * across + right,) if is_flat else (down, right)
    tile_axes = ["t"] if is_flat else ["th", "tw"]

    def columns(n: Any, *at: Any) -> Any:
        *tile, x, a, c = at
        down, right = (tile[0] // across, tile[0] % across) if is_flat else tile
        top, left = down * (tall.outputs * tall.stride), right * (wide.outputs * wide.stride)
        return apply_row(vertical.data, a, lambda y: data[n, c, top + y, left + x].astype(factors))

    def rows(n: Any, a: Any, b: Any, *at: Any) -> Any:
        return apply_row(horizontal.data, b, lambda x: half(n, *at[:-1], x, a, at[-1]))

    shape, names = (batch, *grid, wide.points, tall.points, depth), [*tile_axes, "x", "a", "c"]
    half = te.compute(shape, columns, "data_half", varargs_names=names)
    shape, names = (batch, tall.points, wide.points, *grid), [*tile_axes, "c"]
    points = te.compute((*shape, depth), rows, "data_points", varargs_names=names)
    weights = _transformed(weight, vertical.weight, horizontal.weight, factors)
    ci = te.reduce_axis((0, depth), "ci")

    def product(n: Any, a: Any, b: Any, *at: Any) -> Any:
        factor = points(n, a, b, *at[:-1], ci).astype(sums)
        return te.sum(factor * weights[at[-1], a, b, ci].astype(sums), axis=ci)

    products = te.compute(
        (*shape, filters), product, "products", attrs=tiles.conv.attrs, varargs_names=names
    )
    rise, run = tall.outputs, wide.outputs
    back = te.compute(
        (batch, tiles.down, across, wide.points, rise, filters),
        lambda n, th, tw, b, y, c: apply_row(
            vertical.output, y, lambda a: products(n, a, b, *tile_at(th, tw), c)
        ),
        "output_half",
    )
    return lambda n, c, h, w: apply_row(
        horizontal.output, w % run, lambda b: back[n, h // rise, w // run, b, h % rise, c]
    )


def _transformed(weight: Tensor, vertical: Matrix, horizontal: Matrix, dtype: str) -> Tensor:
    # Floats are transformed in float64, so that each is rounded only once.
    exact = "float64" if weight.dtype.is_float else "int32"
    filters, depth, height, width = weight.shape
    tables = {
        x: te.constant(np.array(x, exact), "weight_transform") for x in (vertical, horizontal)
    }

    def element(c: Any, a: Any, b: Any, ci: Any) -> Any:
        def row(y: int) -> Any:
            return sum(tables[horizontal][b, x] * weight[c, ci, y, x] for x in range(width))

        terms = (tables[vertical][a, y] * row(y) for y in range(height))
        return functools.reduce(operator.add, terms).astype(dtype)

    return te.compute((filters, len(vertical), len(horizontal), depth), element, "weight_points")
