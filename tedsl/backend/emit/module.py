"""Emits a program as one LLVM module: a function for each nest, and the entry that calls them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tedsl.backend.abi import TRAILER, scoped
from tedsl.backend.emit.expressions import Expressions
from tedsl.backend.emit.functions import BLANK, Callee, Emitted, Label
from tedsl.backend.emit.legalize import legalizer
from tedsl.backend.emit.parts import Parts
from tedsl.backend.emit.text import Code, Value, identifier
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr
from tedsl.lower.memory.liveness import shared_arrays
from tedsl.lower.memory.packing import aligned
from tedsl.lower.program import Nest, Program
from tedsl.lower.work import LoopCost


@dataclass(frozen=True)
class Module:
    """LLVM IR in parts, and what each status that it can return means, counting from one.

    `loops` has, for each nest, the number of the loop that each label starts.
    """

    entry: str
    parts: Sequence[str]
    messages: tuple[str, ...]
    loops: Sequence[Mapping[Label, int]]

    def labelled(self, costs: Sequence[Mapping[int, LoopCost]]) -> dict[Label, LoopCost]:
        """The costs of each nest's loops, by label. Nests that share a function add up."""
        found: dict[Label, LoopCost] = {}
        for labels, known in zip(self.loops, costs, strict=True):
            for label, at in labels.items():
                if new := known.get(at):
                    stage, runs, cycles = found.get(label, LoopCost(new.stage, 0))
                    found[label] = LoopCost(stage, runs + new.runs, cycles + new.cycles)
        return found


def emit_module(
    program: Program,
    pointers: Sequence[Buffer],
    constants: Mapping[Buffer, int],
    scope: str | None = None,
) -> Module:
    """`pointers` get a slot each, and `constants` lie at these offsets in their block.

    Each nest has been emitted for the program's target. A module with a `scope` is not public.
    """
    target, plan = program.target, program.memory
    placements = {each.buffer: each for each in plan.buffers}
    code, parts, statuses = Code(target), Parts(target, scope), dict[str, int]()
    failure = lambda message: statuses.setdefault(message, len(statuses) + 1)
    variables = [*program.interface.sizes, *program.interface.scalars]

    def slot(position: int) -> Value:
        return code.offset(Value("ptr", "%slots"), "i64", Value("i32", str(position)))

    def load(kind: str, position: int) -> Value:
        return code.value(kind, f"load {kind}, {slot(position)}")

    trailer = {name: at for at, name in enumerate(TRAILER, len(pointers) + len(variables))}
    bases: dict[object, Value] = {buffer: load("ptr", at) for at, buffer in enumerate(pointers)}
    bases |= {name: load("ptr", trailer[name]) for name in ("constants", "workspace")}
    values = {
        each: load(code.type(each.dtype), at) for at, each in enumerate(variables, len(pointers))
    }
    expressions = Expressions(code, {}, values, failure)
    context = [
        slot(trailer["status"]),
        load(code.index, trailer["threads"]),
        expressions.emit(plan.worker),
    ]
    tick = load("ptr", trailer["tick"])

    def pointer(buffer: Buffer, shift: int = 0) -> Value:
        if shift:
            return code.offset(
                pointer(buffer), "i8", code.constant(shift * buffer.dtype.bytes, INDEX)
            )
        if buffer in bases:
            return bases[buffer]
        home: object = "constants"
        offset: Expr = index.lift(constants.get(buffer, 0))
        if buffer not in constants:
            home, offset = placements[buffer].place, placements[buffer].start
            if home == "worker":
                home, offset = "workspace", index.add(aligned(plan.arena), offset)
        return code.offset(bases[home], "i8", expressions.emit(offset))

    legalize = legalizer(target)
    for each in program.preconditions:
        status = Value("i32", str(failure(each.message)))
        code.return_unless_zero(
            code.select(expressions.emit(legalize(each.condition)), Value("i32", "0"), status)
        )

    loops = []
    for position, nest in enumerate(program.nests):
        callee = _defined(parts, nest, nest.emitted[target], _overlapping(program, nest), failure)
        loops.append(callee.loops)
        arguments = [
            *(pointer(each, nest.shifts.get(each, 0)) for each in callee.buffers),
            *(values[each] for each in callee.variables),
            *context,
        ]
        code.return_unless_zero(code.call("i32", callee.name, *arguments))
        code.tick(tick, position)
    code.do("ret i32 0")
    name = scoped(scope, f"{identifier(program.name)}.kernel")
    entry = (
        # Optimising this list of calls gains nothing, and takes time quadratic in their number.
        f"define internal i32 @{name}(ptr %slots) noinline optnone #0 {code.text()}\n\n"
        f"define {'hidden ' * bool(scope)}i32 @{scoped(scope)}(ptr %slots) #0 {{\n"
        f"  %status = call i32 @{name}(ptr %slots)\n  ret i32 %status\n}}"
    )
    # What is imported may have variables, of which there must be only one.
    texts = parts.texts(entry, is_whole=bool(program.imports))
    return Module(scoped(scope), texts, tuple(statuses), loops)


def _defined(
    parts: Parts,
    nest: Nest,
    emitted: Emitted,
    overlapping: Collection[Buffer],
    failure: Callable[[str], int],
) -> Callee:
    """Adds a nest's functions to the module, with their blanks filled in."""
    names: list[str] = []
    blanks: dict[str, Sequence[object]] = {
        "name": names,
        "alias": ["" if each in overlapping else "noalias " for each in emitted.buffers],
        "status": [*map(failure, emitted.messages)],
    }
    filled = functools.partial(BLANK.sub, lambda blank: str(blanks[blank[1]][int(blank[2])]))
    parts.start_nest()
    for suffix, text in emitted.definitions:
        names.append(parts.define(nest.name + suffix, filled(text)))
    loops = {(filled(name), label): at for (name, label), at in emitted.callee.loops.items()}
    return replace(emitted.callee, name=names[-1], loops=loops)


def _overlapping(program: Program, nest: Nest) -> set[Buffer]:
    """The buffers that this nest uses and that the plan may have put at one address."""
    footprint = program.footprint(nest)
    donors = shared_arrays(program)
    found = set()
    for written in footprint.writes:
        for source in (*program.overwrites.get(written, ()), donors.get(written)):
            if source in footprint.reads:
                found |= {written, source}
    return found
