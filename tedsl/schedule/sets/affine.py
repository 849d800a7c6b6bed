"""Which indices and conditions isl can represent, and how they are written for it."""

from __future__ import annotations

from collections.abc import Callable

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import folder, rebuild
from tedsl.schedule.sets.sessions import Row, current, name_of
from tedsl.support.limits import (
    ISL_ALTERNATIVES,
    ISL_NESTED_DIVISIONS,
    ISL_TEXT,
)

_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=", "ne": "!="}


def is_size(value: Expr) -> bool:
    """Whether a value is the same throughout a call."""
    return not value.reads_memory and all(variable.is_parameter for variable in value.free)


def text_of(node: Expr) -> tuple[str, frozenset[str]] | None:
    """isl's syntax for an index or a condition and the parameters in it, if it is affine."""
    texts = current().texts
    if node not in texts:
        used: set[str] = set()

        def part(operand: Expr) -> str:
            found = text_of(operand)
            if found is None:
                raise _NotAffineError
            used.update(found[1])
            return found[0]

        def opaque(value: Expr) -> str:
            if not isinstance(value, Var) and not (value.dtype == INDEX and is_size(value)):
                raise _NotAffineError
            used.add(name_of(value))
            return name_of(value)

        try:
            text = _translate(node, part, opaque)
            texts[node] = (text, frozenset(used)) if _is_manageable(node, text) else None
        except _NotAffineError:
            texts[node] = None
    return texts[node]


def _is_manageable(node: Expr, text: str) -> bool:
    """What would take isl too long is treated as not affine: over-approximated, or checked."""
    if len(text) > ISL_TEXT or text.count(" or ") + text.count("!=") > ISL_ALTERNATIVES:
        return False
    if text.count("floor") + text.count("mod") <= ISL_NESTED_DIVISIONS:
        return True
    depths: dict[Expr, int] = {}
    for each in e.postorder(node):
        divides = isinstance(each, e.Binary) and each.op.startswith("floor") and not is_size(each)
        depths[each] = divides + max(map(depths.__getitem__, each.operands), default=0)
    return depths[node] <= ISL_NESTED_DIVISIONS


class _NotAffineError(Exception):
    pass


def _translate(node: Expr, part: Callable[[Expr], str], opaque: Callable[[Expr], str]) -> str:
    if node.reads_memory or node.dtype not in ("index", "bool"):
        raise _NotAffineError
    match node:
        case e.Const(value):
            return str(value) if node.dtype == INDEX else "0 = 0" if value else "0 = 1"
        case e.Poly(terms, constant):
            parts = [
                f"{factor}*({part(atoms[0]) if len(atoms) == 1 else opaque(index.mul(*atoms))})"
                for atoms, factor in terms
            ]
            return " + ".join([*parts, str(constant)])
        case e.Binary("floordiv", a, e.Const(divisor)):
            return f"floor(({part(a)})/{divisor})"
        case e.Binary("floormod", a, e.Const(divisor)):
            return f"({part(a)}) mod {divisor}"
        case e.Binary("max", a, e.Const(1)) if is_size(a):
            # A symbolic split factor. Spelt out, it would cut every set of its stage in two.
            return opaque(node)
        case e.Binary("min" | "max" as op, a, b) if node.dtype == INDEX:
            return f"{op}({part(a)}, {part(b)})"
        case e.Binary("and" | "or" as op):
            return f" {op} ".join(f"({part(each)})" for each in builder.joined(op, node))
        case e.Compare(op, e.Expr(dtype="index") as a, b):
            return _comparison(op, a, b, part)
        case e.Call("not", (value,)):
            return f"not ({part(value)})"
    if node.dtype != INDEX:
        raise _NotAffineError
    return opaque(node)


def _comparison(op: str, a: Expr, b: Expr, part: Callable[[Expr], str]) -> str:
    """A choice between two indices becomes a choice between two comparisons."""
    choice = next((each for each in e.postorder(a, b) if isinstance(each, e.Select)), None)
    if choice is None:
        return f"{part(a)} {_RELATIONS[op]} {part(b)}"
    cases = []
    for test, value in (
        (choice.condition, choice.then),
        (builder.negate(choice.condition), choice.otherwise),
    ):
        decide = folder(rebuild, results={choice: value})
        cases.append(builder.all_of([test, e.Compare(op, decide(a), decide(b))]))
    return part(builder.any_of(cases))


def is_affine(value: Expr) -> bool:
    """Whether isl can represent this index or condition exactly."""
    condition = relation("eq", value, 0) if value.dtype == INDEX else value
    return row_of(condition) is not None or text_of(condition) is not None


def relation(op: str, a: index.Index, b: index.Index) -> e.Compare:
    """A comparison that is not simplified: isl does not know the bounds that variables carry."""
    return e.Compare(op, index.lift(a), index.lift(b))


def within(value: Expr, start: index.Index, stop: index.Index) -> list[e.Compare]:
    return [relation("ge", value, start), relation("lt", value, stop)]


def row_of(condition: Expr) -> Row | None:
    """A comparison of sums of variables, as a row of a constraint matrix."""
    rows = current().rows
    if condition not in rows:
        rows[condition] = _linear(condition)
    return rows[condition]


def _linear(condition: Expr) -> Row | None:
    if not isinstance(condition, e.Compare) or condition.op == "ne" or condition.a.dtype != INDEX:
        return None
    sign = -1 if condition.op in ("lt", "le") else 1
    factors: dict[str, int] = {}
    constant = -int(condition.op in ("lt", "gt"))
    for side, scale in ((condition.a, sign), (condition.b, -sign)):
        for atoms, factor in index.terms(side).items():
            if not atoms:
                constant += scale * factor
            elif len(atoms) == 1 and isinstance(atoms[0], Var):
                name = name_of(atoms[0])
                factors[name] = factors.get(name, 0) + scale * factor
            else:
                return None
    return Row(factors, constant, condition.op == "eq")
