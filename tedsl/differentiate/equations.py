"""Solves for the iterations of a stage at which a read meets a given element.

    x[2*i + k] is x[y]      ->      i = (y - k) // 2, for each k with (y - k) % 2 == 0

Each equation fixes one axis, the longest, so that a gradient sums no more terms than the stage has.
Indices are polynomials here, since isl cannot follow a stride that is a free size. isl then drops
the conditions that always hold. An equation that cannot be solved becomes the key of a scatter.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tedsl.compute.axis import IterVar
from tedsl.differentiate.derivatives import is_safe
from tedsl.ir import index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Binary, Checked, Expr, Poly, Var, in_order, postorder
from tedsl.ir.rewrite import folder, rebuild, rewriter, substitute, substituter
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.boxes import Range, ends_over

Ends = tuple[Expr, Expr]
# How many divisions in one read get unknowns of their own.
_MOST_DIVISIONS = 16


@dataclass
class Solution:
    """The stage's variables have these `values`, for each point of `free` that passes the `tests`.

    `bounds` has the tests of each variable's range. Each of `keys` is an index, and its element.
    """

    values: dict[Var, Expr] = field(default_factory=dict)
    free: list[IterVar] = field(default_factory=list)
    bounds: dict[Var, list[Expr]] = field(default_factory=dict)
    tests: list[Expr] = field(default_factory=list)
    keys: list[tuple[Expr, Var]] = field(default_factory=list)


def fixed_ends(value: Expr, spans: Mapping[Var, Range]) -> Ends | None:
    """The least and the most that an index can be, in terms of sizes, if that is plain."""
    for node in (x for x in postorder(value) if not affine.is_size(x)):
        if isinstance(node, Poly):
            moving = [[x for x in atoms if not affine.is_size(x)] for atoms, _ in node.terms]
            sizes = (x for atoms, _ in node.terms if atoms[1:] for x in atoms if affine.is_size(x))
            is_plain = all(len(x) < 2 for x in moving) and all(map(_is_natural, sizes))
        elif isinstance(node, Binary) and node.op.startswith("floor"):
            is_plain = affine.is_size(node.b) and _is_natural(node.b)
        else:
            is_plain = node in spans or getattr(node, "op", "") in ("min", "max")
        if not is_plain or node.dtype != INDEX:
            return None
    return ends_over(value, spans)


def _is_natural(value: Expr) -> bool:
    return index.interval(value)[0] >= 0


def hulls(ranges: Mapping[Var, Ends]) -> dict[Var, Range]:
    """A fixed range around each of these, but for those that the data delimit."""
    found: dict[Var, Range] = {}
    for variable, (start, stop) in ranges.items():
        if (starts := fixed_ends(start, found)) and (stops := fixed_ends(stop, found)):
            found[variable] = Range(starts[0], index.sub(stops[1], starts[0]))
    return found


def solve(indices: Sequence[Expr], element: Sequence[Var], ranges: Mapping[Var, Ends]) -> Solution:
    """`ranges` has the start and stop of each of the stage's variables, outermost first."""
    return _Solver(ranges).solution(
        [*zip(map(rewriter(_unchecked), indices), element, strict=True)]
    )


def _unchecked(node: Expr) -> Expr:
    return node.index if isinstance(node, Checked) else node


