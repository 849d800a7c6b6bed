"""The values of sizes and scalars for which a program's indices cannot overflow."""

from __future__ import annotations

import itertools
import math

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Var
from tedsl.lower.program import Program


def size_limit(program: Program) -> int:
    """Addresses are pointer-wide, but an axis or a size that is used as a value is an int32."""
    narrows = any(
        isinstance(node, e.Cast)
        and node.dtype == "int32"
        and node.value.dtype == INDEX
        and index.interval(node.value)[1] > 2**31
        for node in program.kernel_nodes
    )
    return 2 ** (31 if narrows else program.target.architecture.pointer_bits - 1) - 1


def scalar_range(program: Program, scalar: Var) -> tuple[int, int]:
    """The values of a scalar that fit an index, and that leave room for each sum that it is in."""
    half = 2 ** (program.target.architecture.pointer_bits - 1)
    least, most = -half, half - 1
    conditions = e.postorder(*(each.condition for each in program.preconditions))
    for node in itertools.chain(conditions, program.kernel_nodes):
        if not isinstance(node, e.Poly) or scalar not in node.free:
            continue
        # Where the other terms have no bound, each is taken to need an equal share of the range.
        others = half - half // max(2, len(node.terms))
        for atoms, factor in node.terms:
            term = index.mul(*atoms)
            if scalar not in term.free or all(map(math.isfinite, index.interval(term))):
                continue
            low, high = index.interval(index.sub(node, index.mul(term, factor)))
            down = int(half - min(max(-low, 0), others)) // abs(factor)
            up = int(half - 1 - min(max(high, 0), others)) // abs(factor)
            if term is not scalar:
                down = up = min(down, up)
            down, up = (down, up) if factor > 0 else (up, down)
            least, most = max(least, -down), min(most, up)
    return least, most
