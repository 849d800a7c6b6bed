"""Rewrites of the schedule's state that come before it is modelled."""

from collections.abc import Collection
from dataclasses import replace

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import LimitError
from tedsl.ir import index
from tedsl.ir.builder import cast
from tedsl.ir.expr import Expr, Read, postorder
from tedsl.ir.rewrite import rewriter, substitute, substituter
from tedsl.limits import EXPRESSION_NODES
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.loop_map import declared_loops
from tedsl.schedule.primitives.split import split
from tedsl.schedule.state import StageState, State
from tedsl.target import Target

# The most lanes that one vector statement has. Longer loops are strip-mined.
MAX_LANES = 64


def remove_dead_stages(state: State, wanted: Collection[Operation]) -> State:
    """Keeps the wanted stages and what they read."""
    live = set(wanted)
    for stage in reversed(list(state)):
        if stage.key in live:
            live.update(tensor.op for tensor in stage.op.input_tensors)
    return replace(state, stages={key: stage for key, stage in state.stages.items() if key in live})


def inline(state: State, wanted: Collection[Operation]) -> State:
    """Substitutes each inlined stage's definition for the reads of it."""
    definitions: dict[Operation, ComputeOp] = {}
    stages = {}
    for stage in map(_with_late_sizes, state):
        if any(tensor.op in definitions for tensor in stage.op.input_tensors):
            stage = replace(stage, op=_expanded(stage, definitions))
        elif isinstance(stage.op, ComputeOp):
            _check_size(stage, sum(1 for _ in postorder(*stage.op.expressions)))
        if stage.inlined is None:
            stages[stage.key] = stage
        elif stage.key in wanted:
            raise stage.refusal(
                "inline",
                "it is an argument, so it must be stored",
                "use compute_root, or leave it out of the arguments",
                location=stage.inlined,
            )
        else:
            definitions[stage.key] = stage.definition
    return remove_dead_stages(replace(state, stages=stages), wanted)


def _with_late_sizes(stage: StageState) -> StageState:
    """Renames the int64 variables that a shape came to use only after this stage was declared."""
    parts = stage.op.expressions if isinstance(stage.op, ComputeOp) else []
    late = {v: cast(v.dtype, v.wide) for part in parts for v in part.free if v.wide is not None}
    return replace(stage, op=stage.definition.mapped(substituter(late))) if late else stage


def _expanded(stage: StageState, definitions: dict[Operation, ComputeOp]) -> ComputeOp:
    seen: set[Expr] = set()

    def expand(node: Expr) -> Expr:
        if isinstance(node, Read) and (producer := definitions.get(node.tensor.op)):
            axes = (axis.index for axis in producer.axis)
            node = substitute(
                producer.body[node.tensor.value_index], dict(zip(axes, node.indices, strict=True))
            )
            seen.update(postorder(node))
        seen.add(node)
        _check_size(stage, len(seen))
        return node

    return stage.definition.mapped(rewriter(expand))


def _check_size(stage: StageState, nodes: int) -> None:
    if nodes > EXPRESSION_NODES:
        raise LimitError(
            f"the expression of `{stage.name}` has more than {EXPRESSION_NODES} nodes after "
            f"inlining ({stage.op.location})",
            "compute some of its producers with compute_root or compute_at, or use a reduction",
        )


def strip_mine_reductions(state: State, target: Target) -> State:
    """Splits each long vectorised reduce loop, whose partial results must fit in registers."""
    for stage in state:
        if not any(
            axis.is_reduce and mark.kind == "vectorized" for axis, mark in stage.marks.items()
        ):
            continue
        for loop in declared_loops(stage)[0].loops:
            is_long = index.interval(loop.extent)[1] > MAX_LANES or not poly.is_size(loop.extent)
            is_long = is_long or index.constant(loop.extent) is None
            if loop.is_reduce and stage.kind(loop.axis) == "vectorized" and is_long:
                # Two registers' worth, so that one addition need not wait for the last.
                lanes = 2 * target.lanes(max(each.dtype.bits for each in stage.definition.body))
                state, (_, inner) = split(state, state[stage.key], loop.axis, min(lanes, MAX_LANES))
                marks = {**state[stage.key].marks, inner: stage.marks[loop.axis]}
                state = state.changed(state[stage.key], marks=marks)
    return state
