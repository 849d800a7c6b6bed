"""Typing rules for what users write: Python numbers, mixed operands and truth values."""

from typing import Any

import numpy as np

from tedsl.errors import DeclarationError, NotANumberError, user_location
from tedsl.ir import builder
from tedsl.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
    as_dtype,
    promoted,
)
from tedsl.ir.expr import Compare, Const, Expr, Var
from tedsl.ir.operators import Operators
from tedsl.ir.scalars import COMPARISONS

_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


def invalid(summary: str, *details: str) -> DeclarationError:
    """A declaration error at the user's current line."""
    return DeclarationError(f"{summary} ({user_location()})", *details)


def as_expr(value: Any, beside: DType | None = None) -> Expr:
    """A Python number becomes int32 or float32, or 64-bit beside a 64-bit operand."""
    if isinstance(value, Operators):
        return value.asobject()
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        if value.dtype not in (np.float64, np.int64):
            return builder.const(value.item(), as_dtype(value.dtype))
        # np.sqrt(2) and np.prod(shape) are plain numbers to those who write them.
        value = value.item()
    wide = beside is not None and beside.bits == 64 and beside.kind != "index"
    if isinstance(value, bool):
        return builder.const(value, BOOL)
    if isinstance(value, float):
        return builder.const(value, FLOAT64 if wide else FLOAT32)
    if isinstance(value, int):
        unsigned = [beside.scalar] if beside is not None and beside.kind == "uint" else []
        for dtype in (INT64, UINT64) if wide else (INT32, *unsigned, INT64, UINT64):
            if _fits(value, dtype):
                return builder.const(int(value), dtype)
        raise invalid(f"{value} does not fit in 64 bits", "write it as a float")
    raise invalid(
        f"a {type(value).__name__} is not a scalar expression",
        "wrap an array in te.constant and index it"
        if isinstance(value, np.ndarray | list)
        else "use a number, an axis, or an element of a tensor such as A[i]",
    )


def _fits(value: int, dtype: DType) -> bool:
    return dtype.range[0] <= value <= dtype.range[1]


def unify(a: Any, b: Any, at_least: DType = BOOL) -> tuple[Expr, Expr]:
    """Both operands as expressions of one type."""
    if isinstance(a, Operators):
        x = a.asobject()
        y = as_expr(b, x.dtype)
    else:
        y = as_expr(b)
        x = as_expr(a, y.dtype)
    if 1 != x.dtype.lanes != y.dtype.lanes != 1:
        raise invalid(f"cannot combine {x.dtype} with {y.dtype}", "give both the same lanes")
    dtype = promoted(x.dtype, y.dtype)
    dtype = at_least.with_lanes(dtype.lanes) if dtype.kind == "bool" else dtype
    return convert(x, dtype), convert(y, dtype)


def convert(value: Any, dtype: Any) -> Expr:
    dtype = as_dtype(dtype)
    if isinstance(value, int | float):
        return builder.const(value, dtype)
    result = builder.cast(dtype, as_expr(value))
    if dtype.lanes > 1 and result.dtype.lanes not in (1, dtype.lanes):
        raise invalid(f"cannot convert {as_expr(value).dtype} to {dtype}", "keep the lane count")
    return builder.broadcast(result, max(dtype.lanes, result.dtype.lanes))


def as_condition(value: Any) -> Expr:
    """A number counts as true when it is not zero."""
    return builder.cast(BOOL, as_expr(value))


def as_float(value: Any) -> Expr:
    result = as_expr(value)
    if result.dtype.is_float:
        return result
    return builder.cast(FLOAT64 if result.dtype.bits == 64 else FLOAT32, result)


def operate(op: str, a: Any, b: Any) -> Expr:
    """A Binary or Compare operator, or `power`, on whatever users may pass."""
    if op in COMPARISONS:
        return builder.compare(op, *unify(a, b))
    if op in _BITWISE:
        return _bitwise(op, a, b)
    if op == "power":
        return _power(a, b)
    x, y = unify(a, b, BOOL if op in ("min", "max") else INT32)
    if op == "div" and not x.dtype.is_float:
        raise invalid(
            f"`/` is ambiguous on the integers `{x}` and `{y}`",
            'use `//` to round down, or convert one with .astype("float32")',
        )
    if x.dtype.is_float and op[:5] in ("floor", "trunc"):
        return builder.call(op, x, y)
    return builder.binary(op, x, y)


