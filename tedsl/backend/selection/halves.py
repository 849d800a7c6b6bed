"""Multiplies 16-bit floats into float32 sums with no conversion, where an instruction can.

c + float32(a) * float32(b)                  ->  fmlal(c, a, b)     of float16
add_groups(c, float32(a) * float32(b))       ->  bfdot(c, a, b)     of bfloat16
"""

from collections.abc import Callable, Sequence

from tedsl.backend.selection.calls import instruction, is_repeated, lanes_of
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import FLOAT16, FLOAT32
from tedsl.ir.expr import Expr
from tedsl.ir.idioms import narrow_factors
from tedsl.ir.rewrite import rewriter
from tedsl.lower.sum_instructions import summing
from tedsl.target import Target
from tedsl.target.instructions import Row, rows_of


def widening_products(target: Target) -> Callable[[Expr], Expr]:
    rows = rows_of(target).get("c + a * b", ())
    if not rows and not any(x.result == FLOAT32 for x in rows_of(target).get("sum(a * b)", ())):
        return lambda root: root

    def rule(node: Expr) -> Expr:
        match node:
            case e.Call("add_groups", (total, terms)) if node.dtype.is_float:
                found = summing(target, terms, node.dtype)
                assert found is not None
                return instruction(found.row, found.operands, total=total)
            case e.Binary("add", a, b) if rows and node.dtype.lanes % 4 == 0:
                for total, product in ((a, b), (b, a)):
                    if factors := narrow_factors(product, FLOAT16):
                        return _in_halves(rows, total, *sorted(factors, key=is_repeated))
        return node

    return rewriter(rule)


def _in_halves(rows: Sequence[Row], total: Expr, a: Expr, b: Expr) -> Expr:
    """The two rows take the lower and the upper half of their operands' registers."""
    pieces = []
    for at in range(0, total.dtype.lanes, 4):
        row, start = rows[at // 4 % 2], at // 8 * 8
        operands = lanes_of(total, at, 4), lanes_of(a, start, 8), lanes_of(b, start, 8)
        pieces.append(e.External(row.variants[0].intrinsic, operands, operands[0].dtype, None))
    return builder.concatenate(pieces)
