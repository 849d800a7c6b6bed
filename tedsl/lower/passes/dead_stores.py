"""Removes stores that nothing reads, such as the unused result of a stage that has several."""

from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Address, Load, postorder
from tedsl.ir.rewrite import map_statements, own_expressions, statements
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.program import Program


def remove_dead_stores(program: Program) -> Program:
    if not program.interface.outputs:
        return program
    # What each buffer's stores read. Under None: what conditions, bounds and calls read.
    feeds: dict[Buffer | None, set[Buffer]] = {None: program.fixed}
    for nest in (*program.setup, *program.nests):
        for statement in statements(nest.code):
            written = statement.buffer if isinstance(statement, s.Store) else None
            reads = (
                node
                for node in postorder(*own_expressions(statement))
                if isinstance(node, Load | Address)
            )
            feeds.setdefault(written, set()).update(node.buffer for node in reads)
    live, pending = set(), list(feeds.pop(None))
    while pending:
        buffer = pending.pop()
        if buffer not in live:
            live.add(buffer)
            pending += feeds.get(buffer, ())
    if live.issuperset(feeds):
        return program

    def prune(statement: Stmt) -> Stmt:
        if isinstance(statement, s.Store | s.Allocate) and statement.buffer not in live:
            return statement.body if isinstance(statement, s.Allocate) else NOTHING
        return statement

    return program.map_bodies(lambda body: map_statements(body, prune))
