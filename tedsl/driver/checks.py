"""A call's checks as LLVM IR: sizes in range, and pointers that are aligned and apart.

The function that C calls and the one that Python calls both make them.
"""

from collections.abc import Mapping, Sequence
from importlib import resources

from tedsl.backend.emit.text import Code, Value
from tedsl.driver.signature import Formula, Signature
from tedsl.ir.dtypes import as_dtype
from tedsl.ir.scalars import COMPARISONS
from tedsl.target.cpus import CACHE_LINE

WORKSPACE_ALIGNMENT = 8


def overlap_source() -> str:
    """Defines what `bad_pointers` calls. `WORD` in it is the pointer-wide integer."""
    return resources.files(__package__).joinpath("checks.ll").read_text()


def i64(number: int) -> Value:
    return Value("i64", str((number + 2**63) % 2**64 - 2**63))


class Numbers:
    """Evaluates formulas in 64 bits. `bad` is whether anything so far was out of range."""

    def __init__(self, code: Code, signature: Signature) -> None:
        self._code, self._signature = code, signature
        self.bad = Value("i1", "false")
        self.words: dict[int, Value] = {}

    def refuse(self, condition: Value) -> None:
        self.bad = self._code.apply("or", self.bad, condition)

    def bind(self, position: int, value: Value) -> None:
        """Gives a word its 64 bits. An integer must be in its range."""
        code, word = self._code, self._signature.words[position]
        self.words[position] = value
        if not as_dtype(word.dtype).is_float:
            above_low = code.apply("sub", value, i64(word.low))
            self.refuse(code.test("icmp ugt", above_low, i64(word.high - word.low)))

    def evaluate(self, rule: Formula) -> Value:
        """What `signature.evaluate` gives."""
        if isinstance(rule, int | Value):
            return rule if isinstance(rule, Value) else i64(int(rule))
        operator, *rest = rule
        if operator == "word":
            return self.words[rest[0]]
        first, *others = map(self.evaluate, rest)
        if operator == "select":
            return self._code.select(self._code.test("icmp ne", first, i64(0)), *others)
        for other in others:
            first = self._binary(operator, first, other)
        return first

    def _binary(self, operator: str, a: Value, b: Value) -> Value:
        code = self._code
        if operator in ("add", "sub", "mul"):
            pair = code.call("{ i64, i1 }", f"llvm.s{operator}.with.overflow", a, b)
            self.refuse(code.value("i1", f"extractvalue {pair}, 1"))
            return code.value("i64", f"extractvalue {pair}, 0")
        if operator in COMPARISONS:
            test = operator if operator in ("eq", "ne") else f"s{operator}"
            return code.convert("zext", code.test(f"icmp {test}", a, b), "i64")
        if operator in ("min", "max"):
            return code.call("i64", f"llvm.s{operator}", a, b)
        if operator in ("and", "or", "xor"):
            return code.apply(operator, a, b)
        if operator in ("shl", "shr"):
            count = code.call("i64", "llvm.umin", b, i64(63))
            if operator == "shr":
                return code.apply("ashr", a, count)
            return self._binary("mul", a, code.apply("shl", i64(1), count))
        return self._divide(operator, a, b)

    def _divide(self, operator: str, a: Value, b: Value) -> Value:
        """The processor traps on a zero divisor and on the least integer over -1."""
        code = self._code
        is_zero, is_least = (code.test("icmp eq", *each) for each in ((b, i64(0)), (a, i64(2**63))))
        self.refuse(is_least)
        divisor = code.select(code.apply("or", is_zero, is_least), i64(1), b)
        quotient = code.apply("sdiv", a, divisor)
        if operator.startswith("floor"):
            inexact = code.test("icmp ne", code.apply("mul", quotient, divisor), a)
            negative = code.test("icmp slt", code.apply("xor", a, divisor), i64(0))
            step = code.convert("zext", code.apply("and", inexact, negative), "i64")
            quotient = code.apply("sub", quotient, step)
        rest = code.apply("sub", a, code.apply("mul", quotient, divisor))
        return code.select(is_zero, i64(0), quotient if operator.endswith("div") else rest)

    def addressable(self, count: Value) -> Value:
        code = self._code
        self.refuse(code.test("icmp uge", count, i64(2 ** (int(code.index[1:]) - 1))))
        return code.convert("trunc", count, code.index)

    def tensor_bytes(self, position: int) -> Value:
        parameter = self._signature.parameters[position]
        extents = [self.evaluate(each) for each in parameter.shape]
        for extent in extents:
            self.refuse(self._code.test("icmp slt", extent, i64(0)))
        count: Formula = ["mul", 1, *extents]
        if parameter.strides:
            steps = zip(extents, parameter.strides, strict=True)
            span = ["add", 1, *(["mul", ["sub", extent, 1], stride] for extent, stride in steps)]
            count = ["select", count, span, 0]
        return self.addressable(self.evaluate(["mul", as_dtype(parameter.dtype).bytes, count]))

    def workspace_bytes(self, threads: Value) -> Value:
        """What `Signature.workspace_bytes` gives."""
        rules = self._signature.arena, self._signature.worker
        arena, worker = (self.evaluate(["max", 0, each]) for each in rules)
        rounded = ["and", ["add", arena, CACHE_LINE - 1], -CACHE_LINE]
        whole = ["add", rounded, ["mul", threads, worker]]
        return self.addressable(self.evaluate(["select", worker, whole, arena]))


def bad_pointers(
    code: Code,
    signature: Signature,
    spans: Mapping[int, tuple[Value, Value]],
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
        faults.append((code.apply("or", odd, is_null(code, pointer)), size))
    for donor, output in donors.items():
        pointer, size = spans[output]
        faults.append((code.test("icmp ne", pointer, spans[donor][0]), size))
    counts = f"i32 {len(written) + 1}", f"i32 {len(regions)}"
    bad = code.call("i1", "tedsl.overlap", stack_array(code, code.index, bounds), *counts)
    for fault, size in faults:
        bad = code.apply("or", bad, code.apply("and", fault, code.test("icmp ne", size, zero)))
    return bad


def is_null(code: Code, pointer: Value) -> Value:
    return code.test("icmp eq", pointer, Value("ptr", "null"))


def stack_array(code: Code, element: str, values: Sequence[Value]) -> Value:
    """An array on the stack. A value narrower than `element` fills its low bytes."""
    array = code.allocate(f"[{len(values)} x {element}]", 8)
    for at, value in enumerate(values):
        code.do(f"store {value}, {code.offset(array, element, Value('i32', str(at)))}")
    return array
