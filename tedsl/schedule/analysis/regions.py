"""Models every stage, consumers first: an attached stage computes what its readers demand there."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.errors import LimitError
from tedsl.ir import index
from tedsl.ir.expr import Var
from tedsl.schedule.analysis.accesses import Access, Guard, declared_set
from tedsl.schedule.analysis.bounds import elements_read, with_history
from tedsl.schedule.analysis.dependences import check_order, own_uses
from tedsl.schedule.analysis.groups import Membership, memberships, merged
from tedsl.schedule.analysis.history import check_history, folded, write_update_directly
from tedsl.schedule.analysis.loop_map import Definition, Loop
from tedsl.schedule.analysis.model import Site, StageModel, Use, model_stage
from tedsl.schedule.analysis.storage import (
    Storage,
    declared_storage,
    laid_out_box,
    temporary_storage,
)
from tedsl.schedule.analysis.widening import (
    boxed,
    is_slanted,
    squared,
    wants_boxes,
    with_every_formula,
)
from tedsl.schedule.calls import blaming, latest
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets import sessions
from tedsl.schedule.sets.boxes import Range
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import StageState, State
from tedsl.support.limits import LOOP_DEPTH, TILE_ELEMENTS


@dataclass(frozen=True)
class ScheduleModel:
    """The stages at the root, producers first, and each stage's model, storage and readers."""

    roots: list[StageModel] = field(default_factory=list)
    models: dict[Operation, StageModel] = field(default_factory=dict)
    storage: dict[Operation, Storage] = field(default_factory=dict)
    uses: defaultdict[Operation, list[Use]] = field(default_factory=lambda: defaultdict(list))


def model_schedule(
    state: State, demanded: Mapping[Operation, Set], arguments: Collection[Tensor]
) -> ScheduleModel:
    """`state` has no inlined or dead stage, and `demanded` is each stage's total demand."""
    result = model_stages(state, demanded, arguments)
    for key, model in result.models.items():
        if model.op.carry is None and not model.group:
            continue
        with sessions.budget(f"`{key.name}` ({model.op.location})"):
            if not model.group or model is model.group[-1]:
                check_order(model.group or [model])
            if model.op.carry is not None:
                _keep_history(model, result, key.outputs[0] in arguments)
    return replace(result, roots=merged(result.roots))


def _keep_history(model: StageModel, result: ScheduleModel, is_argument: bool) -> None:
    key, carry = model.stage.key, model.op.carry
    inside = set(own_uses(model, model.group or [model]))
    outside = [use for use in result.uses[key] if use not in inside]
    for stage in (use.site.model.stage for use in outside if use.site.model.rank < model.rank):
        raise stage.refusal(
            "attach",
            f"it reads `{key.name}` while that is being computed, so it must run inside its loops",
            f"attach it in `{key.name}`, or use compute_root",
            location=stage.attachment.location if stage.attachment else None,
        )
    if not model.stage.rolling:
        check_history(model, model.needed)
    if carry is not None and carry.is_scan:
        write_update_directly(model, result.models)
    if not is_argument:
        result.storage[key] = folded(model, result.storage[key], outside)


def model_stages(
    state: State,
    demanded: Mapping[Operation, Set],
    arguments: Collection[Tensor],
    is_draft: bool = False,
) -> ScheduleModel:
    """Models each stage, and checks no dependence. In a draft, a reader may be misplaced."""
    result, state = ScheduleModel(), reading_themselves(state)
    groups = memberships(state)
    for rank, stage in reversed(list(enumerate(state))):
        key = stage.key
        if not isinstance(stage.op, ComputeOp):
            result.storage[key] = declared_storage(key)
            continue
        is_argument = any(tensor in arguments for tensor in key.outputs)
        with sessions.budget(f"`{stage.name}` ({stage.op.location})"):
            site = _site(stage, result.models, [] if is_draft else result.uses[key], is_argument)
            needed, boxed_in = demanded[key], None
            is_cut = needed.n_basic_set() > 1 or is_slanted(needed)
            if site is not None:
                uses = [use for use in result.uses[key] if site.contains(use.site)]
                if uses or not is_draft:
                    here = demand_at(site, _widened(stage, uses), stage.op, needed)
                    if any(x.site.model.is_cut or x.access.guard.conditions for x in uses):
                        here = squared(state, stage, here)
                    needed = with_history(stage, here) & needed
                is_cut |= any(x.access.guard.conditions or x.site.model.is_cut for x in uses)
                boxed_in = _whole_tile(stage, site, uses) if is_cut and uses else None
            model, result.storage[key] = _model(
                stage,
                site,
                needed,
                needed if boxed_in is None else boxed_in,
                is_argument,
                groups.get(key),
            )
        model.rank, model.is_cut, result.models[key] = rank, is_cut, model
        (site.model.attached if site else result.roots).insert(0, model)
        for use in model.uses:
            result.uses[use.access.read.tensor.op].append(use)
    for model in result.models.values() if groups else ():
        model.attached = merged(model.attached)
    return result


