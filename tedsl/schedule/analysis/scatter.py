"""Runs a reduction with `where=data[k] == v`, for one of its own axes `v`, as a scatter.

    for v in range(bins):                       for v in range(bins):
        count[v] = 0                                count[v] = 0
        for k in range(n):               ->     for k in range(n):
            if data[k] == v:                        v = data[k]
                count[v] += 1                       if 0 <= v < bins:
                                                        count[v] += 1

Each element still combines its terms in the same order. The model keeps `v` as a loop, inside `k`,
so that demand and in-place proofs allow for any value. Only the generated code looks it up.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var
from tedsl.ir.widen import as_index
from tedsl.schedule.analysis.loop_map import Loop, Step
from tedsl.schedule.analysis.model import StageModel, tile_axes
from tedsl.schedule.sets import affine
from tedsl.schedule.state import Split, StageState


@dataclass(frozen=True, eq=False)
class Lookup(Loop):
    """A loop of which only the iteration `value` can do anything."""

    value: Expr
    # What must hold before `value` may be worked out.
    guard: Expr


def _conditions(where: Expr, guards: list[Expr]) -> Iterator[Expr]:
    """The conjuncts. Those that rfactor has put behind a test of range add it to `guards`."""
    for each in builder.conjuncts(where):
        is_guarded = isinstance(each, e.IfThenElse) and each.otherwise is index.FALSE
        if is_guarded and not (test := each.operands[0]).reads_memory:
            guards += builder.conjuncts(test)
            yield from _conditions(each.operands[1], guards)
        else:
            yield each


def _solved(condition: Expr, variable: Var) -> Expr | None:
    """The one value of `variable` for which an equation with data can hold."""
    if not isinstance(condition, e.Compare) or condition.op != "eq" or affine.is_affine(condition):
        return None
    for key, side in ((condition.a, condition.b), (condition.b, condition.a)):
        if key.dtype.is_integer and variable not in key.free and not side.reads_memory:
            linear = index.linear_in(as_index(side), variable)
            if linear is not None and linear[0] is index.ONE:
                return index.sub(builder.cast(INDEX, key), linear[1])
    return None


def scatter_keys(op: Operation) -> dict[IterVar, Expr]:
    """Each axis that a reduction's condition fixes, with the value that it then has."""
    found: dict[IterVar, Expr] = {}
    if not isinstance(op, ComputeOp) or op.reduction is None or op.reduction.where is index.TRUE:
        return found
    ends = [end for ends in op.reduction.ranges for end in ends]
    reduced = {axis.index for axis in op.reduce_axis}
    for condition in (
        _conditions(op.reduction.where, []) if all(map(affine.is_affine, ends)) else ()
    ):
        for axis in reversed(op.axis):
            value = None if axis in found else _solved(condition, axis.index)
            taken = {each.index for each in found}
            used = {each for part in (*ends, *found.values()) for each in part.free}
            if (
                value is not None
                and value.free & reduced
                and not value.free & taken
                and axis.index not in used
            ):
                found[axis] = value
                break
    return found


def obstacle(stage: StageState, axis: IterVar, hosting: Collection[IterVar | None]) -> str | None:
    """What keeps an axis from being looked up. Stages are attached at the `hosting` loops."""
    loop = stage.successor(axis)
    splits = [each for each in stage.relations if isinstance(each, Split)]
    others = [each for each in stage.relations if not isinstance(each, Split)]
    own = {axis, *(each.inner for each in splits), *(each.outer for each in splits)}
    if loop not in own or loop is None or any(each.outer in stage.heirs(axis) for each in others):
        return "it is fused, skewed or laid out"
    if loop in stage.marks or loop in hosting:
        return f"`{loop.name}` is {stage.kind(loop) or 'where another stage is attached'}"
    lanes = [each for each in stage.leaves if each.is_reduce and stage.kind(each) == "vectorized"]
    if lanes or tile_axes(stage) or stage.sharing:
        return "the stage is tensorized, shares loops, or has a vectorized reduce loop"
    return None


def scattering(stage: StageState, axis: IterVar, value: Expr) -> StageState:
    """The stage with the axis's innermost loop after all that its value depends on."""
    loop, axes = stage.successor(axis), (*stage.op.axis, *stage.op.reduce_axis)
    assert loop is not None
    needed = {
        x for each in axes if each.index in {axis.index, *value.free} for x in stage.heirs(each)
    }
    last = max(at for at, each in enumerate(stage.leaves) if each in needed)
    before = [each for each in stage.leaves[: last + 1] if each is not loop]
    leaves = (*before, loop, *stage.leaves[last + 1 :])
    return replace(stage, leaves=leaves, looked_up=(*stage.looked_up, loop))


def with_lookups(model: StageModel) -> tuple[list[Step], Expr]:
    """The steps of a reduction's update, and what is left of its condition."""
    steps, where = list(model.steps), model.where
    for at, step in enumerate(steps):
        if not isinstance(step, Loop) or step.axis not in set(model.stage.looked_up):
            continue
        later = {variable for each in steps[at:] for variable in each.variables}
        guards: list[Expr] = []
        conditions = list(_conditions(where, guards))
        guard = builder.all_of(x for x in guards if x not in model.filters)
        for condition in conditions:
            value = _solved(condition, step.variable)
            if value is not None and later.isdisjoint(value.free | guard.free):
                steps[at] = Lookup(step.axis, step.variable, step.extent, value, guard)
                # A wider key may be cut short on its way to an index, so its test stays.
                is_exact = condition.operands[0].dtype in ("int32", "index")
                done = {*guards, *[condition] * is_exact}
                where = builder.all_of(each for each in conditions if each not in done)
                break
    return steps, where
