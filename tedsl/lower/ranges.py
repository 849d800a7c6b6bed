"""Where in a loop's range a test changes, and the loops on either side of that point."""

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import (
    loop,
    substitute_in,
)
from tedsl.ir.stmt import Stmt


def slope_of(value: Expr, var: Var) -> int:
    """The constant factor of `var` in an index, or 0 if it has none."""
    linear = index.linear_in(value, var)
    return (linear and index.constant(linear[0])) or 0


def turning_point(test: e.Compare, var: Var) -> tuple[bool, Expr] | None:
    """Whether an inequality holds from some value of `var` on or until it, and that value."""
    slope = 0 if test.reads_memory or test.a.dtype != "index" else slope_of(test.a, var)
    if slope == 0 or var in test.b.free:
        return None
    gap = index.sub(test.b, index.sub(test.a, index.mul(var, slope)))
    if slope > 0:
        return test.op == "ge", index.ceildiv(gap, slope)
    return test.op == "lt", index.add(index.floordiv(gap, slope), 1)


def part_of(whole: s.For, start: Expr, stop: Expr, body: Stmt) -> Stmt:
    """Some of a loop's iterations, with `body` simplified by their narrower range."""

    def at(position: Expr) -> Stmt:
        return substitute_in(body, {whole.var: position})

    return loop(whole.var.name, start, stop, whole.kind, at)
