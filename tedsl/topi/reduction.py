"""TVM's reductions and running sums. Unlike NumPy's, each keeps the type of its data."""

from typing import Any

from tedsl import ops
from tedsl.te import Tensor
from tedsl.topi.forwarding import along, converted


def sum(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`ops.sum`, in the data's type."""
    return ops.sum(data, axis, keepdims, getattr(data, "dtype", None))


def prod(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`ops.prod`, in the data's type."""
    return ops.prod(data, axis, keepdims, getattr(data, "dtype", None))


def max(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`ops.max`."""
    return ops.max(data, axis, keepdims)


def min(data: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`ops.min`."""
    return ops.min(data, axis, keepdims)


def argmax(
    data: Tensor, axis: Any = None, keepdims: bool = False, select_last_index: bool = False
) -> Tensor:
    """`ops.argmax`, as an int32."""
    return converted(ops.argmax(data, axis, keepdims, select_last_index), "int32")


def argmin(
    data: Tensor, axis: Any = None, keepdims: bool = False, select_last_index: bool = False
) -> Tensor:
    """`ops.argmin`, as an int32."""
    return converted(ops.argmin(data, axis, keepdims, select_last_index), "int32")


def cumsum(
    data: Tensor, axis: int | None = None, dtype: str | None = None, exclusive: bool | None = None
) -> Tensor:
    """`ops.cumsum`, in `dtype` or the data's type. With no axis, of the flattened data."""
    data, axis = along(data, axis)
    return ops.cumsum(data, axis, bool(exclusive), dtype=dtype or getattr(data, "dtype", None))


def cumprod(
    data: Tensor, axis: int | None = None, dtype: str | None = None, exclusive: bool | None = None
) -> Tensor:
    """`ops.cumprod`, with the arguments of `cumsum`."""
    data, axis = along(data, axis)
    return ops.cumprod(data, axis, bool(exclusive), dtype=dtype or getattr(data, "dtype", None))
