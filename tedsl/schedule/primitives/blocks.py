"""split_terms: the terms that all the elements of a tile take become a stage of their own.

    S[i, j] = sum(f(i, j, k) for k in range(i))
    ->  S.block[i, j] = sum(f(i, j, k) for k in range(i // 4 * 4))
        S[i, j] = S.block[i, j] + sum(f(i, j, k) for k in range(i // 4 * 4, i))

Over one tile the block is a rectangle of terms, so it can be a register tile like any product's.
That is how LAPACK blocks its factorisations. In a recurrence the block reads only earlier tiles, if
the tiles fit the dependences, and `compute_at` proves that.
"""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Reduction, Tensor
from tedsl.compute.ties import has_ties
from tedsl.ir import builder, index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Compare, Expr, Read, Var
from tedsl.ir.rewrite import substituter
from tedsl.schedule.primitives.restating import check_unscheduled, restated
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.sets.boxes import Range, ends_over
from tedsl.schedule.state import StageState, State


class Terms(NamedTuple):
    """A reduce axis that runs over `[start, stop)`, and what is then left of the `where`."""

    axis: IterVar
    start: Expr
    stop: Expr
    where: Expr


def uneven_terms(op: ComputeOp) -> Terms | None:
    """The one reduce axis whose range depends on the element. It needs an isl session."""
    if op.reduction is None:
        return None
    spatial, found = {each.index for each in op.axis}, []
    own = {each.index for each in op.reduce_axis}
    for axis, (start, stop) in zip(op.reduce_axis, op.reduction.ranges, strict=True):
        if not (affine.is_affine(start) and affine.is_affine(stop)) or own & (
            start.free | stop.free
        ):
            return None
        others = []
        for test in builder.conjuncts(op.reduction.where):
            if (bound := bound_of(test, axis.index, own)) is None:
                others.append(test)
            elif bound[0]:
                stop = index.minimum(stop, bound[1])
            else:
                start = index.maximum(start, bound[1])
        if spatial & (start.free | stop.free):
            found.append(Terms(axis, start, stop, builder.all_of(others)))
    return found[0] if len(found) == 1 else None


def bound_of(test: Expr, axis: Var, reduced: set[Var]) -> tuple[bool, Expr] | None:
    """For a test such as `k < i`: whether it gives the axis a stop, and that stop or start."""
    is_order = isinstance(test, Compare) and test.op in ("lt", "ge") and test.a.dtype == INDEX
    if not isinstance(test, Compare) or not is_order or not affine.is_affine(test):
        return None
    slope, rest = index.linear_in(index.sub(test.a, test.b), axis) or (index.ZERO, test)
    if index.constant(slope) not in (1, -1) or rest.free & reduced:
        return None
    if slope is index.ONE:
        return test.op == "lt", index.mul(rest, -1)
    return test.op == "ge", index.add(rest, 1)


def split_terms(state: State, stage: StageState, tile: Any) -> tuple[State, Sequence[Tensor]]:
    """Returns the block's values."""
    op, action = stage.definition, "split the terms of"
    is_listed = isinstance(tile, list | tuple) and len(tile) == len(op.axis)
    if not is_listed or not all(
        isinstance(x, numbers.Integral) and 0 < int(x) < 2**31 for x in tile
    ):
        remedy = f"give a positive integer for each of its {len(op.axis)} axes"
        raise stage.refusal(action, f"the tile is {tile!r:.60}", remedy)
    check_unscheduled(stage, action)
    with sessions.session():
        terms = uneven_terms(op)
    if terms is None or op.reduction is None:
        why = "it must have exactly one reduce axis whose range is affine in its other axes"
        raise stage.refusal(action, why, "for a range that is the same everywhere, use split")
    if (shared := shared_range(state, stage, terms, [*map(int, tile)])) is None:
        raise stage.refusal(action, "a tile's elements all take the same terms", "widen the tile")
    low, high = shared
    element, combiner = tuple(each.index for each in op.axis), op.reduction.combiner
    parts = [_part(op, terms, "block", low, high)]
    head, tail = (
        (terms.start, index.minimum(low, terms.stop)),
        (index.maximum(low, high), terms.stop),
    )
    if low is not terms.start and high is terms.stop and not has_ties(op):
        tail = head
    elif low is not terms.start:
        # Ties go to the earlier term, so the parts are combined in order.
        parts.insert(0, _part(op, terms, "head", *head))
    init: Sequence[Expr] = op.reduction.init
    for each in parts:
        values = [Read(tensor, element) for tensor in each.outputs]
        is_first = all(a is b for a, b in zip(init, combiner.identities, strict=True))
        init = values if is_first else combiner(init, values)
    rest = _over(op, terms, op.axis, {}, tail, init)
    rest.name, rest.folded = op.name, op.folded
    return restated(state, stage, rest, [*parts]), parts[-1].outputs


def shared_range(
    state: State, stage: StageState, terms: Terms, tile: Sequence[int]
) -> tuple[Expr, Expr] | None:
    """The terms that all of a tile's elements take, unless they take no others."""
    limits = _tile_around(state, stage, tile)
    low, high = ends_over(terms.start, limits)[1], ends_over(terms.stop, limits)[0]
    return None if low is terms.start and high is terms.stop else (low, high)


def _tile_around(state: State, stage: StageState, tile: Sequence[int]) -> dict[Var, Range]:
    """Like its splits, tiles count from the end of an axis that the recurrence runs down."""
    carry = state[stage.home.parent].op.carry if stage.home else None
    limits = {}
    for at, (axis, size) in enumerate(zip(stage.op.axis, tile, strict=True)):
        first = index.mul(index.floordiv(axis.index, size), size)
        if carry is not None and at in carry.downward:
            passed = index.floordiv(index.sub(index.sub(axis.stop, 1), axis.index), size)
            first = index.sub(axis.stop, index.mul(index.add(passed, 1), size))
        limits[axis.index] = Range(first, index.lift(size))
    return limits


def _part(op: ComputeOp, terms: Terms, name: str, start: Expr, stop: Expr) -> ComputeOp:
    assert op.reduction is not None
    axes = [IterVar(each.name, index.ZERO, each.stop) for each in op.axis]
    values: dict[Var, Expr] = {a.index: b.index for a, b in zip(op.axis, axes, strict=True)}
    part = _over(op, terms, axes, values, (start, stop), op.reduction.combiner.identities)
    part.name = f"{op.name}.{name}"
    return part


def _over(
    op: ComputeOp,
    terms: Terms,
    axes: Sequence[IterVar],
    names: Mapping[Var, Expr],
    ends: tuple[Expr, Expr],
    init: Sequence[Expr],
) -> ComputeOp:
    """The reduction on these axes, over part of the range."""
    assert op.reduction is not None
    rename, values, fresh = substituter(names), dict(names), []
    for old, own in zip(op.reduce_axis, op.reduction.ranges, strict=True):
        start, stop = map(rename, ends if old is terms.axis else own)
        fresh.append(IterVar(old.name, start, stop, is_reduce=True))
        values[old.index] = fresh[-1].index
    bind, ranges = substituter(values), tuple((each.start, each.stop) for each in fresh)
    reduction: Reduction = replace(
        op.reduction, axes=tuple(fresh), ranges=ranges, where=bind(terms.where), init=tuple(init)
    )
    return ComputeOp(op.name, axes, [*map(bind, op.body)], reduction)
