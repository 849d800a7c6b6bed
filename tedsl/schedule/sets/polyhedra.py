"""Makes isl sets from conditions, and works on them.

Every set is a set of parameter values. A parameter is a variable, or an expression of sizes that
is not affine, such as `n*m`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

import islpy as isl

from tedsl.ir import index
from tedsl.ir.expr import Expr, Var
from tedsl.schedule.sets.affine import is_affine, is_size, relation, row_of, text_of
from tedsl.schedule.sets.sessions import Row, context, name_of, parameter_named, remembered
from tedsl.support.limits import (
    ISL_PIECES,
)

Set = isl.Set
PARAM, DIMENSION = isl.dim_type.param, isl.dim_type.set


def where(conditions: Iterable[Expr] = ()) -> Set:
    """The set on which all the conditions hold. They must be affine."""
    return remembered(tuple(conditions), _where)


def _where(conditions: Sequence[Expr]) -> Set:
    rows, texts = [], []
    used: set[str] = set()
    for condition in conditions:
        if (row := row_of(condition)) is not None:
            rows.append(row)
            used.update(row.factors)
        else:
            found = text_of(condition)
            assert found is not None, f"{condition} is not affine"
            texts.append(f"({found[0]})")
            used |= found[1]
    ordered = sorted(used, key=lambda name: int(name[1:]))
    for name in ordered:
        if is_size(size := parameter_named(name)) and (least := index.interval(size)[0]) >= 0:
            rows.append(Row({name: 1}, -int(least), False))
    result = _from_matrix(rows, ordered)
    if texts:
        text = f"[{', '.join(ordered)}] -> {{ : {' and '.join(texts)} }}"
        result &= Set.read_from_str(context(), text)
    return result


def _from_matrix(rows: Sequence[Row], names: Sequence[str]) -> Set:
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


def are_too_intricate(*sets: Set) -> bool:
    """Whether they have more divisions between them than isl is quick with.

    Each may have one more for each side of a free image, since strides and tiles divide those.
    """
    if (extra := sum(map(existentials, sets)) - 2) <= 0:
        return False
    sizes = {x for each in sets for x in parameters(each) if is_size(x)}
    return extra > len(sets) * min(len(sizes), 2)


def without_strides(points: Set) -> Set:
    """A superset whose only divisions are of sizes, such as the width of a pooled image."""
    if not existentials(points):
        return points
    points = points.remove_unknown_divs()
    for at, each in enumerate(parameters(points)):
        points = points if is_size(each) else points.remove_divs_involving_dims(PARAM, at, 1)
    return points if existentials(points) <= 2 else points.remove_divs()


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
