"""Peels the border iterations off a loop, so that a clamped index is plain in its interior.

    for x in vectorized(64):                 y[0] = a[0]
        y[x] = a[max(x - 1, 0)]        ->    for x in vectorized(1, 64):
                                                 y[x] = a[x - 1]

Mirrored and wrapped indices go the same way. A border that is one whole vector at a known place
stays whole, and its lanes are then picked by a shuffle.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var, in_order, postorder
from tedsl.ir.rewrite import (
    folder,
    map_children,
    map_expressions,
    map_statements,
    nodes,
    rebuild,
    rewriter,
    statements,
    substitute,
    substituter,
)
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.ranges import Interior, part_of, slope_of
from tedsl.lower.passes.runs import in_runs
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import dropped, remark
from tedsl.support.limits import MAX_LANES, PEEL_DEPTH, PEELED_LOOP_STATEMENTS, UNROLLED_WINDOW
from tedsl.target import Target

# The interior is the side of each test that holds in the middle of the loops, at this size.
# It is prime, so that every split has a tail.
_TYPICAL_SIZE = 8191
# A remainder by less than this is a block of a layout, and not a border that wraps.
_LEAST_PERIOD = 32
# A loop of up to this many trips inside the innermost one, such as over colours, does not count.
_FEW_TRIPS = 4
# A border that may have this many elements is worth vectors of its own.
_LONG_BORDER = 16


def peel_clamps(program: Program) -> Program:
    def peeled(nest: Nest) -> Stmt:
        hot = _hot_variables(nest.code)
        if all(hot.isdisjoint(each.free) for each in _clamps(nest.code)):
            return nest.code
        return _Peeler(nest.origin, program.target).statement(nest.code, {}, PEEL_DEPTH)

    return program.map_nests(peeled)


def _is_clamp(node: Expr) -> bool:
    if not node.operands or any(each.reads_memory or each.dtype != INDEX for each in node.operands):
        return False
    if isinstance(node, e.Binary) and node.op == "floormod":
        period, (low, high) = index.constant(node.b), index.interval(node.a)
        return period is None or (period >= _LEAST_PERIOD and high - low < 1.25 * period)
    return isinstance(node, e.Compare | e.Checked) or getattr(node, "op", None) in ("min", "max")


def _clamps(body: Stmt) -> list[Expr]:
    positions = (each.index for each in nodes(body) if isinstance(each, e.Load))
    return [each for each in postorder(*positions) if _is_clamp(each)]


def _hot_variables(body: Stmt) -> set[Var]:
    """Those of vector loops and innermost ones. A clamp of any other is computed outside them."""

    def is_long(loop: Stmt) -> bool:
        return isinstance(loop, s.For) and loop.kind != "unrolled" and loop.most_trips > _FEW_TRIPS

    loops = (each for each in statements(body) if isinstance(each, s.For))
    return {
        loop.var
        for loop in loops
        if loop.kind == "vectorized" or not any(map(is_long, statements(loop.body)))
    }


def _in_positions(body: Stmt, function: Callable[[Expr], Expr]) -> Stmt:
    def load(node: Expr) -> Expr:
        return rebuild(node, [*map(function, node.operands)]) if isinstance(node, e.Load) else node

    return map_expressions(body, rewriter(load))


def _sides(node: Expr, typical: Callable[[Expr], int]) -> tuple[list[Expr], Expr]:
    """The tests that hold in the interior, and what a clamp is there."""
    a, b = node.operands
    if isinstance(node, e.Checked) or getattr(node, "op", None) == "floormod":
        start = index.mul(b, 0 if isinstance(node, e.Checked) else typical(a) // max(typical(b), 1))
        tests = [index.compare("ge", a, start), index.compare("lt", a, index.add(start, b))]
        return tests, index.sub(a, start)
    is_less = typical(a) < typical(b)
    if isinstance(node, e.Binary):
        test = index.compare("le" if is_less else "ge", a, b)
        return [test], a if is_less == (node.op == "min") else b
    assert isinstance(node, e.Compare)
    side = "lt" if is_less else "gt" if node.op in ("eq", "ne") else "ge"
    holds = node.op in (side, "ne")
    return [index.compare(side, a, b)], index.TRUE if holds else index.FALSE


class _Peeler:
    def __init__(self, origin: s.Origin | None, target: Target) -> None:
        self._origin, self._has_masks = origin, target.can("masked_memory")

    def statement(self, statement: Stmt, middles: Mapping[Var, int], depth: int) -> Stmt:
        """`middles` has the middle value of each loop around the statement."""
        if isinstance(statement, s.For | s.Let) and _clamps(statement):
            middles = _with_middles(statement, middles)
            if _is_one_vector(statement):
                assert isinstance(statement, s.For)
                return _one_vector(statement, middles)
            if self._has_masks and _is_checked_tail(statement):
                return statement
            interior = Interior(statement)
            inside = _resolved(statement, middles, interior.admit)
            if interior.tests and getattr(statement, "kind", None) != "unrolled":
                length = sum(1 for _ in statements(statement))
                if depth and length <= PEELED_LOOP_STATEMENTS:
                    return self._divided(statement, interior, inside, middles, depth - 1)
                what = (
                    "a clamped index stays in the interior, since peeling would make too much code"
                )
                remark(self._origin, what, "compute the padded tensor as a stage of its own")
        return map_children(statement, lambda inner: self.statement(inner, middles, depth))

    def _divided(
        self,
        whole: s.For | s.Let,
        interior: Interior,
        inside: Stmt,
        middles: Mapping[Var, int],
        depth: int,
    ) -> Stmt:
        inside, border = self.statement(inside, middles, depth), _windows_unrolled(whole.body)
        if isinstance(whole, s.Let) or whole.kind == "parallel":
            border = self.statement(border, middles, depth // 2)
            body = s.branch(builder.all_of(interior.tests.values()), inside, border)
            return map_children(whole, lambda _: body)
        begin, end = interior.ends(whole)

        before, after = interior.longest_borders(whole)

        def edge(start: Expr, stop: Expr, most: float) -> Stmt:
            is_long = whole.kind == "vectorized" and most >= _LONG_BORDER
            part = part_of(whole, start, stop, border) if is_long else None
            if isinstance(part, s.For) and (runs := in_runs(part)):
                return runs
            serial = replace(whole, kind="range") if whole.kind == "vectorized" else whole
            piece = part_of(serial, start, stop, border)
            if start.free and piece is not s.NOTHING and not isinstance(piece, s.For):
                # Its place keeps a name, so that `_one_vector` can tell that from the size.
                piece = replace(serial, start=start, stop=stop, body=border)
            if not isinstance(piece, s.For):
                return self.statement(piece, middles, depth // 2)
            inner = _with_middles(piece, middles)
            return map_children(piece, lambda body: self.statement(body, inner, depth // 2))

        middle = part_of(whole, *interior.span(whole), inside)
        return s.block([edge(whole.start, begin, before), middle, edge(end, whole.stop, after)])


def _typical(value: Expr, middles: Mapping[Var, int]) -> int:
    sizes = {each: _TYPICAL_SIZE * (each.bounds[0] >= 0) for each in value.free}
    values = {each: index.lift(middles.get(each, size)) for each, size in sizes.items()}
    return 0 if value.reads_memory else index.constant(substitute(value, values)) or 0


def _with_middles(root: Stmt, outer: Mapping[Var, int]) -> dict[Var, int]:
    middles = dict(outer)
    for each in statements(root):
        if isinstance(each, s.For):
            middles[each.var] = _typical(index.add(each.start, each.stop, -1), middles) // 2
        elif isinstance(each, s.Let):
            # The middle of a fused loop may be anywhere in its inner part.
            is_inner = isinstance(each.value, e.Binary) and each.value.op == "floormod"
            value = (
                index.floordiv(index.sub(each.value.operands[1], 1), 2) if is_inner else each.value
            )
            middles[each.var] = _typical(value, middles)
    return middles


def _resolved(
    binding: s.For | s.Let, middles: Mapping[Var, int], admit: Callable[[Expr], bool]
) -> Stmt:
    """The body, with each clamp whose tests are admitted replaced by its value in the interior."""
    hot = _hot_variables(binding)

    def combine(node: Expr, operands: list[Expr]) -> Expr:
        node = rebuild(node, operands)
        if hot.isdisjoint(node.free) or not _is_clamp(node):
            return node
        tests, value = _sides(node, lambda part: _typical(part, middles))
        return value if all(each is index.TRUE or admit(each) for each in tests) else node

    return _in_positions(binding.body, folder(combine))


def _windows_unrolled(border: Stmt) -> Stmt:
    """Unrolls the short loops of a window, so that each lane's place in a border is constant."""
    clamped = {variable for each in _clamps(border) for variable in each.free}

    def unrolled(loop: Stmt) -> Stmt:
        is_window = isinstance(loop, s.For) and loop.kind == "range" and loop.var in clamped
        if is_window and isinstance(loop, s.For) and loop.most_trips <= UNROLLED_WINDOW:
            return replace(loop, kind="unrolled")
        return loop

    return map_statements(border, unrolled)


