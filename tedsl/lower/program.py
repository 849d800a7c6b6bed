"""The program that passes rewrite: a sequence of nests, one for each stage at the root."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tedsl.compute.tensor import Operation, Tensor
from tedsl.cost.operations import Need
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.ir.printer import printable
from tedsl.ir.rewrite import buffers_read, buffers_written, free_buffers, nodes
from tedsl.ir.stmt import NOTHING, Origin, Stmt
from tedsl.lower.interface import Interface
from tedsl.lower.memory.report import MemoryPlan
from tedsl.lower.remarks import Remark, stage_origin
from tedsl.lower.renaming import Renaming
from tedsl.schedule.analysis.bounds import Precondition
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.printing.sketch import Sketcher
from tedsl.schedule.state import State
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class Nest:
    """A root stage and the stages inside it. `body` is None until loops are generated.

    A nest with no `model` is a copy that lowering added. One with a `renaming` shares the `body`
    of an earlier nest, and `code` is that body on its own buffers.
    """

    name: str
    model: StageModel | None
    body: Stmt | None = None
    renaming: Renaming | None = None
    # The key of each stage in it, the root's first, and that of the stage whose storage it writes.
    stages: Mapping[Operation, Operation] = field(default_factory=dict)
    # If it calls an intrinsic: the same loops with the declared arithmetic, which can be counted.
    spelt_out: Stmt | None = None

    @cached_property
    def code(self) -> Stmt:
        assert self.body is not None
        return self.body if self.renaming is None else self.renaming.applied(self.body)

    @property
    def origin(self) -> Origin | None:
        """Where a remark on the whole nest points."""
        return stage_origin(self.model.stage) if self.model else None

    def unmodelled(self) -> Nest:
        """A copy that holds no isl sets, and that need not rename its `code` again."""
        copy = replace(self, model=None)
        vars(copy)["code"] = self.code
        return copy

    def title(self, sketcher: Sketcher) -> str:
        return sketcher.title(self.model.stage.key) if self.model else printable(self.name)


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
    constants: Mapping[Buffer, np.ndarray]
    preconditions: tuple[Precondition, ...] = ()
    imports: tuple[str, ...] = ()
    setup: tuple[Nest, ...] = ()
    precomputed: tuple[Buffer, ...] = ()
    overwrites: Mapping[Buffer, tuple[Buffer, ...]] = field(default_factory=dict)
    # What `can_overwrite` has answered so far. No order of the nests changes that.
    proofs: dict[tuple[Nest, Buffer, Buffer], bool] = field(default_factory=dict)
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
    def distinct_nests(self) -> list[Nest]:
        """Those of the set-up and the kernel that have loops of their own."""
        return [nest for nest in (*self.setup, *self.nests) if nest.renaming is None]

    @cached_property
    def kernel_nodes(self) -> list[Expr]:
        """The expressions in the loops that the kernel's functions are made from."""
        return [x for nest in self.nests if nest.renaming is None for x in nodes(nest.code)]

    def footprint(self, nest: Nest) -> Footprint:
        """The buffers that a nest shares with others."""
        if nest.body is not None:
            outside = set(free_buffers(nest.code))
            writes = list(buffers_written(nest.code))
            reads = buffers_read(nest.code)
            # An external call may write through any pointer to what the stage computes.
            writes += [
                each for each in self._outputs(nest) if each in outside and each not in writes
            ]
            return Footprint(
                *([each for each in side if each in outside] for side in (reads, writes))
            )
        assert nest.model is not None
        inside = {each.stage.key for each in nest.model.family()}
        tensors = (use.access.read.tensor for each in nest.model.family() for use in each.uses)
        homes = (self.storage[t.op].home(t.value_index).base for t in tensors if t.op not in inside)
        return Footprint(list(dict.fromkeys(homes)), self._outputs(nest))

    def _outputs(self, nest: Nest) -> list[Buffer]:
        if nest.model is None:
            return []
        stored = (self.storage[each.stage.key] for each in nest.model.members)
        return [storage.home(at).base for storage in stored for at in range(len(storage.buffers))]

    def map_bodies(self, function: Callable[[Stmt], Stmt]) -> Program:
        return self.map_nests(lambda nest: function(nest.code))

    def map_nests(self, function: Callable[[Nest], Stmt]) -> Program:
        """The program with a new body for each nest. One that is shared is rewritten once."""

        def mapped(nests: tuple[Nest, ...]) -> tuple[Nest, ...]:
            new = {nest.body: function(nest) for nest in nests if nest.renaming is None}
            results = (replace(nest, body=new[nest.body]) for nest in nests)
            return tuple(nest for nest in results if nest.body is not NOTHING)

        return replace(self, nests=mapped(self.nests), setup=mapped(self.setup))
