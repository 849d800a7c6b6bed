"""Emits a nest as a function, and each parallel loop in it as a task for the thread pool.

Every buffer is a parameter of its own, so that LLVM can be told which do not overlap.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tedsl.backend.emit.expressions import Expressions, lane_positions
from tedsl.backend.emit.legalize import legalizer
from tedsl.backend.emit.preloading import preload
from tedsl.backend.emit.structures import store_channels, stored_channels
from tedsl.backend.emit.text import Code, Value, identifier
from tedsl.cost.blocks import loop_numbers
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import DType
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.ir.rewrite import (
    bodies,
    buffers_read,
    buffers_written,
    free_variables,
    map_expressions,
    nodes,
    statements,
)
from tedsl.ir.stmt import Stmt
from tedsl.lower.memory.plan import scratch_of
from tedsl.lower.program import Nest
from tedsl.support.limits import LLVM_UNROLLED_STORES, LLVM_UNROLLED_TRIPS
from tedsl.target import Target
from tedsl.target.instructions import rows_of

# A function's name, and that of a basic block in it.
Label = tuple[str, str]

# What only the whole module can decide stands in a nest's functions as a blank: the name of one of
# them, whether a buffer is `noalias`, or the status for a message. Each has its number.
BLANK = re.compile(r"\x00(name|alias|status) (\d+)\x00")


@dataclass(frozen=True, eq=False)
class Emitted:
    """A nest's functions, each as the end of its name and its text. The last is called, with
    `callee`'s arguments, and the others are called by later ones. Blanks count in these fields."""

    definitions: Sequence[tuple[str, str]]
    buffers: Sequence[Buffer]
    messages: Sequence[str]
    callee: "Callee"
    # Whether it calls a function or an instruction that the user named.
    has_calls: bool


@dataclass
class _Functions:
    """`homes` are those of the buffers that the nest allocates, and `numbers` of its loops."""

    target: Target
    homes: Mapping[Buffer, object]
    numbers: dict[Stmt, int]
    definitions: list[tuple[str, str]] = field(default_factory=list)
    buffers: dict[Buffer, int] = field(default_factory=dict)
    messages: dict[str, int] = field(default_factory=dict)

    def define(self, suffix: str, signature_and_body: str) -> str:
        self.definitions.append((suffix, signature_and_body))
        return f"\0name {len(self.definitions) - 1}\0"

    def aliasing(self, buffer: Buffer) -> str:
        return f"\0alias {self.buffers.setdefault(buffer, len(self.buffers))}\0"

    def failure(self, message: str) -> str:
        return f"\0status {self.messages.setdefault(message, len(self.messages))}\0"


@dataclass(frozen=True)
class Callee:
    """A function that takes these buffers, these variables, and then the `context_parameters`.

    `loops` has the number of the loop that each label starts, in it and in those that it calls.
    """

    name: str
    buffers: list[Buffer]
    variables: list[Var]
    loops: Mapping[Label, int]


def context_parameters(code: Code) -> list[Value]:
    """Where failures are recorded, how many threads to use, and each one's bytes of scratch."""
    return [Value("ptr", "%fault"), Value(code.index, "%threads"), Value(code.index, "%scratch")]


def emit_nest(nest: Nest, target: Target, stands_in_for: Target) -> Emitted:
    """Code that stands in for a target without fused multiply-add rounds as that target would."""
    legalize = legalizer(target if stands_in_for.can("fused_multiply_add") else stands_in_for)
    body = map_expressions(nest.code, legalize)
    homes = {each.buffer: each.place for each in scratch_of(nest, 0).placements}
    functions = _Functions(target, homes, dict(loop_numbers(body)))
    callee = _emit_function(functions, "", body)
    has_calls = any(isinstance(each, e.External) for each in nodes(nest.code))
    tables = functions.definitions, list(functions.buffers), list(functions.messages)
    return Emitted(*tables, callee, has_calls)


def _emit_function(functions: _Functions, name: str, body: Stmt) -> Callee:
    code = Code(functions.target)
    local = {each.buffer for each in statements(body) if isinstance(each, s.Allocate)}
    written = list(buffers_written(body))
    used = dict.fromkeys([*written, *buffers_read(body)])
    buffers = [each for each in used if each not in local or functions.homes.get(each) != "stack"]
    variables = in_order(free_variables(body))
    pointers = {each: Value("ptr", f"%b{at}") for at, each in enumerate(buffers)}
    values = {
        each: Value(code.type(each.dtype), f"%{identifier(each.name)}.v{at}")
        for at, each in enumerate(variables)
    }
    parameters = [f"ptr {functions.aliasing(each)}{pointers[each].name}" for each in buffers]
    parameters += map(str, [*values.values(), *context_parameters(code)])
    expressions = Expressions(code, pointers, values, functions.failure)
    expressions.written = set(written)
    emitter = _Statements(functions, name, expressions)
    emitter.emit(body)
    code.do("ret i32 0")
    heading = f"({', '.join(parameters)}) noinline #0{_steering(code)}"
    unique = functions.define(name, f"{heading} {code.text()}")
    loops = {(inner or unique, label): at for (inner, label), at in emitter.loops.items()}
    return Callee(unique, buffers, variables, loops)


