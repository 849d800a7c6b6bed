"""The statements of a stage: what one instance does, and the loops that it runs under."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tedsl.compute.extern import ExternOp
from tedsl.compute.tensor import Combiner, Operation
from tedsl.compute.ties import has_ties, in_order, position_among
from tedsl.errors import IntrinsicError
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer, compact
from tedsl.ir.expr import Const, Expr, IfThenElse, Load
from tedsl.ir.fusion import addends
from tedsl.ir.rewrite import loop, relocate
from tedsl.ir.stmt import Stmt
from tedsl.lower.generation.tiles import partial_tiles
from tedsl.lower.remarks import dropped, origin_of
from tedsl.schedule.analysis.loop_map import Loop, Step
from tedsl.schedule.analysis.model import StageModel, tile_axes
from tedsl.schedule.analysis.scatter import with_lookups
from tedsl.schedule.analysis.storage import Storage, loader
from tedsl.schedule.calls import blaming
from tedsl.schedule.matching.intrinsics import Match, match_intrinsic
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.support.limits import TILE_ELEMENTS


@dataclass(frozen=True, eq=False)
class Shortcut:
    """Inside `depth` steps, `code` does the work of all the rest, except where it is `partial`."""

    depth: int
    partial: Set
    code: Stmt


@dataclass(frozen=True, eq=False)
class Statement:
    """`code` runs once for each point of `domain`, in the order of `steps`.

    A reduction's statements share their leading steps, and part where the reduce loops begin.
    """

    steps: Sequence[Step]
    domain: Set
    code: Stmt
    shortcut: Shortcut | None = None

    @cached_property
    def guard(self) -> Set:
        """The domain as a test needs it, with each division spelt out. That can be slow to find."""
        return self.domain.compute_divs()


@dataclass(frozen=True)
class StageCode:
    """`main` runs under every step, and the others around its reduce loops."""

    main: Statement
    before: Statement | None = None
    after: Statement | None = None
    scratch: tuple[Load, ...] = ()
    # An intrinsic that covers a whole reduction, initial value included.
    whole: Shortcut | None = None
    # What is left for a scan to do, inside the loop in which its update runs.
    first_steps: Statement | None = None
    # What gives the whole buffer its initial value, in place of `before`.
    clearing: Stmt = s.NOTHING


def _assign(targets: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    pairs = zip(targets, values, strict=True)
    return s.together(s.Store(target.buffer, target.index, value) for target, value in pairs)


def stage_code(
    model: StageModel, storage: Mapping[Operation, Storage], use_intrinsics: bool
) -> StageCode:
    if isinstance(model.op, ExternOp):
        return StageCode(
            Statement(model.steps, model.domain, _extern_code(model, model.op, storage))
        )
    load = loader(storage)
    own = storage[model.stage.key]
    targets = [own.load(model.element, at) for at in range(len(model.values))]
    values = [load(value) for value in model.values]
    match = match_intrinsic(model, storage) if use_intrinsics else None
    if use_intrinsics and match is None and (tile := tile_axes(model.stage)):
        why = "the stage never computes a whole tile"
        dropped(origin_of(model.stage, tile[0]), why, "use a smaller intrinsic or a larger region")
    reduction = model.op.reduction
    if model.update is not None:
        # The update has stored its own elements, which leaves only the first steps.
        choice = model.values[0]
        assert isinstance(choice, IfThenElse)
        first = model.domain & poly.where([builder.negate(choice.condition)])
        rest = Statement(model.steps, first, _assign(targets, [load(choice.otherwise)]))
        return StageCode(Statement(model.steps, model.domain, s.NOTHING), first_steps=rest)
    if reduction is None:
        body = match.intrinsic.body if match else None
        shortcut = _shortcut(model.steps, model.domain, match, body) if match else None
        return StageCode(Statement(model.steps, model.domain, _assign(targets, values), shortcut))

    steps, where = with_lookups(model)

    def update(running: Sequence[Load]) -> Stmt:
        results: Sequence[Expr] = running
        for terms in ([each] for each in addends(values[0])) if len(values) == 1 else [values]:
            results = reduction.combiner(results, terms)
        return s.branch(load(where), _assign(running, results))

    init, lane = [load(value) for value in model.init], _lane_loop(model)
    if lane is not None and match is None:
        return _in_lanes(model, lane, reduction.combiner, targets, init, update)
    main = Statement(steps, model.domain, update(targets))
    if match is None and _is_cleared_whole(model, own):
        return StageCode(main, clearing=s.block(map(_filled, own.buffers, init)))
    before = _for_each_element(model, _assign(targets, init))
    return _tensorized(model, match, before, main) if match else StageCode(main, before)


def _is_cleared_whole(model: StageModel, own: Storage) -> bool:
    """Whether it is a small tile of sums that may be skipped, so that clearing it is most of it."""
    is_private = model.site and not (model.stage.rolling or model.group or model.stored_in)
    is_small = index.interval(own.buffers[0].elements)[1] <= TILE_ELEMENTS
    is_skipped = model.where is not index.TRUE and model.where.free.isdisjoint(
        x for step in model.steps if step.is_reduce for x in step.variables
    )
    is_plain = not model.op.carry and all(isinstance(each, Const) for each in model.init)
    return bool(is_private) and is_small and is_skipped and is_plain and own.window is None


def _filled(buffer: Buffer, value: Expr, place: tuple[Expr, ...] = ()) -> Stmt:
    if not (rest := buffer.shape[len(place) :]):
        return s.Store(buffer, buffer.at(place), value)
    kind: s.LoopKind = "range" if rest[1:] else "vectorized"
    return loop("i", index.ZERO, rest[0], kind, lambda at: _filled(buffer, value, (*place, at)))


def _extern_code(model: StageModel, op: ExternOp, storage: Mapping[Operation, Storage]) -> Stmt:
    """The user's statements on the real buffers, which must be whole and compact."""
    body, key = op.extern, model.stage.key
    outputs = sorted([key, *key.partners], key=lambda each: each.serial)
    tensors = [*body.inputs, *(each.outputs[0] for each in outputs)]
    moves = {}
    for buffer, tensor in zip((*body.ins, *body.outs), tensors, strict=True):
        stored = storage[tensor.op]
        home = stored.home(tensor.value_index)
        is_compact = all(a is b for a, b in zip(home.strides, buffer.strides, strict=False))
        if (
            stored.layout
            or stored.circular
            or not (is_compact or stored.buffers[0].elements is index.ZERO)
        ):
            raise model.stage.refusal(
                "lower",
                f"an extern needs `{tensor.name}` compact and in its declared layout",
                "do not lay out, align or roll that stage",
                location=op.location,
            )
        moves[buffer] = home.base, home.offset
    return relocate(body.code, moves)