def _whole_tile(stage: StageState, site: Site, uses: list[Use]) -> Set | None:
    """What a register tile's readers would demand but for their conditions.

    With that box, a tile that straddles a diagonal has the corner and the shape of any other.
    """
    if not wants_boxes(stage) or stage.rolling or stage.op.carry or stage.sharing:
        return None
    loose = [
        Use(Access(each.access.read, Guard()), poly.where(each.site.model.bounds), each.site)
        for each in uses
    ]
    points = demand_at(site, _widened(stage, loose), stage.op, declared_set(stage.op))
    sides = (index.interval(each.extent)[1] for each in laid_out_box(stage, points, None))
    return points if math.prod(sides) <= TILE_ELEMENTS else None


def reading_themselves(state: State) -> State:
    """The stages with each read of a recurrence's state made a read of that recurrence."""
    results = {each.op.carry.state: each.key.outputs[0] for each in state if each.op.carry}
    if not results:
        return state

    stages = {}
    for stage in state:
        if any(each in results for each in stage.op.input_tensors):
            stage = replace(stage, op=stage.definition.redirected(results))
        if stage.key.outputs[0] not in results:
            stages[stage.key] = stage
    return replace(state, stages=stages)


def _model(
    stage: StageState,
    site: Site | None,
    needed: Set,
    around: Set,
    is_argument: bool,
    member: Membership | None,
) -> tuple[StageModel, Storage]:
    """Its loops and its buffer cover the box of `around`, which holds what is `needed`."""
    layout = stage.layout
    loop_layout = layout if layout is not None and layout.axes else None
    ranges = laid_out_box(stage, around, loop_layout)
    stored = ranges if layout is loop_layout else laid_out_box(stage, around, layout)
    if stage.op.is_opaque or (site is None and (member or stage.op.carry)):
        # Dependences were checked on loops that count from the declared start.
        ranges = [Range(axis.start, axis.extent) for axis in stage.spatial_roots]
    if site is not None and loop_layout is None:
        needed = with_every_formula(stage, needed, ranges)
    moving = None
    if stage.rolling is not None:
        site, moving = _rolling_loop(stage, site)
        executed = poly.keep(site.model.domain, site.variables)
        needed = (needed - poly.shifted(needed & executed, moving, -1)).coalesce()
    storage = (
        declared_storage(stage.key) if is_argument else temporary_storage(stage, stored, moving)
    )
    model = model_stage(stage, site, needed, ranges, member.variables if member else ())
    if member is not None:
        _join(model, member.group)
    if len(Site(model, len(model.steps)).variables) > LOOP_DEPTH:
        place = stage.attachment.location if stage.attachment else stage.op.location
        error = LimitError(
            f"the stage `{stage.name}` is nested in more than {LOOP_DEPTH} loops ({place})",
            "split fewer times, or compute it at the root",
        )
        raise blaming(error, place)
    return model, storage


def _join(model: StageModel, group: list[StageModel]) -> None:
    def place(each: StageModel) -> tuple[StageModel, int] | None:
        return (each.site.model, each.site.depth) if each.site else None

    if model.stage.rolling:
        why = "it shares its loops with another stage"
        location = latest(model.stage.rolling, *(each.location for each in model.stage.sharing))
        raise model.stage.refusal(
            "make a rolling buffer of", why, "do one or the other", location=location
        )
    if group and place(model) != place(group[0]):
        stages = model.stage, group[0].stage
        raise model.stage.refusal(
            f"share the loops of `{stages[1].name}` with",
            "they are not computed at the same place",
            "attach both at one loop, or neither",
            location=latest(
                *(each.location for each in model.stage.sharing),
                *(each.attachment.location for each in stages if each.attachment),
            ),
        )
    group.insert(0, model)
    model.group = group


