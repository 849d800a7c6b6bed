"""Runs LLVM: parses a module, links imported IR, optimises it, and makes objects and assembly."""

import functools
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from tedsl.errors import IntrinsicError, TargetError
from tedsl.target import Target

_TRIAL = "import sys; from tedsl.backend.compiler import _trial; _trial(sys.argv[1])"


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(target: Target) -> llvm.TargetMachine:
    """Where a CPU's name would bring in features of its own, it only steers tuning.

    The code then uses exactly `target.features`, which is what a call is checked against.
    """
    _initialise()
    architecture = target.architecture
    features = ",".join(f"+{name}" for name in sorted(target.features))
    cpu = architecture.baseline_cpu or target.mcpu
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


@dataclass(frozen=True)
class Compiled:
    """An optimised module, kept as bitcode so that it holds no LLVM state."""

    target: Target
    bitcode: bytes

    def module(self) -> llvm.ModuleRef:
        return llvm.parse_bitcode(self.bitcode, llvm.create_context())

    def source(self) -> str:
        return str(self.module())

    def assembly(self) -> str:
        return str(target_machine(self.target).emit_assembly(self.module()))

    def object_code(self) -> bytes:
        return bytes(target_machine(self.target).emit_object(self.module()))


def compile_text(
    text: str, target: Target, imports: Sequence[str] = (), optimise: bool = True
) -> Compiled:
    """Functions that `imports` define become private to the module."""
    machine, context = target_machine(target), llvm.create_context()
    imported = [_parse_import(each, context) for each in imports]
    defined = {
        each.name: each
        for module in imported
        for each in module.functions
        if not each.is_declaration
    }
    module = llvm.parse_assembly(text + _declarations(text, defined), context)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    names = list(defined)
    for each in imported:
        each.triple, each.data_layout = module.triple, module.data_layout
        module.link_in(each)
    for name in names:
        module.get_function(name).linkage = llvm.Linkage.internal
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2 if optimise else 1)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return Compiled(target, module.as_bitcode())


def _parse_import(text: str, context: llvm.ContextRef) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(text, context)
        module.verify()
    except RuntimeError as error:
        raise IntrinsicError(
            "the text given to `import_llvm` is not valid LLVM IR", str(error).strip()
        ) from None
    return module


def _declarations(text: str, defined: dict[str, llvm.ValueRef]) -> str:
    """A declaration of each imported function, with its own type."""
    lines = []
    for name, function in defined.items():
        if re.search(rf"@{re.escape(name)}\(", text):
            result, _, parameters = str(function.global_value_type).partition(" (")
            lines.append(f"declare {result} @{name}({parameters}")
    return "\n".join(lines)


def try_in_child(compiled: Compiled) -> None:
    """Generates code in another process, so that if LLVM aborts, this one lives to say why."""
    root = str(Path(__file__).parents[2])
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {root!r}); {_TRIAL}",
        compiled.target.canonical,
    ]
    child = subprocess.run(command, input=compiled.bitcode, capture_output=True, check=False)
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise TargetError(
            f"LLVM cannot generate an intrinsic's instructions for the target `{compiled.target}`",
            reason[:300],
            "enable the instruction's feature with -mattr, and check its operand types",
        )


def _trial(target: str) -> None:
    Compiled(Target(target), sys.stdin.buffer.read()).object_code()
