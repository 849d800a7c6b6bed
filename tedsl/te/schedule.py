"""TVM's `te.schedule`: the classes of schedules, and its two helpers that inline."""

from collections.abc import Callable

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp
from tedsl.compute.tvm_names import absent
from tedsl.ir.expr import Read, postorder
from tedsl.schedule.handles import Schedule, create_schedule, current_state
from tedsl.schedule.stage import Stage

__all__ = [
    "AutoInlineElemWise",
    "AutoInlineInjective",
    "IterVar",
    "Schedule",
    "Stage",
    "create_schedule",
]


def AutoInlineInjective(s: Schedule) -> None:
    """Inlines each stage that has no reduction, is not an output, and has had no call."""
    _inline(s, lambda op: True)


def AutoInlineElemWise(s: Schedule) -> None:
    """Like `AutoInlineInjective`, for just the stages that read everything at their own indices."""

    def is_elementwise(op: ComputeOp) -> bool:
        reads = (each for each in postorder(*op.body) if isinstance(each, Read))
        return all(
            [*map(id, each.indices)] == [id(axis.index) for axis in op.axis] for each in reads
        )

    _inline(s, is_elementwise)


def _inline(s: Schedule, is_wanted: Callable[[ComputeOp], bool]) -> None:
    state = current_state(s)
    stored = {*state.outputs, *(x.attachment.parent for x in state if x.attachment)}
    stored |= {x.op for stage in state if stage.op.is_opaque for x in stage.op.input_tensors}
    for stage in state:
        op = stage.op
        is_map = isinstance(op, ComputeOp) and not (op.reduce_axis or op.carry or op.is_opaque)
        if (
            is_map
            and stage.previous is None
            and stage.key not in stored
            and is_wanted(stage.definition)
        ):
            s[stage.key].compute_inline()


def __getattr__(name: str) -> object:
    raise absent("te.schedule", name)
