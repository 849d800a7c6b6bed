"""Prints a schedule as loops, with no analysis: what lowering will resolve is a comment."""

from collections.abc import Generator, Iterable, Iterator

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Read
from tedsl.ir.printer import INDENT, Printer, printable
from tedsl.ir.rewrite import substituter
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.loop_map import Definition, Step, declared_loops
from tedsl.schedule.state import StageState

# A line of text, or the place of a loop's attached stages, each with its depth of indentation.
_Line = tuple[int, str | IterVar]


class Sketcher:
    """Remembers each stage's lines, since a scheduling call changes only one or two stages."""

    def __init__(self) -> None:
        self._lines: dict[StageState, list[_Line]] = {}

    def lines(self, stages: Iterable[StageState]) -> list[str]:
        """Must be called in an isl session."""
        present = {stage.key: stage for stage in stages if isinstance(stage.op, ComputeOp)}
        inside: dict[tuple[Operation, IterVar] | None, list[StageState]] = {}
        for stage in present.values():
            place = None
            if stage.attachment and (parent := present.get(stage.attachment.parent)):
                axis = None if parent.inlined else parent.successor(stage.attachment.axis)
                place = None if axis is None else (parent.key, axis)
            inside.setdefault(place, []).append(stage)

        def nest(stage: StageState, depth: int) -> Iterator[str]:
            if stage not in self._lines:
                self._lines[stage] = list(_stage_lines(stage))
            for extra, line in self._lines[stage]:
                if isinstance(line, str):
                    yield INDENT * (depth + extra) + line
                else:
                    for inner in inside.get((stage.key, line), ()):
                        yield from nest(inner, depth + extra)

        return [line for stage in inside.get(None, ()) for line in nest(stage, 0)]


def _notes(stage: StageState, printer: Printer) -> Iterator[str]:
    if stage.attachment is not None:
        yield "only what this iteration needs" + (" and the last did not" if stage.rolling else "")
    if stage.layout is not None:
        before, after = (
            ", ".join(map(printer.text, side))
            for side in (stage.layout.variables, stage.layout.indices)
        )
        yield f"[{before}] is stored at [{after}]"
    for dimension, (factor, offset) in stage.alignments.items():
        yield f"the stride of dimension {dimension} is {offset} modulo {factor}"


def _stage_lines(stage: StageState) -> Iterator[_Line]:
    op, printer = stage.definition, Printer()
    outputs = stage.key.outputs
    if stage.inlined:
        targets = [Read(each, tuple(axis.index for axis in op.axis)) for each in outputs]
        *named, last = printer.assignment(targets, op.body)
        yield from ((0, line) for line in (*named, f"inline {last}"))
        return
    for note in _notes(stage, Printer()):
        yield 0, f"# {printable(stage.name)}: {note}"
    loops, values = declared_loops(stage)
    bind = substituter(values)
    targets = [Read(each, tuple(values[axis.index] for axis in op.axis)) for each in outputs]
    body = [bind(value) for value in op.body]

    def tails(reduce_too: bool) -> list[Expr]:
        own = {(loop.variable, loop.extent) for loop in loops.loops}
        known = {
            each for step in loops.steps if isinstance(step, Definition) for each in step.ensures
        }
        return [
            index.compare(each.op, each.a, each.b)
            for is_reduce, each in loops.constraints
            if (reduce_too or not is_reduce) and (each.a, each.b) not in own and each not in known
        ]

    def nest(
        steps: list[Step], depth: int, tests: list[Expr], new: list[Expr], hosts: bool
    ) -> Iterator[_Line]:
        depth = yield from _headers(stage, steps, depth, printer, hosts)
        if (test := builder.all_of(tests)) is not index.TRUE:
            yield depth, f"if {printer.text(test)}:"
            depth += 1
        yield from ((depth, line) for line in printer.assignment(targets, new))

    if op.reduction is None:
        yield from nest(loops.steps, 0, tails(False), body, True)
        return
    first = next((at for at, step in enumerate(loops.steps) if step.is_reduce), len(loops.steps))
    depth = yield from _headers(stage, loops.steps[:first], 0, printer, True)
    rest = loops.steps[first:]
    start = [bind(value) for value in op.reduction.init]
    yield from nest(
        [step for step in rest if not step.is_reduce], depth, tails(False), start, False
    )
    tests = [*tails(True), bind(op.reduction.where)]
    for axis, (low, high) in zip(op.reduce_axis, op.reduction.ranges, strict=True):
        if not poly.is_size(index.sub(high, low)):
            tests.append(index.compare("lt", values[axis.index], bind(high)))
    yield from nest(rest, depth, tests, op.reduction.combiner(targets, body), True)


def _headers(
    stage: StageState, steps: list[Step], depth: int, printer: Printer, hosts: bool
) -> Generator[_Line, None, int]:
    pending: list[_Line] = []
    for step in steps:
        if isinstance(step, Definition):
            for name, value in zip(step.variables, step.values, strict=True):
                yield depth, f"{printer.name(name)} = {printer.text(value)}"
            continue
        yield from pending
        mark = stage.marks.get(step.axis)
        arguments = printer.text(step.extent)
        if mark is not None and mark.intrinsic is not None:
            arguments += f", {printable(mark.intrinsic.name)}"
        yield (
            depth,
            f"for {printer.name(step.variable)} in {mark.kind if mark else 'range'}({arguments}):",
        )
        depth += 1
        ahead = (each for each in stage.prefetches if stage.successor(each.axis) is step.axis)
        pending = [
            (depth, f"prefetch({printable(each.tensor.name)}, {each.distance})") for each in ahead
        ]
        pending = [*pending, (depth, step.axis)] if hosts else []
    yield from pending
    return depth
