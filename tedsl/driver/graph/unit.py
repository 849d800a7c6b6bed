"""One unit of a host graph, compiled to be linked beside the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tedsl.backend.abi import scoped
from tedsl.backend.compile.compiler import Compiled
from tedsl.backend.emit.functions import Label
from tedsl.compute.tensor import ConstantOp
from tedsl.driver.artifact import Recipe
from tedsl.driver.signature import Signature
from tedsl.driver.units.compiling import make_blueprint
from tedsl.ir.expr import Expr, Var
from tedsl.lower.memory.report import MemoryPlan
from tedsl.lower.program import Program
from tedsl.lower.remarks import Remark
from tedsl.lower.work import LoopCost


@dataclass(frozen=True, eq=False)
class Unit:
    """`variables` has the host's variable for each of the signature's words."""

    entry: str
    compiled: Compiled
    objects: Sequence[bytes]
    recipe: Recipe
    signature: Signature
    variables: Sequence[Var]
    preconditions: Sequence[Expr]
    memory: MemoryPlan
    remarks: Sequence[Remark]
    loops: Mapping[Label, LoopCost]

    @property
    def scratch_variables(self) -> frozenset[Var]:
        return self.memory.arena.free | self.memory.worker.free


def compile_unit(program: Program, declared: Sequence[ConstantOp]) -> Unit:
    """The program's name is the unit's scope."""
    artifact, (recipe,) = make_blueprint(program, declared, program.name)
    return Unit(
        scoped(program.name),
        artifact.compiled,
        artifact.objects,
        recipe,
        artifact.signature,
        [*program.interface.sizes, *program.interface.scalars],
        [each.condition for each in program.preconditions],
        program.memory,
        program.remarks,
        artifact.loops,
    )
