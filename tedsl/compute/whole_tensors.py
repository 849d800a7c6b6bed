"""NumPy's notation on whole tensors, such as `A + B` or `A.T`. Each use makes a stage.

What works element by element is here. The rest is an operator like any other, so it is looked up
in `ops/notation.py` when it is used.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np

from tedsl.compute.shapes import as_bound
from tedsl.ir import index
from tedsl.ir.dtypes import FLOAT64
from tedsl.ir.expr import Expr, Load, postorder
from tedsl.ir.operators import Operators
from tedsl.ir.promote import as_expr, equality, invalid, operate, unify
from tedsl.support import forks

Function = TypeVar("Function", bound=Callable[..., Any])
# While the function of a stage is being called: the tensors that it has indexed.
INDEXED: ContextVar[dict[Any, None] | None] = ContextVar("indexed", default=None)


def notation() -> Any:
    with forks.held_off():
        return importlib.import_module("tedsl.ops.notation")


def is_whole(value: Any) -> bool:
    return isinstance(value, WholeTensor) and value.ndim > 0


def elementwise(function: Callable[..., Any], operands: Sequence[Any], name: str) -> Any:
    """`function` of scalars. Of tensors, a stage that applies it after broadcasting them."""
    tensors = [each for each in operands if isinstance(each, WholeTensor)]
    if not tensors:
        return function(*operands)
    if not any(map(is_whole, tensors)):
        value = function(*operands)
        is_stage = INDEXED.get() is None and isinstance(value, Expr) and _stands_alone(value)
        return tensors[0]._stage((), lambda: value, f"T_{name}") if is_stage else value
    if any(isinstance(each, np.ndarray) and each.ndim for each in operands):
        return elementwise(function, [*map(notation().as_operand, operands)], name)
    element = lambda *at: function(*(_broadcast_read(each, at) for each in operands))
    return tensors[0]._stage(_broadcast_shape([x.shape for x in tensors]), element, f"T_{name}")


def _stands_alone(value: Expr) -> bool:
    is_fixed = value.dtype.lanes == 1 and all(each.is_parameter for each in value.free)
    return is_fixed and not any(isinstance(each, Load) for each in postorder(value))


def on_tensors_too(function: Function) -> Function:
    """Lets a function of scalars take whole tensors."""

    @functools.wraps(function)
    def apply(*operands: Any, **named: Any) -> Any:
        if named:
            operands = inspect.signature(function).bind(*operands, **named).args
        return elementwise(function, operands, function.__name__.rstrip("_"))

    return cast(Function, apply)


def as_stage(value: Any) -> Any:
    """A row or a comparison as a tensor of its own. Anything else is returned as it is."""
    is_lazy = isinstance(value, WholeTensor) and not hasattr(value, "op")
    return value._stage(value.shape, value, "T_view") if is_lazy else value


def einsum(equation: str, *operands: Any) -> Any:
    """The sum of products that an equation such as `"ij,jk->ik"` describes, as in NumPy."""
    return notation().einsum(equation, *operands)


def _whole(method: str, name: str) -> Callable[..., Any]:
    return lambda *operands: elementwise(getattr(Operators, method), operands, name)


def _divided(a: Any, b: Any) -> Any:
    """Of whole tensors, `/` on integers is NumPy's."""

    def quotient(x: Any, y: Any) -> Expr:
        is_float = unify(x, y)[0].dtype.is_float
        return operate("div", x if is_float else as_expr(x).astype(FLOAT64), y)

    is_any_whole = is_whole(a) or is_whole(b)
    return elementwise(
        quotient if is_any_whole else functools.partial(operate, "div"), (a, b), "divide"
    )


def _from_ops(name: str) -> Callable[..., Any]:
    return lambda *operands, **named: getattr(notation(), name)(*map(as_stage, operands), **named)


