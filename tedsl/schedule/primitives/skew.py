"""skew: shifts a loop by a multiple of another, so that they can be tiled or exchanged.

for i in range(m):             for i in range(m):
    for j in range(n):    ->       for wave in range(i, i + n):
        body(i, j)                     body(i, wave - i)
"""

import numbers
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.ir import index
from tedsl.schedule.analysis.loop_map import skewed_extent
from tedsl.schedule.state import Skew, StageState, State
from tedsl.support.limits import SKEW_FACTOR


def skew(
    state: State, stage: StageState, outer: Any, inner: Any, factor: Any
) -> tuple[State, IterVar]:
    position = stage.position(inner, "skew")
    outer, inner = stage.leaves[stage.position(outer, "skew by")], stage.leaves[position]
    action = f"skew `{inner.name}` of"
    if outer is inner or outer.is_reduce != inner.is_reduce:
        raise stage.refusal(action, "give two loops, both spatial or both reduce")
    if not isinstance(factor, numbers.Integral) or not abs(int(factor)) <= SKEW_FACTOR:
        remedy = f"give a whole number from -{SKEW_FACTOR} to {SKEW_FACTOR}"
        raise stage.refusal(action, f"the factor is {factor!r:.60}", remedy)
    extent = skewed_extent(outer.extent, inner.extent, int(factor))
    skewed = IterVar(f"{inner.name}.skewed", index.ZERO, extent, inner.is_reduce)
    relation = Skew(outer, inner, skewed, int(factor))
    return state.changed(stage.replacing(position, 1, [skewed], relation)), skewed
