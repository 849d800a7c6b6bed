"""Writes the functions that C calls, as LLVM IR. They check their arguments and fill the slots."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from importlib import resources

from tedsl.backend.abi import ENTRY, TRAILER
from tedsl.backend.text import Code, Value, attributes
from tedsl.backend.threads import MAX_THREADS
from tedsl.driver.library.loading import CONSTANTS_SUFFIX, ENTRY_SUFFIX
from tedsl.driver.signature import Formula, Signature, Word
from tedsl.ir.dtypes import as_dtype
from tedsl.ir.scalars import COMPARISONS
from tedsl.target import Target
from tedsl.target.cpus import CACHE_LINE

CONSTANTS = "tedsl.constants"
WORKSPACE_ALIGNMENT = 8
_FALSE = Value("i1", "false")


class Refusal(IntEnum):
    """The statuses of calls that never reach the kernel. Its own are positive."""

    BAD_NUMBER = -1
    BAD_POINTER = -2
    NO_MEMORY = -3


def public_names(name: str) -> list[str]:
    suffixes = ("", "_workspace_size", "_set_num_threads", ENTRY_SUFFIX, CONSTANTS_SUFFIX)
    return [name + suffix for suffix in suffixes]


def size_positions(signature: Signature) -> list[int]:
    """The words that some shape depends on: those that `NAME_workspace_size` takes."""

    def words(rule: Formula) -> Iterator[int]:
        if not isinstance(rule, int):
            for each in rule[1:]:
                yield from [each] if rule[0] == "word" else words(each)

    rules = [extent for each in signature.parameters for extent in each.shape]
    return sorted(
        {at for rule in (*rules, signature.arena, signature.worker) for at in words(rule)}
    )


def shared_source(target: Target) -> str:
    """The part that is the same for every kernel, and makes every call to the C library."""
    text = resources.files(__package__).joinpath("entry.ll").read_text()
    blanks = {"WORD": Code(target).index, "LIMIT": MAX_THREADS, **Refusal.__members__}
    for blank, value in blanks.items():
        text = text.replace(blank, str(value))
    return text


def entry_source(signature: Signature, target: Target) -> str:
    """Needs `tedsl_entry` and the global `CONSTANTS` from elsewhere."""
    name = signature.name
    parts = [
        shared_source(target),
        _call(signature, target),
        _workspace_size(signature, target),
        _forward(f"{name}_set_num_threads", "tedsl.set_threads", "i32"),
        _forward(name + ENTRY_SUFFIX, ENTRY, "ptr"),
        f"define ptr @{name}{CONSTANTS_SUFFIX}() #0 {{ ret ptr @{CONSTANTS} }}",
        attributes(target),
    ]
    return "\n".join(parts) + "\n"


def _forward(name: str, callee: str, kind: str) -> str:
    body = f"%status = call i32 @{callee}({kind} %argument)\n  ret i32 %status"
    return f"define i32 @{name}({kind} %argument) #0 {{\n  {body}\n}}"


def _i64(number: int) -> Value:
    return Value("i64", str((number + 2**63) % 2**64 - 2**63))


class _Numbers:
    """Evaluates formulas in 64 bits. `bad` is whether anything so far was out of range."""

    def __init__(self, code: Code, signature: Signature, positions: Sequence[int]) -> None:
        self._code, self._signature = code, signature
        self.bad = _FALSE
        self.parameters: list[Value] = []
        self.words = {at: self._parameter(at, signature.words[at]) for at in positions}
        self.threads = code.convert("zext", code.call("i32", "tedsl.threads"), "i64")

    def _refuse(self, condition: Value) -> None:
        self.bad = self._code.apply("or", self.bad, condition)

    def _parameter(self, at: int, word: Word) -> Value:
        code, dtype = self._code, as_dtype(word.dtype)
        value = Value(code.type(dtype, in_memory=True), f"%word{at}")
        self.parameters.append(value)
        if dtype.is_float:
            return code.convert("zext", code.convert("bitcast", value, f"i{dtype.bits}"), "i64")
        wide = code.convert("sext" if dtype.is_signed else "zext", value, "i64")
        above_low = code.apply("sub", wide, _i64(word.low))
        self._refuse(code.test("icmp ugt", above_low, _i64(word.high - word.low)))
        return wide

    def evaluate(self, rule: Formula) -> Value:
        """What `signature.evaluate` gives."""
        if isinstance(rule, int | Value):
            return rule if isinstance(rule, Value) else _i64(int(rule))
        operator, *rest = rule
        if operator == "word":
            return self.words[rest[0]]
        first, *others = map(self.evaluate, rest)
        if operator == "select":
            return self._code.select(self._code.test("icmp ne", first, _i64(0)), *others)
        for other in others:
            first = self._binary(operator, first, other)
        return first

    def _binary(self, operator: str, a: Value, b: Value) -> Value:
        code = self._code
        if operator in ("add", "sub", "mul"):
            pair = code.call("{ i64, i1 }", f"llvm.s{operator}.with.overflow", a, b)
            self._refuse(code.value("i1", f"extractvalue {pair}, 1"))
            return code.value("i64", f"extractvalue {pair}, 0")
        if operator in COMPARISONS:
            test = operator if operator in ("eq", "ne") else f"s{operator}"
            return code.convert("zext", code.test(f"icmp {test}", a, b), "i64")
        if operator in ("min", "max"):
            return code.call("i64", f"llvm.s{operator}", a, b)
        if operator in ("and", "or", "xor"):
            return code.apply(operator, a, b)
        if operator in ("shl", "shr"):
            count = code.call("i64", "llvm.umin", b, _i64(63))
            if operator == "shr":
                return code.apply("ashr", a, count)
            return self._binary("mul", a, code.apply("shl", _i64(1), count))
        return self._divide(operator, a, b)

    def _divide(self, operator: str, a: Value, b: Value) -> Value:
        """The processor traps on a zero divisor and on the least integer over -1."""
        code = self._code
        is_zero, is_least = (
            code.test("icmp eq", *each) for each in ((b, _i64(0)), (a, _i64(2**63)))
        )
        self._refuse(is_least)
        divisor = code.select(code.apply("or", is_zero, is_least), _i64(1), b)
        quotient = code.apply("sdiv", a, divisor)
        if operator.startswith("floor"):
            inexact = code.test("icmp ne", code.apply("mul", quotient, divisor), a)
            negative = code.test("icmp slt", code.apply("xor", a, divisor), _i64(0))
            step = code.convert("zext", code.apply("and", inexact, negative), "i64")
            quotient = code.apply("sub", quotient, step)
        rest = code.apply("sub", a, code.apply("mul", quotient, divisor))
        return code.select(is_zero, _i64(0), quotient if operator.endswith("div") else rest)

    def _addressable(self, count: Value) -> Value:
        code = self._code
        self._refuse(code.test("icmp uge", count, _i64(2 ** (int(code.index[1:]) - 1))))
        return code.convert("trunc", count, code.index)

    def tensor_bytes(self, position: int) -> Value:
        parameter = self._signature.parameters[position]
        extents = [self.evaluate(each) for each in parameter.shape]
        for extent in extents:
            self._refuse(self._code.test("icmp slt", extent, _i64(0)))
        return self._addressable(self.evaluate(["mul", as_dtype(parameter.dtype).bytes, *extents]))

    def workspace_bytes(self) -> Value:
        """What `Signature.workspace_bytes` gives."""
        rules = self._signature.arena, self._signature.worker
        arena, worker = (self.evaluate(["max", 0, each]) for each in rules)
        rounded = ["and", ["add", arena, CACHE_LINE - 1], -CACHE_LINE]
        whole = ["add", rounded, ["mul", self.threads, worker]]
        return self._addressable(self.evaluate(["select", worker, whole, arena]))


def _workspace_size(signature: Signature, target: Target) -> str:
    code = Code(target)
    numbers = _Numbers(code, signature, size_positions(signature))
    count = numbers.workspace_bytes()
    code.do(f"ret {code.select(numbers.bad, Value(code.index, '-1'), count)}")
    parameters = ", ".join(map(str, numbers.parameters))
    return f"define {code.index} @{signature.name}_workspace_size({parameters}) #0 {code.text()}"


def _call(signature: Signature, target: Target) -> str:
    code, workspace = Code(target), Value("ptr", "%workspace")
    pointers = {
        at: Value("ptr", f"%tensor{at}")
        for at, each in enumerate(signature.parameters)
        if each.role != "scalar"
    }
    numbers = _Numbers(code, signature, range(len(signature.words)))
    sizes = {at: numbers.tensor_bytes(at) for at in pointers}
    needed = numbers.workspace_bytes()
    _return_if(code, numbers.bad, Refusal.BAD_NUMBER)
    lent = code.select(_is_null(code, workspace), Value(code.index, "0"), needed)
    spans = {at: (pointers[at], sizes[at]) for at in pointers}
    _return_if(code, _bad_pointers(code, signature, spans, (workspace, lent)), Refusal.BAD_POINTER)
    trailer = dict.fromkeys(TRAILER, _i64(0))
    trailer |= {"constants": Value("ptr", f"@{CONSTANTS}"), "threads": numbers.threads}
    values = [*pointers.values(), *numbers.words.values(), *trailer.values()]
    slots = _array(code, "i64", values)
    position = len(values) - len(TRAILER) + TRAILER.index("workspace")
    slot = code.offset(slots, "i64", Value("i32", str(position)))
    code.do(f"ret {code.call('i32', 'tedsl.run', slots, slot, workspace, needed)}")
    parameters = ", ".join(map(str, [*pointers.values(), *numbers.parameters, workspace]))
    return f"define i32 @{signature.name}({parameters}) #0 {code.text()}"


def _bad_pointers(
    code: Code,
    signature: Signature,
    spans: dict[int, tuple[Value, Value]],
    workspace: tuple[Value, Value],
) -> Value:
    """Whether memory that is used is null or misaligned, or memory that is written is shared."""
    parameters, zero = signature.parameters, Value(code.index, "0")
    donors = {each.donor: at for at, each in enumerate(parameters) if each.donor is not None}
    written = [at for at in spans if parameters[at].role == "output"]
    read = [at for at in spans if parameters[at].role == "input" and at not in donors]
    regions = [(*workspace, WORKSPACE_ALIGNMENT)]
    regions += [(*spans[at], as_dtype(parameters[at].dtype).bytes) for at in (*written, *read)]
    faults, bounds = [], []
    for pointer, size, alignment in regions:
        start = code.convert("ptrtoint", pointer, code.index)
        bounds += [start, code.apply("add", start, size)]
        odd = code.test("icmp ne", code.apply("and", start, Value("", str(alignment - 1))), zero)
        faults.append((code.apply("or", odd, _is_null(code, pointer)), size))
    for donor, output in donors.items():
        pointer, size = spans[output]
        faults.append((code.test("icmp ne", pointer, spans[donor][0]), size))
    counts = f"i32 {len(written) + 1}", f"i32 {len(regions)}"
    bad = code.call("i1", "tedsl.overlap", _array(code, code.index, bounds), *counts)
    for fault, size in faults:
        bad = code.apply("or", bad, code.apply("and", fault, code.test("icmp ne", size, zero)))
    return bad


def _is_null(code: Code, pointer: Value) -> Value:
    return code.test("icmp eq", pointer, Value("ptr", "null"))


def _return_if(code: Code, condition: Value, status: Refusal) -> None:
    code.return_unless_zero(code.select(condition, Value("i32", str(status)), Value("i32", "0")))


def _array(code: Code, element: str, values: Sequence[Value]) -> Value:
    """An array on the stack. A value narrower than `element` fills its low bytes."""
    array = code.allocate(f"[{len(values)} x {element}]", 8)
    for at, value in enumerate(values):
        code.do(f"store {value}, {code.offset(array, element, Value('i32', str(at)))}")
    return array
