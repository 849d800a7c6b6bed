"""What flows along a graph's edges: tensors, and values that are stored only if they must be."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ConstantOp
from tedsl.errors import ModelError
from tedsl.frontend.graph.requirements import broadcast_shape, require_shape
from tedsl.ir.dtypes import FLOAT32
from tedsl.ops.elementwise import from_level
from tedsl.ops.movement import regrouped
from tedsl.ops.sizes import Size, same, same_shape
from tedsl.te import Tensor

_ROUNDED = "rounded"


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


def conformed(x: Tensor, shape: Sequence[Size], what: str) -> Tensor:
    """`x`, which is required to have this shape, with its extents written the same way."""
    require_shape(x.shape, shape, what)
    return x if same_shape(x.shape, shape) else te.compute(shape, lambda *i: x(*i), "checked")


def as_tensor(value: Value) -> Tensor:
    return value.floats if isinstance(value, Quantized) else value


def broadcast_read(value: Value, indices: Sequence[Any]) -> Any:
    """The element that NumPy's broadcasting would put at these indices."""
    if isinstance(value, Tensor) and isinstance(value.op, ConstantOp) and value.op.array.size == 1:
        return te.const(value.op.array.item(), value.dtype)
    own = zip(indices[len(indices) - value.ndim :], value.shape, strict=True)
    return value(*(0 if same(extent, 1) else position for position, extent in own))


def elementwise(function: Callable[..., Any], *operands: Value) -> Tensor:
    """`function` of an element of each operand, after broadcasting."""
    shape = broadcast_shape(*(each.shape for each in operands))
    element = lambda *i: function(*(broadcast_read(each, i) for each in operands))
    return te.compute(shape, element, "result")


def cast(value: Value, dtype: str) -> Tensor:
    return (
        as_tensor(value) if value.dtype == dtype else elementwise(lambda x: x.astype(dtype), value)
    )


def rounded(wide: Tensor, dtype: str) -> Tensor:
    """A float32 result as float16, whose readers can have it unrounded from `widened_tensor`."""
    if wide.dtype == dtype:
        return wide
    return te.compute(wide.shape, lambda *i: wide(*i).astype(dtype), "rounded", tag=_ROUNDED)


def is_rounded(value: Value) -> bool:
    return isinstance(value, Tensor) and value.op.tag == _ROUNDED


def widened_tensor(value: Value) -> Tensor:
    """float16 as float32, in which a long sum keeps its precision."""
    if is_rounded(value):
        return as_tensor(value).op.input_tensors[0]
    return cast(value, "float32" if value.dtype == "float16" else value.dtype)
