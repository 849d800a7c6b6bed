"""The one place where expressions become isl sets, and isl's answers become expressions.

Every set is a set of parameter values. A parameter is a variable, or an expression of sizes that
is not affine, such as `n*m`. isl sees only serial numbers, never a user's name.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import islpy as isl

from tedsl.errors import LimitError
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import folder, rebuild
from tedsl.support.limits import (
    ISL_ALTERNATIVES,
    ISL_NESTED_DIVISIONS,
    ISL_OPERATIONS,
    ISL_OPTIONAL_OPERATIONS,
    ISL_PIECES,
    ISL_TEXT,
)

Set = isl.Set
Key = TypeVar("Key", bound=Hashable)
PARAM, DIMENSION = isl.dim_type.param, isl.dim_type.set
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=", "ne": "!="}


class _Row(NamedTuple):
    """The parameters times their factors, plus the constant, is zero or is at least zero."""

    factors: dict[str, int]
    constant: int
    is_equality: bool


@dataclass
class _Session:
    """An isl context, which one thread may use, and the meaning of its parameters."""

    context: isl.Context
    parameters: dict[str, Expr] = field(default_factory=dict)
    texts: dict[Expr, tuple[str, frozenset[str]] | None] = field(default_factory=dict)
    rows: dict[Expr, _Row | None] = field(default_factory=dict)
    sets: dict[Hashable, Set] = field(default_factory=dict)
    trees: dict[str, isl.AstNode] = field(default_factory=dict)


_SESSION: ContextVar[_Session] = ContextVar("isl")
# islpy never frees a context that has been used, so each thread keeps one for all its sessions.
_THREAD = threading.local()


@contextmanager
def session() -> Iterator[None]:
    """Sets may be made and used only inside this."""
    if not hasattr(_THREAD, "context"):
        _THREAD.context = isl.Context()
    context = _THREAD.context
    context.reset_operations()
    context.set_on_error(isl.on_error.CONTINUE)
    context.set_max_operations(ISL_OPERATIONS)
    context.set_ast_build_scale_strides(0)
    token = _SESSION.set(_Session(context))
    try:
        yield
    finally:
        _SESSION.reset(token)


@contextmanager
def budget(subject: str) -> Iterator[None]:
    """Allows isl a fresh number of operations for the work on one subject."""
    context().reset_operations()
    try:
        yield
    except (isl.Error, TypeError) as error:
        # When isl runs out while it prints, islpy gives None for the text and raises nothing.
        if isinstance(error, TypeError) and not _is_exhausted():
            raise
        raise LimitError(
            f"the index arithmetic of {subject} is too intricate for isl to analyse",
            "use fewer nested divisions, fuses and splits, or compute its producers at the root",
        ) from error
    finally:
        context().reset_operations()


@contextmanager
def optional() -> Iterator[None]:
    """For work that only saves time or memory. If isl soon finds no answer, the block is left."""
    before = context().get_max_operations()
    context().set_max_operations(ISL_OPTIONAL_OPERATIONS)
    try:
        with suppress(LimitError), budget("an optional step"):
            yield
    finally:
        context().set_max_operations(before)


def _is_exhausted() -> bool:
    try:
        isl.Val.zero(context())
    except isl.Error:
        return True
    return False


def context() -> isl.Context:
    return _SESSION.get().context


def known_trees() -> dict[str, isl.AstNode]:
    """The loops that isl has written in this session, by the text of what it was asked for."""
    return _SESSION.get().trees


def name_of(parameter: Expr) -> str:
    name = f"p{parameter.serial}"
    _SESSION.get().parameters[name] = parameter
    return name


def parameter_named(name: str) -> Expr:
    return _SESSION.get().parameters[name]


def is_size(value: Expr) -> bool:
    """Whether a value is the same throughout a call."""
    return not value.reads_memory and all(variable.is_parameter for variable in value.free)


def _text(node: Expr) -> tuple[str, frozenset[str]] | None:
    """isl's syntax for an index or a condition and the parameters in it, if it is affine."""
    texts = _SESSION.get().texts
    if node not in texts:
        used: set[str] = set()

        def part(operand: Expr) -> str:
            found = _text(operand)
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
    return _row(condition) is not None or _text(condition) is not None


