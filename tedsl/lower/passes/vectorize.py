"""Turns vectorised loops into statements on vectors.

A short loop becomes one statement, masked if its length varies. A long one is strip-mined to the
target's width. Where the target has no masks, what is left over runs as a scalar loop.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import (
    Binary,
    Checked,
    Choice,
    Compare,
    Const,
    Expr,
    External,
    Interval,
    Load,
    Poly,
    Var,
)
from tedsl.ir.rewrite import (
    buffers_read,
    buffers_written,
    loop,
    map_children,
    nodes,
    statements,
    substitute_in,
)
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.passes.lanes import TAIL, TOO_MANY_LANES, Allowance, Lanes, NotVectorizableError
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import dropped, honoured, note_stride, remark, report_scattered
from tedsl.support.limits import MAX_LANES, WRITTEN_OUT_VECTORS
from tedsl.target import Target

# Whether a loop is to be widened now, given the variables that unrolling will decide.
Readiness = Callable[[s.For, frozenset[Var]], bool]


def vectorize_regular(program: Program) -> Program:
    """Before unrolling, takes the loops whose copies would all be widened in the same way."""
    return _vectorized(program, _is_regular)


def vectorize(program: Program) -> Program:
    return _vectorized(program, lambda *_: True)


def _vectorized(program: Program, is_ready: Readiness) -> Program:
    return program.map_nests(lambda nest: _in_nest(nest, program.target, is_ready))


def _in_nest(nest: Nest, target: Target, is_ready: Readiness) -> Stmt:
    in_place, allowance = nest.in_place, Allowance()

    def visit(statement: Stmt, private: frozenset[Buffer], copied: frozenset[Var]) -> Stmt:
        if isinstance(statement, s.Allocate):
            private |= {statement.buffer}
        elif isinstance(statement, s.For) and statement.kind == "parallel":
            private = frozenset()
        elif isinstance(statement, s.Store):
            return statement
        elif (isinstance(statement, s.For) and statement.kind == "unrolled") or (
            isinstance(statement, s.Let) and not copied.isdisjoint(statement.value.free)
        ):
            copied |= {statement.var}
        is_partial = _repeats_a_partial_vector(statement)
        statement = map_children(statement, lambda inner: visit(inner, private, copied))
        if not isinstance(statement, s.For):
            return statement
        if is_partial:
            return _under_one_mask(statement)
        if statement.kind == "vectorized" and is_ready(statement, copied):
            try:
                return _VectorLoop(statement, target, private, allowance, in_place).code()
            except NotVectorizableError as error:
                dropped(statement.origin, *error.args)
                return replace(statement, kind="range")
        return statement

    return visit(nest.code, frozenset(), frozenset())


def _repeats_a_partial_vector(copies: Stmt) -> bool:
    if not isinstance(copies, s.For) or copies.kind != "unrolled":
        return False
    inner = copies.body
    if isinstance(inner, s.For) and inner.kind == "vectorized":
        return inner.trips is None and inner.most_trips <= MAX_LANES
    return _repeats_a_partial_vector(inner)


def _under_one_mask(copies: s.For) -> Stmt:
    """Counts a partial vector's lanes once for all the copies, which can then share values.

    If it cannot be masked, each copy would be a loop, and they are not worth their code.
    """
    match copies.body:
        case s.If(test, s.Let(left, count, body), otherwise) if otherwise is NOTHING:
            if not any(copies.var in each.free or each.reads_memory for each in (test, count)):
                return s.If(test, s.Let(left, count, replace(copies, body=body)), NOTHING)
    is_looped = any(isinstance(x, s.For) and x.kind == "range" for x in statements(copies))
    tests = (x.condition for x in nodes(copies.body) if isinstance(x, Choice))
    if not is_looped or any(copies.var in each.free for each in tests):
        return copies
    dropped(copies.origin, "a partial vector in it runs as a loop", TAIL[1])
    return replace(copies, kind="range")


def _is_regular(whole: s.For, copied: frozenset[Var]) -> bool:
    """Whether a loop has no tests or divisions of its variable, which unrolling might decide."""
    stores = (s.Store, s.Block, s.Together)
    is_alike = whole.trips is not None or copied.isdisjoint(whole.start.free | whole.stop.free)
    if not is_alike or not all(isinstance(x, stores) for x in statements(whole.body)):
        return False
    for node in nodes(whole.body):
        if whole.var in node.free and any(each.dtype == INDEX for each in node.operands):
            if isinstance(node, Poly):
                linear = index.linear_in(node, whole.var)
                if linear is None or index.constant(linear[0]) is None:
                    return False
            elif not isinstance(node, Load):
                return False
    return True


class _VectorLoop:
    """`private` are the buffers that no other thread can be using. `in_place` may lie on inputs."""

    def __init__(
        self,
        whole: s.For,
        target: Target,
        private: frozenset[Buffer],
        allowance: Allowance,
        in_place: Collection[Buffer],
    ) -> None:
        inner = (each for each in statements(whole.body) if isinstance(each, s.For))
        self._private = frozenset() if any(each.kind == "parallel" for each in inner) else private
        self._whole, self._allowance, self._target = whole, allowance, target
        self._why_unmasked: tuple[str, ...] = TAIL
        stores = (each for each in statements(whole.body) if isinstance(each, s.Store))
        widths = [_bits_in_a_lane(each.buffer, each.index, whole.var) for each in stores]
        for node in nodes(whole.body):
            is_opaque = isinstance(node, External) and node.name != "llvm.prefetch"
            is_costly = isinstance(node, Checked) and whole.var in node.free
            if node.dtype.lanes > 1 or is_opaque:
                raise NotVectorizableError(
                    "there is a vector loop or an intrinsic inside it", "vectorize only one loop"
                )
            if is_costly and allowance.lanes < 0:
                raise NotVectorizableError(*TOO_MANY_LANES)
            if isinstance(node, Load) and whole.var in node.free:
                widths.append(_bits_in_a_lane(node.buffer, node.index, whole.var))
        widths = widths or [32]
        self._native = min(target.lanes(max(widths)), MAX_LANES)
        self._has_masks = target.can("masked_memory" if min(widths) >= 32 else "masked_bytes")
        # Narrow elements leave a long tail. If running an iteration twice changes nothing, the
        # last vector is pulled back to end with the loop instead.
        written = set(buffers_written(whole.body))
        is_repeatable = written.isdisjoint({*buffers_read(whole.body), *in_place})
        self._may_overlap = is_repeatable and max(widths) <= 16

    def code(self) -> Stmt:
        whole, native = self._whole, self._native
        start, trips, most = whole.start, whole.trips, whole.most_trips
        if trips is not None:
            pixels = trips // 3 if trips % 3 == 0 and self._has_thirds() else trips
            is_even = pixels <= MAX_LANES and pixels & (pixels - 1) == 0
            if trips <= native or (is_even and not self._joins_masks()):
                return self._vector(start, trips)
            last = native if self._may_overlap and trips % native else trips % native
            rest = self._vector(index.sub(whole.stop, last), last)
            if trips > max(MAX_LANES // 2, WRITTEN_OUT_VECTORS * native):
                return s.block([self._strips(start, index.lift(trips // native)), rest])
            firsts = (index.add(start, at * native) for at in range(trips // native))
            return s.block([*(self._vector(first, native) for first in firsts), rest])
        count = index.sub(whole.stop, start)
        if most <= MAX_LANES:
            low, high = whole.var.bounds
            lanes = int(min(1 << max(int(most) - 1, 0).bit_length(), high - low + 1))
            if masked := self._masked(start, count, lanes):
                return masked
        if most <= native:
            raise NotVectorizableError(*self._why_unmasked)
        name = whole.var.name
        return _named(
            f"{name}.count",
            index.maximum(count, 0),
            lambda count: _named(f"{name}.start", start, lambda at: self._strip_mined(at, count)),
        )

    def _joins_masks(self) -> bool:
        """Whether it combines tests of floats. In a long vector, LLVM packs and unpacks those."""
        joins = (x for x in nodes(self._whole.body) if isinstance(x, Binary) and x.dtype == "bool")
        tests = (x for each in joins for x in each.operands if isinstance(x, Compare))
        return any(each.a.dtype.is_float and self._whole.var in each.free for each in tests)

    def _has_thirds(self) -> bool:
        """Whether the loop runs over three channels, all of which one vector should then have."""
        divisions = (
            x for x in nodes(self._whole.body) if isinstance(x, Binary) and x.op == "floormod"
        )
        return any(self._whole.var in x.free and x.b is index.lift(3) for x in divisions)

    def _strip_mined(self, start: Expr, count: Expr) -> Stmt:
        whole, native = self._whole, self._native
        left, stop = index.floormod(count, native), index.add(start, count)
        rest = index.sub(stop, left)
        tail = self._masked(rest, left, native)
        if tail is None:
            tail = s.For(whole.var, rest, stop, "range", whole.body)
            if self._may_overlap and whole.most_trips > native:
                again = s.branch(
                    index.compare("gt", left, 0), self._vector(index.sub(stop, native), native)
                )
                tail = s.branch(index.compare("ge", count, native), again, tail)
            else:
                dropped(whole.origin, *self._why_unmasked)
        return s.block([self._strips(start, index.floordiv(count, native)), tail])

    def _strips(self, start: Expr, strips: Expr) -> Stmt:
        def strip(at: Expr) -> Stmt:
            return self._vector(index.add(start, index.mul(at, self._native)), self._native)

        return loop(self._whole.var.name, index.ZERO, strips, "range", strip)

    def _masked(self, first: Expr, count: Expr, lanes: int) -> Stmt | None:
        """One statement for `count` iterations, at most `lanes`, if it can do without gathers."""
        if lanes > 1 and not self._has_masks:
            return None
        left = Var(f"{self._whole.var.name}.left", count.dtype, (1, lanes))
        try:
            code = self._vector(first, lanes, left)
        except NotVectorizableError as error:
            self._why_unmasked = error.args
            return None
        code = s.Let(left, count, code) if lanes > 1 else code
        return s.branch(index.compare("gt", count, 0), code)

    def _vector(self, first: Expr, lanes: int, limit: Expr | None = None) -> Stmt:
        var, body = self._whole.var, self._whole.body
        if lanes <= 1:
            return substitute_in(body, {var: first}) if lanes == 1 else NOTHING
        lane = index.counter(var.name, 0, lanes)
        body = substitute_in(body, {var: index.add(first, lane)})
        widener = Lanes(lane, lanes, limit, self._private, self._allowance, self._target)
        code = widener.statement(body, widener.occupied)
        honoured(self._whole.origin)
        for verb, buffer in widener.scattered:
            report_scattered(self._whole.origin, verb, buffer)
        if widener.computes_by_lane:
            what = "the vector loop does arithmetic on its axis a lane at a time"
            remark(self._whole.origin, what, "split it by a multiple of what it is divided by")
        for buffer, stride in widener.strided:
            note_stride(self._whole.origin, buffer, stride)
        return code


def _bits_in_a_lane(buffer: Buffer, position: Expr, var: Var) -> int:
    """Iterations that share a partial sum take up only part of it each."""
    atoms = position.operands if isinstance(position, Poly) else (position,)
    match [each for each in atoms if var in each.free]:
        case [Binary("floordiv", _, Const(run))] if buffer.dtype.is_integer:
            return max(8, buffer.dtype.bits // (1 << run.bit_length() - 1))
    return buffer.dtype.bits


def _named(name: str, value: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
    """Gives a name to an index with a min, a max or a division, which `body` would repeat."""
    if not any(isinstance(each, Binary) for each in (value, *value.operands)):
        return body(value)
    bounds: Interval = index.interval(value)
    var = Var(name, value.dtype, bounds)
    return s.Let(var, value, body(var))
