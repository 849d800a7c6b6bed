"""Where in a loop's range a test changes, and the loops on either side of that point."""

import functools
import math

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import loop, statements, substitute, substitute_in
from tedsl.ir.stmt import Stmt


def slope_of(value: Expr, var: Var) -> int:
    """The constant factor of `var` in an index, or 0 if it has none."""
    linear = index.linear_in(value, var)
    return (linear and index.constant(linear[0])) or 0


def turning_point(test: e.Compare, var: Var, may_read: bool = False) -> tuple[bool, Expr] | None:
    """Whether an inequality holds from some value of `var` on or until it, and that value."""
    is_plain = test.a.dtype == "index" and (may_read or not test.reads_memory)
    slope = slope_of(test.a, var) if is_plain else 0
    if slope == 0 or var in test.b.free:
        return None
    gap = index.sub(test.b, index.sub(test.a, index.mul(var, slope)))
    if slope > 0:
        return test.op == "ge", index.ceildiv(gap, slope)
    return test.op == "lt", index.add(index.floordiv(gap, slope), 1)


class Interior:
    """The values of a variable for which some tests hold throughout the body that it binds.

    `tests` gives, for each test that has been admitted, that condition on the variable.
    """

    def __init__(self, binding: s.For | s.Let) -> None:
        self._var, self._bounds = binding.var, binding.var.bounds
        bindings = (each for each in statements(binding) if isinstance(each, s.For | s.Let))
        self._inner = {each.var for each in bindings}
        self.tests: dict[Expr, e.Compare] = {}

    def admit(self, test: Expr) -> bool:
        """Takes an inequality, if the variable does most to decide it and it can still hold."""
        if test in self.tests or not isinstance(test, e.Compare):
            return test in self.tests
        var, (low, high) = self._var, self._bounds
        slopes = {each: slope_of(test.a, each) for each in test.free & self._inner}
        if var not in slopes or 0 in slopes.values():
            return False
        reach = {x: abs(slope) * (x.bounds[1] - x.bounds[0]) for x, slope in slopes.items()}
        worst = {
            each: each.bounds[(slope > 0) == (test.op == "lt")]
            for each, slope in slopes.items()
            if each is not var
        }
        if any(reach[each] > reach[var] or math.isinf(end) for each, end in worst.items()):
            return False
        always = substitute(test, {each: index.lift(int(end)) for each, end in worst.items()})
        if isinstance(always, e.Compare) and (turn := turning_point(always, var)):
            is_lower, bound = turn
            least, most = index.interval(bound)
            narrowed = (max(low, least), high) if is_lower else (low, min(high, most - 1))
            if narrowed[0] <= narrowed[1]:
                self._bounds, self.tests[test] = narrowed, always
        return test in self.tests

    def _limits(self) -> tuple[list[Expr], list[Expr]]:
        turns = [turn for test in self.tests.values() if (turn := turning_point(test, self._var))]
        lower, upper = ([x for is_lower, x in turns if is_lower == side] for side in (True, False))
        return lower, upper

    def longest_borders(self, whole: s.For) -> tuple[float, float]:
        """Bounds on the trips before the interior, and after it."""
        lower, upper = self._limits()
        sides = (
            [index.sub(x, whole.start) for x in lower],
            [index.sub(whole.stop, x) for x in upper],
        )
        before, after = (max((index.tight_interval(x)[1] for x in y), default=0) for y in sides)
        return before, after

    def span(self, whole: s.For) -> tuple[Expr, Expr]:
        """The start and the stop of the interior, which may be empty."""
        lower, upper = self._limits()
        start = functools.reduce(index.maximum, lower, whole.start)
        return start, functools.reduce(index.minimum, upper, whole.stop)

    def ends(self, whole: s.For) -> tuple[Expr, Expr]:
        """Where the first border stops and the second starts, in order within the loop's range."""
        start, stop = self.span(whole)
        begin = index.minimum(start, whole.stop)
        return begin, index.maximum(stop, begin)


def part_of(whole: s.For, start: Expr, stop: Expr, body: Stmt) -> Stmt:
    """Some of a loop's iterations, with `body` simplified by their narrower range."""

    def at(position: Expr) -> Stmt:
        return substitute_in(body, {whole.var: position})

    return loop(whole.var.name, start, stop, whole.kind, at, whole.var.bounds)
