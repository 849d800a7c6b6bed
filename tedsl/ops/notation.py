"""What a tensor's methods in NumPy's notation do: NumPy's arguments, passed on to the operators."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.whole_tensors import as_stage
from tedsl.ir.dtypes import BOOL, promoted
from tedsl.ops import reductions
from tedsl.ops.declaring.checks import check_rank
from tedsl.ops.declaring.operands import BYTES, converted
from tedsl.ops.declaring.requirements import operator, require
from tedsl.ops.einsum import einsum as einsum_of_one_type
from tedsl.ops.matmul import matmul as product
from tedsl.ops.moving import movement
from tedsl.ops.moving.slicing import indexed as indexed
from tedsl.te import Tensor


def as_operand(value: Any) -> Any:
    return te.constant(value) if isinstance(value, np.ndarray) and value.ndim else as_stage(value)


def _of_one_type(name: str, operands: Sequence[Any]) -> list[Tensor]:
    tensors = [*map(as_operand, operands)]
    for each in tensors:
        check_rank(name, "operand", each, int(name == "matmul"))
    dtype = functools.reduce(promoted, (each.dtype for each in tensors), BOOL)
    if dtype.bits < 32 and not dtype.is_float:
        # Sums of narrow integers are exact, where NumPy's products would wrap.
        is_bytes = name == "matmul" and all(each.dtype in BYTES for each in tensors)
        return tensors if is_bytes else [converted(each, "int32") for each in tensors]
    return [converted(each, dtype) for each in tensors]


def matmul(a: Any, b: Any) -> Tensor:
    """A vector is one row on the left, and one column on the right."""
    a, b = _of_one_type("matmul", [a, b])
    result = product(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    shape = (*result.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:])
    return movement.reshaped(result, shape)


def matmul_swapped(b: Any, a: Any) -> Tensor:
    return matmul(a, b)


def einsum(equation: str, *operands: Any) -> Tensor:
    return einsum_of_one_type(equation, *_of_one_type("einsum", operands))


def transpose(data: Tensor, *axes: Any) -> Tensor:
    is_listed = len(axes) == 1 and isinstance(axes[0], tuple | list | None)
    return movement.transpose(data, axes[0] if is_listed else axes or None)


def reshape(data: Tensor, *shape: Any) -> Tensor:
    is_listed = len(shape) == 1 and isinstance(shape[0], tuple | list)
    return movement.reshape(data, shape[0] if is_listed else shape)


def sum_(data: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reductions.sum_(data, axis, keepdims, dtype)


def mean(data: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reductions.mean(data, axis, keepdims, dtype)


@operator
def max_(data: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    _require_elements("max", data, axis)
    return reductions.max_(data, axis, keepdims)


@operator
def min_(data: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    _require_elements("min", data, axis)
    return reductions.min_(data, axis, keepdims)


def _require_elements(name: str, data: Tensor, axis: Any) -> None:
    for at in reductions.reduced_axes(name, data, axis):
        require(data.shape[at], "gt", 0, "its axis is empty")
