"""Counts the iterations that loops and conditions leave, at given sizes, without running them.

Variables that nothing ties together are counted apart, and a loop is enumerated only if a later
bound or test mentions it. What would still take more points than there is room for is sampled.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tedsl.cost.evaluate import evaluate, is_known
from tedsl.ir import builder
from tedsl.ir.expr import Expr, Var
from tedsl.support.limits import COUNTED_POINTS

# The trips of a loop whose ends come from data.
_GUESSED_TRIPS = 16


@dataclass(frozen=True, eq=False)
class Sweep:
    """`variable` takes each value in `[start, stop)`."""

    variable: Var
    start: Expr
    stop: Expr


@dataclass(frozen=True, eq=False)
class Name:
    variable: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Test:
    """A condition that holds. If the data decide it, it is taken to do so with this `chance`."""

    condition: Expr
    chance: float = 0.5


Frame = Sweep | Name | Test


class Count(NamedTuple):
    points: float
    # Whether the data decide how long a loop is, so that `points` is only a guess.
    is_guess: bool = False


def _expressions(frame: Frame) -> tuple[Expr, ...]:
    if isinstance(frame, Sweep):
        return frame.start, frame.stop
    return (frame.value,) if isinstance(frame, Name) else (frame.condition,)


class Counter:
    def __init__(self, sizes: Mapping[Var, int], room: int = COUNTED_POINTS) -> None:
        self.sizes, self._room = dict(sizes), room
        self._known: dict[tuple[object, ...], float] = {}

    def count(self, frames: Sequence[Frame]) -> Count:
        known, factor, is_guess = set(self.sizes), 1.0, False
        kept: list[tuple[Frame, frozenset[Var]]] = []
        for whole in frames:
            is_doubtful = False
            for frame in _parts(whole):
                parts = _expressions(frame)
                free = frozenset().union(*(each.free for each in parts))
                if free <= known and all(map(is_known, parts)):
                    kept.append((frame, free - self.sizes.keys()))
                    known.update(() if isinstance(frame, Test) else [frame.variable])
                elif isinstance(frame, Sweep):
                    low, high = frame.variable.bounds
                    factor, is_guess = factor * min(_GUESSED_TRIPS, high - low + 1), True
                else:
                    is_doubtful = True
            factor *= whole.chance if is_doubtful and isinstance(whole, Test) else 1
        return Count(factor * math.prod(map(self._of_group, _groups(kept))), is_guess)

    def _of_group(self, group: list[tuple[Frame, bool]]) -> float:
        key = tuple(
            (getattr(frame, "variable", None), *_expressions(frame), is_used)
            for frame, is_used in group
        )
        if key not in self._known:
            self._known[key] = self._enumerated(group)
        return self._known[key]

    def _enumerated(self, group: list[tuple[Frame, bool]]) -> float:
        columns: dict[Var, Any] = {}
        weights = np.ones(1)

        def column(value: Expr) -> Any:
            return np.broadcast_to(evaluate(value, self.sizes | columns), weights.shape)

        for frame, is_used in group:
            if isinstance(frame, Name):
                columns[frame.variable] = column(frame.value)
            elif isinstance(frame, Test):
                weights = weights * column(frame.condition)
            else:
                start = column(frame.start)
                trips = np.maximum(column(frame.stop) - start, 0) * (weights > 0)
                if not is_used:
                    weights = weights * trips
                    continue
                rows, steps, weights = self._expanded(trips, weights)
                columns = {each: values[rows] for each, values in columns.items()}
                columns[frame.variable] = start[rows] + steps
        return float(weights.sum())

    def _expanded(self, trips: Any, weights: Any) -> tuple[Any, Any, Any]:
        """For each new point: the old one that it comes from, its trip, and its weight."""
        ends = np.cumsum(trips)
        total = int(ends[-1]) if len(ends) else 0
        picks = np.arange(min(total, self._room))
        if total > self._room:
            # One from each of `room` equal stretches.
            jitter = np.random.default_rng(0).random(self._room)
            picks = np.minimum(((picks + jitter) * (total / self._room)).astype("int64"), total - 1)
        rows = np.searchsorted(ends, picks, side="right")
        return rows, picks - (ends - trips)[rows], weights[rows] * max(1, total / self._room)


def _parts(frame: Frame) -> list[Frame]:
    if isinstance(frame, Test):
        return [Test(each) for each in builder.conjuncts(frame.condition)]
    return [frame]


def _groups(frames: list[tuple[Frame, frozenset[Var]]]) -> list[list[tuple[Frame, bool]]]:
    """Frames that share variables, in order, each with whether a later one uses its variable."""
    groups: list[tuple[frozenset[Var], list[tuple[int, Frame, bool]]]] = []
    for at, (frame, free) in reversed(list(enumerate(frames))):
        own = frozenset(() if isinstance(frame, Test) else [frame.variable])
        is_used = any(own & variables for variables, _ in groups)
        if isinstance(frame, Name) and not is_used:
            continue
        variables = own | free
        joined = [each for each in groups if each[0] & variables]
        groups = [each for each in groups if not each[0] & variables]
        members = [(at, frame, is_used), *(x for _, others in joined for x in others)]
        groups.append((variables.union(*(each for each, _ in joined)), members))
    return [[x[1:] for x in sorted(members, key=lambda x: x[0])] for _, members in groups]
