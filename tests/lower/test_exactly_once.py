"""isl confirms, from the generated loops alone, that each statement instance runs exactly once.

Each stage here reads its input at all of its axes, so the indices of that load name the instance.
The loops are translated to isl afresh, without the compiler's own translation.
"""

import random
from dataclasses import replace

import islpy as isl
import pytest

from tedsl import te
from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.rewrite import bodies, map_statements
from tests.verifier import lower_verified

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=", "ne": "!="}


def text(node):
    match node:
        case e.Const(value):
            return str(value)
        case e.Var(name):
            return name if node.is_parameter else f"v{node.serial}"
        case e.Poly(terms, constant):
            return " + ".join([*(f"{k}*({text(atom)})" for (atom,), k in terms), str(constant)])
        case e.Binary("floordiv", a, e.Const(divisor)):
            return f"floor(({text(a)})/{divisor})"
        case e.Binary("floormod", a, e.Const(divisor)):
            return f"({text(a)}) mod {divisor}"
        case e.Binary("min" | "max" as op, a, b):
            return f"{op}({text(a)}, {text(b)})"
        case e.Binary("and" | "or" as op, a, b):
            return f"({text(a)}) {op} ({text(b)})"
        case e.Compare(op, a, b):
            return f"{text(a)} {_COMPARISONS[op]} {text(b)}"
        case e.Call("not", (value,)):
            return f"not ({text(value)})"
    raise AssertionError(f"{node} is not affine")


def executions(body, instance):
    """The map from each execution of a store to the indices that `instance` gives for it."""
    found = []

    def visit(statement, variables, conditions):
        if isinstance(statement, s.Store) and (indices := instance(statement)) is not None:
            pair = f"S{len(found)}[{', '.join(variables)}] -> [{', '.join(map(text, indices))}]"
            found.append(f"{pair} : {' and '.join(f'({each})' for each in conditions)}")
        if isinstance(statement, s.For | s.Let):
            name = text(statement.var)
            variables = [*variables, name]
            if isinstance(statement, s.Let):
                conditions = [*conditions, f"{name} = {text(statement.value)}"]
            else:
                ends = text(statement.start), text(statement.stop)
                conditions = [*conditions, f"{name} >= {ends[0]} and {name} < {ends[1]}"]
        if isinstance(statement, s.If):
            test = text(statement.condition)
            visit(statement.then, variables, [*conditions, test])
            visit(statement.otherwise, variables, [*conditions, f"not ({test})"])
        else:
            for inner in bodies(statement):
                visit(inner, variables, conditions)

    visit(body, [], ["n >= 0"])
    return isl.UnionMap(f"[n] -> {{ {'; '.join(found)} }}")


def visits_once(body, instance, domain):
    runs = executions(body, instance)
    return runs.is_injective() and runs.range().is_equal(isl.UnionSet(f"[n] -> {{ {domain} }}"))


def reading(name):
    def instance(store):
        loads = (each for each in e.postorder(store.value) if isinstance(each, e.Load))
        return next((each.index.indices for each in loads if each.buffer.name == name), None)

    return instance


def initial_value(store):
    return store.index.indices if isinstance(store.value, e.Const) else None


def loops_of(schedule, args):
    """The loops as isl wrote them, and after the passes that divide them."""
    found = []

    def keep(name, program):
        if name in ("generate_loops", "peel_padding"):
            found.append(s.block(nest.code for nest in program.nests))

    lower_verified(schedule, args, observe=keep)
    return found


def rearrange(stage, choices):
    """Random splits, fuses, reorders and marks. Under a symbolic extent they stay affine."""
    for _ in range(choices.randint(1, 5)):
        loops = stage.leaf_iter_vars
        at = choices.randrange(len(loops))
        loop, following = loops[at], loops[(at + 1) % len(loops)]
        is_fixed = isinstance(following.dom.extent, int) and at + 1 < len(loops)
        action = choices.choice(["split", "split", "fuse", "reorder"])
        if action == "fuse" and is_fixed and loop.is_reduce == following.is_reduce:
            stage.fuse(loop, following)
        elif action == "reorder":
            stage.reorder(*choices.sample(loops, len(loops)))
        else:
            parts = isinstance(loop.dom.extent, int) and choices.random() < 0.3
            stage.split(loop, **{"nparts" if parts else "factor": choices.choice([2, 3, 4, 8])})
    last = stage.leaf_iter_vars[-1]
    (stage.unroll if last.is_reduce else stage.vectorize)(last)


@pytest.mark.parametrize("seed", range(24))
def test_each_update_and_each_initial_value_runs_once(seed):
    rows, bound = (te.var("n"), "n") if seed % 2 else (13, "13")
    triangular = seed % 3 == 0
    A = te.placeholder((rows, 7, 10), name="A")

    def element(i, j):
        k = te.reduce_axis((0, j + 1 if triangular else 10), "k")
        return te.sum(A[i, j, k], axis=k)

    B = te.compute((rows, 7), element, name="B")
    schedule = te.create_schedule(B.op)
    rearrange(schedule[B], random.Random(seed))
    elements = f"n >= 0 and 0 <= i < {bound} and 0 <= j < 7"
    updates = f"[i, j, k] : {elements} and 0 <= k < {'j + 1' if triangular else 10}"
    for body in loops_of(schedule, [A, B]):
        assert visits_once(body, reading("A"), updates)
        assert visits_once(body, initial_value, f"[i, j] : {elements}")


def stencil(rows):
    A = te.placeholder((rows + 2, 9), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
    C = te.compute((rows, 9), lambda i, j: B[i, j] + B[i + 2, j], name="C")
    return te.create_schedule(C.op), A, B, C


def test_a_rolling_buffer_computes_each_element_once_where_plain_attachment_repeats():
    schedule, A, B, C = stencil(11)
    outer, _ = schedule[C].split(C.op.axis[0], factor=4)
    schedule[B].compute_at(schedule[C], outer)
    whole = "[i, j] : n >= 0 and 0 <= i < 13 and 0 <= j < 9"
    assert not visits_once(loops_of(schedule, [A, C])[0], reading("A"), whole)
    schedule[B].rolling_buffer()
    assert all(visits_once(body, reading("A"), whole) for body in loops_of(schedule, [A, C]))


def test_a_loop_that_stops_one_short_is_noticed():
    schedule, A, _, C = stencil(11)
    body = loops_of(schedule, [A, C])[0]
    whole = "[i, j] : n >= 0 and 0 <= i < 13 and 0 <= j < 9"

    def shortened(loop):
        return replace(loop, stop=index.sub(loop.stop, 1)) if isinstance(loop, s.For) else loop

    assert visits_once(body, reading("A"), whole)
    assert not visits_once(map_statements(body, shortened), reading("A"), whole)
