"""Writes the host: the entry of a kernel that has several units, as LLVM IR."""

from collections.abc import Mapping, Sequence
from importlib import resources

from tedsl.backend.abi import ENTRY, INDEX_SLOT, TRAILER
from tedsl.backend.emit.text import Code, Value, for_target
from tedsl.compute.tensor import Tensor
from tedsl.driver.checks import Numbers, i64, stack_array
from tedsl.driver.graph import steps as s
from tedsl.driver.graph.memory import Layout
from tedsl.driver.graph.statuses import Statuses
from tedsl.driver.graph.unit import Unit
from tedsl.driver.signature import Refusal, Signature
from tedsl.driver.units.binding import block_starts
from tedsl.driver.units.describe import formula
from tedsl.ir import index
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.target import Target

_ARRAY = "%tedsl.array"


def host_source(
    graph: s.Graph,
    units: Mapping[s.Run, Unit],
    layout: Layout,
    statuses: Statuses,
    signature: Signature,
    words: Sequence[Var],
    target: Target,
) -> str:
    """`words` has the variable for each of the signature's."""
    writer = _Writer(units, layout, statuses, signature, target)
    support = resources.files(__package__).joinpath("host.ll").read_text()
    entries = dict.fromkeys(each.entry for each in units.values())
    declarations = "".join(f"declare hidden i32 @{each}(ptr)\n" for each in entries)
    entry = f"define i32 @{ENTRY}(ptr %slots) #0 {writer.entry(graph, words)}"
    return f"{for_target(support, target)}\n{declarations}{entry}\n"