def _widened(producer: StageState, uses: list[Use]) -> list[Use]:
    if not wants_boxes(producer):
        return uses
    alike: dict[tuple[int, Site], list[Use]] = {}
    for use in uses:
        alike.setdefault((id(use.instances), use.site), []).append(use)
    return [
        replace(group[0], access=access)
        for group in alike.values()
        for access in boxed(each.access for each in group)
    ]


def demand_at(site: Site, uses: Iterable[Use], producer: Operation, total: Set) -> Set:
    """The elements that these uses read in one execution of the body at `site`."""
    known = site.variables
    links = poly.where(x for each in site.model.group or [site.model] for x in site.links(each))
    kept = [*known, *(axis.index for axis in producer.axis)]
    requests = [
        poly.keep(elements_read(use.instances & links, use.access, producer), kept) for use in uses
    ]
    if not requests:
        return total - total
    # Past one existential variable isl can take minutes. Relaxing always would recompute too much.
    needed = poly.union(
        [each.remove_divs() if poly.existentials(each) > 1 else each for each in requests]
    )
    return (poly.tractable(needed) & total).coalesce()


def _site(
    stage: StageState, models: Mapping[Operation, StageModel], uses: list[Use], is_argument: bool
) -> Site | None:
    attachment = stage.attachment
    if attachment is None:
        return None

    def refusal(*details: str, location: str | None = None) -> Exception:
        later = latest(attachment.location, location)
        return stage.refusal("attach", *details, location=later)

    if is_argument:
        raise refusal(
            "it is an argument, so all of it must be written, exactly once",
            "use compute_root, or attach a s.cache_write of it",
        )
    parent = models.get(attachment.parent)
    if parent is None:
        raise refusal(
            f"`{attachment.parent.name}` has no loops: it is inlined, or nothing needs it",
            "attach it in a stage that is computed, or use compute_root",
        )
    axis = parent.stage.successor(attachment.axis)
    if axis is None:
        raise refusal(
            f"`{parent.stage.name}` lost that loop to cache_write or rfactor",
            "call compute_at again, with one of the new stages' loops",
            location=parent.stage.culprit(lambda each: each.successor(attachment.axis) is None),
        )
    site = parent.inside(axis)
    for use in uses:
        if not site.contains(use.site):
            raise refusal(
                f"`{use.site.model.stage.name}` reads it outside the loop `{axis.name}` of "
                f"`{parent.stage.name}`",
                "attach it where all its readers are inside, or use compute_root",
            )
    return site


def _rolling_loop(stage: StageState, site: Site | None) -> tuple[Site, Var]:
    """The variable whose previous iteration left values that this one can reuse."""

    def refusal(*details: str, location: str | None = None) -> Exception:
        later = latest(stage.rolling, location)
        return stage.refusal("make a rolling buffer of", *details, location=later)

    if site is None:
        raise refusal("it is computed at the root", "first attach it in a loop with compute_at")
    steps = site.model.steps[: site.depth]
    at, loop = [(at, step) for at, step in enumerate(steps) if isinstance(step, Loop)][-1]
    parent = site.model.stage
    if parent.kind(loop.axis) in ("parallel", "vectorized"):
        raise refusal(
            f"`{loop.axis.name}` of `{parent.name}` is {parent.kind(loop.axis)}, so an iteration "
            "cannot reuse what the one before it computed",
            "split that loop, make only the outer part parallel, and attach at the inner part",
            location=parent.marks[loop.axis].location,
        )
    moving = loop.variable
    for step in steps[at + 1 :]:
        assert isinstance(step, Definition)
        if len(step.variables) != 2 or step.needs != {moving}:
            raise refusal(
                f"`{loop.axis.name}` of `{parent.name}` is part of a fusion or of an nparts split",
                "attach it at a loop that is a plain axis, a split of one by a factor, or a fusion",
            )
        moving = step.variables[1]
    return site, moving
