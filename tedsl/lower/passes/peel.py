"""Peels border iterations off a loop so that its interior needs no padding test."""

import functools
from collections.abc import Mapping

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import MAX_LANES
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import (
    folder,
    map_children,
    map_expressions,
    nodes,
    rebuild,
    statements,
    substitute,
)
from tedsl.ir.stmt import Stmt
from tedsl.limits import PEEL_DEPTH, PEELED_LOOP_STATEMENTS, PEELED_NEST_STATEMENTS
from tedsl.lower.program import Nest, Program
from tedsl.lower.ranges import part_of, slope_of, turning_point
from tedsl.lower.remarks import remark


def peel_padding(program: Program) -> Program:
    def peeled(nest: Nest) -> Stmt:
        if not _tests(nest.code):
            return nest.code
        if _length(nest.code) <= PEELED_NEST_STATEMENTS:
            return _peeled(nest.code, PEEL_DEPTH, nest.origin)
        report_unpeeled(nest.origin, f"the nest has over {PEELED_NEST_STATEMENTS} statements")
        return nest.code

    return program.map_nests(peeled)


def report_unpeeled(origin: s.Origin | None, why: str) -> None:
    what = f"border tests stay in the interior, since {why}"
    remark(origin, what, "compute the padded tensor as a stage of its own")


def _length(body: Stmt) -> int:
    return sum(1 for _ in statements(body))


def _tests(body: Stmt) -> list[e.Compare]:
    choices = (node for node in nodes(body) if isinstance(node, e.IfThenElse))
    parts = dict.fromkeys(part for each in choices for part in builder.conjuncts(each.condition))
    return [
        part
        for part in parts
        if isinstance(part, e.Compare)
        and part.op in ("lt", "ge")
        and part.a.dtype == "index"
        and not part.reads_memory
    ]


def _is_written_out(statement: Stmt) -> bool:
    """Whether this loop's tests will become constants or a mask anyway."""
    if not isinstance(statement, s.For):
        return False
    short = statement.var.bounds[1] - statement.var.bounds[0] < MAX_LANES // 4
    return statement.kind == "unrolled" or (statement.kind == "vectorized" and short)


def _peeled(statement: Stmt, allowance: int, origin: s.Origin | None) -> Stmt:
    if isinstance(statement, s.For | s.Let) and not _is_written_out(statement):
        interior = _interior(statement)
        if interior and _length(statement) > PEELED_LOOP_STATEMENTS:
            report_unpeeled(origin, f"a loop has over {PEELED_LOOP_STATEMENTS} statements")
        elif interior and not allowance:
            report_unpeeled(origin, "peeling has made too many versions of the loops")
        elif interior:
            inner_loops = (each for each in statements(statement.body) if isinstance(each, s.For))
            if (
                isinstance(statement, s.For)
                and statement.kind != "parallel"
                and all(map(_is_written_out, inner_loops))
            ):
                return _split(statement, interior, allowance - 1, origin)
            return _versioned(statement, interior, allowance - 1, origin)
    return map_children(statement, lambda inner: _peeled(inner, allowance, origin))


def _interior(binding: s.For | s.Let) -> dict[Expr, e.Compare]:
    """For each test that this variable does most to decide: when it holds throughout the body."""
    var = binding.var
    inner = {each.var for each in statements(binding.body) if isinstance(each, s.For | s.Let)}
    found: dict[Expr, e.Compare] = {}
    low, high = var.bounds
    for test in _tests(binding.body):
        slopes = {each: slope_of(test.a, each) for each in test.free & {var, *inner}}
        if var not in slopes or 0 in slopes.values():
            continue
        reach = {
            each: abs(slope) * (each.bounds[1] - each.bounds[0]) for each, slope in slopes.items()
        }
        worst = {
            each: each.bounds[(slope > 0) == (test.op == "lt")]
            for each, slope in slopes.items()
            if each is not var
        }
        if any(reach[each] > reach[var] or abs(end) == float("inf") for each, end in worst.items()):
            continue
        always = substitute(test, {each: index.lift(int(end)) for each, end in worst.items()})
        if isinstance(always, e.Compare) and (turn := turning_point(always, var)):
            is_lower, bound = turn
            least, most = index.interval(bound)
            narrowed = (max(low, least), high) if is_lower else (low, min(high, most - 1))
            if narrowed[0] <= narrowed[1]:
                (low, high), found[test] = narrowed, always
    return found


def _assuming(body: Stmt, tests: Mapping[Expr, object], truth: Expr = index.TRUE) -> Stmt:
    return map_expressions(body, folder(rebuild, results=dict.fromkeys(tests, truth)))


def _versioned(
    binding: s.For | s.Let, interior: dict[Expr, e.Compare], allowance: int, origin: s.Origin | None
) -> Stmt:
    border = binding.body
    if len(interior) == 1 and all(test is always for test, always in interior.items()):
        border = _peeled(_assuming(border, interior, index.FALSE), allowance // 2, origin)
    inside = _peeled(_assuming(binding.body, interior), allowance, origin)
    body = s.branch(builder.all_of(interior.values()), inside, border)
    return map_children(binding, lambda _: body)


def _split(
    whole: s.For, interior: dict[Expr, e.Compare], allowance: int, origin: s.Origin | None
) -> Stmt:
    bounds = [turn for test in interior.values() if (turn := turning_point(test, whole.var))]
    begin = functools.reduce(
        index.maximum, [each for is_lower, each in bounds if is_lower], whole.start
    )
    begin = index.minimum(begin, whole.stop)
    end = functools.reduce(
        index.minimum, [each for is_lower, each in bounds if not is_lower], whole.stop
    )
    end = index.maximum(end, begin)

    def part(start: Expr, stop: Expr, body: Stmt) -> Stmt:
        piece = part_of(whole, start, stop, body)
        # Between constant bounds the tests just used have folded, so any that remain are new.
        is_fixed = index.constant(start) is not None and index.constant(stop) is not None
        return _peeled(piece, allowance // 2, origin) if is_fixed else piece

    return s.block(
        [
            part(whole.start, begin, whole.body),
            part(begin, end, _assuming(whole.body, interior)),
            part(end, whole.stop, whole.body),
        ]
    )
