"""Operators that only move elements. Where it can, lowering turns them into views."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

from tedsl import te
from tedsl.compute.reshaping import equal_runs
from tedsl.compute.shapes import as_extents
from tedsl.errors import suggestion
from tedsl.ops.declaring.axes import checked_axes, checked_axis, replaced, without
from tedsl.ops.declaring.checks import check_tensor, integers, refusal
from tedsl.ops.declaring.sizes import as_index, product, quotient, same, same_shape, simplified
from tedsl.te import Tensor

PAD_MODES = ("constant", "edge", "reflect", "wrap")


def reshape(data: Tensor, shape: Any) -> Tensor:
    """The same elements in row-major order. One extent may be -1, to be worked out."""
    check_tensor("reshape", "data", data)
    given = list(shape) if isinstance(shape, tuple | list) else [shape]
    open_ = [
        at for at, each in enumerate(given) if isinstance(each, numbers.Integral) and each == -1
    ]
    known = product(as_extents(without(given, open_), "reshape"))
    new = replaced(given, open_[0], quotient(product(data.shape), known)) if open_ else given
    if len(open_) > 1 or not same(product(new), product(data.shape)):
        raise refusal(
            "reshape",
            f"cannot reshape {data.shape} to {tuple(given)}",
            "both must hold as many elements, at every size, and at most one extent may be -1",
        )
    return regrouped(data, new)


def reshaped(data: Tensor, shape: Sequence[Any]) -> Tensor:
    """`regrouped`, or the tensor itself if it has that shape."""
    return data if same_shape(data.shape, shape) else regrouped(data, shape)


def regrouped(data: Tensor, shape: Sequence[Any]) -> Tensor:
    """`reshape`, for a caller that has made sure that both shapes hold as many elements."""
    if same(product(shape), 0):
        return te.compute(shape, lambda *_: te.const(0, data.dtype), "reshape")
    runs = equal_runs(data.op.extents, [*map(as_index, shape)])

    def element(*indices: Any) -> Any:
        source = []
        for old, own in runs:
            flat = sum(
                indices[at] * product(shape[at + 1 : own.stop])
                for at in own
                if not same(shape[at], 1)
            )
            is_first = True
            for at in old:
                position = flat // product(data.shape[at + 1 : old.stop])
                is_unit = same(data.shape[at], 1)
                source.append(0 if is_unit else position if is_first else position % data.shape[at])
                is_first = is_first and is_unit
        return data(*source)

    return te.compute(shape, element, "reshape")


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
    if mode not in PAD_MODES:
        raise refusal("pad", f"unknown mode {mode!r}", suggestion(mode, PAD_MODES))
    is_nested = isinstance(pad_width, tuple | list) and all(
        isinstance(each, tuple | list) for each in pad_width
    )
    pairs = list(pad_width) if is_nested else [pad_width]
    if len(pairs) not in (1, data.ndim):
        raise refusal("pad", f"pad_width is {pad_width}", f"give one pair, or {data.ndim}")
    widths = [integers("pad", "pad_width", each, 2, 0) for each in pairs]
    return padded(data, widths * data.ndim if len(widths) == 1 else widths, mode, constant_values)


def padded(
    data: Tensor, widths: Sequence[Sequence[Any]], mode: str = "constant", fill: Any = 0
) -> Tensor:
    """`pad`, with a (before, after) of constant or symbolic sizes for each dimension."""
    grown = [at for at, sides in enumerate(widths) if not same_shape(sides, (0, 0))]

    def source(position: Any, size: Any, sides: Sequence[Any]) -> Any:
        if mode == "edge":
            return te.max(te.min(position, size - 1), 0)
        if mode == "wrap":
            return position % size
        if isinstance(size, int) and all(isinstance(x, int) and x < size for x in sides):
            # One reflection at most, which needs no division.
            return size - 1 - te.abs(size - 1 - te.abs(position))
        period = te.max(2 * size - 2, 1)
        return te.min(position % period, period - position % period)

    def element(*indices: Any) -> Any:
        at = [position - before for position, (before, _) in zip(indices, widths, strict=True)]
        if mode == "constant":
            inside = te.all(*(te.all(at[k] >= 0, at[k] < data.shape[k]) for k in grown))
            return te.if_then_else(inside, data(*at), te.const(fill, data.dtype))
        return data(
            *(source(p, data.shape[k], widths[k]) if k in grown else p for k, p in enumerate(at))
        )

    shape = [simplified(size + sum(width)) for size, width in zip(data.shape, widths, strict=True)]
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
        if (each.dtype, each.ndim) != (first.dtype, first.ndim) or not same_shape(*others):
            raise refusal(
                "concatenate",
                f"cannot join {first.dtype}{list(first.shape)} and {each.dtype}{list(each.shape)}",
                f"they may differ in dimension {axis} alone",
            )
    starts = [0, *map(simplified, itertools.accumulate(each.shape[axis] for each in tensors))]

    def choose(indices: Sequence[Any], low: int, high: int) -> Any:
        if high - low == 1:
            return tensors[low](*replaced(indices, axis, indices[axis] - starts[low]))
        middle = (low + high) // 2
        halves = choose(indices, low, middle), choose(indices, middle, high)
        return te.if_then_else(indices[axis] < starts[middle], *halves)

    shape = replaced(first.shape, axis, starts[-1])
    return te.compute(shape, lambda *i: choose(i, 0, len(tensors)), "concatenate")
