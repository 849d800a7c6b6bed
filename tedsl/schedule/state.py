"""The immutable state of a schedule. A primitive is a function from one state to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

from tedsl.compute.axis import IterVar
from tedsl.compute.intrinsic import Intrinsic
from tedsl.compute.recurrence import cell_of
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.errors import ScheduleError, user_location
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.schedule.calls import blaming, call_site, current_call
from tedsl.schedule.stage_map import StageMap

MarkKind = Literal["parallel", "vectorized", "unrolled", "tensorized"]


@dataclass(frozen=True, eq=False)
class Split:
    """`parent = outer*factor + inner`. One of `factor` and `parts` is given."""

    parent: IterVar
    outer: IterVar
    inner: IterVar
    factor: Expr | None
    parts: Expr | None = None


@dataclass(frozen=True, eq=False)
class Fuse:
    """`fused = outer*extent(inner) + inner`. With neither, a new loop of one trip."""

    outer: IterVar | None
    inner: IterVar | None
    fused: IterVar

    @property
    def parts(self) -> list[IterVar]:
        return [axis for axis in (self.outer, self.inner) if axis is not None]


@dataclass(frozen=True, eq=False)
class Skew:
    """`skewed = inner + factor*outer`, counted from its least value. `outer` stays a loop."""

    outer: IterVar
    inner: IterVar
    skewed: IterVar
    factor: int


Relation = Split | Fuse | Skew


def _is_on_reduce_loops(relation: Relation) -> bool:
    return (relation.fused if isinstance(relation, Fuse) else relation.inner).is_reduce


class IndexMap(NamedTuple):
    """A function from `variables` to `indices`."""

    variables: tuple[Var, ...]
    indices: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """Stores the element at `variables` at `indices`.

    If `axes` is not empty the loops follow suit: they run over the stored indices, from which
    `inverse` recovers the declared ones. `written` is the function that the last call gave.
    """

    variables: tuple[Var, ...]
    indices: tuple[Expr, ...]
    axes: tuple[IterVar, ...]
    inverse: tuple[Expr, ...]
    written: IndexMap


@dataclass(frozen=True, eq=False)
class Mark:
    kind: MarkKind
    location: str
    intrinsic: Intrinsic | None = None
    # How many neighbouring iterations of a vectorised sum share one partial result.
    terms: int = 1

    @property
    def primitive(self) -> str:
        return {"unrolled": "unroll"}.get(self.kind, self.kind.removesuffix("d"))


class IdleCall(NamedTuple):
    """A call that has no effect, or that a later call has undone. Lowering reports it."""

    primitive: str
    axis: str
    location: str
    why: str
    remedy: str


@dataclass(frozen=True, eq=False)
class Attachment:
    """Computed inside the loop `axis` of the stage `parent`, or with None its innermost loop."""

    parent: Operation
    axis: IterVar | None
    location: str


@dataclass(frozen=True, eq=False)
class Sharing:
    """A stage shares its loops down to `axis` with `other`, or with None just their nest.

    Each of the two has such a link. Those of a scan or an extern have no `location`, and stay.
    """

    other: Operation
    axis: IterVar | None
    location: str | None


@dataclass(frozen=True, eq=False)
class Prefetch:
    tensor: Tensor
    axis: IterVar
    distance: int
    location: str


@dataclass(frozen=True, eq=False)
class StageState:
    """How one operation is computed.

    `key` is the operation as first declared, which identifies the stage and which readers go on
    naming. `op` is its present definition, after any caching or factoring.
    """

    key: Operation
    op: Operation
    leaves: tuple[IterVar, ...]
    relations: tuple[Relation, ...] = ()
    marks: Mapping[IterVar, Mark] = field(default_factory=dict)
    attachment: Attachment | None = None
    # For the state or a cell stage of a recurrence: where in it such a stage goes by default.
    home: Attachment | None = None
    sharing: tuple[Sharing, ...] = ()
    # Where it was inlined, and where made to roll; None if it was not.
    inlined: str | None = None
    rolling: str | None = None
    layout: Layout | None = None
    # Dimension -> (factor, offset): its stride leaves that remainder.
    alignments: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    prefetches: tuple[Prefetch, ...] = ()
    imports: tuple[str, ...] = ()
    # The loops that a scatter looks up, as lowering decides.
    looked_up: tuple[IterVar, ...] = ()
    idle: tuple[IdleCall, ...] = ()
    # The loops that cache_write or rfactor left it with. See `State.restarted`.
    inherited: tuple[IterVar, ...] | None = None
    # The call that last changed it, and how it was before that.
    made_by: str | None = None
    previous: StageState | None = field(default=None, repr=False)

    @staticmethod
    def fresh(op: Operation) -> StageState:
        return StageState(op, op, () if op.is_opaque else (*op.axis, *op.reduce_axis))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def definition(self) -> ComputeOp:
        self.refuse_if_input()
        return cast(ComputeOp, self.op)

    def refuse_if_input(self) -> None:
        if not isinstance(self.op, ComputeOp):
            raise self.refusal(
                "schedule", "it is an input, and has no loops", "schedule a s.cache_read of it"
            )

    @property
    def spatial_roots(self) -> list[IterVar]:
        """The axes that the spatial loops were derived from."""
        if self.op.is_opaque:
            return []
        return list(self.layout.axes if self.layout and self.layout.axes else self.op.axis)

    def kind(self, axis: IterVar) -> MarkKind | None:
        return self.marks[axis].kind if axis in self.marks else None

    def replacing(
        self, position: int, count: int, loops: Sequence[IterVar], relation: Relation
    ) -> StageState:
        """The stage with `count` loops replaced by others."""
        leaves = (*self.leaves[:position], *loops, *self.leaves[position + count :])
        return replace(self.with_leaves(leaves), relations=(*self.relations, relation))

    def with_leaves(self, leaves: tuple[IterVar, ...]) -> StageState:
        """The stage with other loops. The annotations of those that it loses go with them."""
        lost = [axis for axis in self.marks if axis not in set(leaves)]
        stage = self.unmarked(lost, "replaced the loop", "annotate loops after you arrange them")
        return replace(stage, leaves=leaves)

    def unmarked(self, axes: Sequence[IterVar], deed: str, remedy: str) -> StageState:
        """The stage without these loops' annotations, which the call in progress undoes."""
        marks, idle = dict(self.marks), self.idle
        for axis in axes:
            mark = marks.pop(axis)
            if (call := current_call()) is not None:
                why = f"a later call ({call}) {deed}"
                idle += (IdleCall(mark.primitive, axis.name, mark.location, why, remedy),)
        return replace(self, marks=marks, idle=idle)

    def restricted(self, is_reduce: bool) -> StageState:
        """The stage with only its reduce loops, or only its spatial ones."""
        return replace(
            self,
            leaves=tuple(leaf for leaf in self.leaves if leaf.is_reduce == is_reduce),
            relations=tuple(
                each for each in self.relations if _is_on_reduce_loops(each) == is_reduce
            ),
            marks={axis: mark for axis, mark in self.marks.items() if axis.is_reduce == is_reduce},
        )

    def refusal(self, action: str, *details: str, location: str | None = None) -> ScheduleError:
        """The error `cannot <action> stage ...`, at the user's line."""
        location = location or call_site()
        summary = f"cannot {action} stage `{self.name}` ({location})"
        return blaming(ScheduleError(summary, *details), location)

    def culprit(self, is_bad: Callable[[StageState], bool]) -> str | None:
        """The call since which the stage has been bad in this way, if it was ever good."""
        stage = self
        while stage.previous is not None and is_bad(stage.previous):
            stage = stage.previous
        return stage.made_by

    def position(self, axis: Any, verb: str) -> int:
        """Where `axis` stands among the loops, which it must be one of."""
        self.refuse_if_input()
        for position, leaf in enumerate(self.leaves):
            if leaf is axis or leaf.var is axis:
                return position
        heirs = self.heirs(axis) if isinstance(axis, IterVar) else []
        if heirs:
            reason = f"it has been replaced by {names(heirs)}"
        elif isinstance(axis, IterVar):
            reason = "it is not an axis of this stage; s[T].op.axis gives a stage's present axes"
        else:
            reason = f"it is a {type(axis).__name__}, not an axis"
        raise self.refusal(
            f"{verb} `{getattr(axis, 'name', axis)}` of",
            reason,
            f"the stage's loops are {names(self.leaves) or 'none'}",
        )

    def heirs(self, axis: IterVar) -> list[IterVar]:
        """The loops that an axis has become."""
        found = {axis}
        if self.layout is not None and axis in set(self.op.axis):
            found.update(self.layout.axes)
        for relation in self.relations:
            if isinstance(relation, Split) and relation.parent in found:
                found |= {relation.outer, relation.inner}
            elif isinstance(relation, Fuse) and found.intersection(relation.parts):
                found.add(relation.fused)
            elif isinstance(relation, Skew) and relation.inner in found:
                found.add(relation.skewed)
        return [leaf for leaf in self.leaves if leaf in found]

    def successor(self, axis: IterVar | None) -> IterVar | None:
        """The loop that takes over what was attached at `axis`: the inner one, as in TVM."""
        if axis is None:
            return self.leaves[-1] if self.leaves else None
        if self.layout is not None and self.layout.axes and axis in set(self.op.axis):
            axis = self.layout.axes[-1]
        for relation in self.relations:
            if isinstance(relation, Split) and relation.parent is axis:
                axis = relation.inner
            elif isinstance(relation, Fuse) and axis in set(relation.parts):
                axis = relation.fused
            elif isinstance(relation, Skew) and relation.inner is axis:
                axis = relation.skewed
        return axis if axis in set(self.leaves) else None


