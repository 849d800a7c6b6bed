"""Reports annotations whose loops do not exist, and so never reach the pass that honours them."""

from dataclasses import replace

from tedsl.ir import stmt as s
from tedsl.ir.rewrite import statements
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import dropped, honoured, origin_of, outcomes
from tedsl.schedule.state import State


def note_annotations(nest: Nest) -> Nest:
    """Notes the calls that annotated the loops which a nest has just been given."""
    loops = [each for each in statements(nest.code) if isinstance(each, s.For) and each.origin]
    for loop in (each for each in loops if each.kind == "parallel"):
        honoured(loop.origin)
    calls = {id(x.origin.location): x.origin.location for x in loops if x.origin}
    return replace(nest, calls=tuple(calls.values()))


def report_lost_annotations(state: State, program: Program) -> None:
    """`state` is the schedule as written."""
    calls = {id(each) for nest in program.all_nests for each in nest.calls}
    with_loops = {key for nest in program.all_nests for key in nest.stages}
    for stage in state:
        for axis, mark in stage.marks.items():
            if id(mark.location) in calls or outcomes().mentions(origin := origin_of(stage, axis)):
                continue
            if stage.inlined is not None:
                dropped(origin, "the stage is inlined", "annotate the loops of its reader")
            elif stage.key not in with_loops:
                why = "the stage runs no loops, since it is not needed or is only a view"
                dropped(origin, why, "remove the call")
            elif mark.kind in ("parallel", "vectorized"):
                why = "the loop makes at most one trip"
                dropped(origin, why, "choose a longer loop, or fuse this one with its neighbour")
