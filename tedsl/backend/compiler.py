"""Runs LLVM: parses a module, links imported IR, optimises it, and makes objects and assembly."""

import functools
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from tedsl.errors import IntrinsicError
from tedsl.target import Target


@functools.cache
def _initialise(options: tuple[str, ...]) -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in options:
        llvm.set_option("tedsl", option)


def target_machine(target: Target) -> llvm.TargetMachine:
    """Where a CPU's name would bring in features of its own, it only steers tuning.

    The code then uses exactly `target.features`, which is what a call is checked against.
    """
    architecture = target.architecture
    _initialise(architecture.llvm_options)
    names = [*sorted(target.features), *architecture.tuning]
    features = ",".join(f"+{name}" for name in names)
    cpu = architecture.baseline_cpu
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def _parse(source: str | bytes, context: llvm.ContextRef) -> llvm.ModuleRef:
    """In cyclic garbage the context could be freed first, and freeing the module would crash."""
    parse = llvm.parse_assembly if isinstance(source, str) else llvm.parse_bitcode
    module = parse(source, context)
    weakref.finalize(module, id, context).atexit = False
    return module


@dataclass(frozen=True)
class Compiled:
    """An optimised module, kept as bitcode so that it holds no LLVM state."""

    target: Target
    bitcode: bytes

    def module(self) -> llvm.ModuleRef:
        """For `target`, whose operating system may differ from the one that it was made for."""
        module = _parse(self.bitcode, llvm.create_context())
        if module.triple != self.target.triple:
            module.triple = self.target.triple
            module.data_layout = str(target_machine(self.target).target_data)
        return module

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
    module = _parse(text + _declarations(text, defined), context)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    names = list(defined)
    if names:
        _check_calls(module, defined)
    for each in imported:
        each.triple, each.data_layout = module.triple, module.data_layout
        module.link_in(each)
    for name in names:
        module.get_function(name).linkage = llvm.Linkage.internal
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2 if optimise else 1)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    # llvmlite's own `close` finds an empty `_dispose` first, and leaks 70 KB a build.
    NewPassManager._dispose(manager)
    manager.detach()
    return Compiled(target, module.as_bitcode())


def _parse_import(text: str, context: llvm.ContextRef) -> llvm.ModuleRef:
    try:
        module = _parse(text, context)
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


def _check_calls(module: llvm.ModuleRef, defined: dict[str, llvm.ValueRef]) -> None:
    """LLVM accepts a call whose types are not its function's, and makes nonsense of it."""
    blocks = (block for function in module.functions for block in function.blocks)
    for call in (each for block in blocks for each in block.instructions if each.opcode == "call"):
        *operands, callee = call.operands
        if callee.name in defined:
            has = str(defined[callee.name].global_value_type)
            given = f"({', '.join(str(each.type) for each in operands)})"
            # A void function may be said to return anything: TVM's scripts always say int32.
            if has not in (f"{call.type} {given}", f"void {given}"):
                raise IntrinsicError(
                    f"`{callee.name}` is called as `{call.type} {given}`, and is `{has}`",
                    "convert the arguments with .astype, or change the imported function",
                )
