"""Python's operators on expressions, and on the things that stand for one, such as axes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from tedsl.ir.expr import Expr


class Rules(NamedTuple):
    """What the operators mean. Nodes inherit the operators, and these functions build nodes, so
    the package supplies them once both are loaded.
    """

    operate: Callable[[str, Any, Any], Expr]
    unary: Callable[[str, Any], Expr]
    equality: Callable[[str, Operators, Any], Any]
    convert: Callable[[Any, Any], Expr]
    truth: Callable[[Expr], bool]
    number: Callable[[Expr], Any]
    show: Callable[[Expr], str]


def _operator(op: str, swapped: bool = False) -> Callable[[Any, Any], Expr]:
    def apply(self: Any, other: Any) -> Any:
        is_tensor = isinstance(other, Operators) and getattr(other, "ndim", 0) > 0
        if is_tensor and not swapped and not getattr(self, "ndim", 0):
            # Arithmetic on a whole tensor is the tensor's own.
            return NotImplemented
        return Operators.rules.operate(op, *((other, self) if swapped else (self, other)))

    return apply


def _function(name: str) -> Callable[[Any], Expr]:
    def apply(self: Any) -> Expr:
        return Operators.rules.unary(name, self)

    return apply


class Operators:
    """Mixed into every class whose `asobject()` is an expression."""

    rules: ClassVar[Rules]
    # Makes `np.float32(2) * expr` come to `__rmul__` with its dtype intact.
    __array_ufunc__ = None

    def asobject(self) -> Expr:
        raise TypeError(f"{type(self).__name__} does not stand for an expression")

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swapped=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swapped=True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __neg__, __invert__, __abs__ = _function("neg"), _function("not"), _function("abs")

    def __pos__(self) -> Expr:
        return self.asobject()

    def __eq__(self, other: object) -> Any:
        return Operators.rules.equality("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return Operators.rules.equality("ne", self, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return Operators.rules.truth(self.asobject())

    def __float__(self) -> float:
        return float(Operators.rules.number(self.asobject()))

    def __index__(self) -> int:
        return operator.index(Operators.rules.number(self.asobject()))

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(Operators.rules.number(self.asobject()), ndigits)

    def __repr__(self) -> str:
        return Operators.rules.show(self.asobject())

    def equal(self, other: object) -> Expr:
        """`self == other` as an expression."""
        if getattr(other, "ndim", 0) > 0 and isinstance(other, Operators):
            return other.equal(self)
        return _operator("eq")(self, other)

    def astype(self, dtype: object) -> Expr:
        """Converts to `dtype`. From float to integer it truncates and saturates."""
        return Operators.rules.convert(self, dtype)

    def same_as(self, other: object) -> bool:
        return self is other
