"""Turns LLVM IR into optimised modules, objects and assembly, on all the cores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeVar

import llvmlite.binding as llvm

from tedsl.backend.abi import ENTRY, scoped
from tedsl.backend.compile.background import in_background
from tedsl.backend.compile.imports import parse_with_imports
from tedsl.backend.compile.llvm import emit, optimise, parse, target_machine
from tedsl.backend.compile.parts import split_module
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

    def within(self, scope: str) -> Compiled:
        """A copy that can be linked beside others: each function that its parts share, and its
        entry, is now named `scoped(scope, name)`.
        """

        def renamed(part: bytes) -> bytes:
            module = self._parse(part, llvm.create_context())
            for each in module.functions:
                if each.name == ENTRY or each.visibility == llvm.Visibility.hidden:
                    each.name = scoped(scope, each.name)
            return bytes(module.as_bitcode())

        return replace(self, parts=tuple(map(renamed, self.parts)))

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

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain `llvm` would mean another processor on another machine.
        return Compiled, (Target(self.target.canonical), self.parts, self.effort)


def compile_text(
    text: str, target: Target, imports: Sequence[str] = (), effort: Effort = Effort.KERNEL
) -> Compiled:
    """Functions that `imports` define become private to the module."""

    def compile_part(part: str) -> bytes:
        machine = target_machine(target)
        module = parse_with_imports(part, imports, target.triple, str(machine.target_data))
        if level := effort.value[0]:
            optimise(module, machine, level)
        return bytes(module.as_bitcode())

    # What is imported may have variables, of which there must be only one.
    return Compiled(target, _each(compile_part, [text] if imports else split_module(text)), effort)


def _each(function: Callable[[Part], Result], parts: Sequence[Part]) -> tuple[Result, ...]:
    """Even one part goes to another thread, since LLVM may take seconds over it."""
    jobs = [functools.partial(function, each) for each in parts]
    with in_background(jobs, usable_cpus()) as futures:
        return tuple(each.result() for each in futures)