def _steering(code: Code) -> str:
    """A paired load takes three slots and two registers, which matrix instructions cannot spare."""
    target = code.target
    rows = (
        rows_of(target).get("a @ b", ()) if target.mcpu in target.architecture.unpaired_cpus else ()
    )
    is_full = any(x.startswith(row.variants[0].intrinsic) for row in rows for x in code.called)
    return f' "target-features"="{target.llvm_features},+slow-paired-128"' * is_full


class _Statements:
    def __init__(self, functions: _Functions, name: str, expressions: Expressions) -> None:
        self._functions, self._name = functions, name
        self._expressions, self._code = expressions, expressions.code
        # Its own function has no name yet.
        self.loops: dict[Label, int] = {}
        self._around: list[int] = []

    def emit(self, statement: Stmt) -> None:
        expressions = self._expressions
        match statement:
            case s.Store():
                self._stores([statement])
            case s.Together(stores):
                self._stores(stores)
            case s.Block(inner):
                for each in inner:
                    self.emit(each)
            case s.For(kind="parallel"):
                self._parallel(statement)
            case s.For():
                self._loop(statement)
            case s.If():
                self._branch(statement)
            case s.Let(var, value, body):
                with expressions.scope():
                    expressions.bind(var, expressions.emit(value))
                    self.emit(body)
            case s.Allocate(buffer, body):
                with expressions.scope():
                    if self._functions.homes.get(buffer) == "stack":
                        self._allocate(buffer, body)
                    self.emit(body)
            case s.Evaluate(value):
                with expressions.scope():
                    expressions.emit(value)

    def _allocate(self, buffer: Buffer, body: Stmt) -> None:
        code, kind = self._code, self._code.type(buffer.dtype, in_memory=True)
        pointer = code.allocate(f"[{buffer.elements} x {kind}]", code.target.vector_bytes)
        self._expressions.on_stack.add(buffer)
        self._expressions.pointers[buffer] = pointer
        # Or what is written under a test would keep a register through every loop around.
        for position, dtype in _seldom_written(buffer, body):
            place = self._expressions.emit(e.Address(buffer, position))
            kind = code.type(dtype, in_memory=True)
            code.do(f"store {kind} undef, {place}, align {buffer.dtype.bytes}")

    def _stores(self, stores: Sequence[s.Store]) -> None:
        code, emit = self._code, self._expressions.emit
        instructions = []
        for store in (part for whole in stores for part in _contiguous(whole)):
            position = builder.first_of(store.index)
            is_plain = store.mask is None and store.buffer not in self._expressions.on_stack
            if is_plain and (channels := stored_channels(code, store.value)):
                values, pointer = [*map(emit, channels)], emit(e.Address(store.buffer, position))
                instructions += store_channels(code, channels[0].dtype, values, pointer)
                continue
            value = code.convert(
                "zext", emit(store.value), code.type(store.value.dtype, in_memory=True)
            )
            pointer, alignment = emit(e.Address(store.buffer, position)), store.buffer.dtype.bytes
            if store.mask is None:
                instructions.append(f"store {value}, {pointer}, align {alignment}")
            else:
                operands = f"{value}, ptr align {alignment} {pointer.name}, {emit(store.mask)}"
                instructions.append(f"call void @llvm.masked.store({operands})")
        for instruction in instructions:
            code.do(instruction)
        for store in stores:
            self._expressions.forget(store.buffer)

    def _loop(self, loop: s.For) -> None:
        code, expressions = self._code, self._expressions
        start, stop = expressions.emit(loop.start), expressions.emit(loop.stop)
        body, done = code.fresh(f"for.{loop.var.name}"), code.fresh("done")
        before, number = code.block, self._functions.numbers[loop]
        self.loops["", body] = number
        # Once LLVM has unrolled the loop, this may be the first block of the one around it.
        self.loops |= {("", f"{body}.preheader"): each for each in self._around[-1:]}
        if index.compare("lt", loop.start, loop.stop) is index.TRUE:
            code.jump(body)
        else:
            code.branch(code.test("icmp slt", start, stop), body, done)
        code.start(body)
        phi, counter = code.reserve(), Value(code.index, f"%{code.fresh(loop.var.name)}")
        expressions.forget()
        with expressions.scope():
            expressions.bind(loop.var, counter)
            preload(expressions, loop.body)
            self._around.append(number)
            self.emit(loop.body)
            self._around.pop()
        following = code.apply("add nsw", counter, Value(code.index, "1"))
        incoming = f"[{start.name}, %{before}], [{following.name}, %{code.block}]"
        code.fill(phi, f"{counter.name} = phi {code.index} {incoming}")
        code.branch(
            code.test("icmp slt", following, stop),
            body,
            done,
            "" if _is_short(loop) else ", !llvm.loop !ROLLED",
        )
        code.start(done)

    def _branch(self, branch: s.If) -> None:
        code = self._code
        then, otherwise, after = (code.fresh(name) for name in ("if", "else", "endif"))
        code.branch(self._expressions.emit(branch.condition), then, otherwise)
        for label, body in ((then, branch.then), (otherwise, branch.otherwise)):
            code.start(label)
            with self._expressions.scope():
                self.emit(body)
            code.jump(after)
        code.start(after)

    def _parallel(self, loop: s.For) -> None:
        code, expressions, functions = self._code, self._expressions, self._functions
        begin, end = Var("begin", loop.var.dtype, loop.var.bounds), Var("end")
        chunk = s.For(loop.var, begin, end, "range", loop.body)
        functions.numbers[chunk] = functions.numbers[loop]
        callee = _emit_function(functions, f"{self._name}.{loop.var.name}", chunk)
        self.loops |= callee.loops
        captured = [expressions.pointers[each] for each in callee.buffers]
        captured += [
            expressions.emit(each)
            for each in callee.variables
            if each is not begin and each is not end
        ]
        captured += context_parameters(code)
        closure = code.allocate(f"[{len(captured)} x i64]", 8)
        for at, value in enumerate(captured):
            code.do(f"store {value}, {code.offset(closure, 'i64', Value('i32', str(at)))}")
        task = self._task(callee, [value.type for value in captured])
        bounds = expressions.emit(loop.start), expressions.emit(loop.stop)
        code.return_unless_zero(
            code.call(
                "i32", "tedsl_parallel", f"ptr @{task}", closure, *bounds, f"{code.index} %threads"
            )
        )
        expressions.forget()

    def _task(self, callee: Callee, types: Sequence[str]) -> str:
        """Unpacks a closure, moves scratch pointers to this worker's, and runs one chunk."""
        code = Code(self._functions.target)
        closure = Value("ptr", "%closure")
        slots = (code.offset(closure, "i64", Value("i32", str(at))) for at in range(len(types)))
        values = [
            code.value(kind, f"load {kind}, {slot}")
            for kind, slot in zip(types, slots, strict=True)
        ]
        own = code.apply("mul", values[-1], Value(code.index, "%worker"))
        for at, buffer in enumerate(callee.buffers):
            if self._functions.homes.get(buffer) == "worker":
                values[at] = code.offset(values[at], "i8", own)
        # `begin` and `end` are the newest variables, so they are the callee's last.
        values[-3:-3] = Value(code.index, "%begin"), Value(code.index, "%end")
        code.do(f"ret {code.call('i32', callee.name, *values)}")
        parameters = f"ptr %closure, {code.index} %begin, {code.index} %end, {code.index} %worker"
        return self._functions.define(f"{self._name}.task", f"({parameters}) #0 {code.text()}")


