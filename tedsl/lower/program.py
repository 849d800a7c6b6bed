"""The program that passes rewrite: a sequence of nests, one for each stage at the root."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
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
from tedsl.schedule.sketch import Section, Sketcher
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

    def title(self, sketcher: Sketcher) -> str:
        return sketcher.title(self.model.stage.key) if self.model else printable(self.name)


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
        return "\n".join(line for section in listing(self) for line in section.lines)


def signature(name: str, interface: Interface, printer: Printer) -> Section:
    parts = []
    for each in interface.arguments:
        if isinstance(each, Tensor):
            shape = ", ".join(map(printer.text, each.op.extents)) or "()"
            parts.append(f"{printer.name(each)}: {each.dtype}[{shape}]")
        else:
            parts.append(f"{printer.text(each)}: {each.dtype}")
    return Section("def", (f"def {printable(name)}({', '.join(parts)}):",))


def buffer_printer(program: Program, names: Printer) -> Printer:
    """A printer that calls each buffer what `names` calls its tensor."""
    printer = Printer(names)
    for tensor, buffer in program.arguments.items():
        printer.reserve(buffer, names.name(tensor))
    for op, storage in reversed(list(program.storage.items())):
        for tensor, buffer in zip(op.outputs, storage.buffers, strict=True):
            if buffer.name == tensor.name:
                printer.reserve(buffer, names.name(tensor))
    return printer


def listing(program: Program, sketcher: Sketcher | None = None) -> list[Section]:
    """The program as text. Nests that have no loops yet are sketched, in their isl session."""
    sketch = sketcher or Sketcher()
    sections = [signature(program.name, program.interface, sketch.names)]
    printer = buffer_printer(program, sketch.names)
    declared = set(program.arguments.values())
    placed = {each.buffer: each for each in program.plan.buffers} if program.plan else {}
    stages = {each.buffers[0]: op for op, each in program.storage.items()}
    views: dict[Buffer, list[Storage]] = {}
    for storage in reversed(list(program.storage.values())):
        if storage.window is not None:
            views.setdefault(storage.window.base, []).append(storage)

    def add(title: str, lines: Iterable[str], depth: int = 1) -> None:
        if indented := tuple(INDENT * depth + line for line in lines):
            sections.append(Section(title, indented))

    def views_of(base: Buffer) -> Iterator[str]:
        for each in views.pop(base, ()):
            home = each.home()
            strides = ", ".join(map(printer.text, home.strides))
            where = f"{printer.name(base)}, offset={printer.text(home.offset)}, strides=[{strides}]"
            yield f"{printer.name(each.buffers[0])} = view({where})"

    def lines_of(nest: Nest, footprint: Footprint) -> Iterator[str]:
        for buffer in (*footprint.reads, *footprint.writes):
            if buffer not in declared:
                declared.add(buffer)
                line, place = printer.allocation(buffer), placed.get(buffer)
                yield f"{line}  # in {printable(place.home)} at {place.offset}" if place else line
            yield from views_of(buffer)
        for buffer in footprint.writes if program.plan is None else ():
            if sources := " or ".join(map(printer.name, program.overwrites.get(buffer, ()))):
                yield f"# {printer.name(buffer)} may overwrite {sources}"
        if nest.body is not None:
            yield from printer.statement(nest.body)
        elif nest.model is not None:
            yield from sketch.modelled(nest.model, program.storage, printer)

    add("require", (f"require({printer.text(each.condition)})" for each in program.preconditions))
    add("once_at_build", ["with once_at_build:"] if program.setup else [])
    for depth, nests in ((2, program.setup), (1, program.nests)):
        for nest in nests:
            footprint = program.footprint(nest)
            for buffer in footprint.reads:
                if buffer in program.constants and buffer not in declared:
                    declared.add(buffer)
                    title, (line,) = sketch.constant(stages[buffer])
                    add(title, [line.lstrip()], depth)
            add(nest.title(sketch), lines_of(nest, footprint), depth)
    add("pass", ["pass"] if len(sections) == 1 else [])
    return sections
