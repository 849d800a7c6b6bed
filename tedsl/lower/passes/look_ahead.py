"""Prefetches the rows that a table of positions will name a few iterations later.

    for k in range(n):                          for k in range(n):
        y[0:64] += table[rows[k], 0:64]    ->       y[0:64] += table[rows[k], 0:64]
                                                    prefetch(table[rows[min(k + 16, last)], 0:64])

No processor can foresee such addresses. A prefetch cannot fault, so its position needs no check.
"""

from collections.abc import Iterator
from dataclasses import replace

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Var, postorder
from tedsl.ir.rewrite import map_statements, nodes, rewriter
from tedsl.ir.stmt import Stmt
from tedsl.lower.generation.prefetch import prefetch_line
from tedsl.lower.passes.ranges import slope_of
from tedsl.lower.program import Program
from tedsl.target.cpus import CACHE_LINE

# About as many rows as are summed while one comes from memory.
_DISTANCE = 16


def prefetch_gathered_rows(program: Program) -> Program:
    cache = program.target.cache_bytes(2)

    def ahead(loop: Stmt) -> Stmt:
        if not isinstance(loop, s.For) or loop.kind != "range" or loop.most_trips <= _DISTANCE:
            return loop
        parts = loop.body.statements if isinstance(loop.body, s.Block) else (loop.body,)
        if not all(isinstance(each, s.Store) for each in parts):
            return loop
        found = list(nodes(loop.body))
        if any(isinstance(each, e.IfThenElse) for each in found):
            return loop
        rows = (x for x in found if isinstance(x, e.Load) and x.index.reads_memory)
        large = (x for x in rows if x.mask is None and index.interval(x.buffer.bytes)[1] > cache)
        hints = [hint for each in large for hint in _prefetches(each, loop.var)]
        # They come last, when the checks have shown that there are positions to look at.
        return replace(loop, body=s.block([*parts, *hints])) if hints else loop

    return program.map_bodies(lambda body: map_statements(body, ahead))


def _prefetches(load: e.Load, counter: Var) -> Iterator[Stmt]:
    row, size = load.index, load.buffer.dtype.bytes
    if not isinstance(row, e.Ramp) or row.stride is not index.ONE or row.lanes * size < CACHE_LINE:
        return
    base = rewriter(lambda x: x.index if isinstance(x, e.Checked) and counter in x.free else x)(
        row.base
    )
    lookups = [x for x in postorder(base) if isinstance(x, e.Load) and counter in x.free]
    if len(lookups) != 1 or slope_of(lookups[0].index, counter) != 1:
        return
    (lookup,) = lookups
    last = index.sub(lookup.buffer.elements, 1)
    if lookup.buffer.has_gaps:
        return
    later = index.maximum(index.minimum(index.add(lookup.index, _DISTANCE), last), 0)
    moved = e.Load(lookup.buffer, later, None)
    start = rewriter(lambda x: moved if x is lookup else x)(base)
    for offset in range(0, row.lanes, CACHE_LINE // size):
        yield prefetch_line(load.buffer, index.add(start, offset), level=1)
