"""Prints stages as loops before any are generated.

Until lowering, a stage at the root is shown whole, with what lowering will resolve as a comment.
"""

from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Read, Var
from tedsl.ir.printer import INDENT, Printer, printable
from tedsl.ir.rewrite import substituter
from tedsl.schedule.analysis.loop_map import Definition, Step, declared_loops
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.analysis.preview import neighbours, preview
from tedsl.schedule.analysis.storage import Storage, loader
from tedsl.schedule.printing.outline import Outline, Section, loop_of
from tedsl.schedule.sets import affine, ast_build, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.state import StageState, State

# A line of text, or the place of a loop's attached stages, each with its depth of indentation.
_Line = tuple[int, str | IterVar]


@dataclass(frozen=True)
class _Statements:
    """A stage's statements. `starts` guards a reduction's initial value, and `runs` the rest."""

    stage: StageState
    steps: Sequence[Step]
    targets: list[Expr]
    values: list[Expr]
    init: list[Expr]
    starts: Expr
    runs: Expr
    # Loops that are left out, as generated code leaves out those of one trip.
    hidden: Container[Var] = ()


class Sketcher:
    """Remembers what it has printed, since a scheduling call changes only one or two stages.

    `names` keeps apart tensors that share a name. All of it must be used in an isl session.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.names = Printer()
        given = list(tensors)
        states = {each.op.carry.state: each for each in given if each.op.carry}
        for tensor in given:
            self.names.reserve(tensor, self.names.name(states.get(tensor, tensor)))
        self._previews: dict[object, tuple[Section, Mapping[Operation, StageModel]]] = {}
        self._tests: dict[StageModel, tuple[Expr, Expr]] = {}

    def title(self, op: Operation) -> str:
        return self.names.name(op.outputs[0]) if len(op.outputs) == 1 else printable(op.name)

    def constant(self, op: Operation) -> Section:
        tensor, name = op.outputs[0], self.title(op)
        shape = ", ".join(map(self.names.text, op.extents)) or "()"
        return Section(name, (f"{INDENT}{name} = constant({tensor.dtype}[{shape}])",))

    def declared(self, state: State) -> list[Section]:
        """The stages that the outputs need, each with the loops of its whole tensor.

        Tuning records name a workload by a hash of this text.
        """

        def nest(_: State, members: Sequence[StageState]) -> Section:
            lines = self._nest(members[0], members, {}, None)
            return Section(self.title(members[0].key), tuple(INDENT + each for each in lines))

        return Outline(state.needed_by(state.outputs), nest, self.constant).sections

    def outline(self, state: State) -> Outline:
        """Every stage, and those that are attached with the extents that they will run with."""
        return Outline(state, lambda *family: self.preview(*family)[0], self.constant)

    def preview(
        self, state: State, members: Sequence[StageState]
    ) -> tuple[Section, Mapping[Operation, StageModel]]:
        """A stage and those inside it, and their models if there are several."""
        key = (*members, *(neighbours(state, members) if len(members) > 1 else ()))
        if key not in self._previews:
            models = preview(state, members) if len(members) > 1 else {}
            lines = self._nest(members[0], members, models, Printer(self.names) if models else None)
            section = Section(self.title(members[0].key), tuple(INDENT + each for each in lines))
            self._previews[key] = section, models
        return self._previews[key]

    def _nest(
        self,
        stage: StageState,
        members: Sequence[StageState],
        models: Mapping[Operation, StageModel],
        shared: Printer | None,
    ) -> Iterator[str]:
        """Modelled stages mention the loops around them, so they have a `shared` printer."""
        model, printer = models.get(stage.key), shared or Printer(self.names)
        guests = [x for x in members if x.attachment and x.attachment.parent is stage.key]
        for depth, line in _declared_lines(stage, printer, model):
            if isinstance(line, str):
                yield INDENT * depth + line
                continue
            for guest in guests:
                if loop_of(stage, guest) is line:
                    lines = self._nest(guest, members, models, shared)
                    yield from (INDENT * depth + each for each in lines)
        for step in model.steps if model else ():
            for variable in step.variables:
                printer.release(variable)

    def modelled(
        self,
        model: StageModel,
        storage: Mapping[Operation, Storage],
        printer: Printer,
        known: Mapping[Var, Expr] | None = None,
    ) -> Iterator[str]:
        """A stage with the loops that it needs, on the buffers that it has been given."""
        for partner in model.partners:
            yield from self.modelled(partner, storage, printer, known)
        yield from (
            f"# {self.title(model.stage.key)}: {x}" for x in _sharing(model.stage, self.names)
        )
        if model.op.is_opaque:
            yield _extern(model.stage, self.names)
            return
        if model not in self._tests:
            with sessions.budget(f"`{model.stage.name}`"):
                self._tests[model] = _modelled_tests(model)
        own = model.loops[len(model.shared) :]
        single = {loop.variable: index.ZERO for loop in own if loop.extent is index.ONE}
        known = {**(known or {}), **single}
        bind = substituter(known)
        load = loader(storage)
        targets = [Read(each, tuple(model.element)) for each in model.stage.key.outputs]
        starts, runs = self._tests[model]
        statements = _Statements(
            model.stage, model.steps, [*targets], model.values, model.init, starts, runs, {*single}
        )

        def allocations(models: Iterable[StageModel], rolling: bool) -> Iterator[str]:
            stages = (
                x.stage
                for each in models
                for x in each.members
                if bool(each.stage.rolling) == rolling
            )
            return (printer.allocation(b) for each in stages for b in storage[each.key].buffers)

        # A rolling buffer outlives the iteration that fills it.
        yield from allocations(model.attached, rolling=True)
        for depth, line in _nest(statements, printer, lambda value: bind(load(value))):
            if isinstance(line, str):
                yield INDENT * depth + line
                continue
            hosted = [each for each in model.attached if loop_of(model.stage, each.stage) is line]
            yield from (INDENT * depth + each for each in allocations(hosted, rolling=False))
            for inner in hosted:
                lines = self.modelled(inner, storage, printer, known)
                yield from (INDENT * depth + each for each in lines)
        for step in model.steps:
            for variable in step.variables:
                printer.release(variable)


def _modelled_tests(model: StageModel) -> tuple[Expr, Expr]:
    """What the loops' own bounds leave to be tested, for the initial value and for the rest."""
    facts: list[Expr] = []
    for step in model.steps:
        if isinstance(step, Definition):
            facts += step.ensures
        else:
            facts += affine.within(step.variable, 0, step.extent)
    known = poly.where(filter(affine.is_affine, facts)) & poly.sizes_of(model.domain)
    if model.site is not None:
        known &= poly.keep(model.site.model.domain, model.site.variables)
    starts, runs = (ast_build.condition(each, known) for each in (model.elements, model.domain))
    return starts, builder.all_of([runs, model.where])


