"""split_phases: a sum whose terms test a remainder becomes a dense sum for each remainder.

    y[t] = sum(x[(t - r) // 2] * w[r], r, where=(t - r) % 2 == 0)
    ->  y[2*u] = sum(x[u - k] * w[2*k], k),  y[2*u + 1] = sum(x[u - k] * w[2*k + 1], k)

The test may instead choose a constant, in the term or in a stage that it reads, as where zeros are
inserted. Those terms still count, since `0 * w[r]` may be NaN. But they are the same for all `t`,
so they are combined once, and each phase starts from that.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Operation, Reduction, Tensor
from tedsl.ir import builder, index
from tedsl.ir.expr import Binary, Choice, Compare, Expr, Read, Var, postorder
from tedsl.ir.rewrite import folder, rebuild, rewriter, substitute, substituter
from tedsl.schedule.primitives.restating import plain_definition, restated
from tedsl.schedule.state import StageState, State
from tedsl.support.limits import PHASES


class _Residue(NamedTuple):
    """A test which, for each remainder of `axis`, passes just one remainder of `terms`."""

    test: Expr
    period: int
    axis: IterVar
    terms: IterVar
    passed: Sequence[int]


def _remainder_tests(values: Iterable[Expr]) -> list[Compare]:
    tests = (x for x in postorder(*values) if isinstance(x, Compare) and x.op in ("eq", "ne"))
    return [
        x for x in tests if isinstance(x.a, Binary) and x.a.op == "floormod" and not x.reads_memory
    ]


def _residue(op: ComputeOp, test: Compare) -> _Residue | None:
    axes, terms = ([x for x in each if x.index in test.free] for each in (op.axis, op.reduce_axis))
    period = index.constant(test.a.operands[1]) or 0
    if (len(axes), len(terms), len(test.free)) != (1, 1, 2) or not 1 < period <= PHASES:
        return None
    is_linear = all(
        len(atoms) < 2 and {*atoms} <= test.free for atoms in index.terms(test.a.operands[0])
    )
    if (
        not is_linear
        or terms[0].start is not index.ZERO
        or not all(x.is_parameter for x in terms[0].stop.free)
    ):
        return None
    holds = index.compare("eq", test.a, test.b)
    at = lambda y, r: {axes[0].index: index.lift(y), terms[0].index: index.lift(r)}
    passed = [
        [r for r in range(period) if substitute(holds, at(y, r)) is index.TRUE]
        for y in range(period)
    ]
    if any(len(each) != 1 for each in passed):
        return None
    return _Residue(holds, period, axes[0], terms[0], [each[0] for each in passed])


class Phases:
    """What `split_phases` would do to a stage. It applies if there are `residues`."""

    def __init__(self, state: State, op: ComputeOp) -> None:
        self._op, self._spread = op, dict[Tensor, ComputeOp]()
        self.residues: list[_Residue] = []
        # The term where a test fails, unless there is then none.
        self._dropped: Expr | None = None
        self._added: list[Operation] = []
        self._samples: dict[tuple[object, ...], Tensor] = {}
        if op.reduction is None or len(op.body) > 1:
            return
        for tensor in op.input_tensors:
            source = state[tensor.op].op
            if type(source) is ComputeOp and not (source.reduction or source.carry):
                is_chosen = isinstance(source.body[0], Choice) and len(source.body) == 1
                if is_chosen and _remainder_tests(source.body):
                    self._spread[tensor] = source
        term, where = rewriter(self._inlined)(op.body[0]), op.reduction.where
        found = (_residue(op, each) for each in _remainder_tests([term, where]))
        residues = list({each.test: each for each in found if each}.values())
        axes = [x for each in residues for x in (each.axis, each.terms)]
        if len(set(axes)) < len(axes) or math.prod(x.period for x in residues) > PHASES:
            return
        failing = [_failing(each.test, [term, where]) for each in residues]
        rest = {value for value, runs in failing if runs is not index.FALSE}
        is_plain = all(runs is index.FALSE for _, runs in failing) or where is index.TRUE
        moving = {each.axis.index for each in residues}
        ranges = (end for ends in op.reduction.ranges for end in ends)
        is_even = all(x.is_parameter for end in ranges for x in end.free)
        if is_plain and is_even and len(rest) <= 1 and all(x.free.isdisjoint(moving) for x in rest):
            self.residues = residues
            self._dropped = next(iter(rest - {*op.reduction.combiner.identities}), None)

    def _inlined(self, node: Expr) -> Expr:
        if not isinstance(node, Read) or (source := self._spread.get(node.tensor)) is None:
            return node
        axes = (each.index for each in source.axis)
        return substitute(source.body[0], dict(zip(axes, node.indices, strict=True)))

    def split(self) -> tuple[ComputeOp, list[Operation], list[Tensor]]:
        """The stage's new definition, all the stages that this adds, and the phases among them."""
        op, residues = self._op, self.residues
        by_tap = self._dropped_by_tap()
        remainders = list(itertools.product(*(range(each.period) for each in residues)))
        phases = [self._phase(each, by_tap) for each in remainders]
        periods = {each.axis: each.period for each in residues}
        element = tuple(index.floordiv(x.index, periods.get(x, 1)) for x in op.axis)
        values: list[Expr] = [Read(each, element) for each in phases]
        for each in reversed(residues):
            remainder = index.floormod(each.axis.index, each.period)
            groups = [values[at : at + each.period] for at in range(0, len(values), each.period)]
            values = [_chosen(remainder, group) for group in groups]
        return ComputeOp(op.name, op.axis, values), self._added, phases

    def _stage(
        self, name: str, axes: Sequence[IterVar], value: Expr, terms: Reduction | None
    ) -> Tensor:
        self._added.append(ComputeOp(f"{self._op.name}.{name}", axes, [value], terms))
        return self._added[-1].outputs[0]

    def _over(
        self, axes: Sequence[IterVar], where: Expr, init: Expr | None = None
    ) -> Reduction | None:
        assert self._op.reduction is not None
        combiner, ranges = self._op.reduction.combiner, tuple((x.start, x.stop) for x in axes)
        start = combiner.identities if init is None else (init,)
        return Reduction(combiner, tuple(axes), ranges, where, start) if axes else None

    def _dropped_by_tap(self) -> Read | None:
        """The constant terms, combined over the reduce axes that no test mentions."""
        if self._dropped is None:
            return None
        op, taps = self._op, [each.terms for each in self.residues]
        kept = [*(each for each in op.axis if each.index in self._dropped.free), *taps]
        others = [each for each in op.reduce_axis if each not in set(taps)]
        axes = [IterVar(each.name, index.ZERO, each.stop) for each in kept]
        terms = [IterVar(each.name, each.start, each.stop, True) for each in others]
        value = substitute(self._dropped, _names([*kept, *others], [*axes, *terms]))
        tensor = self._stage("taps", axes, value, self._over(terms, index.TRUE))
        return Read(tensor, tuple(each.index for each in kept))

    def _dropped_in(self, phase: Sequence[int], by_tap: Read) -> Read:
        kept = [each for each in self._op.axis if each.index in by_tap.free]
        taps = [each.terms for each in self.residues]
        axes = [IterVar(each.name, index.ZERO, each.stop) for each in kept]
        terms = [IterVar(each.name, index.ZERO, each.stop, True) for each in taps]
        values = _names([*kept, *taps], [*axes, *terms])
        values |= {x.axis.index: index.lift(at) for x, at in zip(self.residues, phase, strict=True)}
        passes = substitute(builder.all_of(each.test for each in self.residues), values)
        assert self._op.reduction is not None
        (nothing,) = self._op.reduction.combiner.identities
        value = builder.select(passes, nothing, substitute(by_tap, values))
        tensor = self._stage("dropped", axes, value, self._over(terms, index.TRUE))
        return Read(tensor, tuple(each.index for each in kept))

    def _phase(self, phase: Sequence[int], by_tap: Read | None) -> Tensor:
        op, steps = self._op, dict[IterVar, tuple[int, int]]()
        assert op.reduction is not None
        for each, at in zip(self.residues, phase, strict=True):
            steps |= {each.axis: (each.period, at), each.terms: (each.period, each.passed[at])}
        axes, values = [], dict[Var, Expr]()
        for old in (*op.axis, *op.reduce_axis):
            period, first = steps.get(old, (1, 0))
            stop = index.ceildiv(index.sub(old.stop, first), period)
            axes.append(IterVar(old.name, old.start, stop, old.is_reduce))
            values[old.index] = index.add(index.mul(axes[-1].index, period), first)
        bind, init = substituter(values), op.reduction.init
        if by_tap is not None:
            init = tuple(op.reduction.combiner(init, [self._dropped_in(phase, by_tap)]))
        terms = self._over(axes[len(op.axis) :], bind(op.reduction.where), bind(init[0]))
        value = rewriter(self._sampled)(bind(op.body[0]))
        return self._stage(f"phase{''.join(map(str, phase))}", axes[: len(op.axis)], value, terms)

    def _sampled(self, node: Expr) -> Expr:
        """A read of every other element of a spread tensor, as one of a dense tensor."""
        if not isinstance(node, Read) or (source := self._spread.get(node.tensor)) is None:
            return node
        steps = []
        for position in node.indices:
            parts = index.terms(position)
            first = parts.pop((), 0)
            step = math.gcd(*parts.values()) or 1
            steps.append((step, first % step))
        if (key := (node.tensor, *steps)) not in self._samples:
            pairs = list(zip(source.axis, steps, strict=True))
            stops = (index.ceildiv(index.sub(x.stop, first), step) for x, (step, first) in pairs)
            axes = [IterVar(x.name, index.ZERO, n) for x, n in zip(source.axis, stops, strict=True)]
            places = (
                index.add(index.mul(x.index, n), at) for x, (n, at) in zip(axes, steps, strict=True)
            )
            value = self._inlined(Read(node.tensor, tuple(places)))
            self._samples[key] = self._stage("dense", axes, value, None)
        pairs_ = zip(node.indices, steps, strict=True)
        return Read(self._samples[key], tuple(index.floordiv(x, step) for x, (step, _) in pairs_))


def _names(old: Sequence[IterVar], new: Sequence[IterVar]) -> dict[Var, Expr]:
    return {a.index: b.index for a, b in zip(old, new, strict=True)}


def _failing(test: Expr, values: Sequence[Expr]) -> list[Expr]:
    decide = folder(rebuild, results={test: index.FALSE, builder.negate(test): index.TRUE})
    return [decide(each) for each in values]


def _chosen(remainder: Expr, values: Sequence[Expr]) -> Expr:
    result = values[-1]
    for at in reversed(range(len(values) - 1)):
        result = builder.if_then_else(index.compare("eq", remainder, at), values[at], result)
    return result


def split_phases(state: State, stage: StageState) -> tuple[State, list[Tensor]]:
    phases = Phases(state, plain_definition(stage, "split the phases of"))
    if not phases.residues:
        why = f"no test such as `(t - r) % 2 == 0` sorts its terms into at most {PHASES} phases"
        raise stage.refusal("split the phases of", why, "give a reduction that has one")
    op, added, results = phases.split()
    return restated(state, stage, op, added), results
