"""Turns vectorised loops into statements on vectors, strip-mining those that are long."""

from dataclasses import replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Expr, External, Load
from tedsl.ir.rewrite import loop, map_statements, nodes, statements, substitute_in
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.passes.lanes import Lanes, NotVectorizableError
from tedsl.lower.program import Program
from tedsl.lower.stages import MAX_LANES
from tedsl.target import Target


def vectorize(program: Program) -> Program:
    def rule(statement: Stmt) -> Stmt:
        if isinstance(statement, s.For) and statement.kind == "vectorized":
            try:
                return _vectorized(statement, program.target)
            except NotVectorizableError:
                return replace(statement, kind="range")
        return statement

    return program.map_bodies(lambda body: map_statements(body, rule))


def _vectorized(whole: s.For, target: Target) -> Stmt:
    var, start, stop, trips = whole.var, whole.start, whole.stop, whole.trips
    accessed = [each.buffer for each in statements(whole.body) if isinstance(each, s.Store)]
    for node in nodes(whole.body):
        if node.dtype.lanes > 1 or (isinstance(node, External) and node.name != "llvm.prefetch"):
            raise NotVectorizableError
        if isinstance(node, Load) and var in node.free:
            accessed.append(node.buffer)
    widths = [buffer.dtype.bits for buffer in accessed] or [32]
    native = target.lanes(max(widths))

    def vector(first: Expr, lanes: int, masked: bool = False) -> Stmt:
        if lanes <= 1:
            return substitute_in(whole.body, {var: first}) if lanes else NOTHING
        lane = index.counter(var.name, 0, lanes)
        position = index.add(first, lane)
        active = index.compare("lt", position, stop) if masked else index.TRUE
        return Lanes(lane, lanes, active).statement(
            substitute_in(whole.body, {var: position}), active
        )

    if trips is not None and (trips <= native or (trips <= MAX_LANES and trips & (trips - 1) == 0)):
        return vector(start, trips)
    count = index.maximum(index.sub(stop, start), 0)
    strips = index.floordiv(count, native)
    rest = index.add(start, index.mul(strips, native))

    def strip(at: Expr) -> Stmt:
        return vector(index.add(start, index.mul(at, native)), native)

    if trips is not None and trips <= MAX_LANES // 2:
        main = s.block(strip(index.lift(at)) for at in range(trips // native))
    else:
        main = loop(var.name, index.ZERO, strips, "range", strip)
    if trips is not None:
        return s.block([main, vector(rest, trips % native)])
    if target.can("masked_memory") and min(widths) >= 32:
        try:
            return s.block(
                [main, s.branch(index.compare("lt", rest, stop), vector(rest, native, masked=True))]
            )
        except NotVectorizableError:
            pass
    return s.block([main, s.For(var, rest, stop, "range", whole.body)])
