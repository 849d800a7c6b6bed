"""Visits only what changes, in an output that lies on its donated input.

for t in range(4096):                         for t in range(max(0, p), min(4096, p + 1)):
    y[t] = new[0] if t == p else x[t]    ->       y[t] = new[0]
"""

import functools
from dataclasses import replace

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import buffers_written, map_statements
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.passes.ranges import turning_point
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import honoured

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def skip_unchanged(program: Program) -> Program:
    return program.map_nests(lambda nest: _Skipper(nest).code() if nest.role.donated else nest.code)


class _Skipper:
    def __init__(self, nest: Nest) -> None:
        self._nest, self._donors = nest, dict(nest.role.donated)
        self._written = set(buffers_written(nest.code))
        # The tests that this pass has made, by the identity of their statements.
        self._guards: dict[int, Stmt] = {}

    def code(self) -> Stmt:
        return map_statements(self._nest.code, self._rule)

    def _rule(self, statement: Stmt) -> Stmt:
        if isinstance(statement, s.Store) and statement.buffer in self._donors:
            return self._store(statement)
        if isinstance(statement, s.For) and id(body := statement.body) in self._guards:
            assert isinstance(body, s.If)
            return self._loop(statement, builder.conjuncts(body.condition), body.then)
        return statement

    def _guarded(self, tests: list[Expr], body: Stmt) -> Stmt:
        guard = s.branch(builder.all_of(tests), body)
        if guard is not body and guard is not NOTHING:
            self._guards[id(guard)] = guard
        return guard

    def _store(self, store: s.Store) -> Stmt:
        value, place = store.value, store.index
        if not (isinstance(value, e.Choice) and isinstance(place, e.Position)):
            return store
        donor = self._donors[store.buffer]
        if value.otherwise is not e.Load(donor, donor.at(place.indices), None):
            return store
        tests = [x for each in builder.conjuncts(value.condition) for x in _orders(each, place)]
        is_box = all(self._is_fixed(each, place) for each in tests)
        return self._guarded(tests, replace(store, value=value.then)) if is_box else store

    def _is_fixed(self, test: Expr, place: e.Position) -> bool:
        """Whether it is an inequality, whose data may be read even if an inner loop is empty."""
        own = [*zip(place.indices, place.buffer.shape, strict=True)]
        for load in (each for each in e.postorder(test) if isinstance(each, e.Load)):
            pairs = zip(load.index.operands, load.buffer.shape, strict=False)
            is_there = isinstance(load.index, e.Position) and all(
                not (at.free or n.free) or (at is x and n is m)
                for (at, n), (x, m) in zip(pairs, own, strict=False)
            )
            if not is_there or len(load.buffer.shape) > len(own) or load.buffer in self._written:
                return False
        return isinstance(test, e.Const) or _is_order(test)

    def _loop(self, whole: s.For, tests: list[Expr], body: Stmt) -> Stmt:
        starts, stops, inner, outer = [whole.start], [whole.stop], [], []
        for test in tests:
            if whole.var not in test.free:
                outer.append(test)
            elif isinstance(test, e.Compare) and (turn := turning_point(test, whole.var, True)):
                (starts if turn[0] else stops).append(turn[1])
            else:
                inner.append(test)
        is_cut = len(starts) + len(stops) > 2
        # What is left is seldom enough work for threads.
        is_plain = whole.kind == "parallel" or (is_cut and whole.kind == "unrolled")
        if is_plain:
            honoured(whole.origin)
        outer += [index.compare("lt", start, whole.stop) for start in starts[1:]]
        outer += [index.compare("lt", whole.start, stop) for stop in stops[1:]]
        narrowed = replace(
            whole,
            start=functools.reduce(index.maximum, starts),
            stop=functools.reduce(index.minimum, stops),
            kind="range" if is_plain else whole.kind,
            body=s.branch(builder.all_of(inner), body),
        )
        return self._guarded(outer, narrowed)


def _is_order(test: Expr) -> bool:
    return isinstance(test, e.Compare) and test.a.dtype == INDEX and test.op in ("lt", "ge")


def _orders(test: Expr, place: e.Position) -> list[Expr]:
    """A comparison as inequalities of indices, if it is of indices, or of an axis with data."""
    if not isinstance(test, e.Compare) or not test.a.dtype.is_signed or test.op == "ne":
        return [test]
    op, a, b = test.op, test.a, test.b
    if a.dtype != INDEX:
        op, a, b = (op, a, b) if a.free and not a.reads_memory else (_MIRRORED[op], b, a)
        pairs = zip(place.indices, place.buffer.shape, strict=True)
        found = [(at, n) for at, n in pairs if builder.cast(a.dtype, at) is a]
        if not found:
            return [test]
        # Clamped, so that no bound that is worked out from it can overflow.
        a, b = found[0][0], index.minimum(index.maximum(builder.cast(INDEX, b), -1), found[0][1])
    return [index.compare(each, a, b) for each in (("ge", "le") if op == "eq" else (op,))]
