"""Widens reads that leave small holes in what they demand.

A five-point stencil leaves out the corners, so a chain of them demands an octagon. A read under
`i != j` leaves out a diagonal, and one under `j % 4 != 1` a lane in four. Vectors need whole rows,
and for them such holes cost far less to compute than to leave out.
"""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import index
from tedsl.ir.builder import conjuncts
from tedsl.ir.expr import Binary, Checked, Compare, Expr, External, IfThenElse, Read, Var, postorder
from tedsl.schedule.analysis.accesses import Access, Guard
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.affine import is_affine, is_size, within
from tedsl.schedule.sets.boxes import Range
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import StageState, State
from tedsl.support.limits import STENCIL_REACH

# A size at which what is demanded has the shape that matters.
_LONG = 1 << 12


def wants_boxes(producer: StageState) -> bool:
    return any(mark.kind == "vectorized" for mark in producer.marks.values())


def leads_to_boxes(state: State, key: Operation) -> bool:
    """Whether a stage wants boxes, or is inlined and passes its demand on to one that does."""
    seen, pending = {key}, [key]
    while pending and not wants_boxes(stage := state[pending[-1]]):
        pending.pop()
        fresh = {each.op for each in stage.op.input_tensors if stage.inlined} - seen
        seen |= fresh
        pending += fresh
    return bool(pending)


def boxed(accesses: Iterable[Access]) -> list[Access]:
    """Reads that cover these, with one in place of each group that differs by small constants."""
    groups: dict[tuple[object, ...], list[Access]] = {}
    for each in map(_without_holes, accesses):
        varying = (index.from_terms({**index.terms(at), (): 0}) for at in each.read.indices)
        groups.setdefault((each.read.tensor, each.guard, *varying), []).append(each)
    return [each for group in groups.values() for each in _box(group) or group]


def _without_holes(access: Access) -> Access:
    tests = [each for condition in access.guard.conditions for each in conjuncts(condition)]
    if not any(map(makes_holes, tests)):
        return access
    kept = tuple(each for each in tests if not makes_holes(each))
    return Access(access.read, Guard(kept, exact=False))


def makes_holes(test: Expr) -> bool:
    if not isinstance(test, Compare) or is_size(test):
        return False
    moduli = (x.b for x in postorder(test) if isinstance(x, Binary) and x.op == "floormod")
    return test.op == "ne" or any(index.interval(each)[1] <= STENCIL_REACH for each in moduli)


def _box(group: list[Access]) -> list[Access]:
    first, guard = group[0].read, group[0].guard
    if len(group) < 2 or not all(map(is_affine, first.indices)):
        return []
    offsets = ([index.terms(at).get((), 0) for at in each.read.indices] for each in group)
    sides = list(zip(*offsets, strict=True))
    spreads = [max(each) - min(each) for each in sides]
    if sum(map(bool, spreads)) < 2 or max(spreads) > STENCIL_REACH:
        return []
    indices, conditions = [], list(guard.conditions)
    for position, side in zip(first.indices, sides, strict=True):
        offset = Var("offset")
        indices.append(index.add(position, offset, -side[0]))
        conditions += within(offset, min(side), max(side) + 1)
    return [Access(Read(first.tensor, tuple(indices)), Guard(tuple(conditions), guard.exact))]


def is_slanted(points: Set, axes: Collection[Expr] | None = None) -> bool:
    """Whether a side of the set ties two axes together, as a triangle's does."""
    names = enumerate(poly.parameters(points))
    own = [at for at, x in names if not is_size(x) and (axes is None or x in axes)]
    if len(own) < 2 or poly.existentials(points):
        return False
    sides = (side for piece in points.get_basic_sets() for side in piece.get_constraints())
    return any(sum(each.involves_dims(poly.PARAM, at, 1) for at in own) > 1 for each in sides)


def squared(state: State, stage: StageState, points: Set) -> Set:
    """The box around a demand, for a vectorised stage, if that has only ragged ends or is slanted.

    A sum, or a map that ends one, keeps a slanted cut.
    """
    op, axes = stage.op, {each.index for each in stage.op.axis}
    if not wants_boxes(stage) or stage.rolling or stage.home or op.carry:
        return points
    if poly.existentials(points):
        with sessions.optional():
            box = _box_around(points.remove_divs(), op)
            # A dilated window leaves holes only in an input that is shorter than its dilation.
            sizes = filter(is_size, poly.parameters(points))
            usual = poly.where(affine.relation("ge", each, _LONG) for each in sizes) & box
            usual = box if usual.is_empty() else usual
            if any(_interior(usual, each.index).is_subset(points) for each in op.axis):
                return box
        return points
    sources = (state.stages.get(each.op) for each in op.input_tensors)
    is_cheap = not (op.reduce_axis or any(x and x.op.reduce_axis for x in sources))
    return _box_around(points, op) if is_cheap and is_slanted(points, axes) else points


def _box_around(points: Set, op: Operation) -> Set:
    sides = (
        poly.hull(poly.eliminate(points, [y.index for y in op.axis if y is not x]).coalesce())
        for x in op.axis
    )
    return functools.reduce(operator.and_, sides, poly.where()).coalesce()


def _interior(box: Set, axis: Var) -> Set:
    """The box without its ends along one axis, unless that would leave nothing."""
    inner = box & poly.shifted(box, axis, 1) & poly.shifted(box, axis, -1)
    return box if inner.is_empty() else inner


def with_every_formula(stage: StageState, points: Set, ranges: Sequence[Range]) -> Set:
    """The demand for all of each unrolled axis that only chooses among formulas of the same reads.

    A tile at an edge then needs no version of its own. `ranges` is the box that the loops cover.
    """
    op = stage.op
    is_own = not (stage.rolling or stage.sharing or stage.home)
    if not isinstance(op, ComputeOp) or op.reduction or op.carry or not is_own:
        return points
    pairs = zip(op.axis, ranges, strict=True)
    whole = [x for x, side in pairs if stage.kind(x) == "unrolled" and side.extent is x.extent]
    nodes = postorder(*op.body) if whole else ()
    fallible = (x for x in nodes if isinstance(x, Read | IfThenElse | Checked | External))
    used = {x for each in fallible for x in each.free}
    for axis in (x for x in whole if x.index not in used and not x.extent.free):
        points = poly.eliminate(points, [axis.index]) & poly.where(within(axis.index, 0, axis.stop))
    return points
