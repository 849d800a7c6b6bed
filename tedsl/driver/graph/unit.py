"""One unit of a host graph, compiled to be linked beside the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tedsl.backend.abi import scoped
from tedsl.backend.compile.compiler import Compiled
from tedsl.backend.emit.functions import Label
from tedsl.driver.artifact import Expansion
from tedsl.driver.graph.steps import Run
from tedsl.driver.signature import Signature
from tedsl.driver.units.compiling import compile_program
from tedsl.driver.units.constants import constant_block
from tedsl.driver.units.describe import describe
from tedsl.ir.expr import Expr, Var
from tedsl.lower import pipeline
from tedsl.lower.interface import make_interface
from tedsl.lower.memory.report import MemoryPlan
from tedsl.lower.remarks import Remark
from tedsl.lower.work import LoopCost, loop_runs
from tedsl.schedule.state import State
from tedsl.target import Target


@dataclass(frozen=True, eq=False)
class Unit:
    """`variables` has the host's variable for each of the signature's words."""

    entry: str
    compiled: Compiled
    constants: np.ndarray
    expansion: Expansion | None
    signature: Signature
    variables: Sequence[Var]
    preconditions: Sequence[Expr]
    memory: MemoryPlan
    remarks: Sequence[Remark]
    loops: Mapping[Label, LoopCost]

    @property
    def scratch_variables(self) -> frozenset[Var]:
        return self.memory.arena.free | self.memory.worker.free


def compile_unit(run: Run, state: State, name: str, target: Target) -> Unit:
    interface = make_interface(state, run.arguments, None)
    program = pipeline.lower_state(state, interface, name, target)
    module, compiled = compile_program(program)
    return Unit(
        scoped(name),
        compiled.within(name),
        *constant_block(program),
        describe(program, module.messages),
        [*interface.sizes, *interface.scalars],
        [each.condition for each in program.preconditions],
        program.memory,
        program.remarks,
        module.labelled(loop_runs(program)),
    )
