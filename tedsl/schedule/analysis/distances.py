"""How far back a recurrence reads along each axis: its directions, and the skews that are legal."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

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
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import State, initial_state
from tedsl.support.limits import SOUGHT_SKEW


class Distances:
    """The dependences of a recurrence as declared. It must be used in an isl session.

    A distance is the reader's iteration less the writer's, along an axis in its own direction.
    """

    def __init__(self, op: Operation) -> None:
        state = _cell_state([op])
        for stage in state:
            if stage.home is not None and stage.attachment is not None:
                state = state.changed(stage, attachment=replace(stage.attachment, axis=None))
        models = models_of(state, list(state))
        self._writes = writes = Writes(models[op])
        self._flows = [(use, writes.flows(use)) for use in own_uses(models[op], [models[op]])]
        self._flows = [each for each in self._flows if not each[1].is_empty()]
        self._axes = [index.sub(x.variable, writes.twins[x.variable]) for x in models[op].loops]

    def _distance(self, weights: Mapping[int, int]) -> Expr:
        return index.add(*(index.mul(self._axes[at], each) for at, each in weights.items()))

    def _where(self, level: Sequence[int], *more: Expr) -> list[tuple[Use, Set]]:
        tests = poly.where([*more, *(poly.relation("eq", self._axes[at], 0) for at in level)])
        found = ((use, pairs & tests) for use, pairs in self._flows)
        return [each for each in found if not each[1].is_empty()]

    def extremes(
        self, weights: Mapping[int, int], level: Sequence[int] = ()
    ) -> tuple[float, float]:
        """The range of a weighted sum of distances, where those along the axes `level` are zero."""
        ends = [poly.extremes(pairs, self._distance(weights)) for _, pairs in self._where(level)]
        return min((x for x, _ in ends), default=math.inf), max(
            (x for _, x in ends), default=-math.inf
        )

    def example(
        self, level: Sequence[int], axis: int | None = None, op: str = "gt"
    ) -> Witness | None:
        """A dependence with no distance along the axes `level`, and one `op` zero along `axis`."""
        more = [] if axis is None else [poly.relation(op, self._axes[axis], 0)]
        found = self._where(level, *more)
        return witness(self._writes, *found[0]) if found else None

    def pairs(self, reader: Sequence[Var], source: Sequence[Var]) -> list[Set]:
        """The dependences as sets of the two elements' indices."""
        elements = [*self._writes.model.element, *self._writes.element]
        both = [*reader, *source]
        return [poly.keep(poly.image(each, both, elements), both) for _, each in self._flows]

    def skew(self, outer: int, inner: int, is_wave: bool = False) -> int | None:
        """The least factor after which the two axes can be tiled or exchanged.

        For a wave, all dependences between them must also cross the skewed loop.
        """
        level = range(outer)
        for factor in range(SOUGHT_SKEW + 1):
            weights = {outer: factor, inner: 1}
            if self.extremes(weights, level)[0] >= 0:
                on_wave = poly.relation("eq", self._distance(weights), 0)
                moves = poly.relation("ne", self._axes[outer], 0)
                if not is_wave or not self._where(level, on_wave, moves):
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
    assert op.carry is not None
    with poly.session(), poly.budget(f"`{op.name}` ({op.location})"):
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
    return op.outputs[0]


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
    with poly.session(), poly.budget(f"`{name}` ({ops[0].location})"):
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