def _sharing(stage: StageState, names: Printer) -> Iterator[str]:
    for link in stage.sharing:
        loop = None if link.axis is None else stage.successor(link.axis)
        if loop is not None:
            other = names.name(link.other.outputs[0])
            yield f"shares its loops down to {printable(loop.name)} with {other}"


def _extern(stage: StageState, names: Printer) -> str:
    inputs = ", ".join(map(names.name, stage.op.input_tensors))
    return f"{names.name(stage.key.outputs[0])} = extern({inputs})"


def _notes(stage: StageState, printer: Printer) -> Iterator[str]:
    if stage.attachment is not None:
        yield "only what this iteration needs" + (" and the last did not" if stage.rolling else "")
    elif stage.rolling is not None:
        yield "a rolling buffer"
    if stage.layout is not None:
        before, after = (
            ", ".join(map(printer.text, side))
            for side in (stage.layout.variables, stage.layout.indices)
        )
        yield f"[{before}] is stored at [{after}]"
    for dimension, (factor, offset) in stage.alignments.items():
        yield f"the stride of dimension {dimension} is {offset} modulo {factor}"
    if stage.imports:
        yield f"imports {sum(len(text.splitlines()) for text in stage.imports)} lines of LLVM IR"


def _declared_lines(
    stage: StageState, printer: Printer, model: StageModel | None
) -> Iterator[_Line]:
    op, outputs = stage.definition, stage.key.outputs
    if stage.inlined:
        targets = [Read(each, tuple(axis.index for axis in op.axis)) for each in outputs]
        *named, last = printer.assignment(targets, op.body)
        yield from ((0, line) for line in (*named, f"inline {last}"))
        return
    for note in (*_notes(stage, Printer()), *_sharing(stage, printer)):
        yield 0, f"# {printer.name(outputs[0])}: {note}"
    if op.is_opaque:
        yield 0, _extern(stage, printer)
        return
    loops, values = (model.loop_map, model.axis_values) if model else declared_loops(stage)
    bind = substituter(values)
    implied: set[object] = {(loop.variable, loop.extent) for loop in loops.loops}
    implied.update(e for step in loops.steps if isinstance(step, Definition) for e in step.ensures)
    starts: list[Expr] = []
    runs: list[Expr] = []
    for is_reduce, each in loops.constraints:
        if (each.a, each.b) not in implied and each not in implied:
            (runs if is_reduce else starts).append(index.compare(each.op, each.a, each.b))
    if (stage.layout is not None and stage.layout.axes) or (model and model.site):
        for axis in op.axis:
            tests = affine.within(values[axis.index], 0, axis.stop)
            starts += [index.compare(each.op, each.a, each.b) for each in tests]
    init: list[Expr] = []
    if op.reduction is not None:
        init = [bind(value) for value in op.reduction.init]
        runs.append(bind(op.reduction.where))
        for axis, (low, high) in zip(op.reduce_axis, op.reduction.ranges, strict=True):
            if not affine.is_size(index.sub(high, low)):
                runs.append(index.compare("lt", values[axis.index], bind(high)))
    is_exact = bool(model and (stage.home or stage.rolling))
    if model is not None and is_exact:
        # These skip iterations of the loop around them, which only isl can say.
        starts, runs = ([each] for each in _modelled_tests(model))
    element = tuple(values[axis.index] for axis in op.axis)
    statements = _Statements(
        stage,
        loops.steps,
        [Read(each, element) for each in outputs],
        [bind(value) for value in op.body],
        init,
        builder.all_of(starts),
        builder.all_of(runs if is_exact else [*starts, *runs]),
    )
    yield from _nest(statements, printer, lambda value: value)


