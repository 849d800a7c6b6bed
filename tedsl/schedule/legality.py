"""Dependences between a stage's own iterations, which decide what may run in parallel."""

from dataclasses import dataclass

from tedsl.compute.axis import IterVar
from tedsl.ir import index
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import substituter
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.loop_map import declared_loops
from tedsl.schedule.state import StageState


@dataclass(frozen=True)
class Dependence:
    """Two iterations of one loop that write the same element."""

    earlier: Expr
    later: Expr
    element: str


def carried_dependence(stage: StageState, axis: IterVar) -> Dependence | None:
    """A dependence that the loop carries, if it carries any.

    A stage reads nothing that it writes but its own running value, so two writes of one element
    are its only dependences. They allow any order, because reducers associate and commute.
    """
    with poly.session(), poly.budget(f"`{stage.name}`"):
        loop_map, values = declared_loops(stage)
        loops = loop_map.loops
        position = stage.position(axis, "parallelize")
        variables = [each for step in loop_map.steps for each in step.variables]
        twins = {each: Var(each.name) for each in variables}
        twin = substituter(twins)
        bounds = [each for _, each in loop_map.constraints]
        # Splits, fuses and layouts are one to one, so the spatial loops name the element. Saying
        # so directly also covers symbolic extents, under which the axes are not affine in them.
        fixed = [*loops[:position], *(loop for loop in loops if not loop.is_reduce)]
        carrier = loops[position].variable
        conditions = [
            *bounds,
            *(poly.relation(each.op, *map(twin, each.operands)) for each in bounds),
            *(poly.relation("eq", loop.variable, twins[loop.variable]) for loop in fixed),
            poly.relation("lt", carrier, twins[carrier]),
        ]
        conflicts = poly.where(filter(poly.is_affine, conditions))
        if conflicts.is_empty():
            return None
        at = substituter(dict.fromkeys(variables, index.ZERO) | poly.witness(conflicts))
        element = ", ".join(str(at(values[each.index])) for each in stage.op.axis)
        return Dependence(at(carrier), at(twins[carrier]), f"{stage.name}[{element or '()'}]")
