"""Finds the range of values in each integer buffer that the program itself fills.

A sum of nine bytes is stored as an int32, yet lies in (0, 2295). Knowing that, the stage that
divides it by nine can work in 16-bit lanes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.rewrite import bodies, nodes
from tedsl.ir.spans import Span, holds, is_data_integer, record_contents, span_of
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.ranges import slope_of
from tedsl.lower.passes.sums import added_term
from tedsl.lower.program import Nest, Program

# A store, and the loops around it.
_Site = tuple[s.Store, tuple[s.For, ...]]


def record_stored_spans(program: Program) -> Program:
    """Records them on the buffers, producers first."""
    contents = Contents(program)

    def recorded(nest: Nest) -> Nest:
        nest = replace(nest, spans=_stored_spans(nest))
        contents.add(nest)
        return nest

    return program.each_nest(recorded)


class Contents:
    """Records the span of a buffer that several nests fill, once the last of them is added."""

    def __init__(self, program: Program) -> None:
        self._waiting = Counter(x for each in program.all_nests for x in each.role.shared)
        self._parts: dict[Buffer, list[Span | None]] = defaultdict(list)
        # A program of one nest may be part of another, which has the other writers.
        self._given = {*program.arguments.values(), *(x for x, n in self._waiting.items() if n < 2)}

    def add(self, nest: Nest) -> None:
        for buffer in (each for each in nest.role.shared if each not in self._given):
            parts = self._parts[buffer]
            parts.append(nest.spans.get(buffer))
            if len(parts) == self._waiting[buffer] and all(parts):
                ends = [end for part in parts for end in part or ()]
                record_contents(buffer, (min(ends), max(ends)))
        for buffer, span in nest.spans.items():
            if span is not None and buffer not in nest.role.shared:
                record_contents(buffer, span)


def _stored_spans(nest: Nest) -> dict[Buffer, Span | None]:
    sites: dict[Buffer, list[_Site]] = defaultdict(list)
    for site in _sites(nest.code, (), {}):
        if is_data_integer(site[0].buffer.dtype):
            sites[site[0].buffer].append(site)
    # An external call may write anything through a pointer.
    unknown = {x.buffer for x in nodes(nest.code) if isinstance(x, e.Address)} if sites else ()
    spans: dict[Buffer, Span | None] = {}
    for buffer, stores in sites.items():
        span = None if buffer in unknown else _span(stores)
        is_narrow = span and holds(buffer.dtype, span) and span != buffer.dtype.range
        spans[buffer] = span = span if is_narrow else None
        if span is not None and buffer not in nest.role.shared:
            record_contents(buffer, span)
    return spans


def _sites(statement: Stmt, loops: tuple[s.For, ...], depths: dict[Buffer, int]) -> Iterator[_Site]:
    """Each store, with the loops that run it again while its buffer lives."""
    if isinstance(statement, s.Store):
        yield statement, loops[depths.get(statement.buffer, 0) :]
    elif isinstance(statement, s.Allocate):
        depths[statement.buffer] = len(loops)
    for body in bodies(statement):
        yield from _sites(
            body, (*loops, statement) if isinstance(statement, s.For) else loops, depths
        )


def _span(sites: list[_Site]) -> Span | None:
    """The values that are stored afresh, widened by all that updates can add to one element."""
    fresh: list[int] = []
    down = up = 0
    for store, loops in sites:
        if (term := added_term(store)) is None:
            fresh += span_of(store.value)
            continue
        if not isinstance(store.index, e.Position) or store.index.reads_memory:
            return None
        moving = {variable for place in store.index.indices for variable in _digits(place, loops)}
        count = math.prod(each.most_trips for each in loops if each.var not in moving)
        if math.isinf(count):
            return None
        low, high = span_of(term)
        down, up = down + int(count) * min(low, 0), up + int(count) * max(high, 0)
    return (min(fresh) + down, max(fresh) + up) if fresh else None


def _digits(place: e.Expr, loops: tuple[s.For, ...]) -> list[e.Var]:
    """The loop variables in an index, if each choice of them gives it another value."""
    variables = [each for each in place.free if not each.is_parameter]
    reach = 0.0
    for each in sorted(variables, key=lambda variable: abs(slope_of(place, variable))):
        slope = abs(slope_of(place, each))
        if slope <= reach or not any(loop.var is each for loop in loops):
            return []
        reach += slope * (each.bounds[1] - each.bounds[0])
    return variables
