"""Primitives that say where a stage is computed."""

from collections import deque
from typing import Any

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.schedule.analysis.groups import mismatch, partners
from tedsl.schedule.calls import call_site
from tedsl.schedule.state import Attachment, Sharing, StageState, State


def compute_at(
    state: State, stage: StageState, parent: StageState, axis: Any
) -> tuple[State, None]:
    stage.refuse_if_input()
    if not any(_reads(state, each, stage.key) for each in partners(state, parent)):
        raise stage.refusal(
            "attach",
            f"`{parent.name}` does not read it, directly or through other stages",
            "attach a producer inside one of its consumers",
        )
    around = parent
    while around.key is not stage.key and around.attachment is not None:
        around = state[around.attachment.parent]
    if around.key is stage.key:
        raise stage.refusal(
            "attach",
            f"`{parent.name}` is computed inside it",
            "attach it in a consumer that lies outside its own loops",
        )
    state = state.restarted(parent.key, [axis])
    parent = state[parent.key]
    # As in TVM, an axis that has already been split or fused is accepted too.
    heir = parent.successor(axis) if hasattr(axis, "is_reduce") else None
    loop = parent.leaves[parent.position(axis if heir is None else heir, "attach at")]
    attachment = Attachment(parent.key, loop, call_site())
    for key in (*stage.key.partners, stage.key):
        state = state.changed(state[key], attachment=attachment, inlined=None)
    return state, None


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
    if stage.op.carry is not None or stage.op.is_opaque:
        kind = "an extern" if stage.op.is_opaque else "a recurrence, which reads its own storage"
        raise stage.refusal("inline", f"it is {kind}", "attach it with compute_at, or leave it")
    if stage.definition.reduction is not None:
        raise stage.refusal(
            "inline",
            "it is a reduction, which needs loops and somewhere to keep its running value",
            "put it inside its consumer with compute_at, or leave it with compute_root",
        )
    state = _unshared(state, stage)
    return state.changed(state[stage.key], attachment=None, inlined=call_site(), rolling=None), None


def compute_root(state: State, stage: StageState) -> tuple[State, None]:
    """A stage in a recurrence's cell goes back to its default place in that recurrence."""
    state, home = _unshared(state, stage), stage.home if isinstance(stage.op, ComputeOp) else None
    for key in (*stage.key.partners, stage.key):
        state = state.changed(state[key], attachment=home, inlined=None, rolling=None)
    return state, None


def _unshared(state: State, stage: StageState, other: StageState | None = None) -> State:
    """Undoes a stage's `compute_with` calls: all, or the one with `other`."""
    for link in stage.sharing:
        if link.location is not None and (other is None or link.other is other.key):
            for key, gone in ((stage.key, link.other), (link.other, stage.key)):
                kept = (x for x in state[key].sharing if x.other is not gone or x.location is None)
                state = state.changed(state[key], sharing=tuple(kept))
    return state


def compute_with(
    state: State, stage: StageState, other: StageState, axis: Any
) -> tuple[State, None]:
    stage.refuse_if_input()
    depth, action = other.position(axis, "share") + 1, f"share the loops of `{other.name}` with"
    if other.key is stage.key or (other.key in stage.key.partners and stage.op.is_opaque):
        raise stage.refusal(action, "they are one nest already", "give another stage")
    if stage.inlined or other.inlined:
        raise stage.refusal(action, "one of them is inlined", "give it loops with compute_root")
    if problem := mismatch(stage, other, depth):
        raise stage.refusal(action, *problem)
    state = _unshared(state, stage, other)
    for a, b in ((stage.key, other.key), (other.key, stage.key)):
        link = Sharing(b, state[a].leaves[depth - 1], call_site())
        state = state.changed(state[a], sharing=(*state[a].sharing, link))
    # A shared loop is one loop, so it has one annotation: the other stage's, if both have one.
    for level in range(depth):
        mark = other.marks.get(other.leaves[level]) or stage.marks.get(stage.leaves[level])
        for each in partners(state, state[stage.key], level) if mark else ():
            loop = each.leaves[level]
            if mark and each.kind(loop) not in (None, mark.kind):
                each = each.unmarked([loop], "shared it with an annotated loop", "annotate one")
            state = state.changed(each, marks={**each.marks, loop: mark})
    return state, None


def rolling_buffer(state: State, stage: StageState) -> tuple[State, None]:
    stage.refuse_if_input()
    if stage.op.is_opaque or stage.key.partners:
        why = "it is always computed whole"
        raise stage.refusal("make a rolling buffer of", why, "roll a s.cache_read of it")
    return state.changed(stage, rolling=call_site()), None
