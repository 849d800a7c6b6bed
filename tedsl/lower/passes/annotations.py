"""Reports annotations whose loops do not exist, and so never reach the pass that honours them."""

from tedsl.ir import stmt as s
from tedsl.ir.rewrite import statements
from tedsl.lower.program import Program
from tedsl.lower.remarks import dropped, honoured, origin_of, outcomes
from tedsl.schedule.state import State


def report_lost_annotations(state: State, program: Program) -> None:
    """`state` is the schedule as written, and `program` has just been given its loops."""
    nests = (*program.setup, *program.nests)
    loops = [each for nest in nests for each in statements(nest.code) if isinstance(each, s.For)]
    calls = {id(loop.origin.location) for loop in loops if loop.origin}
    for loop in loops:
        if loop.kind == "parallel":
            honoured(loop.origin)
    with_loops = {each.stage.key for nest in nests if nest.model for each in nest.model.family()}
    for stage in state:
        for axis, mark in stage.marks.items():
            origin = origin_of(stage, axis)
            if id(mark.location) in calls or outcomes().mentions(origin):
                continue
            if stage.inlined is not None:
                dropped(origin, "the stage is inlined", "annotate the loops of its reader")
            elif stage.key not in with_loops:
                why = "the stage runs no loops, since it is not needed or is only a view"
                dropped(origin, why, "remove the call")
            elif mark.kind in ("parallel", "vectorized"):
                why = "the loop makes at most one trip"
                dropped(origin, why, "choose a longer loop, or fuse this one with its neighbour")
