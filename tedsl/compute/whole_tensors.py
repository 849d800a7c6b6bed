"""Arithmetic on whole tensors, such as `A + B` or `A * 2`, which broadcasts as in NumPy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tedsl.compute.shapes import as_bound
from tedsl.ir import index
from tedsl.ir.operators import Operators
from tedsl.ir.promote import invalid


def _whole(method: str, name: str) -> Callable[..., Any]:
    """An operator that makes a stage, unless all its operands are scalars."""

    def apply(self: WholeTensor, *others: Any) -> Any:
        scalar, operands = getattr(Operators, method), (self, *others)
        shapes = [each.shape for each in operands if isinstance(each, WholeTensor)]
        if not any(shapes):
            return scalar(*operands)
        element = lambda *at: scalar(*(_broadcast_read(each, at) for each in operands))
        return self._stage(_broadcast_shape(shapes), element, f"T_{name}")

    return apply


class WholeTensor(Operators):
    """The operators of `Tensor`, which supplies the three members below."""

    __add__, __radd__ = _whole("__add__", "add"), _whole("__radd__", "add")
    __sub__, __rsub__ = _whole("__sub__", "subtract"), _whole("__rsub__", "subtract")
    __mul__, __rmul__ = _whole("__mul__", "multiply"), _whole("__rmul__", "multiply")
    __truediv__, __rtruediv__ = _whole("__truediv__", "divide"), _whole("__rtruediv__", "divide")
    __floordiv__, __mod__ = _whole("__floordiv__", "floor_divide"), _whole("__mod__", "floor_mod")
    __neg__, astype = _whole("__neg__", "negative"), _whole("astype", "cast")

    @property
    @abstractmethod
    def shape(self) -> tuple[Any, ...]: ...

    @abstractmethod
    def __call__(self, *indices: Any) -> Any: ...

    @abstractmethod
    def _stage(self, shape: Sequence[Any], element: Callable[..., Any], name: str) -> Any:
        """A new tensor, whose element at `i, j, ...` is `element(i, j, ...)`."""


def _broadcast_shape(shapes: Sequence[tuple[Any, ...]]) -> list[Any]:
    result: list[Any] = []
    for back in range(-max(map(len, shapes)), 0):
        sizes = (shape[back] for shape in shapes if len(shape) >= -back)
        extents = {as_bound(size, "an extent"): size for size in sizes}
        if len(extents) > 1:
            extents.pop(index.ONE, None)
        if len(extents) > 1:
            raise invalid(
                f"cannot broadcast the shapes {' and '.join(map(str, shapes))}",
                "from the last dimension back, extents must be the same or 1",
            )
        result += extents.values()
    return result


def _broadcast_read(operand: Any, at: tuple[Any, ...]) -> Any:
    if not isinstance(operand, WholeTensor):
        return operand
    pairs = zip(at[len(at) - len(operand.shape) :], operand.shape, strict=True)
    return operand(*(0 if isinstance(size, int) and size == 1 else axis for axis, size in pairs))