def _is_one_vector(loop: Stmt) -> bool:
    return (
        isinstance(loop, s.For) and loop.kind == "vectorized" and 0 < (loop.trips or 0) <= MAX_LANES
    )


def _is_checked_tail(loop: Stmt) -> bool:
    """Whether it is the partial last vector of a row, whose checks can be made at its two ends."""
    is_short = (
        isinstance(loop, s.For) and loop.kind == "vectorized" and loop.most_trips <= MAX_LANES
    )
    return is_short and all(isinstance(each, e.Checked) for each in _clamps(loop))


def _one_vector(whole: s.For, middles: Mapping[Var, int]) -> Stmt:
    """Versions of a vector whose place is not constant: away from an end, or exactly at one."""
    inner = {each.var for each in statements(whole) if isinstance(each, s.For | s.Let)}
    clamps = [each for each in _clamps(whole) if whole.var in each.free]
    sizes = [
        x for each in clamps for x in in_order(each.free) if x.is_parameter and x.bounds[0] >= 0
    ]
    if not sizes:
        return whole
    tests: list[Expr] = []
    version = whole
    # Where the vector ends with the row, the size is its last position plus one.
    positions = (x for each in clamps for x in each.operands if slope_of(x, whole.var) == 1)
    parts = {**index.terms(next(positions, index.ZERO)), (): 0, (sizes[0],): 0}
    length = substitute(index.from_terms(parts), {whole.var: whole.stop})
    if length.free and length.free.isdisjoint({*inner, sizes[0]}):
        body = _in_positions(whole.body, substituter({sizes[0]: length}))
        tests, version = [index.compare("eq", sizes[0], length)], replace(whole, body=body)
    # The tightest bound that any lane puts on each index.
    bounds: dict[tuple[str, Expr], int] = {}

    def admit(test: Expr) -> bool:
        """Takes a test of the vector's place, unless some lane is sure to fail it."""
        if test.free <= inner or not test.free & inner <= {whole.var}:
            return False
        lanes = (index.add(whole.start, at) for at in range(whole.trips or 0))
        results = [substitute(test, {whole.var: each}) for each in lanes]
        if any(each is index.FALSE for each in results):
            return False
        for each in results:
            if isinstance(each, e.Compare):
                bound, tightest = index.constant(each.b) or 0, min if each.op == "lt" else max
                bounds[each.op, each.a] = tightest(bound, bounds.get((each.op, each.a), bound))
        return True

    fast = replace(version, body=_resolved(version, middles, admit))
    tests += [index.compare(op, value, bound) for (op, value), bound in bounds.items()]
    if not tests:
        return whole
    dropped(
        whole.origin,
        "a row may be so short that one vector meets both of its ends",
        "give the row a constant length",
    )
    return s.branch(builder.all_of(tests), fast, replace(whole, kind="range"))
