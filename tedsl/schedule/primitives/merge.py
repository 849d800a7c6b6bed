"""merge: one stage of several values does the work of several reductions over the same terms."""

from collections.abc import Sequence
from dataclasses import replace

from tedsl.compute.tensor import Combiner, ComputeOp, Operation, Reduction, Tensor
from tedsl.ir.expr import Read, Var
from tedsl.ir.rewrite import substituter
from tedsl.schedule.primitives.restating import plain_definition, restated
from tedsl.schedule.state import StageState, State


def on_axes_of(op: ComputeOp, other: ComputeOp) -> ComputeOp | None:
    """A reduction on another's axes, if both have one shape and take the same terms."""
    ours, theirs = op.reduction, other.reduction
    if (
        not ours
        or not theirs
        or (len(op.axis), len(ours.axes)) != (len(other.axis), len(theirs.axes))
    ):
        return None
    pairs = zip((*op.axis, *ours.axes), (*other.axis, *theirs.axes), strict=True)
    moved = op.mapped(substituter({a.index: b.index for a, b in pairs}), other.axis, theirs.axes)
    assert moved.reduction is not None
    sides = (
        (*shape.extents, terms.where, *(end for ends in terms.ranges for end in ends))
        for shape, terms in ((op, moved.reduction), (other, theirs))
    )
    return moved if all(a is b for a, b in zip(*sides, strict=True)) else None


def merge(state: State, stages: Sequence[StageState]) -> tuple[State, list[Tensor]]:
    first = plain_definition(stages[0], "merge")
    keys = {each.key for each in stages}
    parts = []
    for stage in stages:
        moved = on_axes_of(plain_definition(stage, "merge"), first)
        if moved is None or len(keys) < max(len(stages), 2):
            why = f"it is not another reduction of the shape and the ranges of `{first.name}`"
            raise stage.refusal("merge", why, "share the loops of other stages with compute_with")
        if len(keys & state.needed_by([stage.key]).stages.keys()) > 1:
            raise stage.refusal("merge", "it needs the result of another", "leave that one out")
        parts.append(moved)
    whole = ComputeOp(
        "+".join(each.name for each in stages),
        first.axis,
        [value for each in parts for value in each.body],
        _joined([each.reduction for each in parts if each.reduction]),
    )
    results, added = iter(whole.outputs), list[Operation]([whole])
    for stage in stages:
        op = stage.definition
        element = tuple(axis.index for axis in op.axis)
        copy = ComputeOp(op.name, op.axis, [Read(next(results), element) for _ in op.body])
        state, added = restated(state, state[stage.key], copy, added), []
    return _producers_first(state), list(whole.outputs)


def _joined(reductions: Sequence[Reduction]) -> Reduction:
    left, right, results = [], [], []
    for combiner in (each.combiner for each in reductions):
        sides = [[Var(x.name, x.dtype) for x in each] for each in (combiner.left, combiner.right)]
        left += sides[0]
        right += sides[1]
        results += combiner(*sides)
    name = "+".join(dict.fromkeys(each.combiner.name for each in reductions))
    identities = tuple(x for each in reductions for x in each.combiner.identities)
    combiner = Combiner(name, tuple(left), tuple(right), tuple(results), identities)
    return replace(
        reductions[0], combiner=combiner, init=tuple(x for each in reductions for x in each.init)
    )


def _producers_first(state: State) -> State:
    """Holds back each stage until all that it reads has come, and otherwise keeps their order."""
    order: dict[Operation, StageState] = {}
    waiting: list[StageState] = []
    for stage in state:
        waiting.append(stage)
        is_ready = lambda each: all(x.op in order for x in each.op.input_tensors)
        while ready := next(filter(is_ready, waiting), None):
            order[ready.key] = ready
            waiting.remove(ready)
    return replace(state, stages=order)
