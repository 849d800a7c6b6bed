"""The smallest box around a set: it sizes storage, and a stage's splits count from its corner."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from tedsl.ir import index
from tedsl.ir.expr import Expr, Var
from tedsl.ir.intervals import Ends, ends_of
from tedsl.schedule.sets import affine, ast_build, polyhedra
from tedsl.schedule.sets.polyhedra import Set

_RISING: Mapping[str, Callable[[Expr, Expr], Expr]] = {
    "add": index.add, "mul": index.mul, "floordiv": index.floordiv,
    "min": index.minimum, "max": index.maximum,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Range:
    """One side of a box. The origin may move with enclosing loops; the extent does not."""

    origin: Expr
    extent: Expr

    @property
    def last(self) -> Expr:
        return index.add(self.origin, self.extent, -1)


def box(points: Set, variables: Sequence[Var], wholes: Sequence[Range]) -> list[Range]:
    """A range for each variable, as a function of the other parameters.

    Where no range of constant extent holds the set, that dimension takes its entry in `wholes`.
    """
    if points.is_empty():
        return [Range(index.ZERO, index.ZERO) for _ in variables]
    if {*polyhedra.parameters(points)} <= {*variables} and polyhedra.existentials(points) <= 2:
        # It neither moves nor depends on a size.
        spread = polyhedra.along(points, variables)
        ends = [polyhedra.dimension_extremes(spread, at) for at in range(len(variables))]
        if all(high - low < math.inf for low, high in ends):
            return [
                Range(index.lift(int(low)), index.lift(int(high - low) + 1)) for low, high in ends
            ]
    ranges = []
    for variable, whole in zip(variables, wholes, strict=True):
        line = polyhedra.eliminate(points, [each for each in variables if each is not variable])
        if polyhedra.existentials(line) > 2:
            # Its exact minimum would be many pieces, which every index in the stage would repeat.
            line = polyhedra.hull(line.remove_divs())
        ranges.append(_range(line.drop_unused_params(), variable) or whole)
    return ranges


def _range(line: Set, variable: Var) -> Range | None:
    best: Range | None = None
    shortest = math.inf
    for origin in _origins(line, variable):
        if not affine.is_affine(origin):
            continue
        low, high = polyhedra.extremes(line, index.sub(variable, origin))
        if high - low < shortest:
            shortest = high - low
            best = Range(index.add(origin, int(low)), index.lift(int(shortest) + 1))
        if shortest == 0:
            break
    return best


def _origins(line: Set, variable: Var) -> Iterator[Expr]:
    """Candidates, simplest first: zero, each affine piece of the minimum, then the minimum."""
    yield index.ZERO
    is_still = all(x is variable or affine.is_size(x) for x in polyhedra.parameters(line))
    if is_still and (polyhedra.extremes(line, variable)[1] < math.inf or line.n_basic_set() > 1):
        return
    spread = polyhedra.along(line, [variable])
    if not spread.dim_has_any_lower_bound(polyhedra.DIMENSION, 0):
        return
    least = spread.dim_min(0).coalesce()
    pieces = least.get_pieces()
    for _, piece in pieces[:4]:
        if piece.get_denominator_val().is_one():
            yield ast_build.function(isl.PwAff.from_aff(piece))
    if len(pieces) <= 4 and (len(pieces) > 1 or not pieces[0][1].get_denominator_val().is_one()):
        yield ast_build.function(least)


def range_of(value: Expr, limits: Mapping[Var, Range]) -> Range:
    """A range that holds an affine index for all symbolic sizes, given its variables' ranges."""
    low, high = ends_over(value, limits)
    return Range(low, index.maximum(index.add(index.sub(high, low), 1), 0))


def ends_over(value: Expr, limits: Mapping[Var, Range]) -> Ends[Expr]:
    """Bounds on an affine index, given its variables' ranges."""
    if value.free.isdisjoint(limits):
        return value, value
    if isinstance(value, Var):
        return limits[value].origin, limits[value].last
    exactly = lambda number: (index.lift(number), index.lift(number))
    ends = ends_of(value, lambda part: ends_over(part, limits), exactly, _combined)
    assert ends is not None
    return ends


def _combined(op: str, a: Ends[Expr], b: Ends[Expr]) -> Ends[Expr]:
    """In an affine index, every operator but these two rises with its operands."""
    if op == "floormod":
        return index.ZERO, index.sub(b[1], 1)
    if op == "mul" and (index.constant(b[0]) or 0) < 0:
        a = a[1], a[0]
    return _RISING[op](a[0], b[0]), _RISING[op](a[1], b[1])
