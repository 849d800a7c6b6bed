"""How far back a recurrence reads along each axis: its directions, and the skews that are legal."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tedsl.compute.recurrence import cell_of, declare_recurrence, declare_scan
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Expr, Var
from tedsl.ir.promote import invalid
from tedsl.schedule.analysis.dependences import (
    DependenceError,
    Witness,
    Writes,
    check_order,
    own_uses,
    witness,
)
from tedsl.schedule.analysis.model import Use
from tedsl.schedule.analysis.preview import models_of
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import State, initial_state
from tedsl.support.limits import SOUGHT_SKEW


class _Flow(NamedTuple):
    writes: Writes
    use: Use
    pairs: Set

    def distance(self, weights: Mapping[int, int]) -> Expr:
        loops, twins = [each.variable for each in self.writes.model.loops], self.writes.twins
        steps = (index.mul(index.sub(loops[at], twins[loops[at]]), x) for at, x in weights.items())
        return index.add(*steps)


class Distances:
    """The dependences of a recurrence as declared. It must be used in an isl session.

    A distance is the reader's iteration less the writer's, along an axis in its own direction.
    The states of a scan must have one rank, and count as one recurrence.
    """

    def __init__(self, op: Operation) -> None:
        members = sorted([op, *op.partners], key=lambda each: each.serial)
        state = _cell_state(members)
        for stage in state:
            if stage.key in members:
                links = (replace(each, axis=stage.leaves[-1]) for each in stage.sharing)
                state = state.changed(stage, sharing=tuple(links))
            elif stage.home is not None and stage.attachment is not None:
                state = state.changed(stage, attachment=replace(stage.attachment, axis=None))
        models = models_of(state, list(state))
        group = [models[each] for each in members]
        flows = (
            _Flow(writes, use, writes.flows(use))
            for writes in map(Writes, group)
            for use in own_uses(writes.model, group)
        )
        self._flows = [each for each in flows if not each.pairs.is_empty()]

    def _where(self, level: Sequence[int], *tests: tuple[str, Mapping[int, int]]) -> list[_Flow]:
        """Each test compares a weighted sum of distances with zero."""
        every = [*tests, *(("eq", {at: 1}) for at in level)]
        holds = lambda flow: poly.where(affine.relation(op, flow.distance(x), 0) for op, x in every)
        found = (each._replace(pairs=each.pairs & holds(each)) for each in self._flows)
        return [each for each in found if not each.pairs.is_empty()]

    def extremes(
        self, weights: Mapping[int, int], level: Sequence[int] = ()
    ) -> tuple[float, float]:
        """The range of a weighted sum of distances, where those along the axes `level` are zero."""
        ends = [poly.extremes(each.pairs, each.distance(weights)) for each in self._where(level)]
        return min((x for x, _ in ends), default=math.inf), max(
            (x for _, x in ends), default=-math.inf
        )

    def example(
        self, level: Sequence[int], axis: int | None = None, op: str = "gt"
    ) -> Witness | None:
        """A dependence with no distance along the axes `level`, and one `op` zero along `axis`."""
        found = self._where(level, *([] if axis is None else [(op, {axis: 1})]))
        return witness(*found[0]) if found else None

    def pairs(self, reader: Sequence[Var], source: Sequence[Var]) -> list[Set]:
        """The dependences as sets of the two elements' indices."""
        both = [*reader, *source]
        return [
            poly.keep(poly.image(each, both, [*writes.model.element, *writes.element]), both)
            for writes, _, each in self._flows
        ]

    def skew(self, outer: int, inner: int, is_wave: bool = False) -> int | None:
        """The least factor after which the two axes can be tiled or exchanged.

        For a wave, all dependences between them must also cross the skewed loop.
        """
        level = range(outer)
        for factor in range(SOUGHT_SKEW + 1):
            weights = {outer: factor, inner: 1}
            if self.extremes(weights, level)[0] >= 0 and not (
                is_wave and self._where(level, ("eq", weights), ("ne", {outer: 1}))
            ):
                return factor
        return None


def _cell_state(ops: Sequence[Operation]) -> State:
    return initial_state([*cell_of(ops), *ops], ops)


def recurrence(
    shape: Any, fcompute: Any, dtype: object = "float32", name: str = "recurrence"
) -> Tensor:
    """A tensor whose element at `i, j, ...` is `fcompute(itself, i, j, ...)`.

    The function may read other elements of the result, and use reductions anywhere. The axes nest
    as declared, and each runs upward, or downward if the reads need that.
    """
    op = declare_recurrence(shape, fcompute, dtype, name)
    find_directions(op)
    return op.outputs[0]


def find_directions(op: ComputeOp) -> None:
    """Has each axis of a new recurrence run the way that its reads need."""
    assert op.carry is not None
    with sessions.session(), sessions.budget(f"`{op.name}` ({op.location})"):
        distances, downward = Distances(op), set()
        for at, axis in enumerate(op.axis):
            back, forth = (distances.example(range(at), at, each) for each in ("gt", "lt"))
            if back and forth:
                raise invalid(
                    f"no direction of `{axis.name}` suits the recurrence `{op.name}`",
                    f"{back}, so it must run upward; but {forth}, which closes a cycle",
                    "read only elements on one side; clamp an index that comes from data, as in "
                    "te.min(index, i - 1)",
                )
            downward |= {at} if forth else set()
        if (cycle := distances.example(range(len(op.axis)))) is not None:
            raise invalid(
                f"an element of the recurrence `{op.name}` depends on itself",
                f"{cycle}, which is a cycle",
                "guard the read with te.if_then_else, or read another element",
            )
    op.carry = replace(op.carry, downward=frozenset(downward))


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Steps along the first dimension: `init` gives the first steps, and `update` the rest.

    `update` reads earlier steps through `state_placeholder`. With lists, there are several states,
    and the result is a list. `inputs` may list tensors that do not depend on the states.
    """
    ops = declare_scan(init, update, state_placeholder, inputs, name)
    for op in ops:
        op.label(tag, attrs)
    with sessions.session(), sessions.budget(f"`{name}` ({ops[0].location})"):
        state = _cell_state(ops)
        models = models_of(state, list(state))
        try:
            check_order([models[op] for op in ops])
        except DependenceError as error:
            raise invalid(
                f"the scan `{name}` reads a step that is not yet done",
                f"{error.witness}, which closes a cycle",
                "read the state at earlier steps only; for this step's value, read its update",
            ) from None
    return [op.outputs[0] for op in ops] if len(ops) > 1 else ops[0].outputs[0]


def legal_skews(op: ComputeOp, key: Operation, is_wave: bool) -> str | None:
    """Calls that would let a recurrence's first axes that depend on each other be rearranged."""
    distances, stage = Distances(key), f"s[{op.name}]"
    for outer, inner in itertools.combinations(range(len(op.axis)), 2):
        if factor := distances.skew(outer, inner, is_wave):
            a, b = op.axis[outer].name, op.axis[inner].name
            call = f"wave = {stage}.skew({a}, {b}, {factor})"
            if is_wave:
                return f"after `{call}` and `{stage}.reorder(wave, {a})`, `{a}` carries none"
            return f"after `{call}`, `{a}` and `wave` can be tiled, and put in any order"
    return None