class _Solver:
    def __init__(self, ranges: Mapping[Var, Ends]) -> None:
        self._ranges, self._hulls = dict(ranges), hulls(ranges)
        ragged = [ends for variable, ends in ranges.items() if variable not in self._hulls]
        # The variables that must stay loops, since the range of one that has no hull needs them.
        self._kept = {x for ends in ragged for end in ends for x in end.free if x in ranges}
        self._kept |= ranges.keys() - self._hulls.keys()
        self._values: dict[Var, Expr] = {}
        self._tests: list[Expr] = []
        self._divisions = 0
        for variable, hull in self._hulls.items():
            if hull.extent is index.ONE and variable not in self._kept:
                self._values[variable] = hull.origin

    def _unknowns(self, value: Expr) -> list[Var]:
        return [each for each in in_order(value.free) if each in self._ranges]

    def solution(self, pairs: Sequence[tuple[Expr, Var]]) -> Solution:
        pending = [*pairs]
        while True:
            pending.sort(key=lambda x: len(self._unknowns(substitute(x[0], self._values))))
            at = next((at for at, x in enumerate(pending) if self._solves(index.sub(*x))), None)
            if at is None:
                return self._finished(pending)
            del pending[at]

    def _solves(self, gap: Expr) -> bool:
        """Makes `gap` zero if it can, and else changes nothing."""
        saved = dict(self._values), [*self._tests], dict(self._ranges)
        pending = [gap]
        while pending:
            if (more := self._step(substitute(pending.pop(), self._values))) is None:
                self._values, self._tests, self._ranges = saved
                return False
            pending += more
        return True

    def _step(self, gap: Expr) -> list[Expr] | None:
        """Takes an equation one step on. Returns those that are left in its place."""
        unknowns = self._unknowns(gap)
        if gap.reads_memory and not self._is_readable(gap):
            return None
        if not unknowns:
            self._tests.append(index.compare("eq", gap, 0))
            return []
        linear = {each: index.linear_in(gap, each) for each in unknowns}
        slopes = {x: pair[0] for x, pair in linear.items() if pair and affine.is_size(pair[0])}
        if not self._kept.isdisjoint(unknowns):
            return None
        if len(slopes) < len(unknowns):
            return self._divided(gap)
        for variable, slope in slopes.items():
            if (left := self._as_digit(gap, variable, slope)) is not None:
                return left
        fixed = [each for each in unknowns if index.constant(slopes[each]) is not None]
        if not fixed:
            return None
        variable = max(fixed, key=lambda x: index.interval(self._hulls[x].extent)[1])
        wanted = index.sub(index.mul(variable, slopes[variable]), gap)
        sign = 1 if index.interval(slopes[variable])[0] > 0 else -1
        wanted, slope = index.mul(wanted, sign), index.mul(slopes[variable], sign)
        self._tests.append(index.compare("eq", index.floormod(wanted, slope), 0))
        self._assign(variable, index.floordiv(wanted, slope))
        return []

    def _is_readable(self, gap: Expr) -> bool:
        """Whether its data are known from the element alone."""
        atoms = (x for atoms in index.terms(gap) for x in atoms if x.reads_memory)
        return all(not self._unknowns(each) and is_safe(each) for each in atoms)

    def _as_digit(self, gap: Expr, variable: Var, slope: Expr) -> list[Expr] | None:
        """Fixes the `i` of `i*m + j`, if the other unknowns together stay below its slope."""
        if index.interval(slope)[1] < 0:
            gap, slope = index.mul(gap, -1), index.mul(slope, -1)
        others = index.sub(gap, index.mul(variable, slope))
        known = substitute(others, dict.fromkeys(self._unknowns(others), index.ZERO))
        rest = index.sub(others, known)
        if (ends := fixed_ends(rest, self._hulls)) is None:
            return None
        low, high = ends
        if index.interval(index.sub(index.add(slope, low), high))[0] < 1:
            return None
        wanted = index.mul(index.add(known, low), -1)
        self._assign(variable, index.floordiv(wanted, slope))
        return [index.sub(rest, index.add(low, index.floormod(wanted, slope)))]

    def _divided(self, gap: Expr) -> list[Expr] | None:
        """Gives one quotient and its remainder unknowns, and the equation that ties them."""
        atoms = (x for atoms in index.terms(gap) for x in atoms if self._unknowns(x))
        found = [x for x in atoms if isinstance(x, Binary) and x.op.startswith("floor")]
        if not found or self._divisions >= _MOST_DIVISIONS:
            return None
        a, b = found[0].operands
        ends = fixed_ends(Binary("floordiv", a, b), self._hulls)
        if ends is None:
            return None
        self._divisions += 1
        quotient = self._unknown(ends[0], index.add(ends[1], 1))
        remainder = self._unknown(index.ZERO, b)
        parts: dict[Expr, Expr] = {index.floordiv(a, b): quotient, index.floormod(a, b): remainder}
        parts = {old: new for old, new in parts.items() if isinstance(old, Binary)}
        return [
            index.sub(a, index.add(index.mul(quotient, b), remainder)),
            folder(rebuild, results=parts)(gap),
        ]

    def _unknown(self, start: Expr, stop: Expr) -> Var:
        variable = index.counter("r", start, stop)
        self._ranges[variable] = start, stop
        self._hulls[variable] = Range(start, index.sub(stop, start))
        return variable

    def _assign(self, variable: Var, value: Expr) -> None:
        bind = substituter({variable: value})
        self._values = {x: bind(each) for x, each in self._values.items()} | {variable: value}

    def _finished(self, keys: Sequence[tuple[Expr, Var]]) -> Solution:
        found = Solution()
        for variable, ends in self._ranges.items():
            if variable not in self._values:
                hull = None if variable in self._kept else self._hulls[variable]
                start, stop = (hull.origin, index.add(hull.origin, hull.extent)) if hull else ends
                start, stop = (substitute(each, self._values) for each in (start, stop))
                found.free.append(IterVar(variable.name, start, stop, is_reduce=True))
                self._assign(variable, found.free[-1].index)
        found.values, bind = self._values, substituter(self._values)
        for variable, ends in self._ranges.items():
            value, (start, stop) = found.values[variable], map(bind, ends)
            is_inside = variable in self._kept or index.is_within(
                index.sub(value, start), index.sub(stop, start)
            )
            tests = index.compare("ge", value, start), index.compare("lt", value, stop)
            found.bounds[variable] = [] if is_inside else [*tests]
        found.tests = [*map(bind, self._tests)]
        found.keys = [(bind(position), element) for position, element in keys]
        return found


def needed_tests(tests: Sequence[Expr], axes: Collection[IterVar]) -> list[Expr] | None:
    """The tests that can fail within these axes' ranges, or None if they never all hold."""
    kept = [each for each in dict.fromkeys(tests) if each is not index.TRUE]
    if index.FALSE in set(kept):
        return None
    if not kept:
        return kept
    with sessions.optional():
        sides = (x for axis in axes for x in affine.within(axis.index, axis.start, axis.stop))
        box = poly.where(filter(affine.is_affine, sides))
        sets = {each: poly.where([each]) for each in kept if affine.is_affine(each)}
        if (
            math.prod(each.n_basic_set() for each in sets.values()) < 9
            and (box & poly.where(sets)).is_empty()
        ):
            return None
        return [each for each in kept if each not in sets or not box.is_subset(sets[each])]
    return kept
