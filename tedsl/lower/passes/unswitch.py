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
    if not isinstance(loop, s.For):
        return loop
    # The test of data may stand under others, such as that an inner loop makes a trip.
    tests, body = [], loop.body
    while (
        isinstance(body, s.If) and body.otherwise is NOTHING and loop.var not in body.condition.free
    ):
        tests.append(body.condition)
        body = body.then
    read = {x for each in tests for x in buffers_read(s.Evaluate(each))}
    is_opaque = any(isinstance(each, s.Evaluate) for each in statements(body))
    if not read or is_opaque or read & set(buffers_written(body)):
        return loop
    result: Stmt = replace(loop, body=body)
    # A loop that makes no trip must not read what the test reads.
    for test in reversed([index.compare("lt", loop.start, loop.stop), *tests]):
        result = s.branch(test, result)
    return result
