"""A schedule on its way to a program, and the first steps, which find what it must compute."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tedsl.compute.tensor import ConstantOp, Operation
from tedsl.cost.operations import needs_of
from tedsl.ir.expr import Expr
from tedsl.ir.stmt import Origin
from tedsl.lower.idle_calls import report_idle_calls
from tedsl.lower.interface import Interface
from tedsl.lower.listing import ListedProgram
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import dropped, remark
from tedsl.schedule.analysis.bounds import Demand, Precondition, find_demand
from tedsl.schedule.analysis.clusters import cut_schedule
from tedsl.schedule.analysis.scatter import obstacle, scatter_keys, scattering
from tedsl.schedule.analysis.storage import declared_storage
from tedsl.schedule.state import State
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class Draft:
    """What the steps before `infer_regions` rewrite. `demand` is known once bounds are proved."""

    name: str
    target: Target
    interface: Interface
    state: State
    demand: Demand | None = None

    @property
    def wanted(self) -> set[Operation]:
        """The stages that must be computed whole."""
        return {each.op for each in self.interface.outputs} or set(self.state.outputs)


def remove_dead_stages(draft: Draft) -> Draft:
    """Drops the stages that no output needs."""
    state = draft.state.needed_by(draft.wanted)
    for stage in (
        state[x.op] for each in state if each.op.is_opaque for x in each.op.input_tensors
    ):
        if stage.inlined is not None:
            origin = Origin(stage.name, None, stage.inlined, "compute_inline")
            dropped(origin, "an extern reads the stage from memory", "remove the call")
            state = state.changed(stage, inlined=None, attachment=stage.home)
    return replace(draft, state=state)


def prove_bounds(draft: Draft) -> Draft:
    """Proves each read in bounds, or else has it checked at run time."""
    demand = find_demand(draft.state, draft.wanted)
    return replace(draft, state=demand.state, demand=demand)


def _with_scatters(state: State) -> State:
    for stage in state:
        keys = scatter_keys(stage.op)
        # Each goes in before those that went first, so this keeps the axes in their order.
        for axis, value in ((x, keys[x]) for x in reversed(stage.op.axis) if x in keys):
            places = (each.attachment for each in state if each.attachment)
            hosting = {stage.successor(each.axis) for each in places if each.parent is stage.key}
            if why := obstacle(stage, axis, hosting):
                what = f"every element tests every term, and no scatter is used, since {why}"
                origin = Origin(stage.name, axis.name, stage.made_by or stage.op.location)
                remark(origin, what, "leave that loop plain; for threads, rfactor the reduction")
            else:
                state = state.changed(stage := scattering(stage, axis, value))
    return state


def _distinct(preconditions: Iterable[Precondition]) -> Iterable[Precondition]:
    """The first for each condition."""
    found: dict[Expr, Precondition] = {}
    for each in preconditions:
        found.setdefault(each.condition, each)
    return found.values()


def infer_regions(draft: Draft) -> Program:
    """Cuts each stage's loops and storage down to what its readers demand."""
    interface, demand = draft.interface, draft.demand
    assert demand is not None
    arguments = set(interface.tensors)
    state = _with_scatters(draft.state)
    clusters, stored = cut_schedule(state, demand.sets, arguments)
    for stage in reversed(list(state)):
        report_idle_calls(stage, arguments)
    storage = {each.op: declared_storage(each.op) for each in interface.tensors} | stored
    for tensor, strides in interface.strides.items():
        buffer = replace(storage[tensor.op].buffers[0], strides=strides, has_gaps=True)
        storage[tensor.op] = replace(storage[tensor.op], buffers=(buffer,))
    known = {*interface.sizes, *interface.scalars}
    required = (Precondition(*x) for key in demand.sets for x in key.requires if x[0].free <= known)
    preconditions = [*required, *demand.preconditions, *demand.narrow_axes]
    return ListedProgram(
        draft.name,
        draft.target,
        interface,
        nests=tuple(
            Nest(x.root.name, x, tuple(each.stage.key for each in x.members)) for x in clusters
        ),
        storage=storage,
        arguments={each: storage[each.op].buffers[each.value_index] for each in interface.tensors},
        constants={storage[op].buffers[0]: op for op in storage if isinstance(op, ConstantOp)},
        preconditions=tuple(_distinct(preconditions)),
        imports=tuple(dict.fromkeys(text for stage in draft.state for text in stage.imports)),
        needs=needs_of(demand),
    )
