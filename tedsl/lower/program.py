"""The program that passes rewrite: a sequence of nests, one for each stage at the root."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tedsl.compute.tensor import ConstantOp, Operation, Tensor
from tedsl.cost.operations import Need
from tedsl.ir.buffer import Buffer
from tedsl.ir.printer import printable
from tedsl.ir.rewrite import buffers_read, buffers_written, free_buffers
from tedsl.ir.spans import Span
from tedsl.ir.stmt import NOTHING, Origin, Stmt
from tedsl.lower.interface import Interface
from tedsl.lower.memory.report import MemoryPlan
from tedsl.lower.remarks import Remark, stage_origin
from tedsl.lower.summary import Summary
from tedsl.schedule.analysis.bounds import Precondition
from tedsl.schedule.analysis.clusters import Cluster
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.printing.sketch import Sketcher
from tedsl.schedule.state import State
from tedsl.target import Target

if TYPE_CHECKING:
    from tedsl.backend.emit.functions import Emitted
    from tedsl.lower.work import NestWork


@dataclass(frozen=True, eq=False)
class Role:
    """What the rest of the program asks of the buffers that a nest writes.

    Nothing reads those that are `unread`. The caller or another nest also fills the `shared` ones,
    and each `donated` one is listed with the input that it lies on. `questions` has each buffer
    that it might write over one that it reads, with that one.
    """

    unread: tuple[Buffer, ...] = ()
    shared: tuple[Buffer, ...] = ()
    donated: tuple[tuple[Buffer, Buffer], ...] = ()
    questions: tuple[tuple[Buffer, Buffer], ...] = ()


@dataclass(frozen=True, eq=False)
class Nest:
    """A root stage and the stages inside it. The passes fill in the fields from `model` on.

    A nest with no `cluster` is a copy that lowering added. One that was lowered apart from the
    others comes back with no `model` and no `body`, and with its functions `emitted`.
    """

    name: str
    cluster: Cluster | None = None
    # The stages that it computes for others.
    members: tuple[Operation, ...] = ()
    role: Role = field(default_factory=Role)
    model: StageModel | None = None
    # The key of each stage in it, the root's first, and that of the stage whose storage it writes.
    stages: Mapping[Operation, Operation] = field(default_factory=dict)
    # Those of them whose code the user wrote, and those that are declared `unlikely`.
    rigid: tuple[Operation, ...] = ()
    unlikely: tuple[Operation, ...] = ()
    # The role's questions that have been proved.
    overwrites: tuple[tuple[Buffer, Buffer], ...] = ()
    body: Stmt | None = None
    # If it calls an intrinsic: the same loops with the declared arithmetic, which can be counted.
    spelt_out: Stmt | None = None
    # The calls that annotated its loops, as they were generated.
    calls: tuple[str, ...] = ()
    # The range of the integers that it stores in each buffer, if that is known.
    spans: Mapping[Buffer, Span | None] = field(default_factory=dict)
    facts: Summary | None = None
    work: NestWork | None = None
    emitted: Mapping[Target, Emitted] = field(default_factory=dict)
    # The elements by which it writes further into a buffer than its loops say.
    shifts: Mapping[Buffer, int] = field(default_factory=dict)

    @property
    def code(self) -> Stmt:
        assert self.body is not None
        return self.body

    @property
    def summary(self) -> Summary:
        assert self.facts is not None
        return self.facts

    @property
    def in_place(self) -> set[Buffer]:
        """The buffers that it writes and that may lie on one that it reads."""
        return {written for written, _ in (*self.role.donated, *self.overwrites)}

    @property
    def origin(self) -> Origin | None:
        """Where a remark on the whole nest points."""
        return stage_origin(self.cluster.root) if self.cluster else None

    def unmodelled(self) -> Nest:
        """A copy that holds no isl sets."""
        return replace(self, cluster=None, model=None)

    def title(self, sketcher: Sketcher) -> str:
        return sketcher.title(self.cluster.root.key) if self.cluster else printable(self.name)


@dataclass(frozen=True)
class Footprint:
    reads: list[Buffer]
    writes: list[Buffer]


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A lowered kernel. `.memory` is its plan, and `.remarks` lists
    what was done otherwise than the schedule asked.

    `setup` are the nests that depend on constants alone. `overwrites` gives, for a buffer, those
    whose place it has been proved able to take while the nest that reads them writes it.
    """

    name: str
    target: Target
    interface: Interface
    nests: tuple[Nest, ...]
    storage: Mapping[Operation, Storage]
    arguments: Mapping[Tensor, Buffer]
    constants: Mapping[Buffer, ConstantOp]
    preconditions: tuple[Precondition, ...] = ()
    imports: tuple[str, ...] = ()
    setup: tuple[Nest, ...] = ()
    precomputed: tuple[Buffer, ...] = ()
    overwrites: Mapping[Buffer, tuple[Buffer, ...]] = field(default_factory=dict)
    plan: MemoryPlan | None = None
    remarks: tuple[Remark, ...] = ()
    needs: Mapping[Operation, Need] = field(default_factory=dict)
    # The schedule that it was lowered from.
    state: State | None = None

    @property
    def memory(self) -> MemoryPlan:
        assert self.plan is not None
        return self.plan

    @property
    def fixed(self) -> set[Buffer]:
        """The buffers that are not the planner's to place."""
        return {*self.arguments.values(), *self.constants, *self.precomputed}

    @property
    def all_nests(self) -> tuple[Nest, ...]:
        return *self.setup, *self.nests

    def footprint(self, nest: Nest) -> Footprint:
        """The buffers that a nest shares with others."""
        stored = (self.storage[key] for key in nest.members)
        outputs = [each.home(at).base for each in stored for at in range(len(each.buffers))]
        if nest.facts is not None:
            reads, writes = nest.facts.reads, nest.facts.writes
            local = {each.buffer for each in nest.facts.allocations}
        elif nest.body is not None:
            reads, writes = buffers_read(nest.body), buffers_written(nest.body)
            local = {*reads, *writes}.difference(free_buffers(nest.body))
        else:
            assert nest.cluster is not None
            tensors = (each for each in nest.cluster.inputs if each.op in self.storage)
            homes = (self.storage[each.op].home(each.value_index).base for each in tensors)
            return Footprint(list(dict.fromkeys(homes)), outputs)
        # An external call may write through any pointer to what the stage computes.
        writes = list(dict.fromkeys([*writes, *(each for each in outputs if each in reads)]))
        return Footprint(*([x for x in side if x not in local] for side in (reads, writes)))

    def each_nest(self, function: Callable[[Nest], Nest]) -> Program:
        """The program with each nest replaced. One that is left with nothing to do is dropped."""

        def mapped(nests: tuple[Nest, ...]) -> tuple[Nest, ...]:
            return tuple(each for each in map(function, nests) if each.body is not NOTHING)

        return replace(self, setup=mapped(self.setup), nests=mapped(self.nests))

    def map_bodies(self, function: Callable[[Stmt], Stmt]) -> Program:
        return self.map_nests(lambda nest: function(nest.code))

    def map_nests(self, function: Callable[[Nest], Stmt]) -> Program:
        """The program with a new body for each nest."""
        return self.each_nest(lambda nest: replace(nest, body=function(nest)))
