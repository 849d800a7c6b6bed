"""Rewrites expressions into operations that the target has instructions for.

LLVM would turn the others into calls of libm or compiler-rt, a lane at a time. What is left is
integer arithmetic, float32 and float64 arithmetic, `sqrt`, `muladd`, and the conversions, roundings
and `fma` that the target says it can do. float16 remains only as storage.
"""

from collections.abc import Callable, Sequence

from tedsl.backend.math import FUNCTIONS
from tedsl.backend.math.conversions import convert
from tedsl.ir import builder
from tedsl.ir.dtypes import FLOAT16, FLOAT32
from tedsl.ir.expr import Binary, Call, Cast, Compare, Expr
from tedsl.ir.rewrite import folder, rebuild
from tedsl.target.target import Target


def legalizer(target: Target) -> Callable[[Expr], Expr]:
    """A function that legalizes expressions, sharing the work between its calls.

    Apply it once: a second time would fuse sums and products that the math library keeps apart.
    """

    def legalize(node: Expr, operands: Sequence[Expr]) -> Expr:
        match node:
            case Cast(dtype):
                return convert(target, dtype, operands[0])
            case Call("reinterpret"):
                return rebuild(node, operands)
            case Binary() | Compare() | Call() if operands[0].dtype.scalar == FLOAT16:
                # float32 has over twice the digits, so rounding twice equals rounding once.
                wide = legalize(node, [convert(target, FLOAT32, each) for each in operands])
                return convert(target, node.dtype, wide)
            case Binary("add" | "sub") if node.dtype.is_float and node.dtype.bits > 16:
                return _contract(node, *operands)
            case Call(name) if name in FUNCTIONS:
                return FUNCTIONS[name](target, *operands)
        return rebuild(node, operands)

    return folder(legalize)


def _contract(node: Binary, a: Expr, b: Expr) -> Expr:
    """`a + b` or `a - b`, as one multiply-add if the user wrote either as a product."""

    def signed(value: Expr) -> Expr:
        return value if node.op == "add" else builder.call("neg", value)

    # A product minus itself stays zero.
    if a is not b:
        if _is_product(node.b) and _is_product(b):
            return builder.call("muladd", signed(b.operands[0]), b.operands[1], a)
        if _is_product(node.a) and _is_product(a):
            return builder.call("muladd", *a.operands, signed(b))
    return builder.binary(node.op, a, b)


def _is_product(value: Expr) -> bool:
    return isinstance(value, Binary) and value.op == "mul"
