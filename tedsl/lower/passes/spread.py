"""Spreads the prefetch of a long range over the work that follows it.

Asked for all at once, the lines would fill the memory queues and stall the core as a plain read
does. Asked for one at a time, at the pace of the work, they arrive for free.
"""

import math
from dataclasses import dataclass, replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Address, Expr, External
from tedsl.ir.rewrite import bodies, map_children, map_statements
from tedsl.ir.stmt import Stmt
from tedsl.lower.generation.prefetch import prefetch_line
from tedsl.lower.program import Program
from tedsl.support.limits import PREFETCH_BURST
from tedsl.target.cpus import CACHE_LINE

# A loop of unknown length asks for the whole range in so many trips, and then starts again.
_OPEN_TRIPS = 2


@dataclass(frozen=True)
class _Range:
    buffer: Buffer
    start: Expr
    elements: int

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
                return _Range(buffer, start, elements)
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
            case s.Block(parts):
                total = sum(_work(each) for each in parts if not _is_open(each))
                done, result = 0, []
                for part in parts:
                    if _is_open(part):
                        # It may make no trips, or be all that runs.
                        result.append(_spread(wanted, part))
                        continue
                    share = math.ceil(wanted.elements * _work(part) / total)
                    piece = _Range(wanted.buffer, index.add(wanted.start, done), share)
                    # A part that is a tiny share of the work, such as an initial value, gets none.
                    is_heavy = 50 * _work(part) > total
                    result.append(_spread(piece, part) if is_heavy else part)
                    done += share * is_heavy
                return s.block(result)
            case s.For(variable, start, _, "range", body):
                trips, trip = _trips(work), index.sub(variable, start)
                if trips == math.inf:
                    trips, trip = _OPEN_TRIPS, index.floormod(trip, _OPEN_TRIPS)
                share = math.ceil(wanted.elements / max(trips, 1))
                begin = index.add(wanted.start, index.mul(trip, share))
                return replace(work, body=_spread(_Range(wanted.buffer, begin, share), body))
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
