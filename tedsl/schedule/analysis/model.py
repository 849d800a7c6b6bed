"""The isl model of a scheduled stage: its steps, its exact domains and its reads."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import substituter
from tedsl.schedule.analysis.accesses import Access, Guard, accesses, definition_accesses
from tedsl.schedule.analysis.loop_map import (
    Definition,
    Loop,
    LoopMap,
    Step,
    binder,
    declared_ranges,
    loop_map,
    root_values,
)
from tedsl.schedule.calls import latest
from tedsl.schedule.sets import affine
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.boxes import Range
from tedsl.schedule.sets.polyhedra import Set
from tedsl.schedule.state import StageState


@dataclass(frozen=True, eq=False)
class Site:
    """A place in a stage's nest: inside its first `depth` steps."""

    model: StageModel
    depth: int

    @property
    def variables(self) -> list[Var]:
        """Every variable that has a value here, outermost first."""
        outer = self.model.site.variables if self.model.site else []
        return outer + [each for step in self.model.steps[: self.depth] for each in step.variables]

    def contains(self, other: Site | None) -> bool:
        while other is not None and other.model is not self.model:
            if other.model.is_partner_of(self.model):
                return min(other.depth, other.model.steps_shared_with(self.model)) >= self.depth
            other = other.model.site
        return other is not None and other.depth >= self.depth

    def links(self, model: StageModel) -> list[Expr]:
        """The exact relations of those fused loops of `model` that this site is halfway through."""
        links: list[Expr] = []
        started = set(self.variables)
        for step in model.steps[self.depth :]:
            if isinstance(step, Definition) and step.needs & started:
                links += step.link
                started.update(step.variables)
        return links


@dataclass(frozen=True, eq=False)
class Use:
    """A read, the instances that make it, and the site inside which they all lie."""

    access: Access
    instances: Set
    site: Site


@dataclass(eq=False)
class StageModel:
    """A stage in terms of its own steps and those around it.

    `needed` is the set of declared indices to compute, and `ranges` the box that the loops cover.
    `elements` has a point for each element computed, and `domain` one for each update of one;
    without a reduction they are the same. `bounds` are the constraints that the loops themselves
    impose. `site` is where the stage is attached, or None at the root.
    """

    stage: StageState
    site: Site | None
    needed: Set
    ranges: Sequence[Range]
    loop_map: LoopMap
    steps: list[Step]
    bounds: list[Expr]
    elements: Set
    domain: Set
    axis_values: dict[Var, Expr]
    values: list[Expr]
    init: list[Expr] = field(default_factory=list)
    # The part of a reduction's `where` that is not affine; its `filters` are in the domain.
    where: Expr = field(default_factory=lambda: index.TRUE)
    filters: Collection[Expr] = ()
    uses: list[Use] = field(default_factory=list)
    attached: list[StageModel] = field(default_factory=list)
    # The other stages whose loops it shares, if it is the last of them.
    partners: list[StageModel] = field(default_factory=list)
    # All that share its loops, itself included, and the variables of the loops that it shares.
    group: list[StageModel] = field(default_factory=list, repr=False)
    shared: tuple[Var, ...] = ()
    # Its place in the schedule, producers first.
    rank: int = 0
    # A scan's update, if that writes straight into the scan; and for such an update, that scan.
    update: StageModel | None = field(default=None, repr=False)
    stored_in: Operation | None = None
    # Whether a condition, here or further on, may leave out part of the box that its loops cover.
    is_cut: bool = False

    @property
    def op(self) -> ComputeOp:
        return self.stage.definition

    @property
    def element(self) -> list[Expr]:
        """The declared indices of the element that an instance writes."""
        return [self.axis_values[axis.index] for axis in self.op.axis]

    @property
    def loops(self) -> list[Loop]:
        return [step for step in self.steps if isinstance(step, Loop)]

    @property
    def definitions(self) -> list[Definition]:
        return [step for step in self.steps if isinstance(step, Definition)]

    @property
    def is_rigid(self) -> bool:
        """Whether code that the user wrote addresses its buffers, and may rely on their strides."""
        return self.op.is_opaque or bool(tile_axes(self.stage))

    def is_partner_of(self, other: StageModel) -> bool:
        return bool(self.group) and self.group is other.group

    def steps_shared_with(self, other: StageModel) -> int:
        if other is self:
            return len(self.steps)
        return sum(a is b for a, b in zip(self.shared, other.shared, strict=False))

    @property
    def reduce_depth(self) -> int:
        """How many steps come before the first of the reduction: the initial value goes there."""
        return next((at for at, step in enumerate(self.steps) if step.is_reduce), len(self.steps))

    def depth_of(self, axis: IterVar) -> int:
        """How many steps come before this loop."""
        return next(at for at, step in enumerate(self.steps) if getattr(step, "axis", None) is axis)

    def inside(self, axis: IterVar) -> Site:
        """The start of a loop's body, after the indices that it completes."""
        depth = self.depth_of(axis) + 1
        while len(self.shared) < depth < len(self.steps) and isinstance(
            step := self.steps[depth], Definition
        ):
            if not step.requires:
                break
            depth += 1
        return Site(self, depth)

    @property
    def members(self) -> list[StageModel]:
        """The stages that this one's nest computes for others to read."""
        return [*self.partners, self]

    def family(self) -> Iterator[StageModel]:
        """This stage, its partners, and every stage inside them."""
        for member in (self, *self.partners):
            yield from member.descendants()

    def descendants(self) -> Iterator[StageModel]:
        """This stage and every stage inside it."""
        yield self
        for inner in self.attached:
            yield from inner.family()


