"""split and tile: one loop becomes an outer and an inner one."""

from dataclasses import replace
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.shapes import as_bound
from tedsl.errors import DeclarationError, LimitError, user_location
from tedsl.ir import index
from tedsl.ir.expr import Expr
from tedsl.schedule.analysis.loop_map import split_extents
from tedsl.schedule.primitives.reorder import reorder
from tedsl.schedule.sets.affine import is_size
from tedsl.schedule.state import Split, StageState, State
from tedsl.support.limits import LOOP_DEPTH, SYMBOLIC_TILE


def split(
    state: State, stage: StageState, parent: Any, factor: Any = None, nparts: Any = None
) -> tuple[State, tuple[IterVar, IterVar]]:
    position = stage.position(parent, "split")
    axis = stage.leaves[position]
    if (factor is None) == (nparts is None):
        raise stage.refusal(
            f"split `{axis.name}` of",
            "give either `factor`, the inner extent, or `nparts`, the outer extent",
        )
    if len(stage.leaves) >= LOOP_DEPTH:
        raise LimitError(
            f"the stage `{stage.name}` cannot have over {LOOP_DEPTH} loops ({user_location()})",
            "split fewer times",
        )
    count = _count(stage, axis, nparts if factor is None else factor)
    relation = Split(axis, axis, axis, *((None, count) if factor is None else (count, None)))
    extents = split_extents(relation, axis.extent, True)
    if axis.extent.free and _stride(stage, axis) * (index.constant(count) or 1) > SYMBOLIC_TILE:
        raise LimitError(
            f"the factors of a symbolic axis of `{stage.name}` multiply to more than "
            f"{SYMBOLIC_TILE}, which could overflow an index ({user_location()})",
            "use smaller factors",
        )
    outer, inner = (
        IterVar(f"{axis.name}.{part}", index.ZERO, extent, axis.is_reduce)
        for part, extent in zip(("outer", "inner"), extents, strict=True)
    )
    changed = stage.replacing(
        position, 1, [outer, inner], replace(relation, outer=outer, inner=inner)
    )
    return state.changed(changed), (outer, inner)


def _stride(stage: StageState, axis: IterVar) -> int:
    """The product of the constant factors that have been split off below a loop."""
    stride = 1
    for each in reversed(stage.relations):
        if isinstance(each, Split) and (each.outer is axis or each.inner is axis):
            stride *= (index.constant(each.inner.stop) or 1) if each.outer is axis else 1
            axis = each.parent
    return stride


def _count(stage: StageState, axis: IterVar, given: Any) -> Expr:
    try:
        count = as_bound(given, "the factor")
    except DeclarationError:
        count = index.ZERO
    if not is_size(count) or index.interval(count)[1] <= 0:
        raise stage.refusal(
            f"split `{axis.name}` of",
            f"{given!r} is not a usable number of iterations",
            "give a positive integer, or an expression of sizes",
        )
    return index.maximum(count, 1)


def tile(
    state: State, stage: StageState, x_parent: Any, y_parent: Any, x_factor: Any, y_factor: Any
) -> tuple[State, tuple[IterVar, IterVar, IterVar, IterVar]]:
    state, (x_outer, x_inner) = split(state, stage, x_parent, x_factor)
    state, (y_outer, y_inner) = split(state, state[stage.key], y_parent, y_factor)
    axes = x_outer, y_outer, x_inner, y_inner
    return reorder(state, state[stage.key], *axes)[0], axes
