"""Primitives that say where a stage is computed."""

from collections import deque
from typing import Any

from tedsl.compute.tensor import Operation
from tedsl.schedule.calls import call_site
from tedsl.schedule.state import Attachment, StageState, State


def compute_at(
    state: State, stage: StageState, parent: StageState, axis: Any
) -> tuple[State, None]:
    stage.refuse_if_input()
    if not _reads(state, parent, stage.key):
        raise stage.refusal(
            "attach",
            f"`{parent.name}` does not read it, directly or through other stages",
            "attach a producer inside one of its consumers",
        )
    state = state.restarted(parent.key, [axis])
    parent = state[parent.key]
    # As in TVM, an axis that has already been split or fused is accepted too.
    heir = parent.successor(axis) if hasattr(axis, "is_reduce") else None
    loop = parent.leaves[parent.position(axis if heir is None else heir, "attach at")]
    attachment = Attachment(parent.key, loop, call_site())
    return state.changed(stage, attachment=attachment, inlined=None), None


def _reads(state: State, consumer: StageState, producer: Operation) -> bool:
    """Searches the nearest stages first, since a producer is seldom far from its consumer."""
    seen, pending = set(), deque([consumer])
    while pending and producer not in seen:
        for tensor in pending.popleft().op.mentioned:
            if tensor.op not in seen:
                seen.add(tensor.op)
                pending.append(state[tensor.op])
    return producer in seen


def compute_inline(state: State, stage: StageState) -> tuple[State, None]:
    if stage.definition.reduction is not None:
        raise stage.refusal(
            "inline",
            "it is a reduction, which needs loops and somewhere to keep its running value",
            "put it inside its consumer with compute_at, or leave it with compute_root",
        )
    return state.changed(stage, attachment=None, inlined=call_site(), rolling=None), None


def compute_root(state: State, stage: StageState) -> tuple[State, None]:
    return state.changed(stage, attachment=None, inlined=None, rolling=None), None


def rolling_buffer(state: State, stage: StageState) -> tuple[State, None]:
    stage.refuse_if_input()
    return state.changed(stage, rolling=call_site()), None
