"""Spreads the prefetch of a long range over the work that follows it.

Asked for all at once, the lines would fill the memory queues and stall the core as a plain read
does. Asked for one at a time, at the pace of the work, they arrive for free.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Address, Expr, External, Var
from tedsl.ir.rewrite import bodies, map_children, map_statements
from tedsl.ir.stmt import Stmt
from tedsl.lower.generation.prefetch import prefetch_line
from tedsl.lower.program import Program
from tedsl.support.limits import PREFETCH_BURST
from tedsl.target.cpus import CACHE_LINE

# A loop of unknown length has enough prefetches to ask for the whole range in so many trips.
_OPEN_TRIPS = 2
# So few are asked for at fixed distances, whatever the pace, so that they share one register.
_FEW_LINES = 32


@dataclass(frozen=True)
class _Range:
    """There must be prefetches for so many `elements`. Its `length` may turn out to be less."""

    buffer: Buffer
    start: Expr
    elements: int
    length: Expr

    @property
    def lines(self) -> float:
        return self.elements * self.buffer.dtype.bytes / CACHE_LINE


def spread_prefetches(program: Program) -> Program:
    def rule(statement: Stmt) -> Stmt:
        parts = statement.statements if isinstance(statement, s.Block) else ()
        # Each range goes over the work up to the next, so that no work takes more than one.
        result: list[Stmt] = []
        work: list[Stmt] = []
        for part in reversed(parts):
            wanted = _range(part)
            if wanted is None or wanted.lines <= PREFETCH_BURST:
                work.append(part)
            else:
                result.append(_spread(wanted, s.block(reversed(work))) if work else part)
                work = []
        return s.block(reversed([*result, *work])) if result else statement

    return program.map_bodies(lambda body: map_statements(body, rule))


def _range(statement: Stmt) -> _Range | None:
    """What these loops prefetch, if that is all that they do and it has no gaps."""
    loops = []
    while isinstance(statement, s.For) and statement.start is index.ZERO and statement.trips:
        loops.append((statement.var, statement.trips))
        statement = statement.body
    match statement:
        case s.Evaluate(External("llvm.prefetch", (Address(buffer, start), *_))):
            line = elements = CACHE_LINE // buffer.dtype.bytes
            for variable, trips in loops:
                slope, start = index.linear_in(start, variable) or (variable, start)
                if (step := index.constant(slope)) is None or step < 0:
                    return None
                elements += step * (trips - 1)
            if elements <= line * math.prod(trips for _, trips in loops):
                return _Range(buffer, start, elements, index.lift(elements))
    return None


def _trips(loop: s.For) -> float:
    return index.interval(index.sub(loop.stop, loop.start))[1]


def _is_open(statement: Stmt) -> bool:
    return isinstance(statement, s.For) and _trips(statement) == math.inf


def _work(statement: Stmt) -> float:
    """A rough count of the statements run. A loop of unknown length counts as a few trips."""
    inner = [_work(each) for each in bodies(statement)] or [1.0]
    if isinstance(statement, s.For):
        return inner[0] * (_trips(statement) if _trips(statement) < math.inf else PREFETCH_BURST)
    return max(inner) if isinstance(statement, s.If) else sum(inner)


def _spread(wanted: _Range, work: Stmt) -> Stmt:
    if wanted.lines > 2:
        match work:
            case s.Block(parts) if not any(map(_is_open, parts)):
                return _over_parts(wanted, parts)
            case s.Block(parts):
                return _over_open_loop(wanted, parts)
            case s.For(kind="range") if _is_open(work):
                return _over_open_loop(wanted, [work])
            case s.For(kind="range"):
                trips = max(int(_trips(work)), 1)
                return _over_trips(wanted, work, trips, index.ceildiv(wanted.length, trips))
            case s.If() | s.Let() | s.Allocate():
                return map_children(
                    work, lambda inner: inner if inner is s.NOTHING else _spread(wanted, inner)
                )
    line = CACHE_LINE // wanted.buffer.dtype.bytes
    positions = (
        index.add(wanted.start, at)
        for at in range(0, min(wanted.elements, PREFETCH_BURST * line), line)
    )
    # Into the second cache, since the lines are not needed yet.
    return s.block([*(prefetch_line(wanted.buffer, each, level=2) for each in positions), work])


def _over_parts(wanted: _Range, parts: Sequence[Stmt]) -> Stmt:
    total, start, result = sum(map(_work, parts)), wanted.start, []
    for part in parts:
        # A part that is a tiny share of the work, such as an initial value, gets none.
        if 50 * _work(part) > total:
            share = math.ceil(wanted.elements * _work(part) / total)
            length = index.lift(share)
            if wanted.lines > _FEW_LINES:
                length = index.ceildiv(index.mul(wanted.length, share), wanted.elements)
            part = _spread(_Range(wanted.buffer, start, share, length), part)
            start = index.add(start, length)
        result.append(part)
    return s.block(result)


def _over_trips(wanted: _Range, loop: s.For, least: int, pace: Expr) -> Stmt:
    """Each trip goes `pace` elements further, and has room for its share of the `least` trips."""
    begin = index.add(wanted.start, index.mul(index.sub(loop.var, loop.start), pace))
    piece = _Range(wanted.buffer, begin, math.ceil(wanted.elements / least), pace)
    return replace(loop, body=_spread(piece, loop.body))


def _over_open_loop(wanted: _Range, parts: Sequence[Stmt]) -> Stmt:
    """What follows a loop of unknown length counts as one more trip, and may be all that runs."""
    loop = max((x for x in parts if isinstance(x, s.For) and _is_open(x)), key=_work)
    at = next(at for at, each in enumerate(parts) if each is loop)
    trips, rest = index.maximum(index.sub(loop.stop, loop.start), 0), s.block(parts[at + 1 :])
    if loop.kind != "range" or sum(map(_work, parts[:at])) > _work(loop):
        return _over_parts(wanted, parts)
    more = index.lift(int(rest is not s.NOTHING))
    if isinstance(rest, s.If) and rest.otherwise is s.NOTHING and not rest.condition.reads_memory:
        more = builder.select(rest.condition, index.ONE, index.ZERO)
    pace = Var("pace", INDEX, (0, wanted.elements))
    if rest is not s.NOTHING:
        done = index.minimum(index.mul(trips, pace), wanted.length)
        left = index.sub(wanted.length, done)
        rest = _spread(replace(wanted, start=index.add(wanted.start, done), length=left), rest)
    body = s.block([_over_trips(wanted, loop, _OPEN_TRIPS, pace), rest])
    count = index.maximum(index.add(trips, more), _OPEN_TRIPS)
    return s.block([*parts[:at], s.Let(pace, index.ceildiv(wanted.length, count), body)])
