"""Turns values into unsigned integers in the same order, and finds the least of each block."""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te, tir
from tedsl.ops.declaring.axes import replaced, widened
from tedsl.ops.declaring.sizes import Size, quotient
from tedsl.te import Tensor

# A search for the least keys looks into a block of this many only if its least could be among them.
BLOCK = 32


def sort_key(value: Any, descending: bool = False) -> Any:
    """NaN is the greatest value, and the two zeros are equal."""
    value = widened(value)
    bits = max(8, value.dtype.bits)
    signed, unsigned = f"int{bits}", f"uint{bits}"
    if value.dtype.is_float:
        size = tir.reinterpret(signed, te.abs(value))
        is_negative = tir.reinterpret(signed, value) < 0
        value = tir.Select(
            te.isnan(value), te.max_value(signed), tir.Select(is_negative, -size, size)
        )
    if value.dtype.is_signed:
        value = tir.reinterpret(unsigned, value) ^ te.const(1 << bits - 1, unsigned)
    key = value.astype(unsigned)
    return ~key if descending else key


def block_minima(key: Callable[..., Any], shape: Sequence[Size], axis: int) -> Tensor:
    """The least `key(*indices)` of each `BLOCK` positions along an axis."""
    size, k = shape[axis], te.reduce_axis((0, BLOCK), "k")

    def least(*i: Any) -> Any:
        at = i[axis] * BLOCK + k
        return te.min(key(*replaced(i, axis, at)), axis=k, where=at < size)

    return te.compute(replaced(shape, axis, quotient(size + (BLOCK - 1), BLOCK)), least, "minima")
