"""Splits each long vectorised reduce loop, whose partial results must fit in registers."""

from dataclasses import replace

from tedsl.compute.axis import IterVar
from tedsl.ir import index
from tedsl.ir.dtypes import MAX_LANES
from tedsl.lower.draft import Draft
from tedsl.schedule.loop_map import declared_loops
from tedsl.schedule.primitives.split import split
from tedsl.schedule.state import StageState


def strip_mine_reductions(draft: Draft) -> Draft:
    state = draft.state
    for stage in draft.state:
        for axis in _long_vector_reductions(stage):
            # Two registers' worth, so that one addition need not wait for the last.
            lanes = 2 * draft.target.lanes(max(each.dtype.bits for each in stage.definition.body))
            state, (_, inner) = split(state, state[stage.key], axis, min(lanes, MAX_LANES))
            marks = {**state[stage.key].marks, inner: stage.marks[axis]}
            state = state.changed(state[stage.key], marks=marks)
    return replace(draft, state=state)


def _long_vector_reductions(stage: StageState) -> list[IterVar]:
    marked = [axis for axis in stage.leaves if axis.is_reduce and stage.kind(axis) == "vectorized"]
    extents = declared_loops(stage)[0].extents if marked else {}
    counts = {axis: index.constant(extents[axis]) for axis in marked}
    return [axis for axis, count in counts.items() if count is None or count > MAX_LANES]
