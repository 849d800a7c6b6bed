"""Moves a test of data out of the loops that cannot change it, so that it skips them whole.

for k in range(576):              if flag[t]:
    if flag[t]:             ->        for k in range(576):
        y[t] += x[t, k]                   y[t] += x[t, k]
"""

from dataclasses import replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.rewrite import buffers_read, buffers_written, map_statements, statements
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.program import Program


def hoist_tests(program: Program) -> Program:
    def hoisted(body: Stmt) -> Stmt:
        tests = (each.condition for each in statements(body) if isinstance(each, s.If))
        return map_statements(body, _hoisted) if any(x.reads_memory for x in tests) else body

    return program.map_bodies(hoisted)


def _hoisted(loop: Stmt) -> Stmt:
    match loop:
        case s.For(var, start, stop, _, s.If(condition, then, otherwise)) if (
            otherwise is NOTHING and condition.reads_memory and var not in condition.free
        ):
            is_opaque = any(isinstance(each, s.Evaluate) for each in statements(then))
            if is_opaque or set(buffers_read(s.Evaluate(condition))) & set(buffers_written(then)):
                return loop
            # A loop that makes no trip must not read what the test reads.
            runs = index.compare("lt", start, stop)
            return s.branch(runs, s.branch(condition, replace(loop, body=then)))
    return loop
