"""A stage's iteration space: its isl set, and the loops and axes that give the points meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tedsl.ir import builder
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import substituter
from tedsl.schedule.analysis.loop_map import Definition, Loop, LoopMap, Step, declared_loops
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.sets import affine
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import StageState


@dataclass(frozen=True, eq=False)
class Space:
    """`points` has a value for each of the `outer` steps, around the stage, and its own `steps`.

    It belongs to the isl session that it was made in.
    """

    stage: StageState
    outer: Sequence[Step]
    steps: Sequence[Step]
    axis_values: Mapping[Var, Expr]
    points: Set
    loop_map: LoopMap

    def labelled(self) -> Set:
        """The set with a dimension for each loop, to be used outside the session."""
        points = self.points
        kept: list[Var] = []
        for step in (*self.outer, *self.steps):
            if isinstance(step, Definition) and step.link:
                points &= poly.where(step.link)
            else:
                kept += step.variables
        return poly.labelled(poly.keep(points, kept).coalesce(), self.stage.name, kept)


def declared_space(stage: StageState) -> Space:
    """The whole stage, as it is before lowering finds which part of it is needed."""
    op = stage.definition
    loops, values = declared_loops(stage)
    bind = substituter(values)
    tests: list[Expr] = [each for _, each in loops.constraints]
    if stage.layout is not None and stage.layout.axes:
        tests += [test for a in op.axis for test in affine.within(values[a.index], 0, a.stop)]
    if op.reduction is not None:
        ranges = zip(op.reduce_axis, op.reduction.ranges, strict=True)
        tests += [affine.relation("lt", values[axis.index], bind(ends[1])) for axis, ends in ranges]
        tests += builder.conjuncts(bind(op.reduction.where))
    return Space(stage, (), loops.steps, values, poly.where(filter(affine.is_affine, tests)), loops)


def modelled_space(model: StageModel) -> Space:
    outer: list[Loop | Definition] = []
    site = model.site
    while site is not None:
        outer[:0] = site.model.steps[: site.depth]
        site = site.model.site
    return Space(model.stage, outer, model.steps, model.axis_values, model.domain, model.loop_map)
