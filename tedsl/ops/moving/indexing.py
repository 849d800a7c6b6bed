"""Gathers: operators that read elements at places which another tensor holds.

A negative index counts from the end. One that is out of range is a `BoundsError`.
"""

from collections.abc import Sequence
from typing import Any

from tedsl import te
from tedsl.ir import index
from tedsl.ops.declaring.axes import checked_axes, checked_axis, replaced, without
from tedsl.ops.declaring.broadcasting import broadcast_read
from tedsl.ops.declaring.checks import check_integers, check_rank, check_tensor, refusal
from tedsl.ops.declaring.folding import position_at
from tedsl.ops.declaring.requirements import fixed, operator, require, require_shape
from tedsl.ops.declaring.sizes import Size, as_index
from tedsl.te import Tensor


def position(indices: Tensor, place: Sequence[Any], size: Size) -> Any:
    """The index at `place`, counted from the end if it is negative.

    One that is a formula, such as `i + 1`, is checked before the call and not for each element.
    """
    formula = position_at(indices, place)
    if formula is not None and index.interval(formula)[0] >= 0:
        return formula
    if formula is not None and index.interval(formula)[1] < 0:
        return index.add(formula, as_index(size))
    value = indices(*place)
    return te.if_then_else(value < 0, value + size, value)


def require_within(indices: Tensor, data: Tensor, axis: int) -> None:
    problem = f"the indices {list(indices.shape)} do not fit the data {list(data.shape)}"
    require(indices.ndim, "eq", data.ndim, problem)
    for own, size in without([*zip(indices.shape, data.shape, strict=True)], [axis]):
        require(own, "le", size, problem)


@operator
def take(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices at `indices` along an axis, as `numpy.take` and ONNX's Gather give them."""
    check_tensor("take", "data", data)
    check_integers("take", "indices", indices)
    axis = checked_axis("take", axis, data.ndim)
    stop, size = axis + indices.ndim, data.shape[axis]
    element = lambda *i: data(*i[:axis], position(indices, i[axis:stop], size), *i[stop:])
    return te.compute(replaced(data.shape, axis, *indices.shape), element, "gather")


@operator
def take_along_axis(data: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """An element for each of `indices`, which replaces its own index along an axis."""
    check_tensor("take_along_axis", "data", data)
    check_integers("take_along_axis", "indices", indices)
    axis = checked_axis("take_along_axis", axis, data.ndim)
    require_within(indices, data, axis)
    element = lambda *i: data(*replaced(i, axis, position(indices, i, data.shape[axis])))
    return te.compute(indices.shape, element, "gather")


@operator
def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The slice for each row of `indices`, which indexes the dimensions after the batch's."""
    check_tensor("gather_nd", "data", data)
    check_integers("gather_nd", "indices", indices)
    check_rank("gather_nd", "indices", indices, 1)
    depth, rank, batch = (
        fixed(indices.shape[-1], "the length of an index"),
        indices.ndim - 1,
        batch_dims,
    )
    if not isinstance(batch, int) or not 0 <= batch <= min(rank, data.ndim - depth):
        raise refusal(
            "gather_nd",
            f"indices of {depth} after {batch!r} batch dimensions do not fit {data.shape}",
            "give shorter indices, or fewer batch_dims",
        )
    require_shape(indices.shape[:batch], data.shape[:batch], "the batch of its indices")

    def element(*i: Any) -> Any:
        own = (position(indices, (*i[:rank], at), data.shape[batch + at]) for at in range(depth))
        return data(*i[:batch], *own, *i[rank:])

    return te.compute((*indices.shape[:-1], *data.shape[batch + depth :]), element, "gather")


@operator
def reverse_sequence(data: Tensor, lengths: Tensor, axis: int = 0, batch_axis: int = 1) -> Tensor:
    """Reverses the first `lengths[n]` steps along an axis, for each `n` of the batch."""
    check_tensor("reverse_sequence", "data", data)
    check_integers("reverse_sequence", "lengths", lengths)
    time, batch = checked_axes("reverse_sequence", [axis, batch_axis], data.ndim)
    require_shape(lengths.shape, [data.shape[batch]], "its lengths")

    def element(*i: Any) -> Any:
        length = lengths(i[batch])
        source = te.if_then_else(i[time] < length, length - 1 - i[time], i[time])
        return data(*replaced(i, time, source))

    return te.compute(data.shape, element, "reversed")


@operator
def one_hot(
    indices: Tensor, depth: Size, axis: int = -1, on: Any = 1.0, off: Any = 0.0, wrap: bool = True
) -> Tensor:
    """A new axis of `depth`, with `on` at each index. One that is out of range has no `on`.

    So has a negative one, unless `wrap` counts it from the end.
    """
    check_tensor("one_hot", "indices", indices)
    axis = checked_axis("one_hot", axis, indices.ndim + 1)

    def element(*i: Any) -> Any:
        hot = broadcast_read(indices, without(i, [axis])).astype("int64")
        is_hot = hot.equal(i[axis])
        return te.if_then_else(
            te.any(is_hot, (hot + depth).equal(i[axis])) if wrap else is_hot, on, off
        )

    return te.compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element, "one_hot")
