"""Finds where a stage's tile is full, so that its annotated loops have constant bounds there."""

from collections.abc import Sequence
from dataclasses import dataclass

import islpy as isl

from tedsl.ir import index
from tedsl.ir.expr import Expr, Var
from tedsl.lower.remarks import remark, stage_origin
from tedsl.schedule.analysis.loop_map import Definition, Loop
from tedsl.schedule.analysis.model import StageModel, tile_axes
from tedsl.schedule.sets import affine
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.support.limits import MAX_LANES, TILE_TESTS


@dataclass(frozen=True, eq=False)
class TileTest:
    """One side of the condition for a full tile. It can be tested inside `depth` steps."""

    holds: Set
    depth: int


def partial_tiles(domain: Set, loops: Sequence[Loop]) -> Set:
    """The values of the other variables for which some point of the loops' box is missing."""
    box = poly.where(
        each for loop in loops for each in affine.within(loop.variable, 0, loop.extent)
    )
    return poly.eliminate(box - domain.gist(box), [loop.variable for loop in loops]).coalesce()


def tile_tests(model: StageModel) -> list[TileTest]:
    """Conditions worth a version of the loops of their own. Any choice would be correct."""
    tensorized = set(tile_axes(model.stage))
    loops = [
        loop
        for loop in model.loops
        if (index.constant(loop.extent) or 0) > 1
        and (
            loop.axis in tensorized
            or model.stage.kind(loop.axis) == "unrolled"
            or (
                model.stage.kind(loop.axis) == "vectorized"
                and (loop.is_reduce or index.interval(loop.extent)[1] <= MAX_LANES)
            )
        )
    ]
    tests = _tests_of(model, loops)
    if len(tests) > 1 and model.op.reduction is None and not tensorized:
        # A map with two edges would have four versions. A test on each copy costs less than that.
        lanes = [each for each in loops if model.stage.kind(each.axis) != "unrolled"]
        if len(loops) - len(lanes) > 1 and len(tests) - len(few := _tests_of(model, lanes)) > 1:
            return few
    return tests


def _tests_of(model: StageModel, loops: Sequence[Loop]) -> list[TileTest]:
    if not loops:
        return []
    moving: set[Var] = {loop.variable for loop in loops}
    derived: list[Var] = []
    for step in model.steps:
        if isinstance(step, Definition) and step.needs & {*moving, *derived}:
            derived += step.variables
    domain = poly.hull(poly.without_strides(poly.eliminate(model.domain, derived)))
    started = poly.without_strides(poly.eliminate(domain, moving))
    missing = partial_tiles(domain.gist(started), loops)
    if missing.is_empty():
        return []
    full = (started - missing).coalesce()
    if full.is_empty():
        return []
    depths: dict[Expr, int] = {
        each: at + 1 for at, step in enumerate(model.steps) for each in step.variables
    }
    innermost = max(depths[each] for each in moving)
    tests = []
    for piece in poly.hull(poly.without_strides(full)).gist(started).get_basic_sets():
        for constraint in piece.get_constraints():
            holds = Set.from_basic_set(isl.BasicSet.from_constraint(constraint))
            depth = max((depths.get(each, 0) for each in poly.mentioned(holds)), default=0)
            if depth < innermost:
                tests.append(TileTest(holds, depth))
    if len(tests) > TILE_TESTS:
        what = f"a full tile takes {len(tests)} tests, and only {TILE_TESTS} get code of their own"
        origin = stage_origin(model.stage)
        remark(origin, what, "choose factors that divide the extents")
    return sorted(tests, key=lambda test: test.depth)[:TILE_TESTS]