def _seldom_written(buffer: Buffer, body: Stmt) -> list[tuple[Expr, DType]]:
    """The fixed places that are stored to, except those that surely are."""

    def places(parts: Iterable[Stmt]) -> Iterator[tuple[Expr, DType]]:
        stores = (x for x in parts if isinstance(x, s.Store) and x.buffer is buffer)
        for store in (x for each in stores if not each.index.free for x in _contiguous(each)):
            first = builder.first_of(store.index)
            if isinstance(first, e.Const):
                yield first, store.value.dtype

    sure = set(places(x for x in bodies(body) if isinstance(body, s.Block)))
    return [each for each in dict.fromkeys(places(statements(body))) if each not in sure]


def _is_short(loop: s.For) -> bool:
    """Whether LLVM may unroll a loop. One with many statements has been unrolled enough."""
    stores = (each for each in statements(loop.body) if isinstance(each, s.Store))
    is_few = (loop.trips or math.inf) <= LLVM_UNROLLED_TRIPS
    return is_few and sum(1 for _ in stores) <= 2 and _written_out(loop) <= LLVM_UNROLLED_STORES


def _written_out(statement: Stmt) -> int:
    """How many stores there would be, with every loop of a few trips unrolled."""
    trips = statement.trips or 1 if isinstance(statement, s.For) else 1
    inner = sum(map(_written_out, bodies(statement))) + isinstance(statement, s.Store)
    return inner * (trips if trips <= LLVM_UNROLLED_TRIPS else 1)


def _contiguous(store: s.Store) -> list[s.Store]:
    if not isinstance(store.index, e.Ramp) or store.index.stride is index.ONE:
        return [store]
    positions = enumerate(lane_positions(store.index))
    return [
        s.Store(store.buffer, position, builder.shuffle([store.value], [at]))
        for at, position in positions
    ]
