"""Walking and rewriting. Whatever is rebuilt goes through the builders, and so is simplified."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var, postorder
from tedsl.ir.stmt import NOTHING, Stmt


def rebuild(node: Expr, new: Sequence[Expr]) -> Expr:
    """`node` with other operands."""
    for old, operand in zip(node.operands, new, strict=True):
        if old is not operand:
            break
    else:
        return node
    match node:
        case e.Poly():
            return index.map_atoms(node, dict(zip(node.operands, new, strict=True)).__getitem__)
        case e.Binary(op):
            # Folding a fused product's constants would round it.
            return e.Binary(op, new[0], new[1], True) if node.is_fused else builder.binary(op, *new)
        case e.Load(buffer):
            mask = new[1] if len(new) > 1 and not builder.uniform_value(new[1]) else None
            return e.Load(buffer, new[0], mask)
        case e.Position(buffer):
            return buffer.at(new)
        case e.Compare(op):
            return builder.compare(op, *new)
        case e.Cast(dtype):
            return builder.cast(dtype, new[0])
        case e.Call("reinterpret", (old,), dtype):
            lanes = dtype.lanes * new[0].dtype.lanes // old.dtype.lanes
            return builder.reinterpret(dtype.with_lanes(lanes), new[0])
        case e.Call(name):
            return builder.call(name, *new)
        case e.Select():
            return builder.select(*new)
        case e.IfThenElse():
            return builder.if_then_else(*new)
        case e.Read(tensor):
            return e.Read(tensor, tuple(new))
        case e.Ramp(lanes=lanes):
            return e.Ramp(new[0], new[1], lanes)
        case e.Broadcast(lanes=lanes):
            return e.Broadcast(new[0], lanes)
        case e.Shuffle(picks=picks):
            return builder.shuffle(new, picks)
        case e.Checked(message=message):
            return builder.checked(new[0], new[1], message)
        case e.Address(buffer):
            return e.Address(buffer, new[0])
        case e.External(name, _, dtype, token):
            return e.External(name, tuple(new), dtype, token)
    raise AssertionError(f"cannot rebuild a {type(node).__name__}")


def folder(
    combine: Callable[[Expr, list[Expr]], Expr],
    enter: Callable[[Expr], bool] = lambda node: True,
    results: dict[Expr, Expr] | None = None,
) -> Callable[[Expr], Expr]:
    """A function that maps each node to `combine(node, mapped operands)`, once for each node.

    Nodes for which `enter` is false stay as they are. `results` holds those already decided.
    """
    done = {} if results is None else results

    def fold(root: Expr) -> Expr:
        stack = [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif not enter(node):
                done[stack.pop()] = node
            elif pending := [operand for operand in node.operands if operand not in done]:
                stack += pending
            else:
                done[stack.pop()] = combine(node, [done[operand] for operand in node.operands])
        return done[root]

    return fold


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to every node, from the leaves up."""
    return folder(lambda node, operands: rule(rebuild(node, operands)))


