"""Matches the loops under a tensorized axis against an intrinsic, and binds its operands.

The expressions must have one structure, up to the order of commutative operands, and each access
must step through memory as the intrinsic's buffer says that it does.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tedsl.compute.axis import IterVar
from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.tensor import Operation
from tedsl.errors import IntrinsicError
from tedsl.ir import builder, index
from tedsl.ir.buffer import Buffer, compact
from tedsl.ir.expr import Expr, Read, Var
from tedsl.ir.rewrite import (
    free_buffers,
    map_expressions,
    map_statements,
    relocate,
    statements,
    substitute,
    substituter,
)
from tedsl.ir.stmt import Allocate, Stmt
from tedsl.ir.widen import Widener
from tedsl.schedule.analysis.loop_map import Loop
from tedsl.schedule.analysis.model import Site, StageModel, tile_axes
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.calls import blaming
from tedsl.schedule.matching.operands import MismatchError, bind_operands
from tedsl.schedule.matching.patterns import Matcher, Pairs
from tedsl.support.limits import MATCHED_LOOP_ORDERS, MATCHED_OPERAND_ORDERS, MATCHED_PAIRINGS


@dataclass(frozen=True)
class Match:
    """`moves` sends each of the intrinsic's buffers to a real one, at an offset."""

    intrinsic: Intrinsic
    loops: list[Loop]
    moves: dict[Buffer, tuple[Buffer, Expr]]
    values: dict[Var, Expr]
    # Whether the stage starts from the intrinsic's own initial value.
    same_init: bool

    def bound(self, statement: Stmt) -> Stmt:
        """One of the intrinsic's statements, on the real buffers and with locals of its own."""
        bind, moves = substituter(self.values), dict(self.moves)
        for each in statements(statement):
            if isinstance(each, Allocate):
                old = each.buffer
                moves[old] = compact(old.name, old.dtype, [*map(bind, old.shape)]), index.ZERO
        for stray in set(free_buffers(statement)) - moves.keys():
            raise self.intrinsic.refusal(
                f"uses `{stray.name}`, which stands for nothing in the loops that it replaces",
                "read an operand in the reduced expression, and not only in `init` or a range",
            )

        def renewed(each: Stmt) -> Stmt:
            return (
                Allocate(moves[each.buffer][0], each.body) if isinstance(each, Allocate) else each
            )

        return map_statements(relocate(map_expressions(statement, bind), moves), renewed)


def match_intrinsic(model: StageModel, storage: Mapping[Operation, Storage]) -> Match | None:
    """None if the stage is not tensorized, or is too small ever to hold a whole tile."""
    tile = tile_axes(model.stage)
    if not tile:
        return None
    mark = model.stage.marks[tile[0]]
    intrinsic = mark.intrinsic
    assert intrinsic is not None
    loops = [loop for loop in model.loops if loop.axis in set(tile)]
    first: MismatchError | None = None
    try:
        _check_nothing_inside(model, tile)
        if _never_full(model, loops, intrinsic):
            return None
        for pairing in itertools.islice(_pairings(loops, intrinsic), MATCHED_PAIRINGS):
            try:
                return _match(model, storage, intrinsic, loops, pairing)
            except MismatchError as mismatch:
                first = first or mismatch
    except MismatchError as mismatch:
        first = mismatch
    assert first is not None
    op = intrinsic.op
    error = IntrinsicError(
        f"cannot tensorize `{tile[0].name}` of stage `{model.stage.name}` with `{intrinsic.name}` "
        f"({mark.location})",
        "the loops:     " + _summary([(each.axis, each.extent) for each in loops], model.values),
        "the intrinsic: " + _summary([(a, a.extent) for a in (*op.axis, *op.reduce_axis)], op.body),
        *first.args,
    )
    raise blaming(error, mark.location)


def _summary(axes: Sequence[tuple[IterVar, Expr]], values: Sequence[Expr]) -> str:
    ranges = (f"{'reduce ' * axis.is_reduce}{axis.name} < {extent}" for axis, extent in axes)
    return f"{', '.join(map(str, values))} over {', '.join(ranges)}"


def _check_nothing_inside(model: StageModel, tile: Sequence[IterVar]) -> None:
    depth = model.depth_of(tile[0])
    for inner in model.attached:
        if inner.site is not None and inner.site.depth > depth:
            raise MismatchError(
                f"`{inner.stage.name}` is attached inside the loops that the intrinsic replaces",
                "attach it at an outer loop",
            )
    if not all(isinstance(step, Loop) for step in model.steps[depth:]):
        raise MismatchError("the extents of the loops vary at run time", "split by a constant")


def _never_full(model: StageModel, loops: Sequence[Loop], intrinsic: Intrinsic) -> bool:
    """An attached stage's loops stop at its own edge, if that comes before the tile's."""
    if model.domain.is_empty():
        return True
    spatial = [loop for loop in loops if not loop.is_reduce]
    axes = intrinsic.op.axis
    if model.site is None or not axes or len(spatial) < len(axes):
        return False
    return any(
        loop.axis in set(model.stage.spatial_roots)
        and loop.extent is loop.axis.extent
        and index.compare("lt", loop.extent, axis.extent) is index.TRUE
        for loop, axis in zip(spatial[-len(axes) :], axes, strict=True)
    )


