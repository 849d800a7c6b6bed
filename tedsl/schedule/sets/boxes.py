"""The smallest box around a set: it sizes storage, and a stage's splits count from its corner."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from tedsl.ir import index
from tedsl.ir.expr import Binary, Expr, Poly, Var
from tedsl.schedule.sets import ast_build, polyhedra
from tedsl.schedule.sets.polyhedra import Set


@dataclass(frozen=True, eq=False)
class Span:
    """One side of a box. The origin may move with enclosing loops; the extent does not."""

    origin: Expr
    extent: Expr

    @property
    def last(self) -> Expr:
        return index.add(self.origin, self.extent, -1)


def box(points: Set, variables: Sequence[Var], wholes: Sequence[Span]) -> list[Span]:
    """A span for each variable, as a function of the other parameters.

    Where no span of constant extent holds the set, that dimension takes its entry in `wholes`.
    """
    if points.is_empty():
        return [Span(index.ZERO, index.ZERO) for _ in variables]
    if {*polyhedra.parameters(points)} <= {*variables} and polyhedra.existentials(points) <= 2:
        # It neither moves nor depends on a size.
        spread = polyhedra.along(points, variables)
        ends = [polyhedra.dimension_extremes(spread, at) for at in range(len(variables))]
        if all(high - low < math.inf for low, high in ends):
            return [
                Span(index.lift(int(low)), index.lift(int(high - low) + 1)) for low, high in ends
            ]
    spans = []
    for variable, whole in zip(variables, wholes, strict=True):
        line = polyhedra.eliminate(points, [each for each in variables if each is not variable])
        if polyhedra.existentials(line) > 2:
            # Its exact minimum would be many pieces, which every index in the stage would repeat.
            line = polyhedra.hull(line.remove_divs())
        spans.append(_span(line.drop_unused_params(), variable) or whole)
    return spans


def _span(line: Set, variable: Var) -> Span | None:
    best: Span | None = None
    shortest = math.inf
    for origin in _origins(line, variable):
        if not polyhedra.is_affine(origin):
            continue
        low, high = polyhedra.extremes(line, index.sub(variable, origin))
        if high - low < shortest:
            shortest = high - low
            best = Span(index.add(origin, int(low)), index.lift(int(shortest) + 1))
        if shortest == 0:
            break
    return best


def _origins(line: Set, variable: Var) -> Iterator[Expr]:
    """Candidates, simplest first: zero, each affine piece of the minimum, then the minimum."""
    yield index.ZERO
    is_still = all(x is variable or polyhedra.is_size(x) for x in polyhedra.parameters(line))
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


def span_of(value: Expr, limits: Mapping[Var, Span]) -> Span:
    """A span that holds an affine index whatever the symbolic sizes, given its variables' spans."""
    low, high = _ends(value, limits)
    return Span(low, index.maximum(index.add(index.sub(high, low), 1), 0))


def _ends(value: Expr, limits: Mapping[Var, Span]) -> tuple[Expr, Expr]:
    if value.free.isdisjoint(limits):
        return value, value
    match value:
        case Var():
            return limits[value].origin, limits[value].last
        case Poly(terms, constant):
            low, high = index.lift(constant), index.lift(constant)
            for atoms, factor in terms:
                ends = [_ends(atom, limits) for atom in atoms]
                least, most = (index.mul(factor, *side) for side in zip(*ends, strict=True))
                least, most = (least, most) if factor > 0 else (most, least)
                low, high = index.add(low, least), index.add(high, most)
            return low, high
        case Binary("floormod", _, divisor):
            return index.ZERO, index.sub(divisor, 1)
        case Binary(op, a, b):
            apply = {"floordiv": index.floordiv, "min": index.minimum, "max": index.maximum}[op]
            (a_low, a_high), (b_low, b_high) = _ends(a, limits), _ends(b, limits)
            return apply(a_low, b_low), apply(a_high, b_high)
    (a_low, a_high), (b_low, b_high) = (_ends(each, limits) for each in value.operands[-2:])
    return index.minimum(a_low, b_low), index.maximum(a_high, b_high)
