"""Peels border iterations off a loop, so that its interior needs no padding test.

for x in range(8):                  y[0] = 0
    y[x] = a[x - 1] if x else 0  ->  for x in range(1, 8):
                                        y[x] = a[x - 1]
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import (
    buffers_read,
    buffers_written,
    folder,
    map_children,
    map_expressions,
    map_statements,
    own_expressions,
    rebuild,
    statements,
)
from tedsl.ir.stmt import Stmt
from tedsl.lower.generation.whole_tiles import register_loops
from tedsl.lower.passes.ranges import Interior, part_of, turning_point
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import remark
from tedsl.support.limits import (
    MAX_LANES,
    PEEL_DEPTH,
    PEELED_LOOP_STATEMENTS,
    PEELED_NEST_STATEMENTS,
)
from tedsl.target import Target

_LONG_ROW, _LARGE_PLANE = 256, 1024


class _Subject(NamedTuple):
    """Where remarks on a nest point, and the buffers of its register tiles."""

    origin: s.Origin | None
    tiles: Collection[Buffer]
    target: Target


def peel_padding(program: Program) -> Program:
    def peeled(nest: Nest) -> Stmt:
        # The only tests in a register tile are those of its edge, which has code of its own.
        models = nest.model.family() if nest.model else ()
        tiles = (program.storage[each.stage.key] for each in models if register_loops(each))
        subject = _Subject(nest.origin, {x for each in tiles for x in each.buffers}, program.target)
        if not _tests(nest.code, subject):
            return nest.code
        if _length(nest.code) <= PEELED_NEST_STATEMENTS:
            return _peeled(nest.code, PEEL_DEPTH, subject)
        report_unpeeled(nest.origin, f"the nest has over {PEELED_NEST_STATEMENTS} statements")
        return nest.code

    return program.map_nests(peeled)


def report_unpeeled(origin: s.Origin | None, why: str) -> None:
    what = f"border tests stay in the interior, since {why}"
    remark(origin, what, "compute the padded tensor as a stage of its own")


def _length(body: Stmt) -> int:
    return sum(1 for _ in statements(body))


def _tests(body: Stmt, subject: _Subject) -> list[e.Compare]:
    is_tile = lambda x: isinstance(x, s.Store) and (x.buffer.serves or x.buffer) in subject.tiles
    roots = (x for each in statements(body) if not is_tile(each) for x in own_expressions(each))
    choices = (node for node in e.postorder(*roots) if isinstance(node, e.IfThenElse))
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


def _peeled(statement: Stmt, allowance: int, subject: _Subject) -> Stmt:
    if isinstance(statement, s.For | s.Let) and not _is_written_out(statement):
        interior = _interior(statement, subject)
        if interior.tests and _length(statement) > PEELED_LOOP_STATEMENTS:
            report_unpeeled(subject.origin, f"a loop has over {PEELED_LOOP_STATEMENTS} statements")
        elif interior.tests and not allowance:
            report_unpeeled(subject.origin, "peeling has made too many versions of the loops")
        elif interior.tests:
            inner_loops = (each for each in statements(statement.body) if isinstance(each, s.For))
            if (
                isinstance(statement, s.For)
                and statement.kind != "parallel"
                and all(map(_is_written_out, inner_loops))
            ):
                return _split(statement, interior, allowance - 1, subject)
            return _versioned(statement, interior, allowance - 1, subject)
    return map_children(statement, lambda inner: _peeled(inner, allowance, subject))


def _interior(binding: s.For | s.Let, subject: _Subject) -> Interior:
    interior, tests = Interior(binding), _tests(binding.body, subject)
    if not tests:
        return interior
    inner = [each for each in statements(binding.body) if isinstance(each, s.For | s.Let)]
    around = (each for each in inner if any(map(_is_long_row, statements(each.body))))
    # A test for each long row costs nothing, and leaves less to the border than one further out.
    later = {each.var for each in around}
    later |= {x.var for x in inner if _is_long_row(x) and getattr(x, "kind", "") == "vectorized"}
    for test in tests:
        if test.free.isdisjoint(later):
            interior.admit(test)
    return interior


def _is_long_row(statement: Stmt) -> bool:
    """Whether it is a long vector loop, or a large plane of shorter ones."""
    if not isinstance(statement, s.For):
        return False
    span = lambda loop: loop.var.bounds[1] - loop.var.bounds[0]
    if isinstance(inner := statement.body, s.For) and inner.kind == "vectorized":
        return statement.kind == "range" and span(statement) * span(inner) >= _LARGE_PLANE
    return statement.kind == "vectorized" and span(statement) >= _LONG_ROW


def _assuming(body: Stmt, tests: Iterable[Expr], truth: Expr = index.TRUE) -> Stmt:
    body = map_expressions(body, folder(rebuild, results=dict.fromkeys(tests, truth)))
    return map_statements(body, lambda each: s.NOTHING if _changes_nothing(each) else each)


def _changes_nothing(statement: Stmt) -> bool:
    """As where a state that is updated in place keeps its value."""
    if not isinstance(statement, s.Store) or statement.index.reads_memory:
        return False
    return statement.value is e.Load(statement.buffer, statement.index, None)


def _versioned(
    binding: s.For | s.Let, interior: Interior, allowance: int, subject: _Subject
) -> Stmt:
    border = binding.body
    if len(interior.tests) == 1 and all(test is always for test, always in interior.tests.items()):
        border = _peeled(_assuming(border, interior.tests, index.FALSE), allowance // 2, subject)
    inside = _peeled(_assuming(binding.body, interior.tests), allowance, subject)
    body = s.branch(builder.all_of(interior.tests.values()), inside, border)
    return map_children(binding, lambda _: body)


def _aligning(whole: s.For, subject: _Subject) -> int | None:
    """The lanes, if a long vector loop is a recurrence's: its loads then align with its stores."""
    if whole.kind != "vectorized" or whole.var.bounds[1] - whole.var.bounds[0] < MAX_LANES:
        return None
    own = {*buffers_written(whole)} & {*buffers_read(whole)}
    return max((subject.target.lanes(each.dtype.bits) for each in own), default=None)


