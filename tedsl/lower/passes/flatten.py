"""Turns multidimensional indices into offsets. It comes late: isl cannot follow `A[i*m + j]`."""

from tedsl.ir import index
from tedsl.ir.expr import Expr, Position
from tedsl.ir.rewrite import map_expressions, rewriter
from tedsl.lower.program import Program


def flatten(program: Program) -> Program:
    def offset(node: Expr) -> Expr:
        return index.dot(node.indices, node.buffer.strides) if isinstance(node, Position) else node

    return program.map_bodies(lambda body: map_expressions(body, rewriter(offset)))
