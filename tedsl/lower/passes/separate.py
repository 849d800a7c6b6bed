"""Gives a serial loop's full tiles and its last, partial ones a loop each.

Loop generation leaves `if full: ... else: ...` inside the loop, which a parallel loop needs. In a
serial one the test costs a branch in every trip, and keeps accumulators out of registers.
"""

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Compare
from tedsl.ir.rewrite import map_children
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.ranges import part_of, turning_point
from tedsl.lower.program import Program


def separate_tails(program: Program) -> Program:
    return program.map_bodies(_separated)


def _separated(whole: Stmt) -> Stmt:
    match whole:
        case s.For(var, start, stop, "range", s.If(Compare("lt" | "ge") as test, then, otherwise)):
            if turn := turning_point(test, var):
                holds_after, point = turn
                middle = index.minimum(index.maximum(point, start), stop)
                first, second = (otherwise, then) if holds_after else (then, otherwise)
                parts = (part_of(whole, start, middle, first), part_of(whole, middle, stop, second))
                return s.block(map(_separated, parts))
        case s.Store():
            return whole
    return map_children(whole, _separated)
