"""Substitutes each inlined stage's definition for the reads of it."""

from dataclasses import replace

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import LimitError
from tedsl.ir.builder import cast
from tedsl.ir.expr import Expr, Read, postorder
from tedsl.ir.rewrite import rewriter, substitute, substituter
from tedsl.limits import EXPRESSION_NODES
from tedsl.lower.draft import Draft, remove_dead_stages
from tedsl.schedule.state import StageState


def inline(draft: Draft) -> Draft:
    definitions: dict[Operation, ComputeOp] = {}
    stages = {}
    for stage in map(_with_late_sizes, draft.state):
        if any(tensor.op in definitions for tensor in stage.op.input_tensors):
            stage = replace(stage, op=_expanded(stage, definitions))
        elif isinstance(stage.op, ComputeOp):
            _check_size(stage, sum(1 for _ in postorder(*stage.op.expressions)))
        if stage.inlined is None:
            stages[stage.key] = stage
        elif stage.key in draft.wanted:
            raise stage.refusal(
                "inline",
                "it is an argument, so it must be stored",
                "use compute_root, or leave it out of the arguments",
                location=stage.inlined,
            )
        else:
            definitions[stage.key] = stage.definition
    return remove_dead_stages(replace(draft, state=replace(draft.state, stages=stages)))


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
