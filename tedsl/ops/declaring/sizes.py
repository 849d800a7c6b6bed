"""Arithmetic on extents, each of which is an integer or an expression of size variables."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tedsl import te
from tedsl.compute.shapes import as_bound
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.expr import Expr
from tedsl.ir.promote import operate

Size = Any


def as_index(size: Size) -> Expr:
    """The canonical form of a size, in which equal polynomials are the same object."""
    return as_bound(size, "an extent")


def from_index(value: Expr) -> Size:
    """An index that is made of size variables, as a declaration would write it."""
    match value:
        case e.Const(number):
            return number
        case e.Var():
            return value.narrow
        case e.Poly(terms, constant):
            products = (math.prod(map(from_index, atoms), start=factor) for atoms, factor in terms)
            return sum(products) + constant
        case e.Binary(op, a, b) | e.Compare(op, a, b):
            return operate(op, from_index(a), from_index(b))
        case e.Call("not", (condition,)):
            return builder.negate(from_index(condition))
        case e.Choice():
            return te.if_then_else(*map(from_index, value.operands))
    return from_index(value.operands[0])


def simplified(size: Size) -> Size:
    """An `int` if the size is constant. Otherwise equal sizes give the same object."""
    return size if isinstance(size, int) else from_index(as_index(size))


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal at every call."""
    return a == b if isinstance(a, int) and isinstance(b, int) else as_index(a) is as_index(b)


def same_shape(a: Iterable[Size], b: Iterable[Size]) -> bool:
    left, right = list(a), list(b)
    return len(left) == len(right) and all(map(same, left, right))


def product(sizes: Iterable[Size]) -> Size:
    return from_index(index.mul(*map(as_index, sizes)))


def smaller(a: Size, b: Size) -> Size:
    return from_index(index.minimum(as_index(a), as_index(b)))


def larger(a: Size, b: Size) -> Size:
    return from_index(index.maximum(as_index(a), as_index(b)))


def quotient(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor`, with common factors cancelled: `6*n*m // (2*n)` is `3*m`."""
    top, bottom = as_index(dividend), as_index(divisor)
    exact = index.exact_quotient(top, bottom) if bottom.free else None
    return from_index(index.floordiv(top, bottom) if exact is None else exact)


def position_type(size: Size) -> str:
    """The narrowest type for positions along an extent. Kernels hold one size alone to an int32."""
    extent = as_index(size)
    fits = isinstance(extent, e.Var) or index.interval(extent)[1] < 2**31
    return "int32" if fits and getattr(size, "dtype", "int32") == "int32" else "int64"


def flat_position(place: Sequence[Any], sizes: Sequence[Size]) -> Any:
    """How far into a row-major array of these sizes an element lies, in a type that holds that."""
    dtype = position_type(product(sizes))
    strides = (product(sizes[at + 1 :]) for at in range(len(sizes)))
    terms = (te.const(at, dtype) * te.const(n, dtype) for at, n in zip(place, strides, strict=True))
    return sum(terms, te.const(0, dtype))
