"""Cuts a long vector loop into runs, in each of which an index is linear.

    for j in vectorized(m):            for p in range(s // n, (s + m - 1) // n + 1):
        y[j] = x[(j + s) % n]    ->        start = p*n - s
                                           for j in vectorized(max(0, start), min(m, start + n)):
                                               y[j] = x[j - start]

That serves rolls, ring buffers and quotients. A clamp or a test makes two runs in the same way.
Each cut repeats the body, so a stencil's many go to `clamps.py`, which asks for its long borders.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import INDEX, INT64
from tedsl.ir.expr import Expr, postorder
from tedsl.ir.offsets import with_axes_apart
from tedsl.ir.rewrite import (
    buffers_written,
    folder,
    loop,
    map_expressions,
    map_statements,
    nodes,
    rebuild,
    statements,
)
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.ranges import part_of, slope_of, turning_point
from tedsl.lower.program import Program
from tedsl.support.limits import MAX_LANES, RUN_CUTS

# Offsets from data within this, added to positions within it, do not wrap around in an int32.
_REACH = 2**30
_BENDS = ("floordiv", "floormod", "min", "max")


class _Division(NamedTuple):
    """Of `var + shift` by `period`, wherever the `tests` hold."""

    shift: Expr
    period: Expr
    tests: list[Expr]


def cut_periods(program: Program) -> Program:
    def cut(whole: Stmt) -> Stmt:
        if not isinstance(whole, s.For) or whole.kind != "vectorized":
            return whole
        bends = _bends(whole) if whole.most_trips > MAX_LANES else []
        found = [x for each in bends if (x := _division(each, whole))]
        is_one = len({(each.shift.serial, each.period.serial) for each in found}) == 1
        return _by_periods(whole, found[0], 0) if is_one else whole

    return program.map_bodies(lambda body: map_statements(body, cut))


def in_runs(whole: s.For) -> Stmt | None:
    """A vector loop with no bend left in any index, if a few cuts give that."""
    bends = _bends(whole)
    is_simple = all(_division(x, whole) or _turn(x, whole) for x in bends if _is_first(x, bends))
    return _cut(whole, RUN_CUTS) if is_simple and len(bends) <= RUN_CUTS else None


def _cut(whole: Stmt, cuts: int) -> Stmt:
    if not isinstance(whole, s.For) or not cuts or not (bends := _bends(whole)):
        return whole
    if division := _division(bends[0], whole):
        return _by_periods(whole, division, cuts - 1)
    if not (turn := _turn(bends[0], whole)):
        return replace(whole, kind="range")
    point = index.minimum(index.maximum(turn[0], whole.start), whole.stop)
    sides = (whole.start, point, turn[1]), (point, whole.stop, turn[2])
    return s.block(_run(whole, a, b, {bends[0]: value}, cuts - 1) for a, b, value in sides)


def _run(whole: s.For, start: Expr, stop: Expr, values: Mapping[Expr, Expr], cuts: int) -> Stmt:
    body = map_expressions(whole.body, folder(rebuild, results=dict(values)))
    part = part_of(whole, start, stop, body)
    return _cut(part, cuts) if isinstance(part, s.For) and part.kind == "vectorized" else part


def _bends(whole: s.For) -> list[Expr]:
    """The parts of its loads' positions that are not linear in the loop, the innermost first."""
    loads = (each for each in nodes(whole.body) if isinstance(each, e.Load))
    found = []
    for node in postorder(*(each.index for each in loads if whole.var in each.index.free)):
        is_test = isinstance(node, e.Compare) and node.a.dtype == INDEX
        if whole.var in node.free and (
            is_test or (node.dtype == INDEX and _operation(node) in _BENDS)
        ):
            found.append(node)
    return found


def _operation(value: Expr) -> str:
    """Its own, or that of the integer which it converts."""
    return getattr(value.value if isinstance(value, e.Cast) else value, "op", "")


def _is_first(bend: Expr, bends: list[Expr]) -> bool:
    return set(bends).isdisjoint(postorder(*bend.operands))


