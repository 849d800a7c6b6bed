"""Turns LLVM IR into optimised modules, objects and assembly, on all the cores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

import llvmlite.binding as llvm

from tedsl.backend.compile.background import in_background
from tedsl.backend.compile.imports import parse_with_imports
from tedsl.backend.compile.llvm import emit, optimise, parse, target_machine
from tedsl.target import Target
from tedsl.target.host import usable_cpus

Part = TypeVar("Part")
Result = TypeVar("Result")


class Effort(Enum):
    """How hard LLVM works: the levels of its optimiser and of its code generator."""

    KERNEL = 2, 2
    SUPPORT = 1, 2
    # For code that runs once, or that takes far less time than what it calls.
    LEAST = 0, 0


@dataclass(frozen=True)
class Compiled:
    """An optimised module in one or more parts, kept as bitcode so that it holds no LLVM state."""

    target: Target
    parts: tuple[bytes, ...]
    effort: Effort = Effort.KERNEL

    def module(self, context: llvm.ContextRef | None = None) -> llvm.ModuleRef:
        """All the parts as one."""
        context = context or llvm.create_context()
        whole, *others = (self._parse(each, context) for each in self.parts)
        for each in others:
            whole.link_in(each)
        return whole

    def source(self) -> str:
        return str(self.module())

    def assembly(self, has_comments: bool = False) -> str:
        """Comments give, among other things, each basic block's name in the LLVM IR."""
        machine = target_machine(self.target, self.effort.value[1])
        machine.set_asm_verbosity(has_comments)
        return _each(lambda x: emit(x, machine, as_object=False), [self.module()])[0].decode()

    def object_code(self) -> bytes:
        return _each(self._object, [self.module()])[0]

    def objects(self) -> tuple[bytes, ...]:
        """An object for each part, which is quicker than one for them all."""
        return _each(lambda x: self._object(self._parse(x, llvm.create_context())), self.parts)

    def _parse(self, part: bytes, context: llvm.ContextRef) -> llvm.ModuleRef:
        """For `target`, whose operating system may differ from the one that it was made for."""
        module = parse(part, context)
        if module.triple != self.target.triple:
            module.triple = self.target.triple
            module.data_layout = str(target_machine(self.target).target_data)
        return module

    def _object(self, module: llvm.ModuleRef) -> bytes:
        return emit(module, target_machine(self.target, self.effort.value[1]), as_object=True)


def compile_text(text: str, target: Target, effort: Effort = Effort.KERNEL) -> Compiled:
    ((bitcode, _),) = compile_parts([text], target, effort=effort, as_objects=False)
    return Compiled(target, (bitcode,), effort)


def compile_parts(
    texts: Sequence[str],
    target: Target,
    imports: Sequence[str] = (),
    effort: Effort = Effort.KERNEL,
    as_objects: bool = True,
) -> Sequence[tuple[bytes, bytes]]:
    """Each one's optimised bitcode and its object. What `imports` define is private to each."""

    def compile_part(text: str) -> tuple[bytes, bytes]:
        machine = target_machine(target)
        module = parse_with_imports(text, imports, target.triple, str(machine.target_data))
        if level := effort.value[0]:
            optimise(module, machine, level)
        alone = Compiled(target, (bytes(module.as_bitcode()),), effort)
        return alone.parts[0], alone._object(alone.module()) if as_objects else b""

    return _each(compile_part, texts, len)


def _each(
    function: Callable[[Part], Result],
    parts: Sequence[Part],
    size: Callable[[Part], int] = lambda _: 0,
) -> tuple[Result, ...]:
    """The largest start first. Even one goes to another thread, since LLVM may take seconds."""
    order = sorted(range(len(parts)), key=lambda at: -size(parts[at]))
    jobs = [functools.partial(function, parts[at]) for at in order]
    with in_background(jobs, usable_cpus()) as futures:
        return tuple(each.result() for _, each in sorted(zip(order, futures, strict=True)))
