"""Checks that the loop IR is well formed, after each pass of the pipeline."""

import time

from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.rewrite import bodies, own_expressions, statements
from tedsl.lower.interface import make_interface
from tedsl.lower.pipeline import lower_state
from tedsl.lower.program import Program
from tedsl.schedule.handles import current_state
from tedsl.target.target import as_target

# What each pass removes for good: classes of expression, and kinds of loop.
_REMOVES = {
    "generate_loops": e.Read,
    "flatten": e.Position,
    "unroll": "unrolled",
    "vectorize": "vectorized",
}


class MalformedError(AssertionError):
    pass


def _require(condition, complaint):
    if not condition:
        raise MalformedError(complaint)


def _check_access(position, mask):
    _require(position.dtype.kind == "index", "an access is not at an index")
    _require(position.dtype.lanes == 1 or isinstance(position, e.Ramp), "a vector index is no ramp")
    if mask is not None:
        _require(mask.dtype.kind == "bool", "a mask is not a condition")
        _require(mask.dtype.lanes == position.dtype.lanes, "a mask has the wrong lanes")


def _check_node(node):
    match node:
        case e.Binary(_, a, b) | e.Compare(_, a, b):
            _require(a.dtype == b.dtype, f"{node.op} mixes {a.dtype} and {b.dtype}")
        case e.Choice(condition, then, otherwise):
            _require(then.dtype == otherwise.dtype, "a choice has branches of two types")
            _require(condition.dtype.kind == "bool", "a choice has no condition")
            lanes = (1, then.dtype.lanes) if isinstance(node, e.Select) else (1,)
            _require(condition.dtype.lanes in lanes, "a condition has the wrong lanes")
        case e.Poly() | e.Position() | e.Checked():
            _require(all(each.dtype == "index" for each in node.operands), "an index is mistyped")
            if isinstance(node, e.Position):
                _require(
                    len(node.indices) == len(node.buffer.shape), "an access has the wrong rank"
                )
        case e.Cast(dtype, value):
            _require(dtype.lanes == value.dtype.lanes, "a cast changes the lanes")
        case e.Load(_, position, mask):
            _check_access(position, mask)
        case e.Shuffle(vectors, picks):
            total = sum(each.dtype.lanes for each in vectors)
            _require(all(0 <= each < total for each in picks), "a shuffle picks a missing lane")
            _require(len({each.dtype.scalar for each in vectors}) == 1, "a shuffle mixes types")
        case e.Broadcast(value) | e.Ramp(value):
            _require(value.dtype.lanes == 1, "a vector is made of vectors")


def verify(body, removed=(), buffers_of=None):
    """Raises MalformedError unless types agree, and every name is used within its scope.

    `buffers_of` has the nodes that are checked already, and gains the others.
    """
    local = {each.buffer for each in statements(body) if isinstance(each, s.Allocate)}
    buffers_of = {} if buffers_of is None else buffers_of

    def buffers(root):
        """The local buffers that an expression uses. Checks each node when it is first met."""
        pending = [] if root in buffers_of else [root]
        while pending:
            node = pending[-1]
            if new := [each for each in node.operands if each not in buffers_of]:
                pending += new
                continue
            _require(type(node) not in removed, f"a {type(node).__name__} is left")
            _check_node(node)
            own = {getattr(node, "buffer", None)}
            buffers_of[pending.pop()] = own.union(*(buffers_of[each] for each in node.operands))
        return buffers_of[root] & local

    def visit(statement, scope):
        for expression in own_expressions(statement):
            for variable in expression.free - scope:
                _require(variable.is_parameter, f"`{variable.name}` has no value")
            _require(buffers(expression) <= scope, "a buffer is read outside its allocation")
        match statement:
            case s.Store(buffer, position, value, mask):
                _check_access(position, mask)
                wanted = buffer.dtype.with_lanes(position.dtype.lanes)
                _require(value.dtype == wanted, f"{value.dtype} is stored as {wanted}")
                _require(buffer in scope or buffer not in local, "a buffer is written out of scope")
            case s.If(condition):
                _require(condition.dtype == "bool", "a branch has no scalar condition")
            case s.For(var, start, stop, kind):
                _require(kind not in removed, f"a loop is still {kind}")
                _require(start.dtype == stop.dtype == var.dtype == "index", "a loop is mistyped")
                _require(kind != "parallel" or kind not in scope, "parallel loops are nested")
                scope = scope | {kind}
        if isinstance(statement, s.For | s.Let | s.Allocate):
            name = statement.buffer if isinstance(statement, s.Allocate) else statement.var
            _require(name not in scope, f"`{name.name}` is bound inside itself")
            scope = scope | {name}
        for inner in bodies(statement):
            visit(inner, scope)

    visit(body, frozenset())


def verifying(observe=lambda name, subject: None):
    """An observer for one lowering, which verifies each step's result and then passes it on."""
    removed, seen, checked = [], set(), {}

    def after(name, subject):
        if name in _REMOVES:
            removed.append(_REMOVES[name])
            seen.clear()
            checked.clear()
        for nest in (*subject.setup, *subject.nests) if isinstance(subject, Program) else ():
            if nest.body is not None and nest.body not in seen:
                seen.add(nest.body)
                try:
                    verify(nest.body, removed, checked)
                except MalformedError as error:
                    raise MalformedError(f"after {name}, in `{nest.name}`: {error}") from None
        observe(name, subject)

    return after


def lower_verified(schedule, args, target=None, donate=None, observe=lambda name, subject: None):
    """What `lower` returns, and the CPU time that went on verifying it."""
    check, spent = verifying(observe), 0.0

    def timed(name, subject):
        nonlocal spent
        started = time.process_time()
        check(name, subject)
        spent += time.process_time() - started

    state = current_state(schedule)
    interface = make_interface(state, args, donate)
    return lower_state(state, interface, "main", as_target(target), timed), spent