def _for_each_element(model: StageModel, code: Stmt) -> Statement:
    return Statement([step for step in model.steps if not step.is_reduce], model.elements, code)


def _in_lanes(
    model: StageModel,
    lane: Loop,
    combine: Combiner,
    targets: Sequence[Load],
    init: Sequence[Expr],
    update: Callable[[Sequence[Load]], Stmt],
) -> StageCode:
    """Each lane keeps a partial result, for each element that the reduce loops have in progress."""
    inner = model.steps[model.reduce_depth :]
    loops = [*(step for step in inner if isinstance(step, Loop) and not step.is_reduce), lane]
    count, terms = index.constant(lane.extent) or 0, model.stage.marks[lane.axis].terms
    terms = terms if count % terms == 0 else 1
    width = count // terms
    shape = [*(each.extent for each in loops[:-1]), index.lift(width)]
    pairs = zip(model.stage.key.outputs, targets, strict=True)
    buffers = [compact(f"{x.name}.lanes", x.dtype, shape, own.buffer) for x, own in pairs]

    def partials(position: Expr) -> list[Load]:
        place = [*(each.variable for each in loops[:-1]), position]
        return [Load(each, each.at(place), None) for each in buffers]

    def across(count: int, results: Callable[[Expr], Sequence[Expr]]) -> Stmt:
        def body(at: Expr) -> Stmt:
            return _assign(partials(at), results(at))

        return loop("lane", index.ZERO, index.lift(count), "vectorized", body)

    position = position_among(model.op) if has_ties(model.op) else None
    fold = combine if position is None else functools.partial(in_order, combine, position)
    clear, folds = across(width, lambda _: combine.identities), []
    while half := width // 2:
        width -= half
        folds.append(across(half, lambda at: fold(partials(at), partials(index.add(at, width)))))
    total: Sequence[Expr] = partials(index.ZERO)
    if any(a is not b for a, b in zip(init, combine.identities, strict=True)):
        total = combine(init, total)
    finish = s.block([*folds, _assign(targets, total)])
    lanes = partials(index.floordiv(lane.variable, terms))
    return StageCode(
        Statement(model.steps, model.domain, update(lanes)),
        _for_each_element(model, clear),
        _for_each_element(model, finish),
        tuple(lanes),
    )


def vector_loop(model: StageModel) -> Loop | None:
    """Of several loops marked for vector lanes, the innermost gets them."""
    marked = [loop for loop in model.loops if model.stage.kind(loop.axis) == "vectorized"]
    return marked[-1] if marked else None


def _lane_loop(model: StageModel) -> Loop | None:
    lane = vector_loop(model)
    return lane if lane and lane.is_reduce and (index.constant(lane.extent) or 0) > 1 else None


def _shortcut(
    steps: Sequence[Step], domain: Set, match: Match, body: Stmt | None
) -> Shortcut | None:
    if body is None:
        return None
    loops = [step for step in steps if step in match.loops and isinstance(step, Loop)]
    return Shortcut(len(steps) - len(loops), partial_tiles(domain, loops), match.bound(body))


def _tensorized(model: StageModel, match: Match, before: Statement, main: Statement) -> StageCode:
    intrinsic = match.intrinsic
    outer = [loop for loop in model.loops if loop.is_reduce and loop not in match.loops]
    if match.same_init and intrinsic.body is not None:
        whole = _shortcut(main.steps, main.domain, match, intrinsic.body)
        if not outer:
            return StageCode(main, before, whole=whole)
        if intrinsic.update is None and all(loop.extent is index.ONE for loop in outer):
            return StageCode(Statement(main.steps, main.domain, main.code, whole), before)
    if intrinsic.update is None:
        reason = (
            f"the reduce loop `{outer[0].axis.name}` is outside the tile"
            if outer
            else "the stage has its own `init`"
        )
        location = model.stage.marks[match.loops[0].axis].location
        error = IntrinsicError(
            f"cannot tensorize stage `{model.stage.name}` with `{intrinsic.name}` ({location})",
            f"{reason}, and the intrinsic can only start a reduction afresh",
            "return (body, reset, update) from its function",
        )
        raise blaming(error, location)
    reset = _shortcut(
        before.steps, before.domain, match, intrinsic.reset if match.same_init else None
    )
    update = _shortcut(main.steps, main.domain, match, intrinsic.update)
    return StageCode(
        Statement(main.steps, main.domain, main.code, update),
        Statement(before.steps, before.domain, before.code, reset),
    )
