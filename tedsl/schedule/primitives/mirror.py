"""mirror: a stage that is symmetric in two axes is computed for one triangle.

    C[i, j] = sum(Y[k, i] * Y[k, j])  ->  C[i, j] = C.half[i, j] if j <= i else C.half[j, i]

The proof is that exchanging the axes gives the same expression, but for the order of the operands
of operators that commute exactly.
"""

from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Tensor
from tedsl.ir import builder, index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Binary, Compare, Expr, Read, postorder
from tedsl.ir.rewrite import folder, rebuild, substituter
from tedsl.schedule.primitives.restating import plain_definition, restated
from tedsl.schedule.state import StageState, State

_COMMUTING = {"add", "mul", "and", "or", "xor", "eq", "ne"}
# On floats these could differ in the sign of a zero.
_COMMUTING_ON_INTEGERS = {"min", "max"}


def is_symmetric(op: ComputeOp, first: IterVar, second: IterVar) -> bool:
    if first is second or first.stop is not second.stop:
        return False
    swapped = substituter({first.index: second.index, second.index: first.index})
    pairs = [(each, swapped(each)) for each in op.expressions]
    ranks = {node: at for at, node in enumerate(postorder(*(x for pair in pairs for x in pair)))}

    def ordered(node: Expr, operands: list[Expr]) -> Expr:
        """Each node becomes the first one met that differs from it only by such orders."""
        name = node.op if isinstance(node, Binary | Compare) else ""
        is_integer = bool(name) and not operands[0].dtype.is_float
        if name in _COMMUTING or (is_integer and name in _COMMUTING_ON_INTEGERS):
            operands = sorted(operands, key=lambda each: ranks.setdefault(each, len(ranks)))
            if isinstance(node, Binary) and node.dtype != INDEX:
                # Which product of a sum is fused is only a matter of the order of its terms.
                return Binary(name, operands[0], operands[1])
        return rebuild(node, operands)

    normal = folder(ordered)
    return all(normal(a) is normal(b) for a, b in pairs)


def mirror(state: State, stage: StageState, first: Any, second: Any) -> tuple[State, list[Tensor]]:
    """Returns the values of the stage that has the elements with `second <= first`."""
    op = plain_definition(stage, "mirror")
    a, b = (stage.leaves[stage.position(each, "mirror")] for each in (first, second))
    if a.is_reduce or b.is_reduce or not is_symmetric(op, a, b):
        why = f"exchanging `{a.name}` and `{b.name}` does not give the same definition"
        raise stage.refusal("mirror", why, "give two axes of one extent, in which it is symmetric")
    axes = [IterVar(each.name, index.ZERO, each.stop) for each in op.axis]
    half = op.mapped(
        substituter({x.index: y.index for x, y in zip(op.axis, axes, strict=True)}), axes
    )
    half.name = f"{op.name}.half"
    element = tuple(each.index for each in op.axis)
    across = tuple(b.index if x is a else a.index if x is b else x.index for x in op.axis)
    is_kept = index.compare("le", b.index, a.index)
    values = [
        builder.if_then_else(is_kept, Read(x, element), Read(x, across)) for x in half.outputs
    ]
    return restated(state, stage, ComputeOp(op.name, op.axis, values), [half]), [*half.outputs]
