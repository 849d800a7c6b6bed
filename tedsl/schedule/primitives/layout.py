"""transform_layout and storage_align: how a stage's buffer is arranged."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import islpy as isl

from tedsl.compute.axis import IterVar
from tedsl.compute.declare import axis_names
from tedsl.compute.shapes import as_bound
from tedsl.errors import DeclarationError
from tedsl.ir import index
from tedsl.ir.expr import Binary, Const, Expr, Var, in_order
from tedsl.ir.rewrite import substitute, substituter
from tedsl.schedule.analysis.accesses import declared_set
from tedsl.schedule.sets import affine, ast_build, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.boxes import Range, range_of
from tedsl.schedule.state import IndexMap, Layout, StageState, State


def transform_layout(
    state: State, stage: StageState, mapping: Callable[..., Any]
) -> tuple[State, list[IterVar]]:
    """Returns the spatial loops. If they were still the declared axes, they follow the layout."""
    op, previous = stage.definition, stage.layout
    variables = tuple(axis.index for axis in op.axis)
    wholes = {axis.index: Range(index.ZERO, axis.extent) for axis in op.axis}
    current = list(previous.indices if previous else variables)
    with sessions.session(), sessions.budget(f"the layout of `{stage.name}`"):
        written, labels = _applied(
            stage, mapping, current, [range_of(each, wholes) for each in current]
        )
        compose = substituter(dict(zip(written.variables, current, strict=True)))
        indices = [compose(position) for position in written.indices]
        scales = _digits(op.axis, indices)
        if scales is None:
            _check_injective(stage, variables, indices)
        roots = stage.spatial_roots
        # An axis that runs downward keeps that direction.
        is_fixed = op.carry is not None and op.carry.downward
        if not set(roots) <= set(stage.leaves) or not roots or not indices or is_fixed:
            if previous is not None and previous.axes:
                raise stage.refusal(
                    "lay out",
                    "its loops follow an earlier layout, and have since changed",
                    "compose the two functions in one call",
                )
            layout = Layout(variables, tuple(indices), (), (), written)
            return state.changed(stage, layout=layout), [
                leaf for leaf in stage.leaves if not leaf.is_reduce
            ]
        ranges = [range_of(each, wholes) for each in indices]
        axes = [
            IterVar(label, covered.origin, index.add(covered.last, 1))
            for label, covered in zip(labels, ranges, strict=True)
        ]
        inverse = _inverse(stage, indices, axes) if scales is None else _rejoined(scales, axes)
        layout = Layout(variables, tuple(indices), tuple(axes), inverse, written)
    first = min(stage.position(axis, "lay out") for axis in roots)
    others = [leaf for leaf in stage.leaves if leaf not in set(roots)]
    leaves = (*others[:first], *axes, *others[first:])
    return state.changed(stage.with_leaves(leaves), layout=layout), axes


def _applied(
    stage: StageState, mapping: Callable[..., Any], current: Sequence[Expr], ranges: Sequence[Range]
) -> tuple[IndexMap, list[str]]:
    """The user's function as expressions, and a name for each of its results."""
    try:
        names, passed = axis_names(mapping, len(current), stage.name)
        given = [
            IterVar(name, covered.origin, index.add(covered.last, 1))
            for name, covered in zip(names, ranges, strict=True)
        ]
        returned = mapping(*(axis.var for axis in given[:passed]))
        results = returned if isinstance(returned, tuple | list) else [returned]
        indices = [as_bound(each, "an index of the layout") for each in results]
    except DeclarationError as error:
        raise stage.refusal("lay out", str(error)) from None
    own = {axis.index for axis in given}
    labels = []
    for position in indices:
        if not affine.is_affine(position) or not all(
            v in own or v.is_parameter for v in position.free
        ):
            raise stage.refusal(
                "lay out",
                f"`{position}` is not an affine function of its indices",
                "use sums, and `*`, `//` and `%` by constants",
            )
        part = {"floordiv": ".outer", "floormod": ".inner"}.get(getattr(position, "op", ""), "")
        labels.append(
            (".".join(each.name for each in in_order(position.free & own)) or "unit") + part
        )
    return IndexMap(tuple(axis.index for axis in given), tuple(indices)), labels


