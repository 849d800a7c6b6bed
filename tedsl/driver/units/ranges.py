"""The values of sizes and scalars for which a program's indices cannot overflow."""

from tedsl.ir.expr import Var, postorder
from tedsl.lower.program import Program
from tedsl.lower.summary import scalar_range


def size_limit(program: Program) -> int:
    """Addresses are pointer-wide, but an axis or a size that is used as a value is an int32."""
    narrows = any(each.summary.narrows for each in program.nests)
    return 2 ** (31 if narrows else program.target.architecture.pointer_bits - 1) - 1


def scalar_limits(program: Program, scalar: Var) -> tuple[int, int]:
    conditions = postorder(*(each.condition for each in program.preconditions))
    ranges = [scalar_range(conditions, scalar, program.target)]
    ranges += [each.summary.ranges[scalar] for each in program.nests]
    return max(low for low, _ in ranges), min(high for _, high in ranges)