def _is_outside(value: Expr, whole: s.For) -> bool:
    inner = (each.var for each in statements(whole) if isinstance(each, s.For | s.Let))
    return value.free.isdisjoint(inner)


def _turn(bend: Expr, whole: s.For) -> tuple[Expr, Expr, Expr] | None:
    """Where a clamp or a test changes, and what it is before and from there on."""
    match bend:
        case e.Binary("min" | "max" as op, a, b):
            test, values = index.compare("lt", a, b), (b, a) if op == "min" else (a, b)
        case e.Compare("lt" | "ge"):
            test, values = bend, (index.FALSE, index.TRUE)
        case _:
            return None
    turn = turning_point(test, whole.var) if isinstance(test, e.Compare) else None
    if turn is None or not _is_outside(turn[1], whole):
        return None
    return turn[1], values[not turn[0]], values[turn[0]]


def _by_periods(whole: s.For, division: _Division, cuts: int) -> Stmt:
    shift, period, tests = division
    alike = [(x, found) for x in _bends(whole) if (found := _division(x, whole))]
    own = [bend for bend, found in alike if found.shift is shift and found.period is period]
    remainders = {each for each in own if _operation(each) == "floormod"}
    checks = (x for x in nodes(whole.body) if isinstance(x, e.Checked) and x.extent is period)
    remainders |= {each for each in checks if each.index in remainders}

    def piece(count: Expr) -> Stmt:
        start = index.sub(index.mul(count, period), shift)
        values = dict.fromkeys(own, count) | dict.fromkeys(remainders, index.sub(whole.var, start))
        stop = index.minimum(whole.stop, index.add(start, period))
        return _run(whole, index.maximum(whole.start, start), stop, values, cuts)

    ends = whole.start, index.sub(whole.stop, 1)
    first, last = (index.floordiv(index.add(each, shift), period) for each in ends)
    result = loop("period", first, index.add(last, 1), "range", piece)
    result = s.branch(builder.all_of(tests), result, replace(whole, kind="range"))
    return s.branch(index.compare("lt", whole.start, whole.stop), result)


def _division(bend: Expr, whole: s.For) -> _Division | None:
    """Not one within whose periods vectors are whole already, or would be too long."""
    inner = bend.value if isinstance(bend, e.Cast) else bend
    if not isinstance(inner, e.Binary) or inner.op not in ("floordiv", "floormod"):
        return None
    value, period = inner.a, inner.b
    if inner is not bend:
        value, period = with_axes_apart(e.Cast(INDEX, value)), builder.cast(INDEX, period)
    shift, length = index.sub(value, whole.var), index.constant(period)
    is_plain = slope_of(value, whole.var) == 1 and all(
        _is_outside(x, whole) for x in (shift, period)
    )
    is_worth = length is None or (
        length > MAX_LANES and index.floormod(shift, length) is not index.ZERO
    )
    if not is_plain or not is_worth or period.reads_memory:
        return None
    tests = [index.compare("ge", period, 1)]
    if shift.reads_memory:
        offset = next(x for atoms in index.terms(shift) for x in atoms if x.reads_memory)
        rest = index.sub(shift, offset)
        is_data = inner is not bend and isinstance(offset, e.Cast) and not rest.reads_memory
        if not is_data or not _may_move(offset, whole):
            return None
        ends = offset.operands[0], index.add(rest, whole.start), index.add(rest, whole.stop)
        for each in (builder.cast(INT64, x) for x in ends):
            tests.append(builder.compare("gt", each, builder.const(-_REACH, INT64)))
            tests.append(builder.compare("lt", each, builder.const(_REACH, INT64)))
    return _Division(shift, period, tests)


def _may_move(offset: Expr, whole: s.For) -> bool:
    """Whether data that each trip reads can be read before the loop."""
    is_tested = any(isinstance(each, e.IfThenElse) for each in nodes(whole.body)) or any(
        isinstance(x, s.If) or (isinstance(x, s.For) and not x.trips)
        for x in statements(whole.body)
    )
    read = {each.buffer for each in postorder(offset) if isinstance(each, e.Load)}
    return not is_tested and read.isdisjoint(buffers_written(whole.body))
