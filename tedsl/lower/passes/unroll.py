"""Writes out unrolled loops, which gives accumulators the constant indices that registers need."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from tedsl.errors import LimitError
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Call, Choice, postorder
from tedsl.ir.rewrite import (
    bodies,
    map_children,
    map_statements,
    nodes,
    own_expressions,
    statements,
    substitute_in,
)
from tedsl.ir.stmt import Stmt
from tedsl.lower.program import Program
from tedsl.lower.remarks import dropped, honoured
from tedsl.schedule.analysis.model import unroll_at_fault
from tedsl.schedule.calls import blaming
from tedsl.support.limits import (
    MATH_FUNCTION_NODES,
    TESTED_COPIES,
    TESTED_UNROLLED_NODES,
    UNROLLED_NODES,
    UNROLLED_STATEMENTS,
)


def unroll(program: Program) -> Program:
    program = program.map_bodies(_within_reason)
    limits = {
        "statements": (lambda each: int(not bodies(each)), UNROLLED_STATEMENTS),
        "operations": (_operations, UNROLLED_NODES),
    }
    for nest, unit in itertools.product(program.all_nests, limits):
        size, limit = limits[unit]
        if (count := _unrolled_size(nest.code, size)) > limit:
            location = unroll_at_fault(nest.model, count / limit) if nest.model else None
            error = LimitError(
                f"unrolling the loops of `{nest.name}` would give {count} {unit}, and the "
                f"limit is {limit}" + (f" ({location})" if location else ""),
                "split the loop, and unroll only its inner part",
            )
            raise blaming(error, location)
    return program.map_bodies(_unrolled)


def _within_reason(nest: Stmt) -> Stmt:
    def rolled(loop: Stmt) -> Stmt:
        if not isinstance(loop, s.For) or loop.kind != "unrolled":
            return loop
        if not any(map(_decides, statements(loop))) or _chooses_formulas(loop):
            return loop
        dropped(
            loop.origin,
            f"each copy would need a test, in a nest of over {TESTED_UNROLLED_NODES} operations",
            "unroll less, or split by factors that divide the extents",
        )
        return replace(loop, kind="range")

    return (
        map_statements(nest, rolled)
        if _unrolled_size(nest, _operations) > TESTED_UNROLLED_NODES
        else nest
    )


def _chooses_formulas(loop: s.For) -> bool:
    """Whether each copy keeps one of several formulas, all of which a loop would compute."""
    tests = (x.condition for x in nodes(loop) if isinstance(x, Choice))
    is_switch = any(x.free == {loop.var} and getattr(x, "op", "") == "eq" for x in tests)
    return is_switch and _unrolled_size(loop, _operations) <= TESTED_UNROLLED_NODES


def _decides(statement: Stmt) -> bool:
    is_uneven = isinstance(statement, s.For) and statement.trips is None
    return is_uneven or isinstance(statement, s.If)


def _copies(loop: s.For) -> int | None:
    """How many times the body is written out, or None if it stays in a loop."""
    if loop.kind != "unrolled" or (loop.trips is None and loop.most_trips > TESTED_COPIES):
        return None
    return int(loop.most_trips)


def _unrolled_size(statement: Stmt, size: Callable[[Stmt], int], copies: int = 1) -> int:
    """The total size of the statements that unrolling repeats."""
    inside = copies * (_copies(statement) or 1) if isinstance(statement, s.For) else copies
    own = copies * size(statement) if copies > 1 else 0
    return own + sum(_unrolled_size(each, size, inside) for each in bodies(statement))


def _operations(statement: Stmt) -> int:
    """A function such as `exp` becomes dozens of them in the back end."""
    parts = postorder(*own_expressions(statement))
    return sum(
        MATH_FUNCTION_NODES if isinstance(x, Call) and x.dtype.is_float else 1 for x in parts
    )


def _unrolled(statement: Stmt) -> Stmt:
    if isinstance(statement, s.Let) and index.constant(statement.value) is not None:
        return _unrolled(substitute_in(statement.body, {statement.var: statement.value}))
    if not isinstance(statement, s.For) or statement.kind != "unrolled":
        return map_children(statement, _unrolled)
    var, start, stop = statement.var, statement.start, statement.stop
    count = _copies(statement)
    if count is None:
        dropped(
            statement.origin,
            f"the number of trips is not constant, and may pass {TESTED_COPIES}",
            "split the loop by a constant factor, and unroll the inner part",
        )
        return s.For(var, start, stop, "range", _unrolled(statement.body))
    honoured(statement.origin)
    # Bounds that vary become a test on each copy, so that the copies' indices are still constant.
    first = index.lift(int(var.bounds[0])) if count == var.bounds[1] - var.bounds[0] + 1 else start
    copies = []
    for value in (index.add(first, trip) for trip in range(count)):
        begun, ended = index.compare("ge", value, start), index.compare("ge", value, stop)
        if begun is not index.FALSE and ended is not index.TRUE:
            copy = _unrolled(substitute_in(statement.body, {var: value}))
            copies.append((builder.negate(ended), s.branch(begun, copy)))
    # Each copy is inside the test of the one before, so it can use the values computed there.
    rest: list[Stmt] = []
    for runs, copy in reversed(copies):
        rest.append(copy)
        rest = rest if runs is index.TRUE else [s.branch(runs, s.block(reversed(rest)))]
    return s.block(reversed(rest))