def substituter(values: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces variables, all at once, by values within their bounds."""
    names = frozenset(values)
    results: dict[Expr, Expr] = dict(values.items())
    return folder(rebuild, lambda node: not node.free.isdisjoint(names), results)


def substitute(expression: Expr, values: Mapping[Var, Expr]) -> Expr:
    return substituter(values)(expression)


def bodies(statement: Stmt) -> tuple[Stmt, ...]:
    """The statements directly inside this one."""
    match statement:
        case s.Block(inner) | s.Together(inner):
            return inner
        case s.If(_, then, otherwise):
            return then, otherwise
        case s.For(body=body) | s.Let(body=body) | s.Allocate(body=body):
            return (body,)
    return ()


def own_expressions(statement: Stmt) -> tuple[Expr, ...]:
    """The expressions in this statement, and not in those inside it."""
    match statement:
        case s.Store(_, position, value, mask):
            return (position, value) if mask is None else (position, value, mask)
        case s.For(_, start, stop):
            return start, stop
        case s.If(value) | s.Let(_, value) | s.Evaluate(value):
            return (value,)
    return ()


def statements(root: Stmt) -> Iterator[Stmt]:
    """Every statement, in the order in which it is printed."""
    stack = [root]
    while stack:
        statement = stack.pop()
        yield statement
        stack += reversed(bodies(statement))


def nodes(root: Stmt) -> Iterator[Expr]:
    """Every expression node under a statement, once."""
    return postorder(*(each for inner in statements(root) for each in own_expressions(inner)))


def free_variables(root: Stmt) -> set[Var]:
    used: set[Var] = set()
    for expression in own_expressions(root):
        used |= expression.free
    for body in bodies(root):
        inner = free_variables(body)
        used |= inner - {root.var} if isinstance(root, s.For | s.Let) else inner
    return used


def buffers_read(root: Stmt) -> list[Buffer]:
    # Statements never change, and the memory planner asks about each many times.
    if "buffers_read" not in root.__dict__:
        found = (node.buffer for node in nodes(root) if isinstance(node, (e.Load, e.Address)))
        root.__dict__["buffers_read"] = dict.fromkeys(found)
    return list(root.__dict__["buffers_read"])


def buffers_written(root: Stmt) -> list[Buffer]:
    found = (each.buffer for each in statements(root) if isinstance(each, s.Store))
    return list(dict.fromkeys(found))


def free_buffers(root: Stmt) -> list[Buffer]:
    """The buffers that a statement uses and does not allocate."""
    local = {each.buffer for each in statements(root) if isinstance(each, s.Allocate)}
    used = dict.fromkeys([*buffers_written(root), *buffers_read(root)])
    return [buffer for buffer in used if buffer not in local]


def map_children(
    statement: Stmt,
    on_statement: Callable[[Stmt], Stmt],
    on_expression: Callable[[Expr], Expr] = lambda expression: expression,
) -> Stmt:
    """`statement` with its direct parts mapped. What can no longer run is dropped."""
    match statement:
        case s.Store(buffer, position, value, mask):
            mask = None if mask is None else on_expression(mask)
            decided = True if mask is None else builder.uniform_value(mask)
            if decided is False:
                return NOTHING
            mask = None if decided else mask
            return s.Store(buffer, on_expression(position), on_expression(value), mask)
        case s.Block(inner):
            return s.block(map(on_statement, inner))
        case s.Together(stores):
            mapped = map(on_statement, stores)
            return s.together(store for store in mapped if isinstance(store, s.Store))
        case s.Evaluate(value):
            return s.Evaluate(on_expression(value))
        case s.If(condition, then, otherwise):
            condition = on_expression(condition)
            if isinstance(condition, e.Const):
                return on_statement(then if condition.value else otherwise)
            return s.branch(condition, on_statement(then), on_statement(otherwise))
        case s.For(var, start, stop, kind, body):
            first, end = on_expression(start), on_expression(stop)
            has_moved = first is not start or end is not stop
            if has_moved and index.compare("lt", first, end) is index.FALSE:
                return NOTHING
            body = on_statement(body)
            return body if body is NOTHING else s.For(var, first, end, kind, body)
        case s.Let(var, value, body):
            body = on_statement(body)
            return body if body is NOTHING else s.Let(var, on_expression(value), body)
        case s.Allocate(_, body):
            body = on_statement(body)
            return body if body is NOTHING else replace(statement, body=body)
    raise AssertionError(f"cannot map a {type(statement).__name__}")


def map_statements(root: Stmt, rule: Callable[[Stmt], Stmt]) -> Stmt:
    """Applies `rule` to every statement, from the innermost out."""
    return rule(map_children(root, lambda inner: map_statements(inner, rule)))


def map_expressions(root: Stmt, function: Callable[[Expr], Expr]) -> Stmt:
    return map_children(root, lambda inner: map_expressions(inner, function), function)


def substitute_in(root: Stmt, values: Mapping[Var, Expr]) -> Stmt:
    return map_expressions(root, substituter(values))


def loop(
    name: str,
    start: Expr,
    stop: Expr,
    kind: s.LoopKind,
    body: Callable[[Expr], Stmt],
    within: e.Interval = e.UNBOUNDED,
) -> Stmt:
    """A loop over a fresh variable, or just its body if it makes at most one trip.

    `within` is whatever else is known to bound the variable.
    """
    if index.compare("lt", start, stop) is index.FALSE:
        return NOTHING
    if index.tight_interval(index.sub(stop, start))[1] <= 1:
        return s.branch(index.compare("lt", start, stop), body(start))
    low, high = index.counter(name, start, stop).bounds
    low = max(low, within[0])
    var = Var(name, start.dtype, (low, max(low, min(high, within[1]))))
    inner = body(var)
    return inner if inner is NOTHING else s.For(var, start, stop, kind, inner)


def relocate(root: Stmt, moves: Mapping[Buffer, tuple[Buffer, Expr]]) -> Stmt:
    """Redirects every access of a buffer to another buffer, at an offset in elements."""

    def shifted(position: Expr, offset: Expr) -> Expr:
        if isinstance(position, e.Ramp):
            return e.Ramp(index.add(position.base, offset), position.stride, position.lanes)
        return index.add(position, offset)

    def move_access(node: Expr) -> Expr:
        if not isinstance(node, e.Load | e.Address) or node.buffer not in moves:
            return node
        buffer, offset = moves[node.buffer]
        position = shifted(node.index, offset)
        if isinstance(node, e.Address):
            return e.Address(buffer, position)
        return e.Load(buffer, position, node.mask)

    def move_store(store: Stmt) -> Stmt:
        if not isinstance(store, s.Store) or store.buffer not in moves:
            return store
        buffer, offset = moves[store.buffer]
        return replace(store, buffer=buffer, index=shifted(store.index, offset))

    return map_statements(map_expressions(root, rewriter(move_access)), move_store)
