"""Rewrites expressions into operations that the target has instructions for.

LLVM would turn the others into calls of libm or compiler-rt, a lane at a time. What is left is
integer arithmetic, float32 and float64 arithmetic, `sqrt`, and the conversions, roundings and
`muladd` that the target says it can do. Without instructions for it, a 16-bit float remains only as
storage.
"""

import functools
from collections.abc import Callable, Sequence

from tedsl.backend.emit.long_indices import index_lengthener
from tedsl.backend.math import FUNCTIONS
from tedsl.backend.math.conversions import convert
from tedsl.backend.selection.halves import widening_products
from tedsl.backend.selection.narrowing import select_instructions
from tedsl.ir import builder
from tedsl.ir.dtypes import FLOAT16, FLOAT32, FLOAT64
from tedsl.ir.expr import Binary, Call, Cast, Compare, Expr
from tedsl.ir.fusion import with_multiply_add
from tedsl.ir.rewrite import folder, rebuild, rewriter
from tedsl.ir.scalars import COMPARISONS
from tedsl.target.target import Target

_ON_HALVES = frozenset({"mul", "div", "neg", "abs", "sqrt", "min", "max", *COMPARISONS})


def legalizer(target: Target) -> Callable[[Expr], Expr]:
    """A function that legalizes expressions, sharing the work between its calls."""

    native = {FLOAT32, FLOAT64, *[FLOAT16] * target.can("float16_arithmetic")}

    def is_native(node: Binary | Compare | Call) -> bool:
        name = node.name if isinstance(node, Call) else node.op
        return node.operands[0].dtype.scalar in native and name in _ON_HALVES

    def on_singles(node: Expr, operands: Sequence[Expr]) -> Expr:
        if isinstance(node, Call) and node.name in FUNCTIONS:
            return FUNCTIONS[node.name](target, *operands)
        return rebuild(node, operands)

    def legalize(node: Expr, operands: Sequence[Expr]) -> Expr:
        match node:
            case Cast(dtype):
                return convert(target, dtype, operands[0])
            case Call("reinterpret"):
                return rebuild(node, operands)
            case Binary("add" | "sub" as op) if node.dtype.scalar in native:
                return with_multiply_add(op, *operands)
            case Binary() | Compare() | Call() if operands[0].dtype.is_half and not is_native(node):
                # float32 has over twice the digits, so rounding twice equals rounding once.
                wide = on_singles(node, [convert(target, FLOAT32, each) for each in operands])
                return convert(target, node.dtype, wide)
        return on_singles(node, operands)

    select = functools.partial(select_instructions, target)
    steps: list[Callable[[Expr], Expr]] = [widening_products(target), select, folder(legalize)]
    if target.architecture.pointer_bits == 32:
        steps.insert(0, index_lengthener())
    if not target.can("fused_multiply_add"):
        steps.append(rewriter(_unfused))
    return lambda root: functools.reduce(lambda value, step: step(value), steps, root)


def _unfused(node: Expr) -> Expr:
    """Given the choice, LLVM would fuse the constants that it folds and nothing else."""
    match node:
        case Call("muladd", (a, b, addend)):
            return builder.binary("add", addend, builder.binary("mul", a, b))
    return node
