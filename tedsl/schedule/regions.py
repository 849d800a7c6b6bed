"""Models every stage, consumers first: an attached stage computes what its readers demand there."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.errors import LimitError
from tedsl.ir.expr import Expr, Var
from tedsl.limits import LOOP_DEPTH
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.bounds import elements_read
from tedsl.schedule.calls import blaming, latest
from tedsl.schedule.loop_map import Definition, Loop
from tedsl.schedule.model import Site, StageModel, Use, model_stage
from tedsl.schedule.polyhedra import Set
from tedsl.schedule.state import StageState, State
from tedsl.schedule.storage import Storage, declared_storage, laid_out_box, temporary_storage


@dataclass(frozen=True)
class ScheduleModel:
    """The stages at the root, producers first, and the storage of every stage and input."""

    roots: list[StageModel]
    storage: dict[Operation, Storage]


def model_schedule(
    state: State, demanded: Mapping[Operation, Set], arguments: Collection[Tensor]
) -> ScheduleModel:
    """`state` has no inlined or dead stage, and `demanded` is each stage's total demand."""
    result = ScheduleModel([], {})
    uses: dict[Operation, list[Use]] = {key: [] for key in state.stages}
    models: dict[Operation, StageModel] = {}
    for stage in reversed(list(state)):
        key = stage.key
        if not isinstance(stage.op, ComputeOp):
            result.storage[key] = declared_storage(key)
            continue
        is_argument = any(tensor in arguments for tensor in key.outputs)
        with poly.budget(f"`{stage.name}` ({stage.op.location})"):
            site = _site(stage, models, uses[key], is_argument)
            needed = demanded[key]
            if site is not None:
                needed = demand_at(site, uses[key], stage.op, needed)
            model, result.storage[key] = model_and_storage(stage, site, needed, is_argument)
        models[key] = model
        (site.model.attached if site else result.roots).insert(0, model)
        for use in model.uses:
            uses[use.access.read.tensor.op].append(use)
    return result


def model_and_storage(
    stage: StageState, site: Site | None, needed: Set, is_argument: bool
) -> tuple[StageModel, Storage]:
    layout = stage.layout
    loop_layout = layout if layout is not None and layout.axes else None
    spans = laid_out_box(stage, needed, loop_layout)
    stored = spans if layout is loop_layout else laid_out_box(stage, needed, layout)
    moving = None
    if stage.rolling is not None:
        site, moving = _rolling_loop(stage, site)
        executed = poly.keep(site.model.domain, site.variables)
        needed = (needed - poly.shifted(needed & executed, moving, -1)).coalesce()
    storage = (
        declared_storage(stage.key) if is_argument else temporary_storage(stage, stored, moving)
    )
    model = model_stage(stage, site, needed, spans)
    if len(Site(model, len(model.steps)).variables) > LOOP_DEPTH:
        place = stage.attachment.location if stage.attachment else stage.op.location
        error = LimitError(
            f"the stage `{stage.name}` is nested in more than {LOOP_DEPTH} loops ({place})",
            "split fewer times, or compute it at the root",
        )
        raise blaming(error, place)
    return model, storage


def demand_at(site: Site, uses: Iterable[Use], producer: Operation, total: Set) -> Set:
    """The elements that these uses read in one execution of the body at `site`."""
    known = site.variables
    links = poly.where(_links(site, set(known)))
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


def _links(site: Site, known: set[Var]) -> list[Expr]:
    """The exact relations of the fused loops that `site` lies in the middle of."""
    links: list[Expr] = []
    started = set(known)
    for step in site.model.steps[site.depth :]:
        if isinstance(step, Definition) and step.needs & started:
            links += step.link
            started.update(step.variables)
    return links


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
            f"`{parent.stage.name}` lost the loop `{attachment.axis.name}` to cache_write or "
            "rfactor",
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
