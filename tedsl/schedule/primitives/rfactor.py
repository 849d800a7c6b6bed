"""rfactor: one loop of a reduction becomes a dimension of a new stage of partial results."""

from dataclasses import replace
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Reduction, Tensor
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Read, Var
from tedsl.ir.rewrite import substituter
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.loop_map import declared_loops
from tedsl.schedule.state import StageState, State


def rfactor(
    state: State, stage: StageState, axis: Any, factor_axis: Any
) -> tuple[State, tuple[Tensor, ...]]:
    factored = stage.leaves[stage.position(axis, "factor out")]
    op, action = stage.definition, f"factor `{factored.name}` out of"
    if op.reduction is None or not factored.is_reduce:
        raise stage.refusal(action, "it is not a reduce loop", "give a loop of op.reduce_axis")
    rank = len(op.axis) + 1
    if not isinstance(factor_axis, int) or not -rank <= factor_axis < rank:
        raise stage.refusal(action, f"factor_axis is {factor_axis!r}", f"give one below {rank}")
    with poly.session():
        bare = replace(stage.restricted(is_reduce=True), layout=None)
        loop_map, values = declared_loops(replace(bare, leaves=(*op.axis, *bare.leaves)))
    if not all(poly.is_size(loop.extent) for loop in loop_map.loops):
        raise stage.refusal(
            action, "its range depends on data", "reduce over a fixed range, with `where=`"
        )

    renamed: dict[Var, Expr] = {}
    spatial: list[IterVar] = []
    remaining: list[IterVar] = []
    for loop in loop_map.loops:
        is_reduce = loop.is_reduce and loop.axis is not factored
        fresh = IterVar(loop.axis.name, index.ZERO, loop.extent, is_reduce)
        renamed[loop.variable] = fresh.index
        if loop.axis is factored:
            partial_axis = fresh
        else:
            (remaining if is_reduce else spatial).append(fresh)
    spatial.insert(factor_axis % rank, partial_axis)

    def rename(value: Expr) -> Expr:
        return substituter(renamed)(loop_map.expanded(value))

    bind = substituter({name: rename(value) for name, value in values.items()})
    tests = [
        index.compare(each.op, rename(each.a), each.b)
        for is_reduce, each in loop_map.constraints
        if is_reduce
    ]
    tests += [
        index.compare("lt", bind(k.index), bind(stop))
        for k, (_, stop) in zip(op.reduce_axis, op.reduction.ranges, strict=True)
    ]
    combiner = op.reduction.combiner
    in_range = builder.all_of(tests)
    # The user's condition may read memory, which is only safe within the range.
    where = bind(op.reduction.where)
    where = builder.if_then_else(in_range, where, index.FALSE) if where.reads_memory else where
    where = builder.all_of([in_range, where])
    terms = [bind(value) for value in op.body]
    if remaining:
        ranges = tuple((each.start, each.stop) for each in remaining)
        inner = Reduction(combiner, tuple(remaining), ranges, where, combiner.identities)
        partial = ComputeOp(f"{op.name}.rf", spatial, terms, inner)
    else:
        pairs = zip(terms, combiner.identities, strict=True)
        partial = ComputeOp(
            f"{op.name}.rf", spatial, [builder.if_then_else(where, *pair) for pair in pairs]
        )
    partial.location = op.location

    across = IterVar(f"{factored.name}.v", index.ZERO, partial_axis.stop, is_reduce=True)
    element: list[Expr] = [each.index for each in op.axis]
    element.insert(factor_axis % rank, across.index)
    outer = Reduction(
        combiner, (across,), ((across.start, across.stop),), index.TRUE, op.reduction.init
    )
    total = ComputeOp(
        op.name, op.axis, [Read(each, tuple(element)) for each in partial.outputs], outer
    )
    total.location = op.location
    kept = stage.restricted(is_reduce=False)
    state = state.changed(kept, op=total, leaves=(*kept.leaves, across))
    return state.inserted(
        replace(StageState.fresh(partial), imports=stage.imports), before=stage.key
    ), partial.outputs
