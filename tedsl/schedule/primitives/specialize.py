"""specialize: a second copy of some stages, for the sizes or the elements that meet a condition."""

from collections.abc import Sequence
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.ir import builder, index
from tedsl.ir.expr import Compare, Const, Expr, Read, Var
from tedsl.ir.promote import as_expr
from tedsl.ir.rewrite import substitute, substituter
from tedsl.ir.widen import Widener
from tedsl.schedule.primitives.restating import plain_definition, restated
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.state import StageState, State


def specialize(
    state: State, stages: Sequence[StageState], condition: Any
) -> tuple[State, list[Tensor]]:
    """Returns each stage's copy, and then the stage that does the last one's work otherwise."""
    last = stages[-1]
    definitions = [plain_definition(each, "specialize") for each in stages]
    op, test = definitions[-1], Widener().value(as_expr(condition))
    own = {axis.index for axis in op.axis}
    is_known = all(each.is_parameter or each in own for each in test.free)
    with sessions.session():
        is_plain = test.dtype == "bool" and is_known and affine.is_affine(test)
    if not is_plain:
        why = f"`{test}` is not an affine condition on sizes and on its axes"
        raise last.refusal("specialize", why, "compare those, as in `n <= 8` or `j < i`")
    places = {key: at for at, key in enumerate(state.stages)}
    order = [places[each.key] for each in stages]
    if len(op.body) > 1 or order != sorted(set(order)):
        why = "the last stage has several values, or the stages are not in order"
        raise last.refusal("specialize", why, "list each once, with its producers before it")
    copies: dict[Tensor, Tensor] = {}
    added: list[Operation] = []
    for stage, each in zip(stages, definitions, strict=True):
        added.append(
            _copy(each.redirected(copies), f"{stage.name.removesuffix('.general')}.special", test)
        )
        copies.update(zip(stage.key.outputs, added[-1].outputs, strict=True))
    added.append(_copy(op, f"{last.name.removesuffix('.general')}.general", index.TRUE))
    element = tuple(axis.index for axis in op.axis)
    sides = (Read(each.outputs[0], element) for each in added[-2:])
    choice = ComputeOp(op.name, op.axis, [builder.if_then_else(test, *sides)])
    return restated(state, last, choice, added), [each.outputs[0] for each in added]


def settled_sizes(condition: Expr) -> dict[Var, Expr]:
    """The sizes that have one value wherever a condition holds."""
    tests = (x for x in builder.conjuncts(condition) if isinstance(x, Compare) and x.op == "eq")
    return {
        x.a: x.b
        for x in tests
        if isinstance(x.a, Var) and x.a.is_parameter and isinstance(x.b, Const)
        if x.a.bounds[0] <= x.b.value <= x.a.bounds[1]
    }


def _copy(op: ComputeOp, name: str, condition: Expr) -> ComputeOp:
    """The definition on fresh axes, with what the condition says of the sizes."""
    values, axes = settled_sizes(condition), []
    tests = (x for x in builder.conjuncts(condition) if isinstance(x, Compare) and x.op == "lt")
    limits = {each.a: index.sub(each.b, 1) for each in tests}
    for old in (*op.axis, *op.reduce_axis):
        start, stop = (substitute(each, values) for each in (old.start, old.stop))
        if old.is_reduce and stop in limits:
            stop = index.minimum(stop, limits[stop])
        axes.append(IterVar(old.name, start, stop, old.is_reduce))
        values[old.index] = axes[-1].index
    copy = op.mapped(substituter(values), axes[: len(op.axis)], axes[len(op.axis) :])
    copy.name = name
    return copy