def _digits(axes: Sequence[IterVar], indices: Sequence[Expr]) -> list[dict[int, int]] | None:
    """If the indices only cut each axis into blocks: for each axis, the weight of each index.

    `c // 8` and `c % 8` are digits of `c`, with the weights 8 and 1. Such a layout is one to one,
    and its inverse is the weighted sum, so isl is not needed.
    """
    digits: dict[Expr, list[tuple[int, float, int]]] = {axis.index: [] for axis in axes}
    for at, position in enumerate(indices):
        if position is not index.ZERO:
            if (found := _digit(position)) is None or found[0] not in digits:
                return None
            digits[found[0]].append((found[1], found[2], at))
    for axis in axes:
        covered: float = 1
        for weight, base, _ in sorted(digits[axis.index]):
            if weight != covered:
                return None
            covered *= base
        if covered <= axis.index.bounds[1] and covered != math.inf:
            return None
    return [{at: weight for weight, _, at in digits[axis.index]} for axis in axes]


def _digit(position: Expr) -> tuple[Expr, int, float] | None:
    """`(x, weight, base)` if an index is `x // weight % base`. The base may be infinite."""
    match position:
        case Var():
            return position, 1, math.inf
        case Binary("floordiv" | "floormod" as op, inner, Const(divisor)):
            if (found := _digit(inner)) is not None:
                whole, weight, base = found
                if base == math.inf or base % divisor == 0:
                    is_quotient = op == "floordiv"
                    return (
                        (whole, weight * divisor, base / divisor)
                        if is_quotient
                        else (whole, weight, divisor)
                    )
    return None


def _rejoined(scales: Sequence[Mapping[int, int]], axes: Sequence[IterVar]) -> tuple[Expr, ...]:
    values = [index.ZERO if axis.extent is index.ONE else axis.index for axis in axes]
    return tuple(index.dot([values[at] for at in each], each.values()) for each in scales)


def _check_injective(stage: StageState, variables: Sequence[Var], indices: Sequence[Expr]) -> None:
    twins = {each: Var(each.name) for each in variables}
    declared = declared_set(stage.op)
    both = declared & poly.pull_back(declared, variables, list(twins.values()))
    same_place = poly.where(
        affine.relation("eq", each, substitute(each, twins)) for each in indices
    )
    clashes = (both & same_place) - poly.where(
        affine.relation("eq", a, b) for a, b in twins.items()
    )
    if not clashes.is_empty():
        point = poly.witness(clashes)
        first, second = (
            ", ".join(str(point.get(each, 0)) for each in side) for side in (twins, twins.values())
        )
        raise stage.refusal(
            "lay out",
            f"{stage.name}[{first}] and {stage.name}[{second}] would be stored in the same place",
            "keep every part of each index: `c // 8` needs `c % 8` beside it",
        )


def _inverse(
    stage: StageState, indices: Sequence[Expr], axes: Sequence[IterVar]
) -> tuple[Expr, ...]:
    graph = poly.image(declared_set(stage.op), [axis.index for axis in axes], indices)
    solved = poly.along(graph, [axis.index for axis in stage.op.axis]).lexmin_pw_multi_aff()
    pieces: list[isl.PwAff] = [solved.get_pw_aff(at).coalesce() for at in range(len(stage.op.axis))]
    return tuple(ast_build.function(each) for each in pieces)


def storage_align(
    state: State, stage: StageState, axis: Any, factor: Any, offset: Any
) -> tuple[State, None]:
    stored = stage.layout.axes if stage.layout is not None else stage.definition.axis
    dimension = next((at for at, each in enumerate(stored) if each is axis), None)
    if dimension is None:
        raise stage.refusal(
            f"align `{getattr(axis, 'name', axis)}` of",
            "it is not a dimension of the stage's buffer",
            "give one of op.axis, or of the axes that transform_layout returned",
        )
    if not (isinstance(factor, int) and isinstance(offset, int) and 0 < factor <= 2**20):
        raise stage.refusal(
            "align",
            f"the factor is {factor!r} and the offset {offset!r}",
            "give a positive integer factor and an integer offset",
        )
    return state.changed(stage, alignments={**stage.alignments, dimension: (factor, offset)}), None
