"""fuse: adjacent loops become one."""

from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.ir import index
from tedsl.schedule.state import Fuse, StageState, State, names


def fuse(state: State, stage: StageState, *axes: Any) -> tuple[State, IterVar]:
    positions = [stage.position(axis, "fuse") for axis in axes]
    if not positions:
        single = IterVar("singleton", index.ZERO, index.ONE)
        stage.refuse_if_input()
        return state.changed(stage.replacing(0, 0, [single], Fuse(None, None, single))), single
    if len(positions) == 2:
        # TVM takes a pair in either order.
        positions.sort()
    loops = [stage.leaves[position] for position in positions]
    first = positions[0]
    if positions != list(range(first, first + len(positions))):
        raise stage.refusal(
            f"fuse {names(loops)} of",
            f"they are not adjacent and in order: the loops are {names(stage.leaves)}",
            "bring them together with reorder first",
        )
    if len({loop.is_reduce for loop in loops}) > 1:
        raise stage.refusal(
            f"fuse {names(loops)} of",
            "that mixes reduce and spatial loops, which leaves no place for the initial value",
            "fuse each kind on its own",
        )
    outer = loops[0]
    for inner in loops[1:]:
        extent = index.mul(outer.extent, inner.extent)
        fused = IterVar(f"{outer.name}.{inner.name}.fused", index.ZERO, extent, inner.is_reduce)
        stage = stage.replacing(first, 2, [fused], Fuse(outer, inner, fused))
        outer = fused
    return state.changed(stage), outer
