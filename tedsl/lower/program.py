"""The program that passes rewrite: a sequence of nests, one for each stage at the root."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir.buffer import Buffer
from tedsl.ir.printer import INDENT, Printer, printable
from tedsl.ir.rewrite import buffers_read, buffers_written, free_buffers
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.interface import Interface
from tedsl.lower.memory.report import MemoryPlan
from tedsl.schedule.bounds import Precondition
from tedsl.schedule.model import StageModel
from tedsl.schedule.sketch import Sketcher
from tedsl.schedule.storage import Storage
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class Nest:
    """A root stage and the stages inside it. `body` is None until loops are generated.

    A nest with no `model` is a copy that lowering added.
    """

    name: str
    model: StageModel | None
    body: Stmt | None = None

    @property
    def code(self) -> Stmt:
        assert self.body is not None
        return self.body


@dataclass(frozen=True)
class Footprint:
    reads: list[Buffer]
    writes: list[Buffer]


@dataclass(frozen=True, eq=False)
class Program:
    """A lowered kernel. `str()` reads like Python, and `.memory` is its plan.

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
    plan: MemoryPlan | None = None

    @property
    def memory(self) -> MemoryPlan:
        assert self.plan is not None
        return self.plan

    @property
    def fixed(self) -> set[Buffer]:
        """The buffers that are not the planner's to place."""
        return {*self.arguments.values(), *self.constants, *self.precomputed}

    def footprint(self, nest: Nest) -> Footprint:
        """The buffers that a nest shares with others."""
        if nest.body is not None:
            outside = set(free_buffers(nest.body))
            writes = list(buffers_written(nest.body))
            reads = buffers_read(nest.body)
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
        storage = self.storage[nest.model.stage.key]
        return [storage.home(at).base for at in range(len(storage.buffers))]

    def map_bodies(self, function: Callable[[Stmt], Stmt]) -> Program:
        def mapped(nests: tuple[Nest, ...]) -> tuple[Nest, ...]:
            results = (replace(nest, body=function(nest.code)) for nest in nests)
            return tuple(nest for nest in results if nest.body is not NOTHING)

        return replace(self, nests=mapped(self.nests), setup=mapped(self.setup))

    def __repr__(self) -> str:
        return listing(self, Sketcher())


def signature_line(
    name: str, interface: Interface, printer: Printer, names: Mapping[Tensor, Buffer]
) -> str:
    parts = []
    for each in interface.arguments:
        if isinstance(each, Tensor):
            shape = ", ".join(map(printer.text, each.op.extents)) or "()"
            parts.append(f"{printer.name(names.get(each, each))}: {each.dtype}[{shape}]")
        else:
            parts.append(f"{printer.text(each)}: {each.dtype}")
    return f"def {printable(name)}({', '.join(parts)}):"


def listing(program: Program, sketcher: Sketcher) -> str:
    """The program as text. Nests that have no loops yet are sketched, in their isl session."""
    printer = Printer()
    header = signature_line(program.name, program.interface, printer, program.arguments)
    declared = set(program.arguments.values())
    placed = {each.buffer: each for each in program.plan.buffers} if program.plan else {}

    def declaration(buffer: Buffer) -> str:
        if buffer in program.constants:
            return f"{printer.name(buffer)} = constant({buffer.dtype}[{buffer.elements}])"
        line = printer.allocation(buffer)
        if buffer in placed:
            return f"{line}  # in {printable(placed[buffer].home)} at {placed[buffer].offset}"
        return line

    def lines_of(nest: Nest) -> Iterator[str]:
        footprint = program.footprint(nest)
        for buffer in (*footprint.reads, *footprint.writes):
            if buffer not in declared:
                declared.add(buffer)
                yield declaration(buffer)
        for buffer in footprint.writes if program.plan is None else ():
            if sources := program.overwrites.get(buffer):
                yield f"# {printer.name(buffer)} may overwrite {' or '.join(map(printer.name, sources))}"
        if nest.body is not None:
            yield from printer.statement(nest.body)
        elif nest.model is not None:
            yield from sketcher.lines(each.stage for each in nest.model.family())

    lines = [f"require({printer.text(each.condition)})" for each in program.preconditions]
    if any(nest.body is None for nest in program.nests):
        for storage in program.storage.values():
            if (window := storage.window) is not None:
                strides = ", ".join(map(printer.text, window.strides))
                view = f"{printer.name(window.base)}, offset={printer.text(window.offset)}, strides=[{strides}]"
                lines.append(f"{printer.name(storage.buffers[0])} = view({view})")
    if program.setup:
        lines += [
            "with once_at_build:",
            *(INDENT + line for nest in program.setup for line in lines_of(nest)),
        ]
    lines += [line for nest in program.nests for line in lines_of(nest)]
    return "\n".join([header, *(INDENT + line for line in lines or ["pass"])])
