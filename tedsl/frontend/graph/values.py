"""What flows along a graph's edges: tensors, and values that are stored only if they must be."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.ir.dtypes import FLOAT32
from tedsl.ops.declaring.broadcasting import broadcast_read, elementwise
from tedsl.ops.declaring.folding import folded
from tedsl.ops.declaring.sizes import Size, same_shape
from tedsl.ops.elementwise import from_level
from tedsl.ops.moving.movement import regrouped
from tedsl.te import Tensor


@dataclass(frozen=True, eq=False)
class Quantized:
    """The float32 `(levels - zero_point) * scale`, which is stored only if an operator insists.

    The scale and the zero point have the levels' rank, and broadcast. The scale is positive.
    """

    levels: Tensor
    scale: np.ndarray
    zero_point: np.ndarray

    dtype = FLOAT32

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.levels.shape

    @property
    def ndim(self) -> int:
        return self.levels.ndim

    @property
    def is_uniform(self) -> bool:
        """Whether all the elements share one scale and one zero point."""
        return self.scale.size == self.zero_point.size == 1

    def with_levels(self, levels: Tensor) -> "Quantized":
        """Other levels, of any shape, on the same uniform grid."""
        ones = [1] * levels.ndim
        return Quantized(levels, self.scale.reshape(ones), self.zero_point.reshape(ones))

    @functools.cached_property
    def _parameters(self) -> tuple[Tensor, Tensor]:
        return te.constant(self.scale, "scale"), te.constant(self.zero_point, "zero_point")

    def __call__(self, *indices: Any) -> Any:
        scale, zero_point = (broadcast_read(each, indices) for each in self._parameters)
        return from_level(self.levels(*indices), zero_point) * scale

    @functools.cached_property
    def floats(self) -> Tensor:
        return te.compute(self.shape, lambda *i: self(*i), "dequantize")


Value = Tensor | Quantized


@dataclass(frozen=True, eq=False)
class Reshaped:
    """`source` in a shape that merges or splits free dimensions, as `[batch * length, 768]` does.

    Reading it would divide each index by `length`. Exporters mostly undo such a reshape a few nodes
    later, so operators that work row by row are applied to `source` instead.
    """

    source: Value
    shape: tuple[Size, ...]

    @functools.cached_property
    def value(self) -> Value:
        return reshaped(self.source, self.shape)


# A list is one of ONNX's sequences, whose length is known at compile time.
Operand = Value | Reshaped | list[Value]


@dataclass(frozen=True)
class Edge:
    """A value, and the element type that the model gives it."""

    operand: Operand
    element_type: str


def as_value(operand: Operand) -> Value:
    if isinstance(operand, list):
        raise ModelError("a sequence is used where there must be a tensor")
    return operand.value if isinstance(operand, Reshaped) else operand


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """The same elements in another shape, which the caller knows to hold as many."""
    if same_shape(x.shape, shape):
        return x
    if isinstance(x, Quantized) and x.is_uniform:
        return x.with_levels(regrouped(x.levels, shape))
    return regrouped(as_tensor(x), shape)


def as_tensor(value: Value) -> Tensor:
    return value.floats if isinstance(value, Quantized) else value


def cast(value: Value, dtype: str) -> Tensor:
    return (
        as_tensor(value) if value.dtype == dtype else elementwise(lambda x: x.astype(dtype), value)
    )


def tensors_of(operand: Operand | None) -> list[Tensor]:
    """The tensors that an operand is held in."""
    if isinstance(operand, list):
        return [tensor for each in operand for tensor in tensors_of(each)]
    if isinstance(operand, Reshaped):
        return tensors_of(operand.source)
    if operand is None:
        return []
    return [operand.levels if isinstance(operand, Quantized) else operand]


def map_tensors(operand: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """An operand, or None, that is held in other tensors."""
    if isinstance(operand, list):
        return [map_tensors(each, function) for each in operand]
    if isinstance(operand, Quantized):
        levels = function(operand.levels)
        return operand if levels is operand.levels else replace(operand, levels=levels)
    if isinstance(operand, Reshaped):
        source = map_tensors(operand.source, function)
        return operand if source is operand.source else replace(operand, source=source)
    return None if operand is None else function(operand)


def widened(tensor: Tensor) -> Tensor:
    """A 16-bit float as float32, in which it passes between nodes."""
    if not tensor.dtype.is_half:
        return tensor
    return folded(te.compute(tensor.shape, lambda *i: tensor(*i).astype("float32"), "widened"))
