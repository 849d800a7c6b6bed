"""From a schedule, or from a lowered program, to machine code and a recipe for its constants."""

from collections.abc import Sequence

from tedsl.backend.compile.compiler import Compiled
from tedsl.backend.compile.instructions import check_instructions
from tedsl.backend.emit.module import Module, emit_module
from tedsl.compute.tensor import ConstantOp
from tedsl.driver.artifact import Artifact, Blueprint
from tedsl.driver.nests.jobs import with_functions
from tedsl.driver.nests.lowering import lower_apart
from tedsl.driver.nests.workers import Workers
from tedsl.driver.units.constants import constant_offsets, recipe_for
from tedsl.driver.units.describe import describe
from tedsl.driver.units.modules import compile_module
from tedsl.driver.units.progress import progress
from tedsl.errors import IntrinsicError
from tedsl.lower import pipeline
from tedsl.lower.interface import Interface
from tedsl.lower.program import Program
from tedsl.lower.work import loop_runs
from tedsl.schedule.state import State
from tedsl.support.limits import bounded_nesting
from tedsl.target import Target


def emitted_program(
    state: State, interface: Interface, name: str, target: Target, workers: Workers
) -> Program:
    """The program with each nest's functions, and without its loops."""
    with progress(name, len(pipeline.STEPS)) as advance:
        share = lambda part: advance(part * len(pipeline.NEST_PASSES))
        nests = lambda program: lower_apart(program, workers, share)
        return pipeline.lower_state(state, interface, name, target, lambda *_: advance(1), nests)


def compile_program(
    program: Program, scope: str | None = None
) -> tuple[Module, Compiled, tuple[bytes, ...]]:
    """The program as LLVM IR, before and after optimisation, and as objects."""
    target = program.target
    check_instructions((), program.imports, target)
    program = _emitted(program)
    with bounded_nesting():
        pointers = list(program.arguments.values())
        module = emit_module(program, pointers, constant_offsets(program)[0], scope)
    try:
        return module, *compile_module(module.parts, target, program.imports)
    except RuntimeError as error:
        if not any(each.emitted[target].has_calls for each in program.nests):
            raise
        raise IntrinsicError(
            "LLVM does not accept a call in an intrinsic's body",
            "\n  ".join(str(error).strip().splitlines()[:4]),
            "check its name and types",
            'define an external function with pragma(axis, "import_llvm", text)',
        ) from None


def _emitted(program: Program) -> Program:
    return program if all(each.emitted for each in program.all_nests) else with_functions(program)


def make_blueprint(
    program: Program, declared: Sequence[ConstantOp], scope: str | None = None
) -> Blueprint:
    """Its recipe numbers the constants as `declared` does."""
    program = _emitted(program)
    module, compiled, objects = compile_program(program, scope)
    artifact = Artifact(
        compiled,
        objects,
        describe(program, module.messages),
        tuple(each.name for each in program.interface.strided),
        program.memory,
        program.remarks,
        module.labelled(loop_runs(program)),
    )
    return Blueprint(artifact, [recipe_for(program, declared, scope)])
