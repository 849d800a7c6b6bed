"""Decides which products are fused with an addition, so that the two are rounded once.

The decision is made as a stage is declared, and recorded on the product. Made later, it would
depend on the schedule, since inlining and peeling bring new products under additions:

    c - a*b          fused
    x*x - z*z        not fused: with z == x, one rounding less would leave a remainder
    P[i] + c         not fused, even if P[i] = a*b is inlined
"""

import math
from collections.abc import Sequence

from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import rebuild
from tedsl.support.limits import FUSED_CHOICES


def fused(node: Expr) -> Expr:
    """`node`, with its product marked if it is a sum or a difference that may be fused.

    Call it on each node of a declaration, operands first.
    """
    if node.dtype.kind != "float":
        return node
    if isinstance(node, e.Binary) and node.op in ("add", "sub"):
        a, b = node.operands
        if _may_fuse(b, beside=a):
            node = e.Binary(node.op, a, _marked(b))
        elif _may_fuse(a, beside=b):
            node = e.Binary(node.op, _marked(a), b)
    if any(map(_may_be_product, _passed_through(node))):
        node.__dict__["passes_a_product"] = True
    return node


def fused_term(term: Expr, choices: int = FUSED_CHOICES) -> Expr:
    """A term of a sum over axes, with its product marked, or both of `a*b + c*d`.

    A condition may stand around one product.
    """
    if term.dtype.kind != "float":
        return term
    if isinstance(term, e.Choice) and choices:
        sides = (fused_term(each, choices - 1) for each in (term.then, term.otherwise))
        return rebuild(term, [term.condition, *sides])
    is_sum = choices == FUSED_CHOICES and isinstance(term, e.Binary) and term.op == "add"
    if is_sum and all(map(_is_product, term.operands)):
        return e.Binary("add", _marked(term.operands[0]), _marked(term.operands[1]))
    return _marked(term) if _is_product(term) else term


def addends(term: Expr) -> Sequence[Expr]:
    """Two products that a sum adds one after the other, as two terms; or else just the term."""
    is_pair = isinstance(term, e.Binary) and term.op == "add"
    return term.operands if is_pair and all(map(_is_marked, term.operands)) else [term]


def with_multiply_add(op: str, a: Expr, b: Expr) -> Expr:
    """`a + b` or `a - b`, with a `muladd` in the place of a marked product and the addition."""
    if _is_marked(b):
        return _muladd(b, a, negated=op == "sub")
    if _is_marked(a):
        return _muladd(a, b if op == "add" else builder.call("neg", b), negated=False)
    return builder.binary(op, a, b)


def _muladd(product: Expr, addend: Expr, negated: bool) -> Expr:
    """Vectorising leaves a product scalar if it is the same in each lane."""
    if not _is_marked(product):
        product = builder.broadcast(product, addend.dtype.lanes)
        return builder.binary("sub" if negated else "add", addend, product)
    if isinstance(product, e.Broadcast):
        return _muladd(product.value, addend, negated)
    if isinstance(product, e.Choice):
        sides = (_muladd(each, addend, negated) for each in (product.then, product.otherwise))
        return rebuild(product, [product.condition, *sides])
    a, b = (builder.broadcast(each, addend.dtype.lanes) for each in product.operands)
    return builder.call("muladd", builder.call("neg", a) if negated else a, b, addend)


def _is_marked(value: Expr, choices: int = 2 * FUSED_CHOICES) -> bool:
    """Vectorising may turn one choice into two."""
    value = value.value if isinstance(value, e.Broadcast) else value
    if isinstance(value, e.Choice):
        return choices > 0 and any(_is_marked(each, choices - 1) for each in value.operands[1:])
    return isinstance(value, e.Binary) and value.is_fused


def _marked(product: Expr) -> Expr:
    return e.Binary("mul", product.operands[0], product.operands[1], True)


def _is_product(value: Expr) -> bool:
    return isinstance(value, e.Binary) and value.op == "mul"


def _may_fuse(product: Expr, beside: Expr) -> bool:
    """A product with a power of two is exact, so that fusing it leaves no remainder."""
    if not _is_product(product) or builder.uniform_value(beside) == 0:
        return False
    factors = map(builder.uniform_value, product.operands)
    is_exact = any(each and abs(math.frexp(each)[0]) == 0.5 for each in factors)
    return is_exact or not _may_be_product(beside)


def _may_be_product(value: Expr) -> bool:
    return _is_product(value) or "passes_a_product" in value.__dict__


def _passed_through(node: Expr) -> tuple[Expr, ...]:
    """The values that `node` may equal, up to their sign."""
    match node:
        case e.Call("neg" | "abs") | e.Binary("min" | "max"):
            return node.operands
        case e.Choice(_, then, otherwise):
            return then, otherwise
        case e.Binary("add" | "sub", a, b) if 0 in map(builder.uniform_value, (a, b)):
            return a, b
        case e.Read(tensor) if getattr(tensor.op, "reduction", True) is None:
            return (tensor.op.body[tensor.value_index],)
    return ()
