"""Writes LLVM IR as text, which is several times quicker than building it object by object."""

import re
import struct
from typing import NamedTuple

import numpy as np

from tedsl.ir.dtypes import DType
from tedsl.target import Target

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.]")


class Value(NamedTuple):
    """An operand. `str()` gives it with its type."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def identifier(name: str) -> str:
    """A user's name, reduced to characters that mean nothing to LLVM or an assembler."""
    safe = _NOT_IN_A_NAME.sub("_", name)[:80]
    return safe if safe[:1].isalpha() and not safe.startswith(("llvm.", "tedsl.")) else f"_{safe}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Code:
    """The body of one function."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.index = f"i{target.architecture.pointer_bits}"
        self.block = "entry"
        self.called: set[str] = set()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def type(self, dtype: DType, in_memory: bool = False) -> str:
        """A 16-bit float is carried as its bits, so that LLVM never calls a library for it."""
        if dtype.kind == "bool":
            element = "i8" if in_memory else "i1"
        elif dtype.kind in ("index", "handle"):
            element = self.index if dtype.kind == "index" else "ptr"
        elif dtype.is_float and dtype.bits > 16:
            element = "float" if dtype.bits == 32 else "double"
        else:
            element = f"i{dtype.bits}"
        return vector_of(element, dtype.lanes)

    def real_type(self, dtype: DType) -> str:
        """The type that an instruction on such values takes."""
        if not dtype.is_half:
            return self.type(dtype)
        return vector_of("half" if dtype.kind == "float" else "bfloat", dtype.lanes)

    def constant(self, number: float, dtype: DType) -> Value:
        """`number` in every lane."""
        scalar = self.type(dtype.scalar)
        if dtype.is_half:
            text = str(np.array(number, dtype.scalar).view(np.int16))
        elif dtype.is_float:
            text = "0x" + struct.pack(">d", number).hex().upper()
        elif dtype.kind == "bool":
            text = "true" if number else "false"
        else:
            half = 1 << int(scalar[1:]) - 1
            text = str((int(number) + half) % (2 * half) - half)
        return Value(self.type(dtype), text if dtype.lanes == 1 else f"splat ({scalar} {text})")

    def fresh(self, hint: str = "") -> str:
        self._count += 1
        return f"{identifier(hint)}.{self._count}" if hint else f"t{self._count}"

    def value(self, kind: str, instruction: str, hint: str = "") -> Value:
        name = f"%{self.fresh(hint)}"
        self._lines.append(f"  {name} = {instruction}")
        return Value(kind, name)

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def apply(self, opcode: str, a: Value, b: Value) -> Value:
        return self.value(a.type, f"{opcode} {a}, {b.name}")

    def test(self, opcode: str, a: Value, b: Value) -> Value:
        kind = a.type.rpartition(" ")[0] + " i1>" if a.type[0] == "<" else "i1"
        return self.value(kind, f"{opcode} {a}, {b.name}")

    def convert(self, opcode: str, value: Value, kind: str) -> Value:
        return value if value.type == kind else self.value(kind, f"{opcode} {value} to {kind}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.value(a.type, f"select {condition}, {a}, {b}")

    def call(self, kind: str, function: str, *arguments: object) -> Value:
        """LLVM declares an intrinsic at its first use, and derives its type suffixes."""
        self.called.add(function)
        return self.value(kind, f"call {kind} @{function}({', '.join(map(str, arguments))})")

    def offset(self, pointer: Value, element: str, count: Value) -> Value:
        if count.name == "0":
            return pointer
        return self.value("ptr", f"getelementptr {element}, {pointer}, {count}")

    def allocate(self, kind: str, alignment: int) -> Value:
        """Stack space, reserved once on entry however often the code that asks for it runs."""
        name = f"%{self.fresh()}"
        self._allocations.append(f"  {name} = alloca {kind}, align {alignment}")
        return Value("ptr", name)

    def start(self, label: str) -> None:
        self.block = label
        self._lines.append(f"{label}:")

    def jump(self, label: str) -> str:
        """Ends the block, and returns its label."""
        self.do(f"br label %{label}")
        return self.block

    def branch(self, condition: Value, then: str, otherwise: str, suffix: str = "") -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}{suffix}")

    def cut(self, value: Value) -> None:
        """Ends the block with `value` computed, in a way that LLVM cannot undo."""
        self.do(f"store volatile {value}, {self.allocate(value.type, 1)}, align 1")
        label = self.fresh("cut")
        self.do(f'callbr void asm sideeffect "", ""() to label %{label} []')
        self.start(label)

    def reserve(self) -> int:
        """A line to be written later with `fill`, such as a loop's phi."""
        self._lines.append("")
        return len(self._lines) - 1

    def fill(self, line: int, instruction: str) -> None:
        self._lines[line] = f"  {instruction}"

    def return_unless_zero(self, status: Value) -> None:
        failed, passed = self.fresh("failed"), self.fresh("passed")
        self.branch(self.test("icmp ne", status, Value("i32", "0")), failed, passed)
        self.start(failed)
        self.do(f"ret {status}")
        self.start(passed)

    def tick(self, callback: Value, position: int) -> None:
        """Calls a profiler's callback, unless it is null."""
        wanted, after = self.fresh("tick"), self.fresh("next")
        self.branch(self.test("icmp ne", callback, Value("ptr", "null")), wanted, after)
        self.start(wanted)
        self.do(f"call void {callback.name}(i32 {position})")
        self.jump(after)
        self.start(after)

    def text(self) -> str:
        return "\n".join(["{", "entry:", *self._allocations, *self._lines, "}"])


def attributes(target: Target) -> str:
    """Attribute group #0. `no-builtins` stops LLVM turning loops into library calls."""
    bits = target.vector_bytes * 8
    widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    # LLVM's model of the Cortex-A510 orders code better for older in-order cores than their own do.
    model = "cortex-a510" if target.is_in_order else target.mcpu
    return f'attributes #0 = {{ nounwind "no-builtins" "tune-cpu"="{model}" {widths} }}'


def for_target(template: str, target: Target) -> str:
    """A module from IR in which `WORD` is the pointer-wide integer and #0 is ours."""
    return template.replace("WORD", f"i{target.architecture.pointer_bits}") + attributes(target)