def unroll_at_fault(model: StageModel, excess: float) -> str | None:
    """The `unroll` call that took a nest past a limit, which it now passes `excess` times over."""
    marked = [
        (each.stage.marks[loop.axis].location, index.constant(loop.extent) or 1)
        for each in model.family()
        for loop in each.loops
        if each.stage.kind(loop.axis) == "unrolled"
    ]
    location = None
    while marked and excess > 1:
        location = latest(*(each for each, _ in marked))
        excess /= math.prod(extent for each, extent in marked if each is location)
        marked = [each for each in marked if each[0] is not location]
    return location


def tile_axes(stage: StageState) -> Sequence[IterVar]:
    """The loops that an intrinsic replaces."""
    for at, leaf in enumerate(stage.leaves):
        if stage.kind(leaf) == "tensorized":
            return stage.leaves[at:]
    return ()


def model_stage(
    stage: StageState,
    site: Site | None,
    needed: Set,
    spatial: Sequence[Range],
    shared: Sequence[Var] = (),
) -> StageModel:
    """Models a stage that computes `needed`, whose loops count from the corner of `spatial`."""
    op = stage.definition
    try:
        loops, values, runtime_ranges = _loops(stage, spatial, shared)
    except _NoLoopsError as error:
        raise stage.refusal(*error.args, location=stage.culprit(_has_no_loops)) from None
    bind, steps = binder(stage, loops), loops.steps
    bounds: list[Expr] = [each for _, each in loops.constraints]
    in_range = poly.where(each for is_reduce, each in loops.constraints if not is_reduce)
    elements = (_over_loops(stage, needed, values) & in_range).coalesce()
    body = [bind(value) for value in op.body]
    model = StageModel(
        stage, site, needed, spatial, loops, steps, bounds, elements, elements, values, body
    )
    if op.reduction is not None:
        limits = zip(op.reduce_axis, op.reduction.ranges, strict=True)
        stops = [
            affine.relation("lt", values[axis.index], bind(stop))
            for axis, (_, stop) in limits
            if axis not in runtime_ranges
        ]
        filters = builder.conjuncts(bind(op.reduction.where))
        cuts = [each for each in filters if affine.is_affine(each)]
        cuts = cuts if affine.is_affine(builder.all_of(cuts)) else []
        model.domain = elements & poly.where([*bounds, *stops, *cuts])
        model.filters = set(cuts)
        model.where = builder.all_of(each for each in filters if each not in model.filters)
        model.init = [bind(value) for value in op.reduction.init]
    model.uses, model.shared = _uses(model), tuple(shared)
    return model


class _NoLoopsError(Exception):
    """The stage's loops cannot be written. The arguments are those of a refusal."""


