"""`build`: from a schedule to a kernel that can be called, inspected and exported."""

import functools
import os
from typing import Any

from tedsl.backend.abi import Machine
from tedsl.backend.compiler import Compiled, compile_text
from tedsl.backend.instructions import check_instructions
from tedsl.backend.module import Module, emit_module
from tedsl.backend.native import load_by_jit
from tedsl.driver import export
from tedsl.driver.artifact import Artifact
from tedsl.driver.build.constants import constant_block, constant_offsets
from tedsl.driver.build.describe import describe
from tedsl.driver.kernel import Kernel
from tedsl.driver.kernel.emulation import EmulatedMachine
from tedsl.errors import CallError, IntrinsicError
from tedsl.ir.expr import External
from tedsl.ir.promote import invalid
from tedsl.ir.rewrite import nodes
from tedsl.limits import bounded_nesting
from tedsl.lower.pipeline import lower
from tedsl.lower.program import Program
from tedsl.schedule.handles import Schedule
from tedsl.target import Target


def compile_program(program: Program) -> tuple[Module, Compiled]:
    """The program as LLVM IR, before and after optimisation."""
    calls = [
        node for nest in program.nests for node in nodes(nest.code) if isinstance(node, External)
    ]
    check_instructions(calls, program.target)
    with bounded_nesting():
        module = emit_module(
            program, list(program.arguments.values()), constant_offsets(program)[0]
        )
    try:
        compiled = compile_text(module.text, program.target, program.imports)
    except RuntimeError as error:
        if not calls:
            raise
        raise IntrinsicError(
            "LLVM does not accept a call in an intrinsic's body",
            "\n  ".join(str(error).strip().splitlines()[:4]),
            "check its name and types",
            'define an external function with pragma(axis, "import_llvm", text)',
        ) from None
    return module, compiled


def _machine(artifact: Artifact) -> Machine:
    if not artifact.compiled.target.is_foreign:
        return load_by_jit([artifact.compiled.object_code()], artifact.constants)
    return EmulatedMachine(artifact)


class BuiltKernel(Kernel):
    """A kernel that still has its source and its memory plan."""

    def __init__(self, program: Program) -> None:
        module, compiled = compile_program(program)
        strided = tuple(each.name for each in program.interface.strided)
        signature = describe(program, module.messages)
        artifact = Artifact(compiled, constant_block(program), signature, strided)
        super().__init__(artifact.signature, functools.partial(_machine, artifact))
        self._artifact = artifact
        self.memory, self.remarks = program.memory, program.remarks
        if not program.target.is_foreign:
            self._ready_machine()

    def get_source(self, fmt: str = "ll") -> str:
        """The optimised LLVM IR (`ll`) or the assembly (`asm`)."""
        if fmt in ("ll", ""):
            return self._artifact.compiled.source()
        if fmt in ("asm", "s"):
            return self._artifact.compiled.assembly()
        raise CallError(f"there is no source in the format {fmt!r}", 'ask for "ll" or "asm"')

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """Writes the kernel as an object (`.o`), assembly (`.s`) or LLVM IR (`.ll`)."""
        export.save(self._artifact, file_name, fmt)

    def export_library(self, file_name: str | os.PathLike[str]) -> None:
        """Writes a shared library for the kernel's target, and its C header beside it."""
        export.export_library(self._artifact, file_name)


def artifact_of(kernel: object) -> Artifact:
    if not isinstance(kernel, BuiltKernel):
        raise CallError(f"{kernel!r:.60} has no source", "pass a kernel that tedsl.build returned")
    return kernel._artifact


def build(
    inputs: Schedule | Program,
    args: Any = None,
    target: str | Target | None = None,
    target_host: str | Target | None = None,
    *,
    name: str = "default_function",
    binds: Any = None,
    donate: Any = None,
) -> BuiltKernel:
    """Compiles a schedule, or what `lower` returned, to a kernel that takes `args`.

    `donate={output: input}` promises that each call passes one array for both.
    """
    if target_host is not None:
        Target(target_host)
    if not isinstance(inputs, Program):
        inputs = lower(inputs, args, name, binds, target=target, donate=donate)
    elif target is not None and Target(target) != inputs.target:
        raise invalid(
            f"the program was lowered for `{inputs.target}`, not `{target}`",
            "pass the target to `lower` too",
        )
    if not inputs.interface.outputs:
        raise invalid("the arguments include no output", "list the tensors to compute, too")
    return BuiltKernel(inputs)
