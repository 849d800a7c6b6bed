"""Removes stores that nothing reads, such as the unused result of a stage that has several."""

from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Address, Load, postorder
from tedsl.ir.rewrite import free_buffers, map_statements, own_expressions, statements
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.program import Nest, Program


def remove_dead_stores(program: Program) -> Program:
    return program.map_nests(_pruned)


def _pruned(nest: Nest) -> Stmt:
    # What each buffer's stores read. Under None: what conditions, bounds, calls and others read.
    feeds: dict[Buffer | None, set[Buffer]] = {
        None: {*free_buffers(nest.code)} - {*nest.role.unread}
    }
    for statement in statements(nest.code):
        written = statement.buffer if isinstance(statement, s.Store) else None
        inside = postorder(*own_expressions(statement))
        reads = (node.buffer for node in inside if isinstance(node, Load | Address))
        feeds.setdefault(written, set()).update(reads)
    live, pending = set(), list(feeds.pop(None))
    while pending:
        buffer = pending.pop()
        if buffer not in live:
            live.add(buffer)
            pending += feeds.get(buffer, ())
    if live.issuperset(feeds):
        return nest.code

    def prune(statement: Stmt) -> Stmt:
        if isinstance(statement, s.Store | s.Allocate) and statement.buffer not in live:
            return statement.body if isinstance(statement, s.Allocate) else NOTHING
        return statement

    return map_statements(nest.code, prune)
