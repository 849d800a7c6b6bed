"""reorder: permutes loops. Every order is legal, since no dependence constrains it."""

from typing import Any

from tedsl.schedule.state import StageState, State


def reorder(state: State, stage: StageState, *axes: Any) -> tuple[State, None]:
    positions = [stage.position(axis, "reorder") for axis in axes]
    leaves = list(stage.leaves)
    for slot, position in zip(sorted(positions), positions, strict=True):
        if positions.count(position) > 1:
            raise stage.refusal(
                "reorder", f"`{stage.leaves[position].name}` is listed twice", "list each loop once"
            )
        leaves[slot] = stage.leaves[position]
    return state.changed(stage, leaves=tuple(leaves)), None
