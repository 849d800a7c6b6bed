"""A program as text that reads like Python, at any point in the pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tedsl.compute.tensor import Tensor
from tedsl.ir.buffer import Buffer
from tedsl.ir.printer import INDENT, Printer, printable
from tedsl.lower.interface import Interface
from tedsl.lower.program import Footprint, Nest, Program
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.printing.outline import Section
from tedsl.schedule.printing.sketch import Sketcher


class ListedProgram(Program):
    """A program whose `str()` is its listing."""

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
            proved = (source for written, source in nest.overwrites if written is buffer)
            if sources := " or ".join(map(printer.name, proved)):
                yield f"# {printer.name(buffer)} may overwrite {sources}"
        if nest.body is not None:
            yield from printer.statement(nest.code)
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
