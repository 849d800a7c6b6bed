"""Names dimensions as NumPy does, and reduces a tensor along some of them."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ir.dtypes import as_dtype
from tedsl.ops.declaring.checks import refusal
from tedsl.ops.declaring.sizes import Size, product
from tedsl.te import Tensor


def checked_axes(operator: str, axis: Any, rank: int) -> list[int]:
    """One dimension or several, each counted from the end if it is negative."""
    given = list(axis) if isinstance(axis, tuple | list) else [axis]
    if all(isinstance(each, numbers.Integral) and -rank <= int(each) < rank for each in given):
        axes = [int(each) % rank for each in given]
        if len(set(axes)) == len(axes):
            return axes
    raise refusal(
        operator,
        f"the axis is {axis!r}, and there are {rank} dimensions",
        f"give integers from {-rank} to {rank - 1}, and no dimension twice",
    )


def checked_axis(operator: str, axis: Any, rank: int) -> int:
    return checked_axes(operator, [axis], rank)[0]


def without(values: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    return [each for at, each in enumerate(values) if at not in axes]


def replaced(values: Sequence[Any], axis: int, *new: Any) -> list[Any]:
    return [*values[:axis], *new, *values[axis + 1 :]]


def reduce_along(
    reducer: Callable[..., Any],
    element: Callable[..., Any],
    shape: Sequence[Any],
    axes: Sequence[int],
    name: str,
) -> Tensor:
    """Reduces `element(*indices)`, which has this shape. The result lacks those dimensions."""
    reduced = {at: te.reduce_axis((0, shape[at]), f"k{at}") for at in sorted(axes)}

    def combine(*kept: Any) -> Any:
        rest = iter(kept)
        indices = [reduced[at] if at in reduced else next(rest) for at in range(len(shape))]
        return reducer(element(*indices), axis=list(reduced.values()))

    return te.compute(without(shape, axes), combine, name)


def reduced(
    shape: Sequence[Size], axes: Sequence[int], keeps: bool, element: Callable[..., Any]
) -> Tensor:
    """A reduction's result. With `keeps`, it has a dimension of one in the place of each axis."""
    if not keeps:
        return te.compute(without(shape, axes), element, "result")
    sizes = [1 if at in axes else size for at, size in enumerate(shape)]
    return te.compute(sizes, lambda *i: element(*without(i, axes)), "result")


def is_inside(place: Sequence[Any], sizes: Sequence[Size]) -> Any:
    return te.all(*(te.all(at >= 0, at < size) for at, size in zip(place, sizes, strict=True)))


def mean_along(
    element: Callable[..., Any], dtype: str, shape: Sequence[Any], axes: Sequence[int], name: str
) -> Tensor:
    """The mean of floats of type `dtype`, as float32 or float64.

    The mean of equal values is exactly that value, however many and however large they are.
    A normalisation needs this: it divides whatever error is left by almost nothing.
    """
    count = te.const(product(shape[at] for at in axes), "float64")
    if dtype != "float64":
        wide = lambda *i: element(*i).astype("float64")
        total = reduce_along(te.sum, wide, shape, axes, f"{name}_sum")
        mean = lambda *i: (total(*i) / count).astype("float32")
        return te.compute(total.shape, mean, f"{name}_mean")
    # No type is wider, so a second pass takes the mean of what the first one missed. Terms are
    # halved, or divided by the count, so that no sum overflows.
    rough = reduce_along(te.sum, lambda *i: element(*i) / (2 * count), shape, axes, f"{name}_sum")
    missed = lambda *i: (element(*i) / 2 - rough(*without(i, axes))) / count
    error = reduce_along(te.sum, missed, shape, axes, f"{name}_error")
    corrected = lambda *i: 2 * (rough(*i) + te.if_then_else(te.isfinite(error(*i)), error(*i), 0))
    mean = lambda *i: te.if_then_else(count > 0, corrected(*i), math.nan)
    return te.compute(rough.shape, mean, f"{name}_mean")


def widened(value: Any) -> Any:
    """A 16-bit float as float32, in which a long sum keeps its precision."""
    return value.astype("float32") if as_dtype(value.dtype).is_half else value
