"""rfactor: one loop of a reduction becomes a dimension of a new stage of partial results."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Reduction, Tensor
from tedsl.ir import builder, index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Compare, Expr, Read, Var
from tedsl.ir.rewrite import substitute, substituter
from tedsl.schedule.analysis.loop_map import LoopMap, declared_loops
from tedsl.schedule.sets import affine, sessions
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
    with sessions.session():
        # The spatial axes as declared, and after them the reduce loops as they now are.
        bare = replace(stage.restricted(is_reduce=True), layout=None)
        loop_map, values = declared_loops(replace(bare, leaves=(*op.axis, *bare.leaves)))
    if not all(affine.is_size(loop.extent) for loop in loop_map.loops):
        raise stage.refusal(
            action, "its range depends on data", "reduce over a fixed range, with `where=`"
        )
    position = factor_axis % rank
    partial = _partial_results(op, op.reduction, loop_map, values, factored, position)
    across = IterVar(f"{factored.name}.v", index.ZERO, partial.extents[position], is_reduce=True)
    element = [each.index for each in (*op.axis[:position], across, *op.axis[position:])]
    ranges = ((across.start, across.stop),)
    rename = substituter({x.index: at for x, at in zip(partial.axis, element, strict=True)})
    is_needed = rename(_has_terms(partial))
    total = ComputeOp(
        op.name,
        op.axis,
        [Read(each, tuple(element)) for each in partial.outputs],
        Reduction(op.reduction.combiner, (across,), ranges, is_needed, op.reduction.init),
    )
    partial.location = total.location = op.location
    partial.folded = op.folded
    kept = stage.with_leaves(tuple(x for x in stage.leaves if not x.is_reduce)).restricted(False)
    leaves = (*kept.leaves, across)
    state = state.changed(kept, op=total, leaves=leaves, inherited=leaves)
    new = replace(StageState.fresh(partial), imports=stage.imports)
    return state.inserted(new, before=stage.key), partial.outputs


def _has_terms(partial: ComputeOp) -> Expr:
    """False only for partial results that lie wholly past the end of the range, and are skipped."""
    tests = []
    for test in builder.conjuncts(partial.reduction.where) if partial.reduction else ():
        if not isinstance(test, Compare) or test.a.dtype != INDEX or test.reads_memory:
            continue
        moving = [each.index for each in partial.reduce_axis if each.index in test.free]
        # It must only get harder to pass as each of those loops goes on.
        excess = index.mul(index.sub(test.a, test.b), {"lt": 1, "ge": -1}.get(test.op, 0))
        slopes = (index.linear_in(excess, each) for each in moving)
        if moving and all(each and (index.constant(each[0]) or 0) > 0 for each in slopes):
            tests.append(substitute(test, dict.fromkeys(moving, index.ZERO)))
    return builder.all_of(tests)


def _partial_results(
    op: ComputeOp,
    reduction: Reduction,
    loop_map: LoopMap,
    values: Mapping[Var, Expr],
    factored: IterVar,
    position: int,
) -> ComputeOp:
    """The reduction over all its loops but `factored`, which becomes the dimension `position`."""
    axes: dict[Var, IterVar] = {}
    spatial: list[IterVar] = []
    remaining: list[IterVar] = []
    for loop in loop_map.loops:
        is_reduce = loop.is_reduce and loop.axis is not factored
        axis = axes[loop.variable] = IterVar(loop.axis.name, index.ZERO, loop.extent, is_reduce)
        if loop.axis is factored:
            spatial.insert(position, axis)
        else:
            (remaining if is_reduce else spatial).append(axis)

    def rename(value: Expr) -> Expr:
        return substitute(loop_map.expanded(value), {old: new.index for old, new in axes.items()})

    bind = substituter({name: rename(value) for name, value in values.items()})
    tests = [
        index.compare(each.op, rename(each.a), each.b)
        for is_reduce, each in loop_map.constraints
        if is_reduce
    ]
    tests += [
        index.compare("lt", bind(k.index), bind(stop))
        for k, (_, stop) in zip(op.reduce_axis, reduction.ranges, strict=True)
    ]
    in_range, where = builder.all_of(tests), bind(reduction.where)
    # The user's condition may read memory, which is only safe within the range.
    where = builder.if_then_else(in_range, where, index.FALSE) if where.reads_memory else where
    where = builder.all_of([in_range, where])
    terms, combiner = [bind(value) for value in op.body], reduction.combiner
    if not remaining:
        pairs = zip(terms, combiner.identities, strict=True)
        return ComputeOp(f"{op.name}.rf", spatial, [builder.if_then_else(where, *x) for x in pairs])
    ranges = tuple((each.start, each.stop) for each in remaining)
    inner = Reduction(combiner, tuple(remaining), ranges, where, combiner.identities)
    return ComputeOp(f"{op.name}.rf", spatial, terms, inner)
