"""Puts a size's value in its place, under a test that settles it. Strides then become constants.

if n == 1:                       if n == 1:
    for k in range(K):      ->       for k in range(K):
        y[0] += b[k*n]                   y[0] += b[k]
"""

from dataclasses import replace

from tedsl.ir import stmt as s
from tedsl.ir.rewrite import free_variables, map_children, substitute_in
from tedsl.ir.stmt import Stmt
from tedsl.lower.program import Program
from tedsl.schedule.primitives.specialize import settled_sizes


def settle_sizes(program: Program) -> Program:
    has_sizes = lambda code: any(each.is_parameter for each in free_variables(code))
    return program.map_bodies(lambda code: _settled(code) if has_sizes(code) else code)


def _settled(statement: Stmt) -> Stmt:
    if isinstance(statement, s.If) and (known := settled_sizes(statement.condition)):
        statement = replace(statement, then=substitute_in(statement.then, known))
    return statement if isinstance(statement, s.Store) else map_children(statement, _settled)
