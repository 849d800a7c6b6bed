"""Substitutes each inlined stage's definition for the reads of it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import LimitError
from tedsl.ir.builder import cast
from tedsl.ir.expr import Expr, Read, postorder
from tedsl.ir.rewrite import rebuild, substitute, substituter
from tedsl.limits import EXPRESSION_NODES
from tedsl.lower.draft import Draft, remove_dead_stages
from tedsl.schedule.state import StageState


def inline(draft: Draft) -> Draft:
    definitions: dict[Operation, ComputeOp] = {}
    stages = {}
    for stage in map(_with_late_sizes, draft.state):
        if stage.inlined is None:
            if any(tensor.op in definitions for tensor in stage.op.input_tensors):
                stage = replace(stage, op=stage.definition.mapped(_expander(stage, definitions)))
            if isinstance(stage.op, ComputeOp):
                _check_size(stage, sum(1 for _ in postorder(*stage.op.expressions)))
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


def _expander(
    stage: StageState, definitions: Mapping[Operation, ComputeOp]
) -> Callable[[Expr], Expr]:
    """Expands from the reader down. From the producers up, a chain would take quadratic time."""
    done: dict[Expr, Expr] = {}
    meanings: dict[Expr, Expr] = {}

    def meaning(node: Expr) -> Expr:
        """A node on its expanded operands, or for an inlined read the definition that it names."""
        new = rebuild(node, [done[each] for each in node.operands])
        if not isinstance(new, Read) or (producer := definitions.get(new.tensor.op)) is None:
            return done.setdefault(new, new)
        place = dict(zip((axis.index for axis in producer.axis), new.indices, strict=True))
        return substitute(producer.body[new.tensor.value_index], place)

    def expand(root: Expr) -> Expr:
        stack = [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif pending := [each for each in node.operands if each not in done]:
                stack += pending
            elif node not in meanings:
                meanings[node] = meaning(node)
                stack.append(meanings[node])
                # Each node of the result is met at most three times on its way.
                _check_size(stage, len(done) // 3)
            else:
                done[stack.pop()] = done[meanings[node]]
        return done[root]

    return expand


def _check_size(stage: StageState, nodes: int) -> None:
    if nodes > EXPRESSION_NODES:
        raise LimitError(
            f"the expression of `{stage.name}` has more than {EXPRESSION_NODES} nodes after "
            f"inlining ({stage.op.location})",
            "compute some of its producers with compute_root or compute_at, or use a reduction",
        )
