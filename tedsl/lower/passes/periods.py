"""Cuts a vector loop wherever an index wraps around, as in a roll or a ring buffer.

    for j in vectorized(m):            for p in range(s // n, (s + m - 1) // n + 1):
        y[j] = x[(j + s) % n]    ->        start = p*n - s
                                           for j in vectorized(max(0, start), min(m, start + n)):
                                               y[j] = x[j - start]

A periodic stencil has several such indices, which wrap near its ends: `clamps.py` peels those.
"""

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
from tedsl.lower.passes.ranges import part_of, slope_of
from tedsl.lower.program import Program
from tedsl.support.limits import MAX_LANES

# Offsets from data within this, added to positions within it, do not wrap around in an int32.
_REACH = 2**30


class _Wrap(NamedTuple):
    """`position` is `(var + shift) % period`, wherever the `tests` hold."""

    position: Expr
    shift: Expr
    period: Expr
    tests: list[Expr]


def cut_periods(program: Program) -> Program:
    return program.map_bodies(lambda body: map_statements(body, _cut))


def _cut(whole: Stmt) -> Stmt:
    if not isinstance(whole, s.For) or whole.kind != "vectorized" or whole.most_trips <= MAX_LANES:
        return whole
    positions = postorder(*(each.index for each in nodes(whole.body) if isinstance(each, e.Load)))
    wraps = [wrap for each in positions if whole.var in each.free and (wrap := _wrap(each, whole))]
    if len(wraps) != 1:
        return whole
    position, shift, period, tests = wraps[0]
    checks = (x for x in nodes(whole.body) if isinstance(x, e.Checked) and x.index is position)
    replaced = [position, *(each for each in checks if each.extent is period)]

    def piece(count: Expr) -> Stmt:
        start = index.sub(index.mul(count, period), shift)
        values = dict.fromkeys(replaced, index.sub(whole.var, start))
        body = map_expressions(whole.body, folder(rebuild, results=values))
        stop = index.minimum(whole.stop, index.add(start, period))
        return part_of(whole, index.maximum(whole.start, start), stop, body)

    ends = whole.start, index.sub(whole.stop, 1)
    first, last = (index.floordiv(index.add(each, shift), period) for each in ends)
    result = loop("period", first, index.add(last, 1), "range", piece)
    rare = s.For(whole.var, whole.start, whole.stop, "range", whole.body)
    result = s.branch(builder.all_of(tests), result, rare)
    return s.branch(index.compare("lt", whole.start, whole.stop), result)


def _wrap(position: Expr, whole: s.For) -> _Wrap | None:
    remainder = position.value if isinstance(position, e.Cast) else position
    if position.dtype != INDEX or not isinstance(remainder, e.Binary) or remainder.op != "floormod":
        return None
    value, period = remainder.a, remainder.b
    if remainder is not position:
        value, period = with_axes_apart(e.Cast(INDEX, value)), builder.cast(INDEX, period)
    shift = index.sub(value, whole.var)
    inner = {each.var for each in statements(whole) if isinstance(each, s.For | s.Let)}
    is_plain = slope_of(value, whole.var) == 1 and inner.isdisjoint(shift.free | period.free)
    if not is_plain or period.reads_memory or not _is_worth(shift, period):
        return None
    tests = [index.compare("ge", period, 1)]
    if shift.reads_memory:
        offset = next(x for atoms in index.terms(shift) for x in atoms if x.reads_memory)
        rest = index.sub(shift, offset)
        is_data = remainder is not position and isinstance(offset, e.Cast) and not rest.reads_memory
        if not is_data or not _may_move(offset, whole):
            return None
        ends = offset.operands[0], index.add(rest, whole.start), index.add(rest, whole.stop)
        for each in (builder.cast(INT64, x) for x in ends):
            tests.append(builder.compare("gt", each, builder.const(-_REACH, INT64)))
            tests.append(builder.compare("lt", each, builder.const(_REACH, INT64)))
    return _Wrap(position, shift, period, tests)


def _is_worth(shift: Expr, period: Expr) -> bool:
    """Not if vectors are already whole within a period, or would be longer than one."""
    length = index.constant(period)
    return length is None or (
        length > MAX_LANES and index.floormod(shift, length) is not index.ZERO
    )


def _may_move(offset: Expr, whole: s.For) -> bool:
    """Whether data that each trip reads can be read before the loop."""
    is_tested = any(isinstance(each, e.IfThenElse) for each in nodes(whole.body)) or any(
        isinstance(x, s.If) or (isinstance(x, s.For) and not x.trips)
        for x in statements(whole.body)
    )
    read = {each.buffer for each in postorder(offset) if isinstance(each, e.Load)}
    return not is_tested and read.isdisjoint(buffers_written(whole.body))