def relation(op: str, a: index.Index, b: index.Index) -> e.Compare:
    """A comparison that is not simplified: isl does not know the bounds that variables carry."""
    return e.Compare(op, index.lift(a), index.lift(b))


def within(value: Expr, start: index.Index, stop: index.Index) -> list[e.Compare]:
    return [relation("ge", value, start), relation("lt", value, stop)]


def where(conditions: Iterable[Expr] = ()) -> Set:
    """The set on which all the conditions hold. They must be affine."""
    return remembered(tuple(conditions), _where)


def remembered(key: Key, make: Callable[[Key], Set]) -> Set:
    """`make(key)`, which is made once in a session."""
    sets = _SESSION.get().sets
    if (found := sets.get(key)) is None:
        found = sets[key] = make(key)
    return found


def _where(conditions: Sequence[Expr]) -> Set:
    rows, texts = [], []
    used: set[str] = set()
    for condition in conditions:
        if (row := _row(condition)) is not None:
            rows.append(row)
            used.update(row.factors)
        else:
            found = _text(condition)
            assert found is not None, f"{condition} is not affine"
            texts.append(f"({found[0]})")
            used |= found[1]
    ordered = sorted(used, key=lambda name: int(name[1:]))
    for name in ordered:
        if is_size(size := parameter_named(name)) and (least := index.interval(size)[0]) >= 0:
            rows.append(_Row({name: 1}, -int(least), False))
    result = _from_matrix(rows, ordered)
    if texts:
        text = f"[{', '.join(ordered)}] -> {{ : {' and '.join(texts)} }}"
        result &= Set.read_from_str(context(), text)
    return result


def _row(condition: Expr) -> _Row | None:
    """A comparison of sums of variables, as a row of a constraint matrix."""
    rows = _SESSION.get().rows
    if condition not in rows:
        rows[condition] = _linear(condition)
    return rows[condition]


def _linear(condition: Expr) -> _Row | None:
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
    return _Row(factors, constant, condition.op == "eq")


def _from_matrix(rows: Sequence[_Row], names: Sequence[str]) -> Set:
    """isl reads PolyLib's matrix format ten times as fast as its own syntax."""
    lines = [f"{len(rows)} {len(names) + 2} 0 0 0 {len(names)}"]
    for factors, constant, is_equality in rows:
        numbers = (int(not is_equality), *(factors.get(name, 0) for name in names), constant)
        lines.append(" ".join(map(str, numbers)))
    result = isl.BasicSet.read_from_str(context(), "\n".join([*lines, ""]))
    for position, name in enumerate(names):
        result = result.set_dim_name(PARAM, position, name)
    return Set.from_basic_set(result).params()


