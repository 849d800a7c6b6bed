"""Substitutes each inlined stage's definition for the reads of it."""

from collections.abc import Mapping
from dataclasses import replace

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import LimitError
from tedsl.ir.builder import cast, uniform_value
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Binary, Choice, Expr, Read, postorder
from tedsl.ir.fusion import fused_term
from tedsl.ir.rewrite import rebuild, substituter
from tedsl.lower.draft import Draft, remove_dead_stages
from tedsl.lower.passes.inlined_size import is_surely_too_large, tree_size
from tedsl.schedule.state import StageState, State
from tedsl.support.limits import EXPRESSION_NODES


def check_sizes(state: State) -> None:
    """Refuses an expression that is too large, before any time goes on proving its reads."""
    for stage in state:
        if isinstance(stage.op, ComputeOp):
            _check_size(stage, _size(stage.op))


def inline(draft: Draft) -> Draft:
    definitions: dict[Operation, ComputeOp] = {}
    sizes: dict[Operation, int] = {}
    stages = {}
    for stage in map(_with_fused_terms, map(_with_late_sizes, draft.state)):
        if stage.inlined is None:
            if any(tensor.op in definitions for tensor in stage.op.input_tensors):
                is_large = tree_size(stage.definition, sizes) > EXPRESSION_NODES
                if is_large and is_surely_too_large(stage.definition, definitions):
                    _check_size(stage, EXPRESSION_NODES + 1)
                expander = _Expander(stage, definitions)
                stage = replace(stage, op=stage.definition.mapped(expander.expand))
                _check_size(stage, _size(stage.definition))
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
            sizes[stage.key] = tree_size(stage.definition, sizes)
    return remove_dead_stages(replace(draft, state=replace(draft.state, stages=stages)))


def _with_late_sizes(stage: StageState) -> StageState:
    """Renames the int64 variables that a shape came to use only after this stage was declared."""
    parts = stage.op.expressions if isinstance(stage.op, ComputeOp) else []
    late = {v: cast(v.dtype, v.wide) for part in parts for v in part.free if v.wide is not None}
    return replace(stage, op=stage.definition.mapped(substituter(late))) if late else stage


def summed_terms(op: ComputeOp) -> list[Expr]:
    """The values of a reduction that it simply adds up."""
    if op.reduction is None:
        return []
    combiner = op.reduction.combiner
    parts = zip(op.body, combiner.results, combiner.left, combiner.right, strict=True)
    return [
        term
        for term, result, *operands in parts
        if isinstance(result, Binary) and result.op == "add" and {*result.operands} == {*operands}
    ]


def _with_fused_terms(stage: StageState) -> StageState:
    """Marks the products that a sum adds up, before inlining can bring it others."""
    if not isinstance(stage.op, ComputeOp):
        return stage
    marked = {term: fused_term(term) for term in summed_terms(stage.op)}
    if all(old is new for old, new in marked.items()):
        return stage
    return replace(stage, op=stage.op.mapped(lambda each: marked.get(each, each)))


class _Expander:
    """Expands from the reader down. From the producers up, a chain would take quadratic time."""

    def __init__(self, stage: StageState, definitions: Mapping[Operation, ComputeOp]) -> None:
        self._stage, self._definitions = stage, definitions
        # For each inlined element, what the nodes of its definition have become.
        self._elements: dict[tuple[Operation, tuple[Expr, ...]], dict[Expr, Expr]] = {}
        self._own: dict[Expr, Expr] = {}
        self._made: set[Expr] = set()

    def expand(self, root: Expr) -> Expr:
        stack = [(root, self._own)]
        while stack:
            node, done = stack[-1]
            if node in done:
                stack.pop()
                continue
            operands = node.operands
            if isinstance(node, Choice):
                # A branch that cannot be taken is never expanded.
                decided = uniform_value(done[operands[0]]) if operands[0] in done else None
                if operands[0] not in done or decided is not None:
                    operands = operands[:1] if decided is None else (operands[1 if decided else 2],)
            if pending := [(each, done) for each in operands if each not in done]:
                stack += pending
            elif len(operands) < len(node.operands):
                done[node] = done[operands[0]]
            elif isinstance(node, Read) and node.tensor.op in self._definitions:
                body, inner = self._element(node, tuple(done[each] for each in operands))
                if body in inner:
                    done[node] = inner[body]
                else:
                    stack.append((body, inner))
            else:
                done[node] = self._counted(rebuild(node, [done[each] for each in operands]))
        return self._own[root]

    def _element(self, read: Read, indices: tuple[Expr, ...]) -> tuple[Expr, dict[Expr, Expr]]:
        producer, key = self._definitions[read.tensor.op], (read.tensor.op, indices)
        if key not in self._elements:
            axes = (axis.index for axis in producer.axis)
            self._elements[key] = dict(zip(axes, indices, strict=True))
            # Copies add elements and no nodes, and must end too.
            _check_size(self._stage, len(self._elements) // 4)
        return producer.body[read.tensor.value_index], self._elements[key]

    def _counted(self, node: Expr) -> Expr:
        """Stops as soon as the result is too large. Most indices are only steps on the way."""
        if node.operands and node.dtype != INDEX:
            self._made.add(node)
            self._made.update(node.operands)
            _check_size(self._stage, len(self._made))
        return node


def _size(op: ComputeOp) -> int:
    return sum(1 for _ in postorder(*op.expressions))


def _check_size(stage: StageState, nodes: int) -> None:
    if nodes > EXPRESSION_NODES:
        raise LimitError(
            f"the expression of `{stage.name}` has more than {EXPRESSION_NODES} nodes, with all "
            f"that is inlined into it ({stage.op.location})",
            "compute some of its producers with compute_root or compute_at, or use a reduction",
        )