def names(axes: Iterable[IterVar]) -> str:
    return ", ".join(f"`{axis.name}`" for axis in axes)


@dataclass(frozen=True, eq=False)
class State:
    """Every stage, producers first, by the operation that identifies it."""

    stages: Mapping[Operation, StageState]
    outputs: tuple[Operation, ...]

    def __getitem__(self, key: Operation) -> StageState:
        return self.stages[key]

    def __iter__(self) -> Iterator[StageState]:
        return iter(self.stages.values())

    def changed(self, stage: StageState, **changes: Any) -> State:
        if (call := current_call()) is not None:
            changes |= {"made_by": call, "previous": self[stage.key]}
        stages = StageMap.of(self.stages).changed(stage.key, replace(stage, **changes))
        return replace(self, stages=stages)

    def inserted(self, stage: StageState, before: Operation) -> State:
        """Adds a stage. One that reads a recurrence's state or cell joins that cell."""
        homes = [home for each in stage.op.input_tensors if (home := self[each.op].home)]
        home = min(homes, key=lambda each: each.parent.serial, default=None)
        place = self[before].attachment if home and self[before].home is home else home
        place = place or home
        stage = replace(stage, made_by=current_call(), home=home, attachment=place)
        return replace(self, stages=StageMap.of(self.stages).inserted(stage.key, stage, before))

    def needed_by(self, wanted: Iterable[Operation]) -> State:
        """Just these stages and all that they read."""
        live = set(wanted)
        pending = list(live)
        while pending:
            stage = self[pending.pop()]
            found = {*(tensor.op for tensor in stage.op.input_tensors), *stage.key.partners}
            pending += found - live
            live |= found
        return replace(self, stages={each.key: each for each in self if each.key in live})

    def restarted(self, key: Operation, used: Iterable[Any]) -> State:
        """Gives a stage its plain loops back, if a call that uses these axes expects them.

        In TVM, cache_write and rfactor undo the stage's splits and fuses. Here they keep them,
        unless the next call on its loops names a declared axis that they had replaced.
        """
        stage = self[key]
        if stage.inherited is not stage.leaves:
            return self
        gone = set(stage.spatial_roots) - set(stage.leaves)
        if not any(each is axis or each is axis.var for each in used for axis in gone):
            return self
        leaves = (*stage.spatial_roots, *stage.op.reduce_axis)
        return self.changed(stage.with_leaves(leaves), relations=())

    @property
    def variables(self) -> list[Var]:
        """The sizes and scalars in the stages' shapes and definitions, as users hold them."""
        parts = (x for each in self for x in (*each.op.extents, *each.op.expressions))
        found = {each for part in parts for each in part.free if each.is_parameter}
        return in_order({each if each.narrow is None else each.narrow for each in found})

    def find(self, what: Any) -> StageState:
        """The stage of a tensor or an operation, whether as declared or as now defined."""
        op = what.op if isinstance(what, Tensor) else what
        if isinstance(op, Operation):
            found = self.stages.get(op) or next((each for each in self if each.op is op), None)
            if found is not None:
                return found
        raise ScheduleError(
            f"{what!r} is not in this schedule ({user_location()})",
            "a schedule holds the operations given to te.create_schedule and all that they read",
        )

    def readers(self) -> dict[Operation, list[StageState]]:
        """For each stage, those whose definitions read it."""
        found: dict[Operation, list[StageState]] = {key: [] for key in self.stages}
        for stage in self:
            for producer in dict.fromkeys(tensor.op for tensor in stage.op.input_tensors):
                found[producer].append(stage)
        return found


def initial_state(ops: Sequence[Operation], outputs: Sequence[Operation]) -> State:
    """Plain loops for these operations, with each recurrence's cell inside its loops."""
    stages = {op: StageState.fresh(op) for op in ops}
    for op in ops:
        if op.partners:
            axis = None if op.is_opaque else op.axis[0]
            links = tuple(Sharing(each, axis, None) for each in op.partners)
            stages[op] = replace(stages[op], sharing=links)
        if op.carry is None or any(each.serial > op.serial for each in op.partners):
            continue
        home = Attachment(op, op.axis[0] if op.carry.is_scan else None, op.location)
        members = [*op.partners, op]
        for each in cell_of(members):
            if stages[each].home is None:
                stages[each] = replace(stages[each], home=home, attachment=home)
        for each in (x.carry.state.op for x in members if x.carry and x.carry.state.op in stages):
            if stages[each].home is not None:
                raise ScheduleError(
                    f"`{each.name}` is the state of two scans ({user_location()})",
                    "give each scan a placeholder and an update of its own",
                )
            stages[each] = replace(stages[each], home=home)
    return State(stages, tuple(outputs))