def _loops(
    stage: StageState, spatial: Sequence[Range] | None, shared: Sequence[Var] = ()
) -> tuple[LoopMap, dict[Var, Expr], Collection[IterVar]]:
    """The loops, the axes' values, and the reduce axes whose range is known only at run time."""
    ranges = declared_ranges(stage)
    ranges |= dict(zip(stage.spatial_roots, spatial, strict=True)) if spatial is not None else {}
    runtime_ranges = _name_runtime_ranges(stage.definition, ranges)
    loops = loop_map(stage, ranges, tile_axes(stage), shared)
    values = root_values(stage, loops)
    bind = substituter(values)
    for axis, (names, ends) in runtime_ranges.items():
        _insert_range(stage, loops.steps, axis, names, [bind(end) for end in ends])
    if not all(isinstance(step, Loop) for step in loops.steps[: len(shared)]):
        why = "the range of a loop that it shares is known only at run time"
        raise _NoLoopsError("lower", why, "share only loops outside that one")
    if not all(affine.is_affine(each) for _, each in loops.constraints):
        raise _NoLoopsError(
            "lower",
            "it fuses loops, or splits one into parts, where the extent is known only at run time "
            "and either varies from element to element or is tensorized",
            "split such a loop by a constant factor instead",
        )
    return loops, values, runtime_ranges


def _has_no_loops(stage: StageState) -> bool:
    try:
        _loops(stage, None)
    except _NoLoopsError:
        return True
    return False


def _over_loops(stage: StageState, needed: Set, values: Mapping[Var, Expr]) -> Set:
    """A set of declared indices, as the iterations that compute them."""
    if stage.op.is_opaque:
        return poly.where()
    axes = [axis.index for axis in stage.op.axis]
    if stage.layout is not None and stage.layout.axes:
        # Padding in the layout stands for no element, whatever the inverse maps it to.
        stored = [axis.index for axis in stage.layout.axes]
        needed, axes = (
            poly.eliminate(poly.image(needed, stored, stage.layout.indices), axes),
            stored,
        )
    return poly.pull_back(needed, axes, [values[each] for each in axes])


def _name_runtime_ranges(
    op: ComputeOp, ranges: dict[IterVar, Range]
) -> dict[IterVar, tuple[tuple[Var, Var], tuple[Expr, Expr]]]:
    """Gives variables to the start and length of each reduce range that isl cannot follow."""
    found = {}
    for axis, (start, stop) in zip(
        op.reduce_axis, op.reduction.ranges if op.reduction else (), strict=True
    ):
        if not (
            affine.is_affine(start)
            and affine.is_affine(stop)
            and affine.is_size(ranges[axis].extent)
        ):
            names = Var(f"{axis.name}.start"), index.counter(f"{axis.name}.count", 0, Var("any"))
            found[axis] = names, (start, index.maximum(index.sub(stop, start), 0))
            ranges[axis] = Range(*names)
    return found


def _insert_range(
    stage: StageState, steps: list[Step], axis: IterVar, names: tuple[Var, Var], ends: list[Expr]
) -> None:
    heirs = set(stage.heirs(axis))
    at = next(at for at, step in enumerate(steps) if isinstance(step, Loop) and step.axis in heirs)
    definition = Definition(names, tuple(ends), True, ensures=(affine.relation("ge", names[1], 0),))
    if any(
        not step.is_reduce or definition.needs.intersection(step.variables) for step in steps[at:]
    ):
        raise _NoLoopsError(
            f"lower `{axis.name}` of",
            "its range is known only at run time, for each element",
            "keep it inside the spatial loops and the loops that its range depends on",
        )
    steps.insert(at, definition)


def _uses(model: StageModel) -> list[Use]:
    innermost = Site(model, len(model.steps))
    if model.op.is_opaque:
        return [Use(each, model.domain, innermost) for each in definition_accesses(model.op)]
    groups = [
        (model.init, Guard(), model.elements, Site(model, model.reduce_depth)),
        ([model.where], Guard(), model.domain, innermost),
        (model.values, Guard().given(model.where), model.domain, innermost),
    ]
    for depth, step in enumerate(model.steps):
        if isinstance(step, Definition) and any(value.reads_memory for value in step.values):
            groups.append((list(step.values), Guard(), reached(model, depth), Site(model, depth)))
    return [
        Use(access, instances, site)
        for expressions, guard, instances, site in groups
        for access in accesses(expressions, guard)
    ]


def reached(model: StageModel, depth: int) -> Set:
    """The points at which a range that depends on data is evaluated, before the step `depth`."""
    return poly.keep(model.domain, Site(model, depth).variables)
