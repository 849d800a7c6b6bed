"""Emits a program as one LLVM module: a function for each nest, and the entry that calls them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tedsl.backend.abi import ENTRY, TRAILER
from tedsl.backend.emit.arithmetic import DIVIDE_64
from tedsl.backend.emit.expressions import FAIL, Expressions
from tedsl.backend.emit.functions import Callee, Functions, Label, emit_function
from tedsl.backend.emit.legalize import legalizer
from tedsl.backend.emit.text import Code, Value, attributes, identifier
from tedsl.cost.blocks import loop_numbers
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import map_expressions
from tedsl.ir.stmt import Stmt
from tedsl.lower.memory.liveness import shared_arrays
from tedsl.lower.memory.packing import aligned
from tedsl.lower.program import Nest, Program
from tedsl.lower.work import LoopCost
from tedsl.target import Target


@dataclass(frozen=True)
class Module:
    """LLVM IR, and what each status that it can return means, counting from one.

    `loops` has, for each nest, the number of the loop that each label starts.
    """

    text: str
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
    stands_in_for: Target | None = None,
) -> Module:
    """`pointers` get a slot each, and `constants` lie at these offsets in their block.

    Code that `stands_in_for` a target without fused multiply-add rounds as that target would.
    """
    target, plan = program.target, program.memory
    placements = {each.buffer: each for each in plan.buffers}
    functions = Functions(target, {buffer: each.place for buffer, each in placements.items()})
    code = Code(target)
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
    expressions = Expressions(code, {}, values, functions.failure)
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

    unfused = stands_in_for and not stands_in_for.can("fused_multiply_add")
    legalize = legalizer(stands_in_for if stands_in_for and unfused else target)
    for each in program.preconditions:
        status = Value("i32", str(functions.failure(each.message)))
        code.return_unless_zero(
            code.select(expressions.emit(legalize(each.condition)), Value("i32", "0"), status)
        )

    @functools.cache
    def function(body: Stmt, overlapping: frozenset[Buffer]) -> Callee:
        legal = map_expressions(body, legalize)
        functions.numbers = dict(loop_numbers(legal))
        return emit_function(functions, names[body], legal, overlapping)

    names = {nest.body: nest.name for nest in reversed(program.nests)}
    loops = []
    for position, nest in enumerate(program.nests):
        assert nest.body is not None
        renaming, overlapping = nest.renaming, _overlapping(program, nest)
        if renaming is not None:
            overlapping = {old for old, new in renaming.buffers.items() if new in overlapping}
        callee = function(nest.body, frozenset(overlapping))
        loops.append(callee.loops)
        places = (renaming.place(each) if renaming else (each, 0) for each in callee.buffers)
        arguments = [
            *(pointer(*each) for each in places),
            *(values[each] for each in callee.variables),
            *context,
        ]
        code.return_unless_zero(code.call("i32", callee.name, *arguments))
        code.tick(tick, position)
    code.do("ret i32 0")
    name, word = f"{identifier(program.name)}.kernel", code.index
    body = functions.text()
    parts = [
        f'target triple = "{target.triple}"',
        # Optimising this list of calls gains nothing, and takes time quadratic in their number.
        f"define internal i32 @{name}(ptr %slots) noinline optnone #0 {code.text()}",
        f"define i32 @{ENTRY}(ptr %slots) #0 {{\n"
        f"  %status = call i32 @{name}(ptr %slots)\n  ret i32 %status\n}}",
        body,
        *([FAIL] if "@tedsl.fail" in body else []),
        *([DIVIDE_64] if "@tedsl.divide" in body else []),
        *(
            [f"declare i32 @tedsl_parallel(ptr, ptr, {word}, {word}, {word})"]
            if "@tedsl_parallel" in body
            else []
        ),
        attributes(target),
    ]
    return Module("\n\n".join(parts) + "\n", tuple(functions.messages), loops)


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