def _bitwise(op: str, a: Any, b: Any) -> Expr:
    """Here, as in TVM, a Python integer takes the other operand's type if it fits."""

    def typed(value: Any, other: Any) -> Any:
        if isinstance(value, int) and isinstance(other, Operators):
            dtype = other.asobject().dtype
            if dtype.is_integer and _fits(value, dtype):
                return builder.const(value, dtype)
        return value

    shifts = op in ("shl", "shr")
    x, y = unify(a if shifts else typed(a, b), typed(b, a), INT32 if shifts else BOOL)
    if x.dtype.is_float:
        raise invalid(
            f"`{_BITWISE[op]}` needs integers or conditions, not {x.dtype}",
            "put each comparison in parentheses, or convert with .astype",
        )
    return builder.binary(op, x, y)


def _power(base: Any, exponent: Any) -> Expr:
    if isinstance(exponent, int) and exponent == 2:
        return operate("mul", base, base)
    x, y = unify(base, exponent, INT32)
    if x.dtype.is_float:
        # Decided here, so that an exponent which a schedule makes constant changes no value.
        return builder.call("power" if builder.uniform_value(y) is None else "fixed_power", x, y)
    count = builder.uniform_value(y)
    if count is None or count < 0:
        raise invalid(
            "an integer power needs a constant exponent that is not negative",
            'convert the base with .astype("float32")',
        )
    result = builder.const(1, x.dtype)
    for bit in f"{count:b}":
        result = builder.binary("mul", result, result)
        result = builder.binary("mul", result, x) if bit == "1" else result
    return result


def unary(name: str, value: Any) -> Expr:
    """neg, abs, not, popcount or clz."""
    x = as_expr(value)
    if name in ("not", "popcount", "clz") and x.dtype.is_float:
        raise invalid(f"`{name}` needs an integer, not {x.dtype}", "convert it with .astype")
    if name == "abs" and x.dtype.kind in ("uint", "bool"):
        return x
    if name != "not" and x.dtype.kind == "bool":
        x = builder.cast(INT32, x)
    return builder.call(name, x)


class _AxisComparison(Operators):
    """`a == b` on two axes or sizes: an expression, yet `in` and `.index` see identity."""

    def __init__(self, comparison: Expr, truth: bool) -> None:
        self._comparison, self._truth = comparison, truth
        self.dtype = comparison.dtype

    def asobject(self) -> Expr:
        return self._comparison

    def __bool__(self) -> bool:
        return self._truth


def equality(op: str, a: Operators, b: Any) -> Any:
    if not isinstance(b, Operators | int | float | np.generic):
        return NotImplemented
    if not (getattr(a, "ndim", 0) == getattr(b, "ndim", 0) == 0):
        return NotImplemented
    comparison = operate(op, a, b)
    same = a is b and not a.asobject().dtype.is_float
    if same or (_has_identity(a) and _has_identity(b)):
        return _AxisComparison(comparison, (a is b) == (op == "eq"))
    return comparison


def _has_identity(value: Any) -> bool:
    if isinstance(value, Var):
        # `jit` has sizes that may be equal at some calls, and a function must not branch on that.
        return value.is_parameter and "is_tentative" not in value.__dict__
    return (
        isinstance(value, Operators)
        and not isinstance(value, Expr)
        and not hasattr(value, "indices")
    )


def truth(value: Expr) -> bool:
    if isinstance(value, Const):
        return bool(value.value)
    if isinstance(value, Compare) and value.a is value.b and not value.a.dtype.is_float:
        return COMPARISONS[value.op](0, 0)
    raise invalid(
        f"`{value}` has no Python truth value: it is known only when the kernel runs",
        "for `and`, `or` and `a < i < b` use te.all and te.any; for `if` use te.if_then_else",
        "for Python's max and min use te.max and te.min",
    )


def number(value: Expr) -> Any:
    if isinstance(value, Const):
        return value.value
    raise NotANumberError(
        f"`{value}` is not a Python number: it is known only when the kernel runs "
        f"({user_location()})",
        "for `math.exp`, `round` or `float` use te.exp, te.round or .astype",
        "for a `range` use te.reduce_axis, and for a list index a te.constant",
    )
