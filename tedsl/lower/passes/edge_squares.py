"""Transposes a tile of varying shape through two whole ones on the stack.

Shuffles need a fixed shape, so the edge of a transposition with free sizes would otherwise go an
element at a time. Its rows are copied in under a mask, and its columns are read out likewise.
"""

from collections.abc import Callable
from dataclasses import replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import compact
from tedsl.ir.expr import Checked, Expr, IfThenElse, Load
from tedsl.ir.rewrite import folder, loop, map_statements, nodes, rebuild, substitute_in
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.ranges import slope_of
from tedsl.lower.passes.zipping import SMALL_STRIDE
from tedsl.lower.program import Program
from tedsl.lower.remarks import honoured
from tedsl.target import Target

# A tile with less than one in so many of its elements is quicker to copy one by one.
_SPARSE = 5


def square_edges(program: Program) -> Program:
    squared = lambda statement: _squared(statement, program.target)
    return program.map_bodies(lambda body: map_statements(body, squared))


def _squared(columns: Stmt, target: Target) -> Stmt:
    if not isinstance(columns, s.For) or not isinstance(lanes := columns.body, s.For):
        return columns
    is_fixed = columns.trips is not None and lanes.trips is not None
    if (columns.kind, lanes.kind) != ("unrolled", "vectorized") or is_fixed:
        return columns
    if (load := _turned_load(columns, lanes)) is None:
        return columns
    sides = lanes.most_trips, columns.most_trips
    has_masks = target.can("masked_memory" if load.dtype.bits >= 32 else "masked_bytes")
    if not has_masks or not all(SMALL_STRIDE < x <= target.lanes(load.dtype.bits) for x in sides):
        return columns
    height, width = (x.trips or 1 << int(x.most_trips - 1).bit_length() for x in (lanes, columns))
    honoured(columns.origin)
    honoured(lanes.origin)
    size = index.mul(*(index.sub(each.stop, each.start) for each in (columns, lanes)))
    is_full = index.compare("ge", size, height * width // _SPARSE)
    by_elements = replace(columns, kind="range")
    if lanes.trips is None:
        by_elements = replace(by_elements, body=replace(lanes, kind="range"))
    has_any = index.compare("lt", columns.start, columns.stop)
    squared = _through_squares(columns, lanes, load, height, width)
    return s.branch(has_any, s.branch(is_full, squared, by_elements))


def _turned_load(columns: s.For, lanes: s.For) -> Load | None:
    """The one load whose rows the lanes run across, if all else is contiguous and always done."""
    store, i, j = lanes.body, lanes.var, columns.var
    if not isinstance(store, s.Store) or j in lanes.start.free | lanes.stop.free:
        return None
    if any(isinstance(each, IfThenElse | Checked) for each in nodes(store)):
        return None
    loads = [each for each in nodes(store) if isinstance(each, Load)]
    turned = [each for each in loads if i in each.free and slope_of(each.index, i) != 1]
    if len(turned) != 1 or any(each.buffer is store.buffer for each in loads):
        return None
    is_square = slope_of(store.index, i) == slope_of(turned[0].index, j) == 1
    return turned[0] if is_square and not turned[0].index.reads_memory else None


def _through_squares(columns: s.For, lanes: s.For, load: Load, height: int, width: int) -> Stmt:
    store = lanes.body
    assert isinstance(store, s.Store)
    rows = compact(f"{load.buffer.name}.rows", load.dtype, [height, width], store.buffer)
    turned = compact(f"{load.buffer.name}.turned", load.dtype, [width, height], store.buffer)
    in_rows = lambda i, j: index.add(index.mul(i, width), j)
    in_turned = lambda i, j: index.add(index.mul(j, height), i)

    def placed(statement: Stmt, i: Expr, j: Expr) -> Stmt:
        at = {lanes.var: index.add(lanes.start, i), columns.var: index.add(columns.start, j)}
        return substitute_in(statement, at)

    def over(side: s.For, kind: s.LoopKind, body: Callable[[Expr], Stmt]) -> Stmt:
        count = index.sub(side.stop, side.start)
        return loop(side.var.name, index.ZERO, count, kind, body, (0, side.most_trips - 1))

    def copy_in(i: Expr, j: Expr) -> Stmt:
        return placed(s.Store(rows, in_rows(i, j), load), i, j)

    def turn(j: Expr) -> Stmt:
        element = lambda i: s.Store(turned, in_turned(i, j), Load(rows, in_rows(i, j), None))
        return loop(lanes.var.name, index.ZERO, index.lift(height), "vectorized", element)

    def copy_out(i: Expr, j: Expr) -> Stmt:
        value = folder(rebuild, results={load: Load(turned, in_turned(i, j), None)})(store.value)
        return placed(replace(store, value=value), i, j)

    steps = [
        over(lanes, "unrolled", lambda i: over(columns, "vectorized", lambda j: copy_in(i, j))),
        loop(columns.var.name, index.ZERO, index.lift(width), "unrolled", turn),
        over(columns, "unrolled", lambda j: over(lanes, "vectorized", lambda i: copy_out(i, j))),
    ]
    return s.Allocate(rows, s.Allocate(turned, s.block(steps)))
