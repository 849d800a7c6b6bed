"""Writes out unrolled loops, which gives accumulators the constant indices that registers need."""

from tedsl.errors import LimitError
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.rewrite import bodies, map_children, substitute_in
from tedsl.ir.stmt import Stmt
from tedsl.limits import UNROLLED_STATEMENTS
from tedsl.lower.program import Program

# A loop whose bounds vary needs a test on each copy. One that may pass this stays a loop.
_MAX_TESTED_COPIES = 64


def unroll(program: Program) -> Program:
    for nest in (*program.setup, *program.nests):
        if (count := _unrolled_size(nest.code)) > UNROLLED_STATEMENTS:
            raise LimitError(
                f"unrolling the loops of `{nest.name}` would give {count} statements, and the "
                f"limit is {UNROLLED_STATEMENTS}",
                "split the loop, and unroll only its inner part",
            )
    return program.map_bodies(_unrolled)


def _copies(loop: s.For) -> int | None:
    """How many times the body is written out, or None if it stays in a loop."""
    if loop.kind != "unrolled" or (loop.trips is None and loop.most_trips > _MAX_TESTED_COPIES):
        return None
    return int(loop.most_trips)


def _unrolled_size(statement: Stmt) -> int:
    inner = sum(map(_unrolled_size, bodies(statement))) or 1
    return inner * (_copies(statement) or 1) if isinstance(statement, s.For) else inner


def _unrolled(statement: Stmt) -> Stmt:
    if isinstance(statement, s.Let) and index.constant(statement.value) is not None:
        return _unrolled(substitute_in(statement.body, {statement.var: statement.value}))
    if not isinstance(statement, s.For) or statement.kind != "unrolled":
        return map_children(statement, _unrolled)
    var, start, stop = statement.var, statement.start, statement.stop
    count = _copies(statement)
    if count is None:
        return s.For(var, start, stop, "range", _unrolled(statement.body))
    # Bounds that vary become a test on each copy, so that the copies' indices are still constant.
    first = index.lift(int(var.bounds[0])) if count == var.bounds[1] - var.bounds[0] + 1 else start
    copies = []
    for trip in range(count):
        value = index.add(first, trip)
        runs = builder.all_of([index.compare("ge", value, start), index.compare("lt", value, stop)])
        if runs is not index.FALSE:
            copies.append(s.branch(runs, _unrolled(substitute_in(statement.body, {var: value}))))
    return s.block(copies)
