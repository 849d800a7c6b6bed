"""`ops.schedule`: the automatic scheduler, for the target that the operators were declared for."""

from typing import Any

from tedsl import te
from tedsl.autoschedule.scheduler import autoschedule
from tedsl.errors import ScheduleError, user_location
from tedsl.support.garbage import fewer_collections
from tedsl.target.target import Target, as_target
from tedsl.te import Schedule


def schedule(outputs: Any, target: str | Target | None = None) -> Schedule:
    """A fast schedule, still editable, for these tensors and all that leads to them.

    List every tensor that will be an argument: the others may be inlined or laid out anew.
    """
    s = te.create_schedule(outputs)
    given = (stage.op.attrs.get("target") for stage in s.stages)
    declared = [each for each in given if isinstance(each, Target)]
    machine = declared[0] if declared and target is None else as_target(target)
    if any(each.architecture is not machine.architecture for each in declared):
        raise ScheduleError(
            f"an operator is for another architecture than `{machine}` ({user_location()})",
            "declare the operators under `with tedsl.Target(...):`",
        )
    with fewer_collections():
        autoschedule(s, machine)
    return s
