"""Cuts a schedule into clusters: a root stage, with its partners and the stages inside them.

Each cluster becomes one loop nest. Given the storage of the root stages, it is modelled alone.
"""

import graphlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.schedule.analysis.groups import partners
from tedsl.schedule.analysis.model import StageModel, model_stage, tile_axes
from tedsl.schedule.analysis.regions import model_schedule, reading_themselves
from tedsl.schedule.analysis.storage import (
    Storage,
    declared_storage,
    laid_out_box,
    temporary_storage,
)
from tedsl.schedule.sets import sessions
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import StageState, State


class Demanded(NamedTuple):
    """A stage, and all the elements of it that the program needs."""

    stage: StageState
    needed: Set

    @property
    def op(self) -> ComputeOp:
        return self.stage.definition

    @property
    def is_rigid(self) -> bool:
        """Whether code that the user wrote addresses its buffers, and may rely on their strides."""
        return self.op.is_opaque or bool(tile_axes(self.stage))


@dataclass(frozen=True, eq=False)
class Cluster:
    """`parts` come producers first. A lone stage's loops may count from the box of `around`."""

    parts: tuple[Demanded, ...]
    around: Set | None = None

    @property
    def members(self) -> list[Demanded]:
        """The stages at the root, which other nests may read."""
        return [each for each in self.parts if each.stage.attachment is None]

    @property
    def root(self) -> StageState:
        return self.members[-1].stage

    @cached_property
    def inputs(self) -> list[Tensor]:
        """What it reads from outside."""
        inside = {each.stage.key for each in self.parts}
        read = (tensor for each in reversed(self.parts) for tensor in each.op.input_tensors)
        return [each for each in dict.fromkeys(read) if each.op not in inside]

    def modelled(self) -> tuple[StageModel, dict[Operation, Storage]]:
        """The root's model, and the storage of the stages inside."""
        if self.around is not None:
            ((stage, needed),) = self.parts
            layout = stage.layout if stage.layout is not None and stage.layout.axes else None
            with sessions.budget(f"`{stage.name}` ({stage.op.location})"):
                ranges = laid_out_box(stage, self.around, layout)
                return model_stage(stage, None, needed, ranges), {}
        roots = {each.stage.key for each in self.members}
        stored = {tensor for key in roots for tensor in key.outputs}
        model = model_schedule(*_alone(self.parts), stored)
        return model.roots[-1], {x: y for x, y in model.storage.items() if x not in roots}


def _alone(parts: Sequence[Demanded]) -> tuple[State, dict[Operation, Set]]:
    stages = {each.stage.key: each.stage for each in parts}
    return State(stages, ()), {each.stage.key: each.needed for each in parts}


def cut_schedule(
    state: State, demanded: Mapping[Operation, Set], arguments: Collection[Tensor]
) -> tuple[list[Cluster], dict[Operation, Storage]]:
    """The clusters, producers first, and the storage of all that is at the root.

    `state` has no inlined or dead stage, and `demanded` is each stage's total demand.
    """
    state = reading_themselves(state)
    roots = _roots(state)
    if any(_may_be_misplaced(each, roots, state, arguments) for each in state):
        # Only a model of them all can say which call is at fault.
        model_schedule(state, demanded, arguments)
    parts: dict[Operation, list[Demanded]] = {key: [] for key in roots if roots[key] is key}
    for stage in (each for each in state if each.key in roots):
        parts[roots[stage.key]].append(Demanded(stage, demanded[stage.key]))
    clusters = {key: Cluster(tuple(own)) for key, own in parts.items()}
    sources = {
        cluster: [clusters[roots[each.op]] for each in cluster.inputs if each.op in roots]
        for cluster in clusters.values()
    }
    storage = {
        stage.key: _storage(stage, demanded, arguments)
        for stage in reversed(list(state))
        if stage.attachment is None
    }
    for cluster in clusters.values():
        members = [each.stage for each in cluster.members]
        if any(x.op.carry and x.key.outputs[0] not in arguments for x in members):
            # How much of its history is kept depends on its readers.
            near = [cluster, *(each for each, read in sources.items() if cluster in read)]
            found = model_schedule(*_alone(_in_order(state, near)), arguments).storage
            storage |= {each.key: found[each.key] for each in members}
    if not any(each.sharing for each in state):
        return list(clusters.values()), storage
    return list(graphlib.TopologicalSorter(sources).static_order()), storage


def _in_order(state: State, clusters: Iterable[Cluster]) -> list[Demanded]:
    parts = {each.stage.key: each for cluster in clusters for each in cluster.parts}
    return [parts[key] for key in state.stages if key in parts]


def _roots(state: State) -> dict[Operation, Operation]:
    """For each stage that is computed, in order: the last of the root stages of its nest."""
    ranks = {key: at for at, key in enumerate(state.stages)}

    def root(stage: StageState) -> Operation:
        while stage.attachment is not None and stage.attachment.parent in ranks:
            stage = state[stage.attachment.parent]
        group = partners(state, stage) if stage.sharing else [stage]
        return max((each.key for each in group), key=ranks.__getitem__)

    return {each.key: root(each) for each in state if isinstance(each.op, ComputeOp)}


def _may_be_misplaced(
    stage: StageState,
    roots: Mapping[Operation, Operation],
    state: State,
    arguments: Collection[Tensor],
) -> bool:
    if stage.key not in roots:
        return False
    if any(each.location is not None for each in stage.sharing):
        return True
    inner = (each.op for each in stage.op.input_tensors if state[each.op].attachment)
    if any(roots.get(each) is not roots[stage.key] for each in inner):
        return True
    if stage.attachment is None:
        return stage.rolling is not None
    return stage.attachment.parent not in roots or any(x in arguments for x in stage.key.outputs)


def _storage(
    stage: StageState, demanded: Mapping[Operation, Set], arguments: Collection[Tensor]
) -> Storage:
    if not isinstance(stage.op, ComputeOp) or any(x in arguments for x in stage.key.outputs):
        return declared_storage(stage.key)
    with sessions.budget(f"`{stage.name}` ({stage.op.location})"):
        return temporary_storage(stage, laid_out_box(stage, demanded[stage.key], stage.layout))