def _pairings(loops: Sequence[Loop], intrinsic: Intrinsic) -> Iterator[list[tuple[Loop, IterVar]]]:
    """Each way to pair loops with axes of the same kind and extent. Loops of one trip are free."""
    choices = []
    for kind, axes in (("spatial", intrinsic.op.axis), ("reduce", intrinsic.op.reduce_axis)):
        own = [
            loop
            for loop in loops
            if loop.is_reduce == (kind == "reduce") and loop.extent is not index.ONE
        ]
        wanted = [axis for axis in axes if axis.extent is not index.ONE]
        fitting = [
            list(zip(order, wanted, strict=True))
            for order in itertools.islice(itertools.permutations(own), MATCHED_LOOP_ORDERS)
            if len(own) == len(wanted)
            and all(
                a.extent is b.extent or b.extent.free for a, b in zip(order, wanted, strict=True)
            )
        ]
        if not fitting:
            raise MismatchError(
                f"the {kind} extents differ: {[loop.extent for loop in own]} in the loops, "
                f"{[axis.extent for axis in wanted]} in the intrinsic",
                "split the loops by the intrinsic's extents, and move the inner parts innermost",
            )
        choices.append(fitting)
    return (spatial + reduce for spatial, reduce in itertools.product(*choices))


def _known_values(
    model: StageModel, intrinsic: Intrinsic, pairing: list[tuple[Loop, IterVar]]
) -> dict[Var, Expr]:
    """The intrinsic's symbolic extents under this pairing, and the scalars that it was given."""
    values: dict[Var, Expr] = {}
    for loop, axis in pairing:
        size = axis.extent
        if isinstance(size, Var) and size.is_parameter:
            size = values.setdefault(size, loop.extent)
        if size is not loop.extent:
            raise MismatchError(
                f"the intrinsic's `{axis.name}` cannot have the extent {loop.extent}",
                "give each of its axes a constant extent, or a te.var of its own",
            )
    outside = set(Site(model, len(model.steps)).variables) - {each.variable for each, _ in pairing}
    for parameter, value in zip(intrinsic.scalar_params, intrinsic.scalar_values, strict=False):
        given = substitute(Widener().value(value), model.axis_values)
        if not given.free <= outside | {each for each in given.free if each.is_parameter}:
            raise MismatchError(
                f"the scalar `{value}` has no one value in a tile",
                "make it of sizes and of this stage's axes outside the tile",
            )
        values[parameter.lowered] = builder.cast(parameter.lowered.dtype, given)
    return values


def _with_scalars(values: Mapping[Var, Expr], pairs: Pairs) -> dict[Var, Expr]:
    """Adds the values that a match gives to scalar parameters."""
    bound = dict(values)
    for actual, hole in pairs:
        if isinstance(hole, Var) and bound.setdefault(hole, actual) is not actual:
            raise MismatchError(f"`{hole.name}` would have two values", "use two")
    return bound


def _match(
    model: StageModel,
    storage: Mapping[Operation, Storage],
    intrinsic: Intrinsic,
    loops: list[Loop],
    pairing: list[tuple[Loop, IterVar]],
) -> Match:
    op, values = intrinsic.op, _known_values(model, intrinsic, pairing)
    positions = {axis.index: substitute(axis.start, values) for axis in (*op.axis, *op.reduce_axis)}
    for loop, axis in pairing:
        positions[axis.index] = index.add(positions[axis.index], loop.variable)
    theirs = substituter({**positions, **values})
    ours = substituter({loop.variable: index.ZERO for loop in loops if loop.extent is index.ONE})
    element = tuple(map(ours, model.element))
    its_element = tuple(positions[axis.index] for axis in op.axis)
    written = [
        (Read(mine, element), Read(its, its_element))
        for mine, its in zip(model.stage.key.outputs, op.outputs, strict=True)
    ]
    sides, tile = _compared(model, intrinsic), {loop.variable for loop in loops}
    matcher = Matcher(tile, {each.lowered for each in intrinsic.scalar_params})
    candidates = matcher.match_all([ours(a) for a, _ in sides], [theirs(b) for _, b in sides])

    def unlike(pairs: Pairs) -> int:
        """How many reads vary with other loops than their partners. The likeliest go first."""
        return sum(actual.free & tile != pattern.free & tile for actual, pattern in pairs)

    first = None
    for pairs in sorted(itertools.islice(candidates, MATCHED_OPERAND_ORDERS), key=unlike):
        reads = [(a, b) for a, b in pairs if isinstance(a, Read) and isinstance(b, Read)]
        try:
            known = _with_scalars(values, pairs)
            moves, bound = bind_operands(model, storage, intrinsic, loops, written + reads, known)
        except MismatchError as mismatch:
            first = first or mismatch
        else:
            init = op.reduction.init if op.reduction else ()
            starts = zip(model.init, init, strict=True)
            same_init = all(a is theirs(b) and not a.reads_memory for a, b in starts)
            return Match(intrinsic, loops, moves, bound, same_init)
    actual, pattern = matcher.difference or sides[0]
    raise first or MismatchError(
        f"first difference: `{actual}` ({actual.dtype}) against `{pattern}` ({pattern.dtype})",
        "make the declarations agree, casts included; an inlined stage counts as part of this one",
    )


def _compared(model: StageModel, intrinsic: Intrinsic) -> Pairs:
    """The expressions that must agree: values, and a reduction's condition and combination."""
    ours, theirs = model.op.reduction, intrinsic.op.reduction
    if len(model.values) != len(intrinsic.op.body) or (ours is None) != (theirs is None):
        raise MismatchError(
            "they differ in the number of results, or in whether they are reductions",
            "declare the intrinsic as the stage is declared",
        )
    sides = list(zip(model.values, intrinsic.op.body, strict=True))
    if ours is not None and theirs is not None and all(a.dtype == b.dtype for a, b in sides):
        left, right = ours.combiner.left, ours.combiner.right
        sides.append((model.where, theirs.where))
        sides += zip(ours.combiner.results, theirs.combiner(left, right), strict=True)
    return sides
