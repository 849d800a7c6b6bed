"""Splits each long vectorised reduce loop, whose partial results must fit in registers."""

import math
from dataclasses import replace

from tedsl.compute.tensor import ComputeOp
from tedsl.ir import index
from tedsl.lower.draft import Draft
from tedsl.lower.passes.inline import summed_terms
from tedsl.lower.sum_instructions import terms_per_instruction
from tedsl.schedule.analysis.loop_map import declared_loops
from tedsl.schedule.primitives.split import split
from tedsl.support.limits import MAX_LANES, WRITTEN_OUT_VECTORS
from tedsl.target import Target


def strip_mine_reductions(draft: Draft) -> Draft:
    state = draft.state
    for stage in draft.state:
        marked = [x for x in stage.leaves if x.is_reduce and stage.kind(x) == "vectorized"]
        extents = declared_loops(stage)[0].extents if marked else {}
        for axis in marked:
            count, loop = index.constant(extents[axis]), axis
            terms = _terms_in_a_lane(stage.definition, draft.target)
            lanes = draft.target.lanes(max(each.dtype.bits for each in stage.definition.body))
            if count is None or count > max(MAX_LANES, WRITTEN_OUT_VECTORS * lanes):
                # Two registers' worth, so that one addition need not wait for the last.
                count = min(2 * terms * lanes, MAX_LANES)
                state, (_, loop) = split(state, state[stage.key], axis, count)
            mark = replace(stage.marks[axis], terms=math.gcd(terms, count))
            state = state.changed(state[stage.key], marks={**state[stage.key].marks, loop: mark})
    return replace(draft, state=state)


def _terms_in_a_lane(op: ComputeOp, target: Target) -> int:
    """How many iterations share a partial result, which lets an instruction such as `sdot` in."""
    is_one_sum = len(op.body) == 1 and summed_terms(op)
    return terms_per_instruction(target, op.body[0]) if is_one_sum else 1