def _split(whole: s.For, interior: Interior, allowance: int, subject: _Subject) -> Stmt:
    begin, end = interior.ends(whole)
    if (lanes := _aligning(whole, subject)) and None not in map(
        index.constant, (whole.start, begin)
    ):
        vectors = index.ceildiv(index.sub(begin, whole.start), lanes)
        begin = index.minimum(index.add(whole.start, index.mul(vectors, lanes)), end)

    def part(start: Expr, stop: Expr, body: Stmt) -> Stmt:
        piece = part_of(whole, start, stop, body)
        # Between constant bounds the tests just used have folded, so any that remain are new.
        is_fixed = index.constant(start) is not None and index.constant(stop) is not None
        return _peeled(piece, allowance // 2, subject) if is_fixed else piece

    def border(start: Expr, stop: Expr, is_first: bool) -> Stmt:
        (test, always), *others = interior.tests.items()
        turn = None if others or test is not always else turning_point(always, whole.var)
        is_long = _is_long_row(whole) and None in map(index.constant, (start, stop))
        if not is_long or turn is None or turn[0] != is_first:
            return part(start, stop, whole.body)
        # A moving border may be as long as the interior, as beside a diagonal.
        body = _assuming(whole.body, interior.tests, index.FALSE)
        edge = index.sub(turn[1], int(is_first))
        gaps = {index.sub(whole.var, edge), index.sub(edge, whole.var)}
        roots = (x for each in statements(body) for x in own_expressions(each))
        equal = (x for x in e.postorder(*roots) if isinstance(x, e.Compare) and x.op == "eq")
        on_edge = [x for x in equal if x.a.dtype == "index" and index.sub(x.a, x.b) in gaps]
        if not on_edge:
            return part(start, stop, body)
        cut = index.maximum(start, index.minimum(stop, index.add(edge, int(not is_first))))
        bodies = _assuming(body, on_edge, index.FALSE), body
        first, second = bodies if is_first else bodies[::-1]
        return s.block([part(start, cut, first), part(cut, stop, second)])

    inside = part(begin, end, _assuming(whole.body, interior.tests))
    return s.block([border(whole.start, begin, True), inside, border(end, whole.stop, False)])
