"""Runs rows of a free length as one long row, where they lie end to end in every buffer.

    for i in range(n):                      for i in range(1):
        for j in vectorized(m):       ->        for j in vectorized(n*m):
            y[i*m + j] = x[i*m + j]                 y[j] = x[j]

Short rows then fill their vectors. Whether they lie so is tested in the loops' bounds, so strided
arguments run the same code.
"""

from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Expr, Load, Var
from tedsl.ir.rewrite import folder, loop, map_statements, nodes, rebuild, substitute_in
from tedsl.ir.stmt import Stmt
from tedsl.lower.program import Program


def join_rows(program: Program) -> Program:
    return program.map_bodies(lambda body: map_statements(body, _joined))


def _joined(rows: Stmt) -> Stmt:
    if not isinstance(rows, s.For) or not isinstance(row := rows.body, s.For):
        return rows
    is_box = row.trips is None and rows.var not in row.start.free | row.stop.free
    if (rows.kind, row.kind) != ("range", "vectorized") or not is_box:
        return rows
    if not isinstance(row.body, s.Store) or not (pitch := _pitch(row.body, rows.var, row.var)):
        return rows
    height, width = (index.sub(each.stop, each.start) for each in (rows, row))
    is_dense = index.compare("eq", width, pitch[0])
    if is_dense is index.FALSE:
        return rows
    trips = builder.select(is_dense, index.minimum(height, 1), height)
    stop = index.add(row.start, builder.select(is_dense, index.mul(height, pitch[0]), width))

    def body(i: Expr) -> Stmt:
        element = lambda j: substitute_in(row.body, {rows.var: i, row.var: j})
        return loop(row.var.name, row.start, stop, row.kind, element)

    return loop(rows.var.name, rows.start, index.add(rows.start, trips), rows.kind, body)


def _pitch(store: s.Store, i: Var, j: Var) -> list[Expr]:
    """The one distance between rows, if the loops do nothing but step through such rows."""
    loads = [each for each in nodes(store) if isinstance(each, Load)]
    blank = folder(rebuild, results={each: builder.const(1, each.dtype) for each in loads})
    is_carried = any(x.buffer is store.buffer and x.index is not store.index for x in loads)
    if is_carried or j not in store.index.free or not blank(store.value).free.isdisjoint((i, j)):
        return []
    pitches = set()
    for place in (store.index, *(x.index for x in loads if not x.free.isdisjoint((i, j)))):
        down, across = index.linear_in(place, i), index.linear_in(place, j)
        if down is None or across is None or across[0] is not index.ONE:
            return []
        pitches.add(down[0])
    return [each for each in pitches if each.free] if len(pitches) == 1 else []
