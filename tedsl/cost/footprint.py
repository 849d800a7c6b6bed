"""Counts the distinct bytes that one run of a loop touches.

An access's variables fall into groups that nothing ties together. Each group is enumerated on its
own and the offsets are then added set to set, so the counts are exact without running the nest.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl.cost.evaluate import evaluate, is_known, lane_by_lane
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.ir.rewrite import bodies, own_expressions, substitute
from tedsl.support.limits import FOOTPRINT_POINTS, FOOTPRINT_TESTS

# What lies around a statement: a loop, a named index, or a condition that holds.
Frame = s.For | s.Let | Expr
Values = dict[Var, Any]


def leaves(root: s.Stmt, frames: tuple[Frame, ...]) -> Iterator[tuple[Any, s.Stmt]]:
    match root:
        case s.Store() | s.Evaluate():
            yield frames, root
        case s.If(condition, then, otherwise):
            yield from leaves(then, (*frames, condition))
            yield from leaves(otherwise, (*frames, builder.negate(condition)))
        case s.For() | s.Let():
            yield from leaves(root.body, (*frames, root))
        case _:
            for each in bodies(root):
                yield from leaves(each, frames)


def value_of(value: Expr, values: Values) -> Any:
    return evaluate(value, values) if is_known(value) and value.free <= values.keys() else None


def _accesses(leaf: s.Stmt) -> Iterator[tuple[Buffer, Expr, tuple[Expr, ...]]]:
    """Each buffer that a statement touches, at what index, and under which of its own tests."""
    if isinstance(leaf, s.Store):
        yield leaf.buffer, leaf.index, () if leaf.mask is None else (leaf.mask,)
    pending: list[tuple[Expr, tuple[Expr, ...]]] = [(each, ()) for each in own_expressions(leaf)]
    seen: set[tuple[Expr, tuple[Expr, ...]]] = set()
    while pending:
        node, tests = pending.pop()
        if not node.reads_memory or (node, tests) in seen:
            continue
        seen.add((node, tests))
        if isinstance(node, e.Load):
            yield node.buffer, node.index, tests if node.mask is None else (*tests, node.mask)
        if isinstance(node, e.IfThenElse) and len(tests) < FOOTPRINT_TESTS:
            pending += [(node.condition, tests), (node.then, (*tests, node.condition))]
            pending.append((node.otherwise, (*tests, builder.negate(node.condition))))
        else:
            pending += [(each, tests) for each in node.operands]


@dataclass
class _Allowance:
    points: int = FOOTPRINT_POINTS

    def take(self, points: int) -> bool:
        is_granted = points <= self.points
        self.points -= points * is_granted
        return is_granted


def bytes_touched(loop: s.For, fixed: Values) -> dict[Buffer, int]:
    lanes: dict[int, Var] = {}
    scalar = lane_by_lane(lanes)
    constants: dict[Var, Expr] = {each: index.lift(int(value)) for each, value in fixed.items()}
    # Accesses that differ only by a constant, as unrolled ones do, are enumerated once.
    shifts: dict[tuple[Buffer, Expr, frozenset[Expr], tuple[s.For, ...]], set[int]] = {}
    for frames, leaf in leaves(loop, ()):
        names, around = dict(constants), []
        for frame in frames:
            if isinstance(frame, s.Let):
                names[frame.var] = substitute(frame.value, names)
            elif isinstance(frame, s.For):
                around += [e.Compare("ge", frame.var, frame.start)]
                around += [e.Compare("lt", frame.var, frame.stop)]
            else:
                around.append(frame)
        ranges = tuple(each for each in frames if isinstance(each, s.For))
        for buffer, position, tests in _accesses(leaf):
            parts = (part for each in (*around, *tests) for part in builder.conjuncts(each))
            bound = (_bound(scalar(part), names) for part in parts if not part.reads_memory)
            position = substitute(scalar(position), names)
            shift = index.terms(position).get((), 0) if is_known(position) else 0
            varying = index.sub(position, shift) if shift else position
            key = buffer, varying, frozenset(filter(is_known, bound)), ranges
            shifts.setdefault(key, set()).add(shift)
    offsets: dict[Buffer, list[np.ndarray | None]] = {}
    allowance = _Allowance()
    for (buffer, position, guard, ranges), added in shifts.items():
        spans = {each: range(count) for count, each in lanes.items()}
        boxes = _boxes(ranges, constants, spans)
        found = _offsets(position, guard, boxes, np.array(sorted(added)), allowance)
        offsets.setdefault(buffer, []).append(found)
    sizes = {}
    for buffer, found_sets in offsets.items():
        known = [each for each in found_sets if each is not None]
        exact = len(known) == len(found_sets)
        count = len(_distinct(np.concatenate(known))) if exact else value_of(buffer.elements, fixed)
        if count:
            sizes[buffer] = int(count) * buffer.dtype.bytes
    return sizes


def _bound(test: Expr, names: Mapping[Var, Expr]) -> Expr:
    """Substitutes without simplifying a comparison, which a loop's own bounds would make true."""
    if isinstance(test, e.Compare):
        return e.Compare(test.op, substitute(test.a, names), substitute(test.b, names))
    return substitute(test, names)


def _boxes(
    loops: Sequence[s.For], constants: Mapping[Var, Expr], spans: dict[Var, range]
) -> dict[Var, range]:
    """A range for each loop that has one, wide enough for every iteration of those around it."""
    for loop in loops:
        narrow = {v: index.counter(v.name, r.start, r.stop) for v, r in spans.items() if r}
        start, stop = (substitute(end, {**constants, **narrow}) for end in (loop.start, loop.stop))
        low = max(index.interval(start)[0], loop.var.bounds[0])
        high = min(index.interval(stop)[1], loop.var.bounds[1] + 1)
        if high - low < FOOTPRINT_POINTS:
            spans[loop.var] = range(int(low), int(high))
    return spans


def _offsets(
    position: Expr,
    tests: frozenset[Expr],
    spans: Mapping[Var, range],
    result: np.ndarray,
    allowance: _Allowance,
) -> np.ndarray | None:
    """Every sum of one of `result` and a value that `position` takes where the tests hold."""
    if not is_known(position) or not position.free <= spans.keys():
        return None
    terms = [index.from_terms({atoms: k}) for atoms, k in index.terms(position).items()]
    groups: list[tuple[frozenset[Var], list[Expr]]] = []
    for part in (*terms, *(test for test in tests if test.free <= spans.keys())):
        joined = [group for group in groups if group[0] & part.free]
        groups = [group for group in groups if not group[0] & part.free]
        members = [part, *(each for group in joined for each in group[1])]
        groups.append((part.free.union(*(group[0] for group in joined)), members))
    for variables, parts in groups:
        order = in_order(variables)
        shape = [len(spans[each]) for each in order]
        if not allowance.take(math.prod(shape)):
            return None
        axes = np.ix_(*(np.arange(spans[each].start, spans[each].stop) for each in order))
        values = dict(zip(order, axes, strict=True))
        total, holds = np.zeros(shape, np.int64), np.ones(shape, bool)
        for part in parts:
            if part.dtype == "bool":
                holds &= evaluate(part, values)
            else:
                total += evaluate(part, values)
        steps = _distinct(total[holds])
        if not allowance.take(len(result) * len(steps)):
            return None
        result = _distinct(np.add.outer(result, steps).ravel())
    return result


def _distinct(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return ordered[np.diff(ordered, prepend=ordered[:1] - 1) > 0]
