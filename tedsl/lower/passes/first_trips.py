"""Uses a reduction's initial values, which the first trip of its loop is known to meet.

A sum of a free length is taken in blocks, and mostly has one, which can stay in its registers:

    total = 0                           total = 0
    for b in range(n):           ->     for b in range(n):
        part = ...                          total = ...
        total += part                       if b > 0: total = earlier + total
                                            if b + 1 < n: earlier = total

An argmax that breaks ties by position compares positions too. Once it has taken its first term,
the one that it holds is always the lower, so those tests go.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from tedsl.ir import builder, index, scalars
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import compact
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import (
    free_buffers,
    map_expressions,
    map_statements,
    nodes,
    relocate,
    rewriter,
    statements,
    substitute_in,
)
from tedsl.ir.spans import holds
from tedsl.ir.stmt import Stmt
from tedsl.lower.program import Program

# Fewer vectors of sums than this have registers to wait in anyway.
_MANY_SUMS = 8


def simplify_first_trips(program: Program) -> Program:
    rule = functools.partial(_simplified, _MANY_SUMS * program.target.vector_bytes)
    return program.map_bodies(lambda body: map_statements(body, rule))


def _simplified(many_bytes: int, statement: Stmt) -> Stmt:
    if not isinstance(statement, s.Block):
        return statement
    result: list[Stmt] = []
    for part in statement.statements:
        if isinstance(part, s.For) and part.kind == "range":
            count = next((at for at, x in enumerate(reversed(result)) if not _is_initial(x)), None)
            first = len(result) - (len(result) if count is None else count)
            known = [store for each in result[first:] for store in _stores(each)]
            size = sum(x.value.dtype.lanes * x.buffer.dtype.bytes for x in known)
            better = _in_blocks(part, known) if size >= many_bytes else None
            if known and (better := better or _choosing(part, known)):
                result[first:] = [better]
                continue
        result.append(part)
    return s.block(result)


def _stores(statement: Stmt) -> Sequence[s.Store]:
    """Those of a store or of several together, if they are whole and to fixed places."""
    parts = statement.stores if isinstance(statement, s.Together) else [statement]
    plain = [x for x in parts if isinstance(x, s.Store) and x.mask is None and not x.index.free]
    return plain if len(plain) == len(parts) else []


def _is_initial(statement: Stmt) -> bool:
    stores = _stores(statement)
    return bool(stores) and all(builder.uniform_value(each.value) is not None for each in stores)


def _place(store: s.Store) -> e.Load:
    return e.Load(store.buffer, store.index, None)


def _are_apart(stores: Sequence[s.Store]) -> bool:
    """Whether no two of them write the same element."""
    elements = []
    for store in stores:
        place, start = store.index, index.constant(builder.first_of(store.index))
        if start is None or (isinstance(place, e.Ramp) and place.stride is not index.ONE):
            return False
        elements += [(store.buffer, start + lane) for lane in range(place.dtype.lanes)]
    return len(elements) == len(set(elements))


def _in_blocks(loop: s.For, known: Sequence[s.Store]) -> Stmt | None:
    body, total = loop.body, known[0].buffer
    if loop.trips is not None or not isinstance(body, s.Allocate):
        return None
    parts, part = body.body.statements if isinstance(body.body, s.Block) else (), body.buffer
    rest, updates = s.block(parts[: -len(known)]), parts[-len(known) :]
    sums = [(x.index, e.Binary("add", _place(x), e.Load(part, x.index, None))) for x in known]
    found = [(x.index, x.value) for each in updates for x in _stores(each) if x.buffer is total]
    written = {x.index for x in statements(rest) if isinstance(x, s.Store) and x.buffer is part}
    is_sum = len(found) == len(sums) and all(map(operator.is_, chain(*found), chain(*sums)))
    is_own = total not in free_buffers(rest) and written <= {each.index for each in known}
    are_zeros = all(builder.uniform_value(each.value) == 0 for each in known)
    if not (is_sum and is_own and are_zeros and _are_apart(known)):
        return None
    # A call that is given an address may write more of the block's buffer than the stores show.
    is_lent = any(isinstance(x, e.Address) and x.buffer is part for x in nodes(rest))
    if is_lent or part.elements is not total.elements:
        return None
    # Its halves take turns, since LLVM would make registers of fixed places, and then spill those.
    earlier = compact(f"{total.name}.earlier", total.dtype, [index.mul(2, total.elements)], total)

    def kept(store: s.Store, trip: Expr) -> e.Load:
        half = index.mul(index.floormod(trip, 2), total.elements)
        start = index.add(builder.first_of(store.index), half)
        return e.Load(earlier, builder.ramp(start, index.ONE, store.index.dtype.lanes), None)

    following = index.add(loop.var, 1)
    adds = (
        s.Store(total, x.index, builder.binary("add", kept(x, loop.var), _place(x))) for x in known
    )
    saves = (s.Store(earlier, kept(x, following).index, _place(x)) for x in known)
    steps = [
        relocate(rest, {part: (total, index.ZERO)}),
        s.branch(index.compare("gt", loop.var, loop.start), s.block(adds)),
        s.branch(index.compare("lt", following, loop.stop), s.block(saves)),
    ]
    return s.block([*known, s.Allocate(earlier, replace(loop, body=s.block(steps)))])


def _choosing(loop: s.For, known: Sequence[s.Store]) -> Stmt | None:
    parts = loop.body.statements if isinstance(loop.body, s.Block) else [loop.body]
    if not all(isinstance(x, s.Together) and _stores(x) for x in parts) or not _are_apart(known):
        return None
    values: dict[Expr, Expr] = {_place(each): each.value for each in known}
    offers: dict[Expr, list[Expr]] = {}
    for store in (each for part in parts for each in _stores(part)):
        if (place := _place(store)) not in values:
            return None
        sides = store.value.operands[1:] if isinstance(store.value, e.Select) else ()
        offered = [each for each in sides if each is not place]
        offers.setdefault(place, []).append(offered[0] if len(offered) == 1 else place)
    positions = {place for place, each in offers.items() if _rise(each, loop.var)}
    first: list[Stmt] = []
    later: list[Stmt] = []
    for part in parts:
        own = [_place(each) for each in _stores(part)]
        later.append(_ordered(part, {x: offers[x] for x in own if x in positions}))
        opening: dict[Expr, Expr] = {each: values.pop(each) for each in own if each in values}
        first.append(map_expressions(part, rewriter(_given(opening))) if opening else later[-1])
        taken = (x for x in _stores(first[-1]) if _place(x) in positions and opening)
        if any(each.value is not offers[_place(each)][0] for each in taken):
            return None
    pairs = (zip(_stores(a), _stores(b), strict=True) for a, b in zip(parts, later, strict=True))
    if all(a.value is b.value for each in pairs for a, b in each):
        return None
    rest = replace(loop, start=index.add(loop.start, 1), body=s.block(later))
    both = s.block([substitute_in(s.block(first), {loop.var: loop.start}), rest])
    return s.block([*known, s.branch(index.compare("lt", loop.start, loop.stop), both)])


def _rise(offers: Sequence[Expr], variable: Var) -> bool:
    """Whether these are indices, each above the one before, in this trip and from the last."""
    forms = [_as_index(each) for each in offers]
    starts = [each[0] for each in forms if each]
    if len(starts) < len(forms) or len({each[1] for each in forms if each}) > 1:
        return False
    linear = index.linear_in(starts[0], variable)
    places = [*starts, index.add(starts[0], linear[0] if linear else 0)]
    return all((index.constant(index.sub(b, a)) or 0) > 0 for a, b in pairwise(places))


def _as_index(value: Expr) -> tuple[Expr, int] | None:
    """The first lane's index and the step to the next, if no lane wraps around."""
    step: int | None = 0
    scalar = value.value if isinstance(value, e.Broadcast) else value
    if isinstance(value, e.Ramp):
        scalar, step = value.base, builder.uniform_value(value.stride)
    if not isinstance(scalar, e.Cast) or scalar.value.dtype != INDEX or step is None or step < 0:
        return None
    low, high = index.interval(scalar.value)
    span = low, high + step * (value.dtype.lanes - 1)
    return (scalar.value, step) if scalar.dtype.is_integer and holds(scalar.dtype, span) else None


def _ordered(part: Stmt, offers: Mapping[Expr, Sequence[Expr]]) -> Stmt:
    """With each test of a position decided: the one held is below the one that is offered."""
    below = {
        (place, side)
        for store in _stores(part)
        if (place := _place(store)) in offers
        for side in store.value.operands[1:]
        if side is not place
    }

    def decided(node: Expr) -> Expr:
        if isinstance(node, e.Compare) and below & {(node.a, node.b), (node.b, node.a)}:
            sides = (0, 1) if (node.a, node.b) in below else (1, 0)
            return builder.const(scalars.COMPARISONS[node.op](*sides), node.dtype)
        return node

    return map_expressions(part, rewriter(decided))


def _given(values: Mapping[Expr, Expr]) -> Callable[[Expr], Expr]:
    """A rule that puts in the initial values, and decides the tests that nothing can pass."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, e.Compare) and node.op in ("lt", "gt"):
            low, high = (node.a, node.b) if node.op == "lt" else (node.b, node.a)
            least, most = low.dtype.range if low.dtype.is_integer else (-math.inf, math.inf)
            if builder.uniform_value(low) == most or builder.uniform_value(high) == least:
                return builder.const(False, node.dtype)
        return values.get(node, node)

    return rule