class WholeTensor(Operators):
    """The operators of `Tensor`, and of what reads like one. Each supplies the last three below."""

    __iter__ = None
    __add__, __radd__ = _whole("__add__", "add"), _whole("__radd__", "add")
    __sub__, __rsub__ = _whole("__sub__", "subtract"), _whole("__rsub__", "subtract")
    __mul__, __rmul__ = _whole("__mul__", "multiply"), _whole("__rmul__", "multiply")
    __floordiv__ = _whole("__floordiv__", "floor_divide")
    __rfloordiv__ = _whole("__rfloordiv__", "floor_divide")
    __mod__, __rmod__ = _whole("__mod__", "floor_mod"), _whole("__rmod__", "floor_mod")
    __pow__, __rpow__ = _whole("__pow__", "power"), _whole("__rpow__", "power")
    __and__, __rand__ = _whole("__and__", "and"), _whole("__rand__", "and")
    __or__, __ror__ = _whole("__or__", "or"), _whole("__ror__", "or")
    __xor__, __rxor__ = _whole("__xor__", "xor"), _whole("__rxor__", "xor")
    __lshift__, __rlshift__ = _whole("__lshift__", "shift"), _whole("__rlshift__", "shift")
    __rshift__, __rrshift__ = _whole("__rshift__", "shift"), _whole("__rrshift__", "shift")
    __lt__, __le__ = _whole("__lt__", "less"), _whole("__le__", "less_equal")
    __gt__, __ge__ = _whole("__gt__", "greater"), _whole("__ge__", "greater_equal")
    __neg__, __abs__ = _whole("__neg__", "negative"), _whole("__abs__", "abs")
    __invert__, equal = _whole("__invert__", "invert"), _whole("equal", "equal")
    __matmul__, __rmatmul__ = _from_ops("matmul"), _from_ops("matmul_swapped")
    transpose, reshape = _from_ops("transpose"), _from_ops("reshape")
    sum, mean, max, min = map(_from_ops, ("sum_", "mean", "max_", "min_"))
    __hash__ = object.__hash__

    def __truediv__(self, other: Any) -> Any:
        return _divided(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _divided(other, self)

    def __pos__(self) -> Any:
        return self if self.ndim else self.asobject()

    def __eq__(self, other: object) -> Any:
        return _compared("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return _compared("ne", self, other)

    def astype(self, dtype: object) -> Any:
        """Converts to `dtype`. From float to integer it truncates and saturates."""
        return elementwise(lambda each: as_expr(each).astype(dtype), [self], "cast")

    def __getitem__(self, key: Any) -> Any:
        return notation().indexed(as_stage(self), key)

    @property
    def T(self) -> Any:
        """With its dimensions reversed."""
        return self.transpose()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def asobject(self) -> Expr:
        return self()

    @property
    @abstractmethod
    def shape(self) -> tuple[Any, ...]: ...

    @abstractmethod
    def __call__(self, *indices: Any) -> Any: ...

    @abstractmethod
    def _stage(self, shape: Sequence[Any], element: Callable[..., Any], name: str) -> Any:
        """A new tensor, whose element at `i, j, ...` is `element(i, j, ...)`."""


def _compared(op: str, a: WholeTensor, b: Any) -> Any:
    if not isinstance(b, Operators | int | float | np.generic | np.ndarray):
        return NotImplemented
    return _Comparison(op, a, b) if is_whole(a) or is_whole(b) else equality(op, a, b)


class _Comparison(WholeTensor):
    """`A == B`: a tensor of bools once it is used as one, yet `in` and `.index` see identity."""

    def __init__(self, op: str, a: WholeTensor, b: Any) -> None:
        self._op, self._a, self._b = op, a, b

    @functools.cached_property
    def _tensor(self) -> Any:
        return elementwise(functools.partial(operate, self._op), (self._a, self._b), self._op)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._tensor.shape

    def __call__(self, *indices: Any) -> Any:
        return self._tensor(*indices)

    def _stage(self, shape: Sequence[Any], element: Callable[..., Any], name: str) -> Any:
        return self._a._stage(shape, element, name)

    def __bool__(self) -> bool:
        return (self._a is self._b) == (self._op == "eq")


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
