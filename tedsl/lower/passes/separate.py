"""Gives a serial loop's full tiles and its last, partial ones a loop each.

Loop generation leaves `if full: ... else: ...` inside the loop, which a parallel loop needs. In a
serial one the test costs a branch in every trip, and keeps accumulators out of registers.
"""

from dataclasses import replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Compare, Expr
from tedsl.ir.rewrite import map_children, map_statements, statements
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.passes.ranges import part_of, turning_point
from tedsl.lower.program import Program

# The trips of a loop that repay a version for each of at most so many rows.
_LONG_LOOP, _FEW_ROWS = 32, 4


def separate_tails(program: Program) -> Program:
    return program.map_bodies(lambda body: map_statements(_separated(body), _by_rows))


def _separated(whole: Stmt) -> Stmt:
    match whole:
        case s.For(var, start, stop, "range", s.If(Compare("lt" | "ge") as test, then, otherwise)):
            if turn := turning_point(test, var):
                holds_after, point = turn
                middle = index.minimum(index.maximum(point, start), stop)
                first, second = (otherwise, then) if holds_after else (then, otherwise)
                parts = part_of(whole, start, middle, first), _tail(whole, point, middle, second)
                return s.block(map(_separated, parts))
        case s.Store():
            return whole
    return map_children(whole, _separated)


def _tail(whole: s.For, point: Expr, start: Expr, body: Stmt) -> Stmt:
    """The trips from `start` on, none of which is before `point`."""
    is_single = index.tight_interval(index.sub(whole.stop, point), effort=4)[1] <= 1
    if not is_single or index.tight_interval(index.sub(whole.stop, start))[1] <= 1:
        return part_of(whole, start, whole.stop, body)
    # LLVM would give even a loop of one trip a counter for each of its addresses.
    last = body if body is NOTHING else s.Let(whole.var, start, body)
    return s.branch(index.compare("lt", start, whole.stop), last)


def _by_rows(loop: Stmt) -> Stmt:
    """A long loop over a small partial tile gets a version for each number of its rows."""
    if not isinstance(loop, s.For) or loop.kind != "range" or loop.most_trips < _LONG_LOOP:
        return loop
    rows = loop.body
    if not isinstance(rows, s.For) or rows.kind != "unrolled" or rows.trips is not None:
        return loop
    count = index.sub(rows.stop, rows.start)
    inner = (each for each in statements(rows.body) if not isinstance(each, s.Store))
    is_tile = all(isinstance(x, s.For) and x.kind != "range" and x.trips for x in inner)
    if not is_tile or rows.most_trips > _FEW_ROWS or loop.var in count.free or count.reads_memory:
        return loop
    result: Stmt = NOTHING
    for trips in range(int(rows.most_trips), 0, -1):
        exact = replace(loop, body=replace(rows, stop=index.add(rows.start, trips)))
        result = s.branch(index.compare("eq", count, trips), exact, result)
    return result