class _Writer:
    """Variables and arrays live on the stack. Every way out of the call passes `leave`."""

    def __init__(
        self,
        units: Mapping[s.Run, Unit],
        layout: Layout,
        statuses: Statuses,
        signature: Signature,
        target: Target,
    ) -> None:
        self._units, self._layout, self._statuses = units, layout, statuses
        self._signature = signature
        tensors = (at for at, each in enumerate(signature.parameters) if each.role != "scalar")
        # The slot of each parameter that is a pointer.
        self._slots = {at: slot for slot, at in enumerate(tensors)}
        code = self._code = Code(target)
        self._variables: dict[Var, Value] = {}
        self._arrays: dict[Tensor | None, Value] = {}
        self._status = code.allocate("i32", 4)
        self._constants = dict(
            zip(units, block_starts([x.recipe for x in units.values()]), strict=False)
        )
        self._first_stages, count = {}, 0
        for run, unit in units.items():
            self._first_stages[run], count = count, count + len(unit.signature.stages)

    def entry(self, graph: s.Graph, words: Sequence[Var]) -> str:
        code = self._code
        # `None` stands for the scratch of units that the data size.
        growing = [*(x for x in _arrays(graph) if x in self._layout.growing), None]
        for array in growing:
            self._place(array, Value("ptr", "null"))
        for at, variable in enumerate(words, len(self._slots)):
            self._set(variable, self._load("i64", self._slot(at)))
        places = [*range(len(graph.inputs)), *self._signature.results]
        positions = dict(zip((*graph.inputs, *graph.outputs), places, strict=True))
        numbers = self._numbers(self._signature, words)
        for array, at in positions.items():
            self._place(array, self._argument(at), numbers.tensor_bytes(at))
        for array, offset in self._layout.offsets.items():
            self._place(array, self._in_workspace(offset))
        self._steps(graph.steps)
        self._hand_over([x for x in graph.outputs if x in self._layout.growing], positions)
        code.start("leave")
        for array in growing:
            code.do(f"call void @tedsl.release({self._trailer('heap')}, {self._arrays[array]})")
        code.do(f"ret {self._load('i32', self._status)}")
        return code.text()

    def _hand_over(self, found: Sequence[Tensor], positions: Mapping[Tensor, int]) -> None:
        """Writes the shapes that the data decided. An output that had to move did not fit."""
        code, status = self._code, Value("i32", "0")
        for array in found:
            shape = self._argument(self._signature.sized_by_data[positions[array]])
            for axis, extent in enumerate(array.op.extents):
                place = code.offset(shape, "i64", Value("i32", str(axis)))
                code.do(f"store {self._evaluate(extent)}, {place}")
            whole = self._load(_ARRAY, self._arrays[array])
            has_moved = code.value("i1", f"extractvalue {whole}, 2")
            status = code.select(has_moved, Value("i32", str(Refusal.NO_ROOM)), status)
        code.do(f"store {status}, {self._status}")
        code.jump("leave")

    def _steps(self, steps: Sequence[s.Step]) -> None:
        for step in steps:
            self._step(step)

    def _step(self, step: s.Step) -> None:
        code = self._code
        match step:
            case s.Run() if step in self._units:
                self._run(step, self._units[step])
            case s.Run():
                self._leave_if(Value("i1", "true"), self._statuses.of(step)[0])
            case s.Copy(target, source, elements, row):
                size, counts = index.mul(elements, source.dtype.bytes), (row, 1, index.add(row, 1))
                start, count, end = map(self._bytes, (index.mul(size, x) for x in counts))
                self._make_room(target, end, start)
                place = code.offset(self._pointer(target), "i8", start)
                code.do(f"call void @tedsl.copy_bytes({place}, {self._pointer(source)}, {count})")
            case s.Swap(first, second):
                places = self._arrays[first], self._arrays[second]
                for whole, place in zip(
                    [self._load(_ARRAY, x) for x in places], places[::-1], strict=True
                ):
                    code.do(f"store {whole}, {place}")
            case s.Assign(values):
                for variable, value in [(x, self._evaluate(y)) for x, y in values.items()]:
                    self._set(variable, value)
            case s.Measure(variable, source, position):
                kind = code.type(source.dtype, in_memory=True)
                place = code.offset(self._pointer(source), kind, Value("i32", str(position)))
                widen = "sext" if source.dtype.is_signed else "zext"
                self._set(variable, code.convert(widen, self._load(kind, place), "i64"))
            case s.Check(condition, _, suspects):
                self._check(step, self._is_zero(self._evaluate(condition)), suspects)
            case s.Branch(condition, then, otherwise):
                labels, after = (code.fresh("then"), code.fresh("else")), code.fresh("after")
                code.branch(self._is_zero(self._evaluate(condition)), *labels[::-1])
                for label, side in zip(labels, (then, otherwise), strict=True):
                    code.start(label)
                    self._steps(side)
                    code.jump(after)
                code.start(after)
            case s.While(condition, body):
                test, inside, after = (code.fresh(each) for each in ("test", "body", "after"))
                code.jump(test)
                code.start(test)
                code.branch(self._is_zero(self._evaluate(condition)), after, inside)
                code.start(inside)
                self._steps(body)
                code.jump(test)
                code.start(after)

    def _run(self, run: s.Run, unit: Unit) -> None:
        code, signature = self._code, unit.signature
        numbers = self._numbers(signature, unit.variables)
        threads = self._trailer("threads", "i64")
        tensors = [x for x in run.arguments if isinstance(x, Tensor)]
        places = [at for at, each in enumerate(signature.parameters) if each.role != "scalar"]
        sizes = {x: numbers.tensor_bytes(at) for x, at in zip(tensors, places, strict=True)}
        needed = numbers.workspace_bytes(threads)
        self._leave_if(numbers.bad, self._statuses.out_of_range)
        for result, array in run.outputs.items():
            self._make_room(array, sizes[result])
        if run in self._layout.on_heap:
            self._make_room(None, needed)
            workspace = self._pointer(None)
        else:
            workspace = self._in_workspace(self._layout.scratch)
        start = Value(code.index, str(self._constants[run]))
        trailer = dict.fromkeys(TRAILER, i64(0))
        trailer |= {"constants": code.offset(self._trailer("constants"), "i8", start)}
        trailer |= {"workspace": workspace, "threads": threads, "tick": self._trailer("tick")}
        pointers = map(self._pointer, (*run.inputs, *run.outputs.values()))
        values = [*pointers, *numbers.words.values(), *trailer.values()]
        slots = stack_array(code, "i64", values)
        code.tick(trailer["tick"], ~self._first_stages[run])
        status = code.call("i32", unit.entry, slots)
        at = len(values) + INDEX_SLOT
        position = self._load("i64", code.offset(slots, "i64", Value("i32", str(at))))
        own = Value("i32", str(self._statuses.out_of_range))
        for number, shared in enumerate(self._statuses.of(run), 1):
            is_this = code.test("icmp eq", status, Value("i32", str(number)))
            own = code.select(is_this, Value("i32", str(shared)), own)
        self._leave_if(code.test("icmp ne", status, Value("i32", "0")), own, position)

    def _check(self, step: s.Step, fails: Value, suspects: Sequence[Var]) -> None:
        code = self._code
        status, *others = (Value("i32", str(each)) for each in self._statuses.of(step))
        least, *values = [self._get(each) for each in suspects] or [i64(0)]
        for other, value in zip(others, values, strict=True):
            is_less = code.test("icmp slt", value, least)
            status, least = code.select(is_less, other, status), code.select(is_less, value, least)
        self._leave_if(fails, status, least)

    def _leave_if(self, fails: Value, status: int | Value, position: Value | None = None) -> None:
        code = self._code
        failed, passed = code.fresh("failed"), code.fresh("passed")
        code.branch(fails, failed, passed)
        code.start(failed)
        code.do(f"store {f'i32 {status}' if isinstance(status, int) else status}, {self._status}")
        if position is not None:
            code.do(f"store {position}, {self._trailer_slot('index')}")
        code.jump("leave")
        code.start(passed)

    def _make_room(self, array: Tensor | None, size: Value, kept: Value | None = None) -> None:
        if array is None or array in self._layout.growing:
            code, kept = self._code, kept or Value(size.type, "0")
            operands = self._trailer("heap"), self._arrays[array], size, kept
            has_room = code.call("i1", "tedsl.make_room", *operands)
            self._leave_if(self._is_zero(has_room), Refusal.NO_MEMORY)

    def _numbers(self, signature: Signature, variables: Sequence[Var]) -> Numbers:
        numbers = Numbers(self._code, signature)
        for at, variable in enumerate(variables):
            numbers.bind(at, self._get(variable))
        return numbers

    def _evaluate(self, value: Expr, as_size: bool = False) -> Value:
        variables, numbers = in_order(value.free), Numbers(self._code, self._signature)
        numbers.words = dict(enumerate(map(self._get, variables)))
        result = numbers.evaluate(formula(value, variables))
        result = numbers.addressable(result) if as_size else result
        if numbers.bad.name != "false":
            self._leave_if(numbers.bad, self._statuses.out_of_range)
        return result

    def _bytes(self, size: Expr) -> Value:
        return self._evaluate(size, as_size=True)

    def _is_zero(self, value: Value) -> Value:
        return self._code.test("icmp eq", value, Value(value.type, "0"))

    def _get(self, variable: Var) -> Value:
        return self._load("i64", self._variables[variable])

    def _set(self, variable: Var, value: Value) -> None:
        if variable not in self._variables:
            self._variables[variable] = self._code.allocate("i64", 8)
        self._code.do(f"store {value}, {self._variables[variable]}")

    def _place(self, array: Tensor | None, pointer: Value, room: Value | None = None) -> None:
        code = self._code
        if array not in self._arrays:
            self._arrays[array] = code.allocate(_ARRAY, 8)
        whole = code.value(_ARRAY, f"insertvalue {_ARRAY} zeroinitializer, {pointer}, 0")
        whole = whole if room is None else code.value(_ARRAY, f"insertvalue {whole}, {room}, 1")
        code.do(f"store {whole}, {self._arrays[array]}")

    def _pointer(self, array: Tensor | None) -> Value:
        return self._load("ptr", self._arrays[array])

    def _in_workspace(self, offset: Expr) -> Value:
        return self._code.offset(self._trailer("workspace"), "i8", self._bytes(offset))

    def _load(self, kind: str, place: Value) -> Value:
        return self._code.value(kind, f"load {kind}, {place}")

    def _slot(self, position: int) -> Value:
        return self._code.offset(Value("ptr", "%slots"), "i64", Value("i32", str(position)))

    def _argument(self, position: int) -> Value:
        return self._load("ptr", self._slot(self._slots[position]))

    def _trailer_slot(self, name: str) -> Value:
        return self._slot(len(self._slots) + len(self._signature.words) + TRAILER.index(name))

    def _trailer(self, name: str, kind: str = "ptr") -> Value:
        return self._load(kind, self._trailer_slot(name))


def _arrays(graph: s.Graph) -> list[Tensor]:
    return list(dict.fromkeys(x for step in s.walk(graph.steps) for x in s.arrays_of(step)))
