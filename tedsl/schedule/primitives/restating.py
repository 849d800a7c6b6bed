"""What the primitives that give a stage another definition have in common."""

from dataclasses import replace

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.schedule.state import StageState, State


def plain_definition(stage: StageState, action: str) -> ComputeOp:
    """The definition of a stage that may be restated."""
    op = stage.definition
    if op.is_opaque or op.carry or stage.home or stage.key.partners:
        why = "it is an extern, a recurrence or part of one"
        raise stage.refusal(action, why, "give an ordinary te.compute")
    check_unscheduled(stage, action)
    return op


def check_unscheduled(stage: StageState, action: str) -> None:
    is_arranged = stage.relations or stage.marks or stage.layout or stage.sharing
    if is_arranged or stage.attachment is not stage.home or stage.inlined or stage.prefetches:
        raise stage.refusal(action, "it has been scheduled", "make this call first")


def restated(state: State, stage: StageState, op: ComputeOp, added: list[Operation]) -> State:
    """The stage with another definition, and before it the new stages that this reads."""
    for each in added:
        each.location = stage.op.location
        fresh = replace(StageState.fresh(each), imports=stage.imports)
        state = state.inserted(fresh, before=stage.key)
    op.location = stage.op.location
    return state.changed(stage, op=op, leaves=(*op.axis, *op.reduce_axis), inherited=None)
