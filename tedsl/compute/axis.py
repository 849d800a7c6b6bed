"""Axes: the loops of a declaration, and those that a schedule derives from them."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tedsl.compute.shapes import as_bound, as_name, user_extent
from tedsl.ir import index
from tedsl.ir.dtypes import INT32, INT64
from tedsl.ir.expr import UNBOUNDED, Const, Expr, Var
from tedsl.ir.operators import Operators
from tedsl.ir.promote import invalid


def _is_symbolic(end: Any) -> bool:
    return isinstance(end, Operators) and not isinstance(end.asobject(), Const)


class IterVar(Operators):
    """An axis over `[start, stop)`. In an expression it stands for its current value.

    That is an int32, or an int64 if the range, or the type that it was `written` in, needs one.
    """

    def __init__(
        self,
        name: str,
        start: Expr,
        stop: Expr,
        is_reduce: bool = False,
        written: Sequence[Any] = (),
    ) -> None:
        self.name, self.start, self.stop, self.is_reduce = name, start, stop, is_reduce
        self.index = index.counter(name, start, stop)
        # For `index.is_within`, and for a reduction inside another, which sees only this variable.
        self.index.__dict__["stop"] = stop
        ends = [each for each in self.index.bounds if not math.isinf(each)]
        ends += [end for each in written if _is_symbolic(each) for end in each.dtype.range]
        fits = all(INT32.range[0] <= each <= INT32.range[1] for each in ends)
        self.var = Var(name, INT32 if fits else INT64, UNBOUNDED, self.index)
        self.dtype = self.var.dtype

    @property
    def extent(self) -> Expr:
        return index.maximum(index.sub(self.stop, self.start), 0)

    @property
    def dom(self) -> SimpleNamespace:
        """The declared range, as `.min` and `.extent`."""
        return SimpleNamespace(min=user_extent(self.start), extent=user_extent(self.extent))

    def asobject(self) -> Expr:
        return self.var


def reduce_axis(dom: Any, name: str = "rv") -> IterVar:
    """An axis to reduce over, from `(start, stop)`. Either may depend on outer axes."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise invalid(
            f"the range of the reduce axis `{name}` is {dom!r}", "give a pair, such as (0, n)"
        )
    start, stop = (as_bound(end, f"a bound of the axis `{name}`") for end in dom)
    return IterVar(as_name(name), start, stop, is_reduce=True, written=dom)
