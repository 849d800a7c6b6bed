"""TVM's operators that move, pick or multiply whole tensors."""

from collections.abc import Sequence
from typing import Any

from tedsl import ops, te
from tedsl.ops.declaring.axes import checked_axis
from tedsl.ops.declaring.checks import check_integers, check_tensor, one_of, refusal
from tedsl.te import Tensor
from tedsl.topi.forwarding import along


def reshape(a: Tensor, newshape: Any) -> Tensor:
    """`ops.reshape`."""
    return ops.reshape(a, newshape)


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`ops.transpose`."""
    return ops.transpose(a, axes)


def concatenate(a_tuple: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`ops.concatenate`."""
    return ops.concatenate(a_tuple, axis)


def broadcast_to(data: Tensor, shape: Sequence[Any]) -> Tensor:
    """`ops.broadcast_to`."""
    return ops.broadcast_to(data, shape)


def tile(a: Tensor, reps: Sequence[Any]) -> Tensor:
    """`ops.tile`. As in NumPy, the shorter of the shape and `reps` gains leading ones."""
    check_tensor("tile", "data", a)
    extra = len(reps) - a.ndim
    return ops.tile(ops.reshape(a, [*[1] * extra, *a.shape]), [*[1] * -extra, *reps])


def take(
    a: Tensor, indices: Tensor, axis: int | None = None, batch_dims: int = 0, mode: str = "clip"
) -> Tensor:
    """`ops.take`. The modes `clip` and `wrap` bring an index into range, and `fast` checks it."""
    if batch_dims:
        raise refusal("take", f"batch_dims is {batch_dims}", "use ops.gather_nd")
    check_tensor("take", "data", a)
    check_integers("take", "indices", indices)
    a, axis = along(a, axis)
    size = a.shape[checked_axis("take", axis, a.ndim)]
    if one_of("take", "mode", mode, ("clip", "wrap", "fast")) == "fast":
        return ops.take(a, indices, axis)
    inside = lambda x: te.max(te.min(x, size - 1), 0) if mode == "clip" else x % size
    positions = te.compute(indices.shape, lambda *i: inside(indices(*i).astype("int64")), mode)
    return ops.take(a, positions, axis)


def gather(data: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`ops.take_along_axis`."""
    return ops.take_along_axis(data, indices, axis)


def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "update"
) -> Tensor:
    """`ops.scatter`, whose `none` is `update` here."""
    return ops.scatter(data, indices, updates, axis, "none" if reduction == "update" else reduction)


def one_hot(
    indices: Tensor, on_value: Any, off_value: Any, depth: int, axis: int, dtype: str
) -> Tensor:
    """`ops.one_hot`, in which a negative index has no `on_value`."""
    on, off = (te.const(each, dtype) for each in (on_value, off_value))
    return ops.one_hot(indices, depth, axis, on, off, wrap=False)


def matmul(a: Tensor, b: Tensor, transp_a: bool = False, transp_b: bool = False) -> Tensor:
    """`ops.matmul` of two matrices, either of which may be transposed first."""
    return ops.matmul(ops.transpose(a) if transp_a else a, ops.transpose(b) if transp_b else b)


def einsum(subscripts: str, *operand: Tensor) -> Tensor:
    """`ops.einsum`."""
    return ops.einsum(subscripts, *operand)