def union(sets: Sequence[Set]) -> Set:
    """Merges in pairs, so that thousands of adjacent pieces never stand side by side."""
    if len(sets) == 1:
        return sets[0].coalesce()
    return (union(sets[: len(sets) // 2]) | union(sets[len(sets) // 2 :])).coalesce()


def sizes_of(points: Set) -> Set:
    """All that is known of the sizes that a set mentions: that they are not negative."""
    return where(relation("eq", each, each) for each in parameters(points) if is_size(each))


def parameters(points: Set) -> list[Expr]:
    names = (points.get_dim_name(PARAM, each) for each in range(points.dim(PARAM)))
    return [parameter_named(str(name)) for name in names]


def mentioned(points: Set) -> list[Expr]:
    """The parameters that the set's constraints involve."""
    return parameters(points.drop_unused_params())


def eliminate(points: Set, variables: Iterable[Expr]) -> Set:
    """The values of the other parameters for which some value of these is in the set."""
    for variable in variables:
        position = points.find_dim_by_name(PARAM, name_of(variable))
        if position >= 0:
            points = points.project_out(PARAM, position, 1)
    return points


def keep(points: Set, variables: Collection[Expr]) -> Set:
    """Eliminates all but the sizes and these variables."""
    kept = set(variables)
    return eliminate(
        points, [each for each in parameters(points) if not (each in kept or is_size(each))]
    )


def image(points: Set, variables: Sequence[Var], values: Sequence[Expr]) -> Set:
    """Adds fresh variables that equal the values. One whose value is not affine is left free."""
    pairs = zip(variables, values, strict=True)
    return points & where(relation("eq", name, value) for name, value in pairs if is_affine(value))


def pull_back(points: Set, variables: Sequence[Var], values: Sequence[Expr]) -> Set:
    """The set with each variable replaced by an affine value."""
    return eliminate(image(points, variables, values), variables)


def existentials(points: Set) -> int:
    return max((piece.dim(isl.dim_type.div) for piece in points.get_basic_sets()), default=0)


def hull(points: Set) -> Set:
    """A superset that is one convex piece."""
    if points.n_basic_set() <= 1:
        return points
    return Set.from_basic_set(points.remove_unknown_divs().simple_hull())


def tractable(points: Set, pieces: int = ISL_PIECES) -> Set:
    """The set, or its hull if it has more pieces than this, or several and also divisions."""
    count = points.n_basic_set()
    if count > pieces or (count > 1 and existentials(points)):
        return hull(points.remove_divs())
    return points


def along(points: Set, variables: Sequence[Expr]) -> Set:
    """The same points with these variables as isl's set dimensions, and the rest as parameters."""
    result = Set.from_params(points)
    for count, variable in enumerate(variables):
        position = result.find_dim_by_name(PARAM, name_of(variable))
        if position < 0:
            result = result.add_dims(DIMENSION, 1)
        else:
            result = result.move_dims(DIMENSION, count, PARAM, position, 1)
    return result


def extremes(points: Set, value: Expr) -> tuple[float, float]:
    """The least and greatest that an affine index is on a set that is not empty."""
    if not isinstance(value, Var):
        probe = Var("probe")
        points, value = image(points, [probe], [value]), probe
    return dimension_extremes(along(points, [value]), 0)


def dimension_extremes(spread: Set, position: int) -> tuple[float, float]:
    """The same for one dimension of what `along` returns."""
    ends = spread.dim_min_val(position), spread.dim_max_val(position)
    low, high = (end.to_python() if end.is_int() else None for end in ends)
    return -math.inf if low is None else low, math.inf if high is None else high


def witness(points: Set) -> dict[Var, Expr]:
    """Values for the variables at one of the first points of a set that is not empty."""
    names = sorted(mentioned(points), key=lambda each: (not is_size(each), each.serial))
    spread = along(points.drop_unused_params(), names)
    positive = spread & Set.nat_universe(spread.get_space())
    point = (spread if positive.is_empty() else positive.lexmin()).sample_point()
    values = (point.get_coordinate_val(DIMENSION, each).to_python() for each in range(len(names)))
    pairs = zip(names, values, strict=True)
    return {name: index.lift(value) for name, value in pairs if isinstance(name, Var)}


def labelled(points: Set, name: str, variables: Sequence[Var]) -> Set:
    """A copy in isl's default context, under the users' names, for them to inspect."""
    spread = along(points.drop_unused_params(), variables)
    labels = {
        PARAM: [str(each) for each in parameters(spread)],
        DIMENSION: [each.name for each in variables],
    }
    result = Set(str(spread))
    for kind, words in labels.items():
        for position, word in enumerate(words):
            unique = word + "'" * words[:position].count(word)
            result = result.set_dim_name(kind, position, unique.replace("\0", ""))
    return result.set_tuple_name(name.replace("\0", ""))


def written_out(points: Set) -> tuple[str, list[Expr]]:
    """A set as text that means the same in any session, and its parameters in order."""
    names = parameters(points)
    for position in range(len(names)):
        points = points.set_dim_name(PARAM, position, f"q{position}")
    return str(points), names


def read_back(text: str, names: Sequence[Expr]) -> Set:
    points = Set.read_from_str(context(), text)
    for position, each in enumerate(names):
        points = points.set_dim_name(PARAM, position, name_of(each))
    return points


def shifted(points: Set, variable: Var, distance: int) -> Set:
    """The points at which the set holds `distance` iterations of a loop later."""
    later = Var("later")
    moved = pull_back(points, [variable], [index.add(later, distance)])
    return pull_back(moved, [later], [variable])
