"""From a lowered program to machine code and constants."""

from tedsl.backend.compile.compiler import Compiled, compile_text
from tedsl.backend.compile.instructions import check_instructions
from tedsl.backend.emit.module import Module, emit_module
from tedsl.driver.artifact import Artifact
from tedsl.driver.units.constants import constant_block, constant_offsets
from tedsl.driver.units.describe import describe
from tedsl.errors import IntrinsicError
from tedsl.ir.expr import External
from tedsl.lower.program import Program
from tedsl.lower.work import loop_runs
from tedsl.support.limits import bounded_nesting


def compile_program(program: Program) -> tuple[Module, Compiled]:
    """The program as LLVM IR, before and after optimisation."""
    calls = [node for node in program.kernel_nodes if isinstance(node, External)]
    check_instructions(calls, program.imports, program.target)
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


def make_artifact(program: Program) -> Artifact:
    module, compiled = compile_program(program)
    return Artifact(
        compiled,
        () if program.target.is_foreign else compiled.objects(),
        *constant_block(program),
        describe(program, module.messages),
        tuple(each.name for each in program.interface.strided),
        program.memory,
        program.remarks,
        module.labelled(loop_runs(program)),
    )
