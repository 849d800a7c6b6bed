"""Operators that only move elements. Where it can, lowering turns them into views."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from tedsl import te
from tedsl.compute.shapes import as_extents
from tedsl.errors import suggestion
from tedsl.ir import index
from tedsl.ops.axes import checked_axes, checked_axis, replaced, without
from tedsl.ops.checks import check_tensor, integers, refusal, same_extent
from tedsl.te import Tensor

_PAD_MODES = ("constant", "edge", "reflect", "wrap")


def reshape(data: Tensor, shape: Any) -> Tensor:
    """The same elements in row-major order. One extent may be -1, to be worked out."""
    check_tensor("reshape", "data", data)
    given = list(shape) if isinstance(shape, tuple | list) else [shape]
    open_ = [
        at for at, each in enumerate(given) if isinstance(each, numbers.Integral) and each == -1
    ]
    new = given
    if len(open_) == 1:
        new = replaced(given, open_[0], _quotient(data.shape, without(given, open_)))
    if len(open_) > 1 or _size(new) is not _size(data.shape):
        raise refusal(
            "reshape",
            f"cannot reshape {data.shape} to {tuple(given)}",
            "both must hold as many elements, at every size, and at most one extent may be -1",
        )
    if _size(new) is _size([0]):
        return te.compute(new, lambda *_: te.const(0, data.dtype), "reshape")

    def element(*indices: Any) -> Any:
        source = []
        for old, own in _equal_runs(data.shape, new):
            flat = sum(indices[at] * math.prod(new[at + 1 : own.stop]) for at in own)
            for at in old:
                position = flat // math.prod(data.shape[at + 1 : old.stop])
                source.append(position if at == old.start else position % data.shape[at])
        return data(*source)

    return te.compute(new, element, "reshape")


def _size(shape: Sequence[Any]) -> Any:
    """The number of elements, in a form in which equal products are the same object."""
    return functools.reduce(index.mul, as_extents(shape, "reshape"), index.lift(1))


def _quotient(shape: Sequence[Any], divisors: Sequence[Any]) -> Any:
    rest, divisor = list(shape), 1
    for each in divisors:
        twin = next((at for at, extent in enumerate(rest) if extent is each), None)
        if twin is None:
            divisor *= each
        else:
            del rest[twin]
    return 0 if _size([divisor]) is _size([0]) else math.prod(rest) // divisor


def _equal_runs(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[range, range]]:
    """Cuts both shapes wherever they have had as many elements, which keeps the indices simple."""
    start = taken = 0
    for stop in range(1, len(old) + 1):
        ends = (at for at in range(taken, len(new) + 1) if _size(new[:at]) is _size(old[:stop]))
        if (end := next(ends, None)) is not None:
            yield range(start, stop), range(taken, end)
            start, taken = stop, end


def transpose(data: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Dimension `k` of the result is the data's `axes[k]`. By default they are reversed."""
    check_tensor("transpose", "data", data)
    order = checked_axes(
        "transpose", [*range(data.ndim)][::-1] if axes is None else axes, data.ndim
    )
    if len(order) != data.ndim:
        raise refusal("transpose", f"the axes are {axes}", f"list all {data.ndim} dimensions")
    return te.compute(
        [data.shape[at] for at in order],
        lambda *i: data(*(i[order.index(at)] for at in range(data.ndim))),
        "transpose",
    )


def pad(data: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """Pads as NumPy does, with a constant, or by the mode `edge`, `reflect` or `wrap`.

    `pad_width` is one number, one (before, after), or a (before, after) for each dimension.
    """
    check_tensor("pad", "data", data)
    if mode not in _PAD_MODES:
        raise refusal("pad", f"unknown mode {mode!r}", suggestion(mode, _PAD_MODES))
    is_nested = isinstance(pad_width, tuple | list) and all(
        isinstance(each, tuple | list) for each in pad_width
    )
    pairs = list(pad_width) if is_nested else [pad_width]
    if len(pairs) not in (1, data.ndim):
        raise refusal("pad", f"pad_width is {pad_width}", f"give one pair, or {data.ndim}")
    widths = [integers("pad", "pad_width", each, 2, 0) for each in pairs]
    widths = widths * data.ndim if len(widths) == 1 else widths

    def source(position: Any, size: Any) -> Any:
        if mode == "edge":
            return te.max(te.min(position, size - 1), 0)
        if mode == "wrap":
            return position % size
        period = te.max(2 * size - 2, 1)
        return te.min(position % period, period - position % period)

    def element(*indices: Any) -> Any:
        at = [position - before for position, (before, _) in zip(indices, widths, strict=True)]
        padded = [each for each in range(data.ndim) if any(widths[each])]
        if mode == "constant":
            inside = te.all(*(te.all(at[k] >= 0, at[k] < data.shape[k]) for k in padded))
            return te.if_then_else(inside, data(*at), te.const(constant_values, data.dtype))
        return data(*(source(p, data.shape[k]) if k in padded else p for k, p in enumerate(at)))

    shape = [size + sum(width) for size, width in zip(data.shape, widths, strict=True)]
    return te.compute(shape, element, "pad")


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors that are alike in every other dimension."""
    if not isinstance(tensors, tuple | list) or not tensors:
        raise refusal("concatenate", f"it was given {tensors!r}", "pass a list of tensors")
    for each in tensors:
        check_tensor("concatenate", "operand", each)
    first = tensors[0]
    axis = checked_axis("concatenate", axis, first.ndim)
    for each in tensors:
        others = (without(tensor.shape, [axis]) for tensor in (first, each))
        if (each.dtype, each.ndim) != (first.dtype, first.ndim) or not all(
            map(same_extent, *others)
        ):
            raise refusal(
                "concatenate",
                f"cannot join {first.dtype}{list(first.shape)} and {each.dtype}{list(each.shape)}",
                f"they may differ in dimension {axis} alone",
            )
    starts = [0, *itertools.accumulate(each.shape[axis] for each in tensors)]

    def choose(indices: Sequence[Any], low: int, high: int) -> Any:
        if high - low == 1:
            return tensors[low](*replaced(indices, axis, indices[axis] - starts[low]))
        middle = (low + high) // 2
        halves = choose(indices, low, middle), choose(indices, middle, high)
        return te.if_then_else(indices[axis] < starts[middle], *halves)

    shape = replaced(first.shape, axis, starts[-1])
    return te.compute(shape, lambda *i: choose(i, 0, len(tensors)), "concatenate")
