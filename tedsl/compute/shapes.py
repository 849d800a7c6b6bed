"""Extents, which are constants or expressions of size variables."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from tedsl.errors import LimitError, user_location
from tedsl.ir import index
from tedsl.ir.dtypes import BOOL, INDEX, INT32, INT64, as_dtype
from tedsl.ir.expr import UNBOUNDED, Call, Cast, Const, Expr, Var, in_order, postorder
from tedsl.ir.operators import Operators
from tedsl.ir.promote import as_expr, convert, invalid
from tedsl.ir.widen import as_index
from tedsl.support.limits import EXTENT_NODES, TENSOR_RANK


def _closed(name: str) -> Callable[..., Any]:
    def apply(self: Extent, *other: Any) -> Any:
        result = getattr(int, name)(self, *other)
        return Extent(result) if isinstance(result, int) else result

    return apply


class Extent(int):
    """A constant extent: an `int` that also has what TVM's integer constants have."""

    dtype = INT32

    @property
    def value(self) -> int:
        return int(self)

    def astype(self, dtype: object) -> Expr:
        return convert(int(self), dtype)

    __add__, __radd__ = _closed("__add__"), _closed("__radd__")
    __sub__, __rsub__ = _closed("__sub__"), _closed("__rsub__")
    __mul__, __rmul__ = _closed("__mul__"), _closed("__rmul__")
    __floordiv__, __mod__ = _closed("__floordiv__"), _closed("__mod__")


def as_name(name: object) -> str:
    if not isinstance(name, str):
        raise invalid(f"a name is a string, not {name!r}", "check the order of the arguments")
    return name


def var(name: str = "tindex", dtype: object = "int32") -> Var:
    """A size that the arrays of each call decide, or a scalar argument."""
    kind = as_dtype(dtype)
    if kind.lanes > 1 or kind.kind == "handle":
        raise invalid(f"the variable `{name}` cannot have the dtype {kind}", "use a scalar type")
    result = Var(as_name(name), kind, UNBOUNDED, None, True)
    if kind == INT32:
        _use_as_index(result)
    return result


def size_var(name: str = "size", dtype: object = "int32") -> Var:
    """A variable that is never negative."""
    result = var(name, dtype)
    _use_as_index(result)
    if result.wide is not None:
        index.narrow(result.wide, 0)
    return result


def bounded_size(name: str, most: float) -> Var:
    """A size for which whoever gives it values vouches that none exceeds `most`."""
    result = size_var(name)
    index.narrow(result.lowered, 0, most)
    return result


def _use_as_index(variable: Var) -> None:
    """An int64 becomes pointer-wide only if it bounds a loop: as a value it needs all its bits."""
    if variable.is_parameter and variable.wide is None and variable.dtype in (INT32, INT64):
        variable.__dict__["wide"] = Var(variable.name, INDEX, UNBOUNDED, None, True, variable)


def as_bound(value: Any, what: str) -> Expr:
    """An integer, a whole float or an integer expression, as an index."""
    if isinstance(value, Const):
        value = value.value
    is_number: bool = isinstance(value, numbers.Real)
    if is_number and not abs(value) < 2**62:
        raise invalid(f"{what} is out of range", "give a whole number below 2**62")
    if is_number and value == math.floor(value):
        return index.lift(math.floor(value))
    if isinstance(value, Operators) and _is_scalar_integer(as_expr(value)):
        for variable in in_order(as_expr(value).free):
            _use_as_index(variable)
        return as_index(as_expr(value))
    raise invalid(f"{what} is {value!r}, which is not an integer", "round it, or use `//`")


def _is_scalar_integer(value: Expr) -> bool:
    return value.dtype.is_integer and value.dtype.lanes == 1


def as_extents(shape: Any, owner: str) -> tuple[Expr, ...]:
    """A user's shape as indices."""
    listed = isinstance(shape, Iterable) and not isinstance(shape, str | Operators)
    extents = tuple(
        as_bound(each, f"an extent of `{owner}`") for each in (shape if listed else [shape])
    )
    if len(extents) > TENSOR_RANK:
        raise LimitError(
            f"`{owner}` has {len(extents)} dimensions, and the limit is {TENSOR_RANK} "
            f"({user_location()})",
            "merge some of them",
        )
    for extent in extents:
        if extent.reads_memory or not all(v.is_parameter and v.dtype == INDEX for v in extent.free):
            raise invalid(
                f"the extent `{extent}` of `{owner}` changes from element to element, or is not "
                "made of sizes",
                "build a shape from integers and int32 or int64 te.var sizes",
            )
        _check_length(extent, owner)
        check_integer_arithmetic(extent, f"the extent `{extent}` of `{owner}`")
        if index.interval(extent)[1] < 0:
            raise invalid(f"`{owner}` has the negative extent {extent}", "use zero or more")
        # Use in a shape makes a variable a size, and calls then refuse a negative value for it.
        # This only narrows its bounds, so whatever was simplified before stays right.
        for variable in extent.free:
            index.narrow(variable, 0)
    return extents


def _check_length(extent: Expr, owner: str) -> None:
    """A signature spells an extent out, so a part that is used twice counts twice."""
    lengths: dict[Expr, int] = {}
    for node in postorder(extent):
        lengths[node] = 1 + sum(lengths[each] for each in node.operands)
    if lengths[extent] > EXTENT_NODES:
        raise LimitError(
            f"an extent of `{owner}` has over {EXTENT_NODES} operations ({user_location()})",
            "work it out in Python, and pass it as a te.var of its own",
        )


def check_integer_arithmetic(size: Expr, what: str) -> None:
    """Callers work out shapes before a kernel runs, and have only integer operators to do it."""
    for node in postorder(size):
        is_whole = node.dtype in (INDEX, INT32, INT64, BOOL) or (
            isinstance(node, Var) and node.dtype.is_integer
        )
        if not is_whole or (isinstance(node, Call) and node.dtype != BOOL):
            raise invalid(
                f"{what} is not plain integer arithmetic: it has the {node.dtype} `{node}`",
                "use int32 or int64 operators; to round `n / 4` up, write `(n + 3) // 4`",
            )


def user_extent(extent: Expr, written: Any = None) -> Any:
    """An index as users see it in a shape: what they wrote, if that was an expression."""
    if isinstance(extent, Const):
        return Extent(extent.value)
    if isinstance(written, Expr):
        return written
    if isinstance(extent, Var) and extent.narrow is not None:
        return extent.narrow
    is_long = any(each.narrow is not None and each.narrow.dtype == INT64 for each in extent.free)
    return Cast(INT64 if is_long else INT32, extent)
