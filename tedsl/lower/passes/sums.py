"""Adds up neighbouring elements in neighbouring lanes, as `sdot`, `pmaddwd` and `vpadal` do.

A short reduce loop inside a vector loop reads with a stride. Its terms together are contiguous:

    for k in range(4):
        c[0:8] += a[k] * b[k:32:4]    ->   c[0:8] = add_groups(c[0:8], repeat(a[0:4]) * b[0:32])

The order of an integer sum's terms does not matter. Of floats, only a reduction's products of
bfloat16 are paired.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, postorder
from tedsl.ir.idioms import narrow_factors
from tedsl.ir.rewrite import folder, loop, map_children, nodes, rebuild, substitute_in
from tedsl.ir.spans import is_data_integer
from tedsl.ir.spellings import respeller
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.zipping import is_small, zipped
from tedsl.lower.program import Nest, Program
from tedsl.lower.sum_instructions import summing, terms_per_instruction
from tedsl.support.limits import GROUPED_LANES, GROUPED_TERMS
from tedsl.target import Target


def group_sums(program: Program) -> Program:
    def grouped(nest: Nest) -> Stmt:
        kinds = {each.dtype.kind for each in nodes(nest.code) if each.dtype.lanes > 1}
        if kinds.isdisjoint(("int", "uint", "bfloat")):
            return nest.code
        return _Grouper(program.target, nest.in_place).statement(nest.code)

    return program.map_nests(grouped)


def added_term(statement: Stmt) -> Expr | None:
    """What a store adds to its own element, if it does nothing else with that buffer."""
    if not isinstance(statement, s.Store) or statement.mask is not None:
        return None
    value, old = statement.value, e.Load(statement.buffer, statement.index, None)
    if not isinstance(value, e.Binary) or value.op != "add":
        return None
    term = value.b if value.a is old else value.a if value.b is old else None
    if term is None or any(isinstance(each, e.External) for each in postorder(term)):
        return None
    if not (is_data_integer(term.dtype) or narrow_factors(term, "bfloat16")):
        return None
    return None if statement.buffer in _buffers(term, statement.index) else term


def _buffers(*roots: Expr) -> set[Buffer]:
    return {each.buffer for each in postorder(*roots) if isinstance(each, e.Load)}


def _strided(term: Expr) -> e.Load | None:
    """The first load whose lanes are not neighbours."""
    loads = (each for each in postorder(term) if isinstance(each, e.Load))
    return next((x for x in loads if getattr(x.index, "stride", index.ONE) is not index.ONE), None)


class _Grouper:
    """The buffers in `in_place` may lie on an input, so stores to them stay where they are."""

    def __init__(self, target: Target, in_place: Collection[Buffer]) -> None:
        self._target, self._in_place = target, in_place

    def statement(self, statement: Stmt) -> Stmt:
        if isinstance(statement, s.Store):
            return replace(statement, value=self._expression(statement.value))
        if isinstance(statement, s.Block):
            parts = self._neighbours_together(statement.statements)
            statement = s.block(_merged(self._paired(parts)))
            if not isinstance(statement, s.Block):
                return self.statement(statement)
        statement = map_children(statement, self.statement)
        return (isinstance(statement, s.For) and self._loop(statement)) or statement

    def _paired(self, parts: Sequence[Stmt]) -> list[Stmt]:
        """Joins two updates of a float sum, if one instruction adds both products."""
        result: list[Stmt] = []
        for part in parts:
            pair = [x for x in (*result[-1:], part) if isinstance(x, s.Store)]
            terms = [x for x in map(added_term, pair) if x is not None and x.dtype.is_float]
            is_one = len(terms) == 2 and len({(each.buffer, each.index) for each in pair}) == 1
            is_strided = is_one and _strided(terms[0]) is not None
            is_summed = is_strided and summing(self._target, terms[0], terms[0].dtype, 2)
            if is_summed and (wide := zipped(terms, False)) is not None:
                old = e.Load(pair[0].buffer, pair[0].index, None)
                result[-1] = replace(pair[0], value=builder.add_groups(old, wide))
            else:
                result.append(part)
        return result

    def _commute(self, parts: Sequence[Stmt]) -> bool:
        """Whether these are all vector sums that can run in any order."""
        terms = [added_term(each) for each in parts]
        stores = [each for each in parts if isinstance(each, s.Store)]
        if any(each is None or each.dtype.lanes == 1 for each in terms):
            return False
        written = {each.buffer for each in stores}
        read = _buffers(*(x for x in terms if x is not None), *(each.index for each in stores))
        return written.isdisjoint(read) and written.isdisjoint(self._in_place)

    def _neighbours_together(self, parts: Sequence[Stmt]) -> Sequence[Stmt]:
        """Brings together the updates of one element that read one run of neighbours."""
        result: list[Stmt] = []
        runs: dict[object, list[Stmt]] = {}

        def flush() -> None:
            ordered = [each for run in runs.values() for each in run]
            written = parts[len(result) : len(result) + len(ordered)]
            result.extend(ordered if self._commute(ordered) else written)
            runs.clear()

        for part in parts:
            term = added_term(part)
            load = None if term is None else _strided(term)
            if isinstance(part, s.Store) and load is not None and isinstance(load.index, e.Ramp):
                base, stride = load.index.base, index.constant(load.index.stride)
                length = min(abs(stride or GROUPED_TERMS), GROUPED_TERMS)
                first = index.sub(base, index.terms(base).get((), 0) % length)
                runs.setdefault((part.buffer, part.index, first), []).append(part)
            else:
                flush()
                result.append(part)
        flush()
        return result

    def _loop(self, whole: s.For, is_rest: bool = False) -> Stmt | None:
        """A reduce loop that takes several terms a trip, if they then make groups."""
        parts = whole.body.statements if isinstance(whole.body, s.Block) else (whole.body,)
        if whole.kind != "range" or not self._commute(parts):
            return None
        term, trips = added_term(parts[0]), whole.trips
        moves = any(isinstance(each, s.Store) and whole.var in each.index.free for each in parts)
        if term is None or moves or _strided(term) is None:
            return None
        step = terms_per_instruction(self._target, term)
        if step == 1:
            return None
        if trips is not None and trips <= GROUPED_TERMS:
            step = trips
        elif not is_rest:
            step = GROUPED_TERMS

        def several(trip: Expr) -> Stmt:
            first = index.add(whole.start, index.mul(trip, step))
            places = [{whole.var: index.add(first, at)} for at in range(step)]
            return self.statement(s.block(substitute_in(x, at) for x in parts for at in places))

        count = index.floordiv(index.maximum(index.sub(whole.stop, whole.start), 0), step)
        main = loop(whole.var.name, index.ZERO, count, "range", several)
        if not any(getattr(each, "name", None) == "add_groups" for each in nodes(main)):
            return None
        rest = index.add(whole.start, index.mul(count, step))
        if index.compare("lt", rest, whole.stop) is index.FALSE:
            return main
        tail = replace(whole, start=rest)
        return s.block([main, (not is_rest and self._loop(tail, is_rest=True)) or tail])

    def _expression(self, root: Expr) -> Expr:
        """Groups the terms of each sum, the outermost first."""
        if _strided(root) is None:
            return root
        results: dict[Expr, Expr] = {}
        seen, pending = {root}, [root]
        while pending:
            node = pending.pop()
            parts = _terms(node)
            if len(parts) > 1 and (total := self._sum(parts)) is not None:
                results[node] = total
                continue
            fresh = [x for x in (parts if len(parts) > 1 else node.operands) if x not in seen]
            seen.update(fresh)
            pending += fresh
        return folder(rebuild, results=results)(root)

    def _sum(self, terms: Sequence[Expr]) -> Expr | None:
        singles: list[Expr] = []
        groups: list[Expr] = []
        at, terms = 0, _alike_together(terms)
        while at < len(terms):
            wide = self._group(terms[at : at + GROUPED_TERMS])
            (singles if wide is None else groups).append(terms[at] if wide is None else wide)
            at += 1 if wide is None else wide.dtype.lanes // terms[at].dtype.lanes
        if not groups:
            return None
        total = builder.const(0, terms[0].dtype)
        for each in singles:
            total = builder.binary("add", total, self._expression(each))
        for each in groups:
            total = builder.add_groups(total, self._expression(each))
        return total

    def _group(self, terms: Sequence[Expr]) -> Expr | None:
        """The first few terms as one vector, if they read neighbours and an instruction sums it."""
        dtype = terms[0].dtype
        if not is_small(terms[0]) or _strided(terms[0]) is None:
            return None
        usual = respeller()(terms[0])
        sizes = [x for x in (16, 8, 4, 2) if x <= len(terms) and x * dtype.lanes <= GROUPED_LANES]
        sizes = [size for size in sizes if summing(self._target, usual, dtype, size)]
        # Rows that are far apart are gathered a run at a time, which beats a byte at a time.
        for gathers in (False, True):
            for size in sizes:
                if (wide := zipped(terms[:size], gathers)) is not None:
                    return wide
        return None


def _alike_together(terms: Sequence[Expr]) -> list[Expr]:
    """In order, but with those that differ only in where they read next to each other."""

    def form(node: Expr) -> object:
        if isinstance(node, e.Load | e.Const):
            return getattr(node, "buffer", node)
        return type(node), getattr(node, "op", None), *map(form, node.operands)

    kinds: dict[object, list[Expr]] = {}
    for term in terms:
        kinds.setdefault(form(term) if is_small(term) else None, []).append(term)
    return [term for each in kinds.values() for term in each]


def _terms(node: Expr) -> list[Expr]:
    """The terms of a sum of integer vectors, in order. A very long one is taken in parts."""
    found: list[Expr] = []
    pending = [node]
    while pending:
        part = pending.pop()
        is_sum = isinstance(part, e.Binary) and part.op == "add" and is_data_integer(part.dtype)
        if is_sum and part.dtype.lanes > 1 and len(found) + len(pending) < 16 * GROUPED_TERMS:
            pending += reversed(part.operands)
        else:
            found.append(part)
    return found


def _merged(parts: Sequence[Stmt]) -> list[Stmt]:
    """Joins each update to the store before it, if that is to the same elements."""
    result: list[Stmt] = []
    for part in parts:
        last, term = result[-1] if result else None, added_term(part)
        if (
            term is not None
            and term.dtype.lanes > 1
            and is_data_integer(term.dtype)
            and isinstance(last, s.Store)
            and isinstance(part, s.Store)
            and last.buffer is part.buffer
            and last.mask is None
            and last.index is part.index
        ):
            result[-1] = replace(last, value=builder.binary("add", last.value, term))
        else:
            result.append(part)
    return result
