"""Models a few stages while a schedule is still being written, to show or to check them."""

from collections.abc import Sequence
from dataclasses import replace

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import TedslError
from tedsl.ir.expr import Expr, Read
from tedsl.ir.rewrite import rewriter, substitute
from tedsl.schedule.analysis.accesses import declared_set
from tedsl.schedule.analysis.groups import partners
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.analysis.regions import model_stages
from tedsl.schedule.state import StageState, State


def models_of(state: State, stages: Sequence[StageState]) -> dict[Operation, StageModel]:
    """Models these stages, given producers first. One attached elsewhere is modelled whole.

    Each attached stage computes what its readers inside that loop demand. A reader that is still
    outside is left out, since a later call may move it in.
    """
    expand = _Expander(state)
    kept = {x.key: x for x in stages if isinstance(x.op, ComputeOp) and not x.inlined}
    for key, stage in kept.items():
        if stage.attachment is None or stage.attachment.parent not in kept:
            stage = replace(stage, attachment=None, rolling=None)
        kept[key] = replace(stage, op=expand.definition(stage))
    wholes = {key: declared_set(stage.op) for key, stage in kept.items()}
    return model_stages(replace(state, stages=kept), wholes, (), is_draft=True).models


def neighbours(state: State, members: Sequence[StageState]) -> list[StageState]:
    """The other stages that decide the extents of a stage and of those inside it."""
    found = {each.key: each for each in partners(state, members[0])[1:]}
    pending = [*members, *found.values()]
    while pending:
        for tensor in pending.pop().op.input_tensors:
            if tensor.op not in found and state[tensor.op].inlined:
                found[tensor.op] = state[tensor.op]
                pending.append(state[tensor.op])
    return list(found.values())


def preview(state: State, members: Sequence[StageState]) -> dict[Operation, StageModel]:
    """Models a whole stage and those inside it, or none of them if lowering would refuse."""
    root, *inside = _consumers_first(members)
    try:
        models = models_of(state, [*reversed(inside), *partners(state, root)[1:], root])
    except (TedslError, RecursionError):
        return {}
    for key, model in models.items():
        model.stage = state[key]
    return models


class _Expander:
    def __init__(self, state: State) -> None:
        self._stages = state.stages
        self._done: dict[Operation, ComputeOp] = {}

    def _is_inlined(self, op: Operation) -> bool:
        return op in self._stages and self._stages[op].inlined is not None

    def definition(self, stage: StageState) -> ComputeOp:
        """A stage's definition with the inlined stages substituted."""
        if stage.key not in self._done:
            op = stage.definition
            reads_inlined = any(self._is_inlined(each.op) for each in op.input_tensors)
            self._done[stage.key] = op.mapped(rewriter(self._expanded)) if reads_inlined else op
        return self._done[stage.key]

    def _expanded(self, node: Expr) -> Expr:
        if not isinstance(node, Read) or not self._is_inlined(node.tensor.op):
            return node
        op = self.definition(self._stages[node.tensor.op])
        place = dict(zip((axis.index for axis in op.axis), node.indices, strict=True))
        return substitute(op.body[node.tensor.value_index], place)


def _consumers_first(members: Sequence[StageState]) -> list[StageState]:
    """Each stage before those inside it, and of those inside it the later ones first."""
    guests: dict[Operation, list[StageState]] = {}
    for stage in members[1:]:
        assert stage.attachment is not None
        guests.setdefault(stage.attachment.parent, []).append(stage)
    order, pending = [], [members[0]]
    while pending:
        order.append(pending.pop())
        pending += guests.get(order[-1].key, ())
    return order
