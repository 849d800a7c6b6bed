"""The reads in an expression, each with the conditions under which it happens."""

from collections.abc import Iterable
from dataclasses import dataclass

from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.errors import LimitError
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.branches import shared_by_branches
from tedsl.ir.expr import Expr, Read
from tedsl.ir.index import TRUE
from tedsl.schedule.sets.affine import is_affine, within
from tedsl.schedule.sets.polyhedra import Set, where
from tedsl.schedule.sets.sessions import remembered
from tedsl.support.limits import EXPRESSION_NODES, GUARD_INEQUATIONS


@dataclass(frozen=True, eq=False)
class Guard:
    """Affine conditions that hold. Unless `exact`, more is known to hold than isl can be told."""

    conditions: tuple[Expr, ...] = ()
    exact: bool = True

    def given(self, condition: Expr, holds: bool = True) -> "Guard":
        implied = _affine_part(condition, holds)
        more = [] if implied is TRUE else [implied]
        if not is_affine(implied):
            more = [x for x in builder.conjuncts(implied) if getattr(x, "op", "") in ("lt", "ge")]
        exact = self.exact and is_affine(condition)
        if sum(map(_divides_a_set, (*self.conditions, *more))) > GUARD_INEQUATIONS:
            more, exact = [], False
        return Guard((*self.conditions, *more), exact)


def _divides_a_set(condition: Expr) -> bool:
    operators = {getattr(each, "op", "") for each in builder.conjuncts(condition)}
    return not operators <= {"lt", "ge", "eq"}


@dataclass(frozen=True, eq=False)
class Access:
    read: Read
    guard: Guard


def _affine_part(condition: Expr, holds: bool) -> Expr:
    """The strongest affine condition that we can see to follow from `condition == holds`."""
    if is_affine(condition):
        return condition if holds else builder.negate(condition)
    match condition:
        case e.Call("not", (inner,)):
            return _affine_part(inner, not holds)
        case e.Binary("and" | "or" as op):
            parts = builder.joined(op, condition)
            join = builder.all_of if (op == "and") == holds else builder.any_of
            return join(_affine_part(part, holds) for part in parts)
    return TRUE


def accesses(expressions: Iterable[Expr], guard: Guard) -> list[Access]:
    found: list[Access] = []
    visits = 0

    def visit(roots: Iterable[Expr], guard: Guard, outside: list[set[Expr]]) -> None:
        nonlocal visits
        seen: set[Expr] = set()
        scopes = [*outside, seen]
        choices, pending = [], list(roots)[::-1]
        while pending:
            node = pending.pop()
            if not node.reads_memory or any(node in scope for scope in scopes):
                continue
            seen.add(node)
            if isinstance(node, e.IfThenElse):
                choices.append(node)
                pending += [*shared_by_branches(node), node.condition]
                continue
            pending += reversed(node.operands)
            if isinstance(node, Read):
                found.append(Access(node, guard))
        visits += len(seen)
        if visits > 4 * EXPRESSION_NODES:
            raise LimitError(
                "an expression has too many paths through its conditions",
                "give the values that its branches share a stage of their own",
            )
        for choice in choices:
            visit([choice.then], guard.given(choice.condition), scopes)
            visit([choice.otherwise], guard.given(choice.condition, holds=False), scopes)

    visit(expressions, guard, [])
    return found


def declared_set(op: Operation) -> Set:
    return remembered(op, _box)


def _box(op: Operation) -> Set:
    return where(c for axis in op.axis for c in within(axis.index, 0, axis.stop))


def _whole(tensor: Tensor) -> Access:
    """A read of any element."""
    element = tuple(e.Var("any") for _ in tensor.op.extents)
    pairs = zip(element, tensor.op.extents, strict=True)
    return Access(
        Read(tensor, element), Guard(tuple(x for at, n in pairs for x in within(at, 0, n)))
    )


def definition_accesses(op: ComputeOp) -> list[Access]:
    """Every read of an operation. Its reduce ranges and `where` count among the guards."""
    guard = Guard()
    if op.is_opaque:
        return [*map(_whole, op.input_tensors)]
    if op.reduction is None:
        return accesses(op.body, guard)
    found = accesses(op.reduction.init, guard)
    for axis, (start, stop) in zip(op.reduce_axis, op.reduction.ranges, strict=True):
        found += accesses([start, stop], guard)
        for bound in within(axis.index, start, stop):
            guard = guard.given(bound)
    found += accesses([op.reduction.where], guard)
    return found + accesses(op.body, guard.given(op.reduction.where))
