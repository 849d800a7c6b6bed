"""Works out the loops of attached stages while a schedule is still being written."""

from collections.abc import Sequence
from dataclasses import replace

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import TedslError
from tedsl.ir.expr import Expr, Read
from tedsl.ir.rewrite import rewriter, substitute
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.bounds import declared_set
from tedsl.schedule.model import StageModel, Use
from tedsl.schedule.outline import loop_of
from tedsl.schedule.regions import demand_at, model_and_storage
from tedsl.schedule.state import StageState, State


def inlined_into(state: State, members: Sequence[StageState]) -> list[StageState]:
    """The inlined stages that these read, directly or through one another."""
    found: dict[Operation, StageState] = {}
    pending = list(members)
    while pending:
        for tensor in pending.pop().op.input_tensors:
            if tensor.op not in found and state[tensor.op].inlined:
                found[tensor.op] = state[tensor.op]
                pending.append(state[tensor.op])
    return list(found.values())


def preview(state: State, members: Sequence[StageState]) -> dict[Operation, StageModel]:
    """Models a whole stage and those inside it, or none of them if lowering would refuse.

    Each attached stage computes what its readers inside that loop demand. A reader that is still
    outside is left out, since a later call may move it in.
    """
    models: dict[Operation, StageModel] = {}
    uses: dict[Operation, list[Use]] = {}
    expand = _Expander(state)
    try:
        for stage in _consumers_first(members):
            with poly.budget(f"`{stage.name}`"):
                site, needed = None, declared_set(stage.op)
                if stage is not members[0] and stage.attachment is not None:
                    parent = models[stage.attachment.parent]
                    axis = loop_of(parent.stage, stage)
                    assert axis is not None
                    site = parent.inside(axis)
                    inside = [x for x in uses.get(stage.key, ()) if site.contains(x.site)]
                    needed = demand_at(site, inside, stage.op, needed) if inside else needed
                rolling = stage.rolling if site else None
                plain = replace(stage, op=expand.definition(stage), rolling=rolling)
                models[stage.key] = model = model_and_storage(plain, site, needed, False)[0]
            model.stage = stage
            for use in model.uses:
                uses.setdefault(use.access.read.tensor.op, []).append(use)
    except (TedslError, RecursionError):
        return {}
    return models


class _Expander:
    def __init__(self, state: State) -> None:
        self._state = state
        self._done: dict[Operation, ComputeOp] = {}

    def definition(self, stage: StageState) -> ComputeOp:
        """A stage's definition with the inlined stages substituted."""
        if stage.key not in self._done:
            op = stage.definition
            reads_inlined = any(self._state[each.op].inlined for each in op.input_tensors)
            self._done[stage.key] = op.mapped(rewriter(self._expanded)) if reads_inlined else op
        return self._done[stage.key]

    def _expanded(self, node: Expr) -> Expr:
        if not isinstance(node, Read) or not self._state[node.tensor.op].inlined:
            return node
        op = self.definition(self._state[node.tensor.op])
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
