"""Gathers what each element of a tensor receives from its readers, into a stage: its *adjoint*."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tedsl.compute.axis import IterVar
from tedsl.compute.reducers import sum_
from tedsl.compute.tensor import ComputeOp, Reduction, Tensor
from tedsl.differentiate.derivatives import Flow, Pull, is_safe, zero_like
from tedsl.differentiate.equations import Ends, Solution, fixed_ends, hulls, needed_tests, solve
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INT64
from tedsl.ir.expr import Expr, Read, Var
from tedsl.ir.fusion import fused
from tedsl.ir.rewrite import rewriter, substitute, substituter
from tedsl.schedule.primitives.blocks import bound_of

# Along an axis of at most this many terms, a test is cheaper than a range that varies.
_SHORT = 16


class Adjoint(NamedTuple):
    """It has the shape of its tensor, and then the extra dimensions of a Jacobian."""

    tensor: Tensor
    has_zeros: bool = False


def axes_over(extents: Sequence[Expr], names: Sequence[str] = ()) -> list[IterVar]:
    labels = [*names, *(f"i{at}" for at in range(len(names), len(extents)))]
    return [IterVar(name, index.ZERO, n) for name, n in zip(labels, extents, strict=True)]


def with_own_axes(op: ComputeOp) -> ComputeOp:
    """A copy that shares no axis with it."""
    axes = axes_over(op.extents, [each.name for each in op.axis])
    names: dict[Var, Expr] = {a.index: b.index for a, b in zip(op.axis, axes, strict=True)}
    terms = []
    for axis, (start, stop) in zip(
        op.reduce_axis, op.reduction.ranges if op.reduction else (), strict=True
    ):
        terms.append(IterVar(axis.name, substitute(start, names), substitute(stop, names), True))
        names[axis.index] = terms[-1].index
    rename, mark = substituter(names), rewriter(fused)
    return op.mapped(lambda each: mark(rename(each)), axes, terms)


def stage(name: str, axes: Sequence[IterVar], value: Expr) -> Tensor:
    return with_own_axes(ComputeOp(name, axes, [value])).outputs[0]


def summed(name: str, axes: Sequence[IterVar], term: Expr, over: Reduction) -> Tensor:
    """The sum of the terms that another reduction would take."""
    combiner = sum_.combiner([term.dtype])
    reduction = replace(over, combiner=combiner, init=combiner.identities)
    return with_own_axes(ComputeOp(name, axes, [term], reduction)).outputs[0]


def lazily(tests: Sequence[Expr]) -> Expr:
    """Whether all hold. One that reads is evaluated only if those before it hold."""
    return guarded(tests[:-1], tests[-1]) if tests else index.TRUE


def guarded(tests: Sequence[Expr], value: Expr) -> Expr:
    plain = builder.all_of(each for each in tests if not each.reads_memory)
    for test in reversed([plain, *(each for each in tests if each.reads_memory)]):
        is_plain = value.dtype == "bool" and not value.reads_memory
        value = (
            builder.all_of([test, value])
            if is_plain
            else builder.if_then_else(test, value, zero_like(value))
        )
    return value


class Total:
    """The adjoint of one tensor, so far. `extra` are the axes that a Jacobian adds."""

    def __init__(self, tensor: Tensor, extra: Sequence[IterVar]) -> None:
        self.name, self._rank = f"d_{tensor.name}", tensor.ndim
        self.axes = [*axes_over(tensor.op.extents, [x.name for x in tensor.op.axis]), *extra]
        self._zero = builder.const(0, tensor.dtype.widened)
        self._parts: list[Expr] = []
        self.has_zeros = False

    def add_whole(self, adjoint: Adjoint) -> None:
        self._parts.append(Read(adjoint.tensor, tuple(each.index for each in self.axes)))
        self.has_zeros |= adjoint.has_zeros

    @property
    def value(self) -> Expr:
        parts = self._parts or [self._zero]
        return functools.reduce(functools.partial(builder.binary, "add"), parts)

    def adjoint(self) -> Adjoint:
        value = self.value
        if isinstance(value, Read) and value.tensor.ndim == len(self.axes):
            sides = zip(value.indices, value.tensor.op.extents, self.axes, strict=True)
            if all(n is x.stop and (at is x.index or n is index.ONE) for at, n, x in sides):
                return Adjoint(value.tensor, self.has_zeros)
        return Adjoint(stage(self.name, self.axes, value), self.has_zeros)

    def add(self, pull: Pull, ranges: Mapping[Var, Ends]) -> None:
        """Adds what a read receives, over all the iterations of its stage."""
        element = [each.index for each in self.axes[: self._rank]]
        found = solve(pull.read.indices, element, ranges)
        bind, flow = substituter(found.values), pull.flow
        term = self._with_border(flow, found, ranges, pull.guards)
        guards = (x for each in pull.guards for x in builder.conjuncts(bind(each)))
        limits = (x for position, at in found.keys for x in _limits(position, at))
        written = [
            *(x for each in found.bounds.values() for x in each),
            *found.tests,
            *limits,
            *guards,
        ]
        tests = needed_tests(written, [*self.axes, *found.free])
        if tests is None:
            return
        self.has_zeros |= flow.has_zeros or bool(tests or found.keys)
        as_number = functools.partial(builder.cast, INT64)
        keys = [e.Compare("eq", as_number(position), as_number(at)) for position, at in found.keys]
        late = [x for x in tests if x.reads_memory] if is_safe(*pull.read.indices) else []
        early = [each for each in tests if each not in set(late)]
        if not found.free:
            self._parts.append(guarded([*tests, *keys], term))
            return
        terms, early = _tightened(found.free, early) if not keys else (found.free, early)
        rename = substituter({a.index: b.index for a, b in zip(found.free, terms, strict=True)})
        where = guarded(early, builder.all_of(keys)) if keys else lazily(early)
        ends = tuple((each.start, each.stop) for each in terms)
        over = Reduction(sum_.combiner([term.dtype]), tuple(terms), ends, rename(where), ())
        total = summed(f"{self.name}.sum", self.axes, rename(guarded(late, term)), over)
        self._parts.append(Read(total, tuple(each.index for each in self.axes)))

    def _with_border(
        self, flow: Flow, found: Solution, ranges: Mapping[Var, Ends], guards: Sequence[Expr]
    ) -> Expr:
        """The term. If it is an adjoint times a weight, as in a convolution's gradient, the
        adjoint gets a border of zeros, and the tests of its bounds are taken out of `found`."""
        bind, value = substituter(found.values), flow.value
        head = value.a if isinstance(value, e.Binary) and value.op == "mul" else None
        if not isinstance(head, Read) or not found.free or found.keys or guards:
            return bind(value)
        spans = hulls({x.index: (x.start, x.stop) for x in (*self.axes, *found.free)})
        terms, axes = {each.index for each in found.free}, axes_over(head.tensor.op.extents)
        place, inside = [*map(bind, head.indices)], list[Expr]()
        inner: list[Expr] = [each.index for each in axes]
        for at, variable in enumerate(head.indices):
            is_own = isinstance(variable, Var) and variable not in value.operands[1].free
            is_window = is_own and len(place[at].free) > 1 and place[at].free & terms
            if not is_window or place[at].reads_memory or not isinstance(variable, Var):
                continue
            is_used = any(variable in end.free for ends in ranges.values() for end in ends)
            if is_used or (ends := fixed_ends(place[at], spans)) is None:
                continue
            low, high = ends
            size = index.maximum(index.add(index.sub(high, low), 1), 0)
            axes[at] = IterVar(axes[at].name, index.ZERO, size)
            inner[at], place[at] = index.add(axes[at].index, low), index.sub(place[at], low)
            inside += (
                index.compare("ge", inner[at], 0),
                index.compare("lt", inner[at], ranges[variable][1]),
            )
            found.bounds[variable] = []
        if not inside:
            return bind(value)
        border = stage(
            f"{head.tensor.name}.pad", axes, guarded(inside, Read(head.tensor, tuple(inner)))
        )
        return builder.binary("mul", Read(border, tuple(place)), bind(value.operands[1]))


def _limits(position: Expr, element: Var) -> list[Expr]:
    """What isl can know of an index that clamps data. A recurrence's direction may depend on it."""
    if not isinstance(position, e.Binary) or position.op not in ("min", "max"):
        return []
    sides = [x for x in position.operands if position.reads_memory and not x.reads_memory]
    return [index.compare("le" if position.op == "min" else "ge", element, x) for x in sides]


def _tightened(terms: Sequence[IterVar], tests: Sequence[Expr]) -> tuple[list[IterVar], list[Expr]]:
    """Moves each test that bounds a long axis into its range, as in a sum over a triangle."""
    found: list[IterVar] = []
    names: dict[Var, Expr] = {}
    left = list(tests)
    for at, axis in enumerate(terms):
        start, stop, later = axis.start, axis.stop, {each.index for each in terms[at + 1 :]}
        for test in [*left] if index.interval(axis.extent)[1] > _SHORT else ():
            if bound := bound_of(test, axis.index, later):
                left = [each for each in left if each is not test]
                start = start if bound[0] else index.maximum(start, bound[1])
                stop = index.minimum(stop, bound[1]) if bound[0] else stop
        found.append(IterVar(axis.name, substitute(start, names), substitute(stop, names), True))
        names[axis.index] = found[-1].index
    return found, left
