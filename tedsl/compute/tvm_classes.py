"""TVM's classes of constants and variables, which can be called, and asked with `isinstance`."""

from typing import Any

from tedsl.compute.functions import const
from tedsl.compute.shapes import Extent, size_var, var
from tedsl.ir.expr import Const, Expr, Var


class _Immediate(type):
    is_float: bool

    def __call__(cls, dtype: object, value: Any) -> Expr:
        return const(value, dtype)

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, Const | Extent) and thing.dtype.is_float == cls.is_float


class IntImm(metaclass=_Immediate):
    """`IntImm(dtype, value)` is an integer constant. So is a constant extent of a shape."""

    is_float = False


class FloatImm(metaclass=_Immediate):
    """`FloatImm(dtype, value)` is a floating-point constant."""

    is_float = True


class _Variable(type):
    def __call__(cls, name: str = "tindex", dtype: object = "int32") -> Var:
        return var(name, dtype)

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, Var)


class _Size(type):
    def __call__(cls, name: str = "size", dtype: object = "int32") -> Var:
        return size_var(name, dtype)

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, Var) and thing.is_parameter and thing.lowered.bounds[0] >= 0


class Variable(metaclass=_Variable):
    """`Var(name, dtype)` is `te.var`. An axis in an expression is one too."""


class SizeVar(metaclass=_Size):
    """`SizeVar(name, dtype)` is `te.size_var`: a variable that is never negative."""