def _nest(
    statements: _Statements, printer: Printer, bind: Callable[[Expr], Expr]
) -> Iterator[_Line]:
    stage, steps, reduction = (
        statements.stage,
        statements.steps,
        statements.stage.definition.reduction,
    )

    def headers(steps: Iterable[Step], depth: int, hosts: bool) -> Generator[_Line, None, int]:
        pending: list[_Line] = []
        for step in steps:
            if isinstance(step, Definition):
                for name, value in zip(step.variables, step.values, strict=True):
                    yield depth, f"{printer.name(name)} = {printer.text(bind(value))}"
                continue
            yield from pending
            mark = stage.marks.get(step.axis)
            arguments = printer.text(bind(step.extent))
            if mark is not None and mark.intrinsic is not None:
                arguments += f", {printable(mark.intrinsic.name)}"
            if step.variable not in statements.hidden or (mark and mark.intrinsic):
                kind = mark.kind if mark else "range"
                yield depth, f"for {printer.name(step.variable)} in {kind}({arguments}):"
                depth += 1
            pending = [
                (depth, f"prefetch({printable(each.tensor.name)}, {each.distance})")
                for each in stage.prefetches
                if stage.successor(each.axis) is step.axis
            ]
            pending = [*pending, (depth, step.axis)] if hosts else []
        yield from pending
        return depth

    def statement(depth: int, test: Expr, values: Iterable[Expr]) -> Iterator[_Line]:
        if (test := bind(test)) is not index.TRUE:
            yield depth, f"if {printer.text(test)}:"
            depth += 1
        lines = printer.assignment([*map(bind, statements.targets)], [*map(bind, values)])
        yield from ((depth, line) for line in lines)

    first = next((at for at, step in enumerate(steps) if step.is_reduce), len(steps))
    depth = yield from headers(steps[:first], 0, True)
    values = statements.values
    if reduction is not None:
        inner = yield from headers((e for e in steps[first:] if not e.is_reduce), depth, False)
        yield from statement(inner, statements.starts, statements.init)
        values = list(reduction.combiner(statements.targets, values))
    depth = yield from headers(steps[first:], depth, True)
    yield from statement(depth, statements.runs, values)


def sketcher_of(arguments: Iterable[Tensor], state: State) -> Sketcher:
    """One that names a schedule's stages as its listing does."""
    return Sketcher([*arguments, *(tensor for key in state.stages for tensor in key.outputs)])
