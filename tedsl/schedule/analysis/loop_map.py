"""Works out a stage's loops from its splits and fuses, and its axes as functions of those loops.

A split is affine, so its tail is simply a constraint. A fuse is not (nor is a split by a symbolic
factor): its parts become variables of their own, which the program recovers by div and mod.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp
from tedsl.ir import index
from tedsl.ir.expr import Binary, Compare, Expr, Var, postorder
from tedsl.ir.rewrite import substitute, substituter
from tedsl.schedule.sets.affine import is_affine, relation, within
from tedsl.schedule.sets.boxes import Range, range_of
from tedsl.schedule.state import Fuse, Skew, Split, StageState


@dataclass(frozen=True, eq=False)
class Loop:
    axis: IterVar
    variable: Var
    extent: Expr

    @property
    def is_reduce(self) -> bool:
        return self.axis.is_reduce

    @property
    def variables(self) -> tuple[Var, ...]:
        return (self.variable,)


@dataclass(frozen=True, eq=False)
class Definition:
    """Variables computed from earlier ones.

    Where `requires` holds they satisfy `ensures`, which is all that loop generation knows of
    them. `link` relates them exactly to the earlier ones, when that relation is affine.
    `digits` are a whole and its outer and inner parts, which sort alike whatever the extents.
    """

    variables: tuple[Var, ...]
    values: tuple[Expr, ...]
    is_reduce: bool
    requires: tuple[Expr, ...] = ()
    ensures: tuple[Expr, ...] = ()
    link: tuple[Expr, ...] = ()
    digits: tuple[Expr, ...] = ()

    @property
    def needs(self) -> set[Var]:
        parts = (*self.values, *self.requires)
        return {each for part in parts for each in part.free if not each.is_parameter}


Step = Loop | Definition


@dataclass
class LoopMap:
    """`offsets` gives each axis, counted from the start of its range, in terms of the steps."""

    steps: list[Step] = field(default_factory=list)
    offsets: dict[IterVar, Expr] = field(default_factory=dict)
    extents: dict[IterVar, Expr] = field(default_factory=dict)
    constraints: list[tuple[bool, Compare]] = field(default_factory=list)
    ranges: Mapping[IterVar, Range] = field(default_factory=dict)

    @property
    def loops(self) -> list[Loop]:
        return [step for step in self.steps if isinstance(step, Loop)]

    def expanded(self, value: Expr) -> Expr:
        """An expression in terms of the loop variables alone."""
        for step in reversed(self.steps):
            if isinstance(step, Definition):
                value = substitute(value, dict(zip(step.variables, step.values, strict=True)))
        return value


def split_extents(split: Split, extent: Expr, exact: bool) -> tuple[Expr, Expr]:
    """The outer and inner extents. Unless `exact`, a factor past the extent is cut down to it."""
    inner = split.factor
    if inner is None:
        assert split.parts is not None
        inner = index.ceildiv(extent, split.parts)
        if index.constant(inner) is None:
            return split.parts, inner
    elif not exact and index.constant(extent) is not None and index.constant(inner) is not None:
        inner = index.minimum(inner, extent)
    return index.ceildiv(extent, index.maximum(inner, 1)), inner


def skewed_extent(outer: Expr, inner: Expr, factor: int) -> Expr:
    return index.maximum(index.add(inner, index.mul(index.sub(outer, 1), abs(factor))), 0)


def _skew_shift(skew: Skew, outer: Expr, extents: Mapping[IterVar, Expr]) -> Expr:
    """What a skew adds to its inner loop. It is never negative."""
    least = index.sub(extents[skew.outer], 1) if skew.factor < 0 else index.ZERO
    return index.mul(index.sub(outer, least), skew.factor)


def _directed(stage: StageState, axis: IterVar, covered: Range, offset: Expr) -> Expr:
    """The value of a spatial root axis, `offset` iterations into its range."""
    return (
        index.sub(covered.last, offset)
        if axis in _downward(stage)
        else index.add(covered.origin, offset)
    )


def _downward(stage: StageState) -> set[IterVar]:
    return {stage.op.axis[at] for at in stage.op.carry.downward} if stage.op.carry else set()


def declared_ranges(stage: StageState) -> dict[IterVar, Range]:
    """The range of each root axis when the whole stage is computed.

    A reduce axis gets the longest that its range ever is, unless that depends on data.
    """
    ranges = {axis: Range(axis.start, axis.extent) for axis in stage.spatial_roots}
    op = stage.definition
    limits = {axis.index: Range(axis.start, axis.extent) for axis in op.axis}
    for axis, (start, stop) in zip(
        op.reduce_axis, op.reduction.ranges if op.reduction else (), strict=True
    ):
        length = index.sub(stop, start)
        if is_affine(start) and is_affine(stop) and length.free & op_axes(op) <= limits.keys():
            length = range_of(length, limits).last
            if (start.free | stop.free) & op_axes(op) <= limits.keys():
                first = range_of(start, limits).origin
                limits[axis.index] = Range(first, index.sub(range_of(stop, limits).last, first))
        ranges[axis] = Range(start, index.maximum(length, 0))
    return ranges


def op_axes(op: ComputeOp) -> set[Var]:
    return {axis.index for axis in (*op.axis, *op.reduce_axis)}


def declared_loops(stage: StageState) -> tuple[LoopMap, dict[Var, Expr]]:
    """The loops and the axes' values for the whole stage, as they are before it is attached."""
    loops = loop_map(stage, declared_ranges(stage))
    return loops, root_values(stage, loops)


def loop_map(
    stage: StageState,
    ranges: Mapping[IterVar, Range],
    transparent: Collection[IterVar] = (),
    shared: Sequence[Var] = (),
) -> LoopMap:
    """Fuses that involve a loop in `transparent` are written out in place, not as definitions.

    The first loops take the variables in `shared`, and nothing comes between those loops.
    """
    extents = {axis: covered.extent for axis, covered in ranges.items()}
    exact = any(mark.kind == "tensorized" for mark in stage.marks.values())
    for each in stage.relations:
        if isinstance(each, Split):
            extents[each.outer], extents[each.inner] = split_extents(
                each, extents[each.parent], exact
            )
        elif isinstance(each, Skew):
            extents[each.skewed] = skewed_extent(
                extents[each.outer], extents[each.inner], each.factor
            )
        else:
            extents[each.fused] = index.mul(*(extents[part] for part in each.parts))

    def fresh(axis: IterVar) -> Var:
        return index.counter(axis.name, 0, extents[axis])

    variables = [*shared, *map(fresh, stage.leaves[len(shared) :])]
    loops = [Loop(x, each, extents[x]) for x, each in zip(stage.leaves, variables, strict=True)]
    result = LoopMap(
        offsets={loop.axis: loop.variable for loop in loops}, extents=extents, ranges=ranges
    )
    offsets = result.offsets
    in_place = {loop.variable for loop in loops if loop.axis in set(transparent)}
    definitions: list[Definition] = []
    for each in reversed(stage.relations):
        if isinstance(each, Split):
            offsets[each.parent] = _unsplit(each, offsets, extents[each.inner], definitions)
        elif isinstance(each, Skew):
            shift = _skew_shift(each, offsets[each.outer], extents)
            offsets[each.inner] = index.sub(offsets[each.skewed], shift)
        elif each.outer is not None and each.inner is not None:
            fused, width = offsets[each.fused], extents[each.inner]
            parts = index.floordiv(fused, width), index.floormod(fused, width)
            if fused.free.isdisjoint(in_place):
                names = fresh(each.outer), fresh(each.inner)
                definitions.append(_unfuse(each, names, parts, fused, extents))
                parts = names
            offsets[each.outer], offsets[each.inner] = parts
    for axis, offset in offsets.items():
        result.constraints += [(axis.is_reduce, each) for each in within(offset, 0, extents[axis])]
    result.steps = _interleaved(loops, definitions, len(shared))
    return result


def _unsplit(
    split: Split, offsets: Mapping[IterVar, Expr], factor: Expr, definitions: list[Definition]
) -> Expr:
    base = index.mul(offsets[split.outer], factor)
    if index.constant(factor) is None:
        name = Var(f"{split.parent.name}.base", base.dtype, (0, float("inf")))
        requires = (relation("ge", offsets[split.outer], 0),)
        ensures = (relation("ge", name, 0),)
        outer, inner = offsets[split.outer], offsets[split.inner]
        digits = index.add(name, inner), outer, inner
        is_reduce = split.parent.is_reduce
        definitions.append(Definition((name,), (base,), is_reduce, requires, ensures, (), digits))
        base = name
    return index.add(base, offsets[split.inner])


def _unfuse(
    fuse: Fuse,
    names: tuple[Var, Var],
    values: tuple[Expr, Expr],
    fused: Expr,
    extents: Mapping[IterVar, Expr],
) -> Definition:
    height, width = (extents[part] for part in fuse.parts)
    rejoined = index.add(index.mul(names[0], width), names[1])
    return Definition(
        names,
        values,
        fuse.fused.is_reduce,
        requires=tuple(within(fused, 0, extents[fuse.fused])),
        ensures=(*within(names[0], 0, height), *within(names[1], 0, width)),
        link=() if index.constant(width) is None else (relation("eq", fused, rejoined),),
        digits=(fused, *names),
    )


def _interleaved(loops: list[Loop], definitions: list[Definition], first: int) -> list[Step]:
    """Each definition as soon as all that it needs is known, but after the `first` loops."""
    steps: list[Step] = []
    own = {loop.variable for loop in loops}.union(*(each.variables for each in definitions))
    known: set[Var] = set()
    for loop in loops:
        steps.append(loop)
        known.add(loop.variable)
        for definition in list(definitions) if len(steps) >= first else ():
            if definition.needs & own <= known:
                steps.append(definition)
                known.update(definition.variables)
                definitions.remove(definition)
    return steps


def loop_positions(stage: StageState, loops: LoopMap) -> dict[IterVar, Expr]:
    """The inverse of `root_values`: the iteration of each loop, in terms of the declared axes."""
    values: dict[IterVar, Expr] = {x: x.index for x in (*stage.op.axis, *stage.op.reduce_axis)}
    if stage.layout is not None and stage.layout.axes:
        values |= dict(zip(stage.layout.axes, stage.layout.indices, strict=True))
    positions = {
        axis: index.sub(values[axis], covered.origin) for axis, covered in loops.ranges.items()
    }
    positions |= {x: index.sub(loops.ranges[x].last, x.index) for x in _downward(stage)}
    extents = loops.extents
    for each in stage.relations:
        match each:
            case Split(parent, outer, inner):
                positions[outer] = index.floordiv(positions[parent], extents[inner])
                positions[inner] = index.floormod(positions[parent], extents[inner])
            case Skew(outer, inner, skewed):
                shift = _skew_shift(each, positions[outer], extents)
                positions[skewed] = index.add(positions[inner], shift)
            case Fuse(outer, inner, fused) if outer is not None and inner is not None:
                positions[fused] = index.add(
                    index.mul(positions[outer], extents[inner]), positions[inner]
                )
            case Fuse(fused=fused):
                positions[fused] = index.ZERO
    return positions


def root_values(stage: StageState, loops: LoopMap) -> dict[Var, Expr]:
    """Each declared axis in terms of the steps. A reduce axis's origin may mention earlier axes."""
    ranges = loops.ranges
    values: dict[Var, Expr] = {
        axis.index: _directed(stage, axis, ranges[axis], loops.offsets[axis])
        for axis in stage.spatial_roots
    }
    if stage.layout is not None and stage.layout.axes:
        pairs = zip(stage.op.axis, stage.layout.inverse, strict=True)
        values |= {axis.index: substitute(value, values) for axis, value in pairs}
    for axis in stage.op.reduce_axis:
        values[axis.index] = index.add(substitute(ranges[axis].origin, values), loops.offsets[axis])
    return values


def binder(stage: StageState, loops: LoopMap) -> Callable[[Expr], Expr]:
    """A function that puts an expression of the stage's axes in terms of its steps.

    It goes a split at a time. If `x` is split by 600 and the inner part by 16, then `x // 600` is
    the outermost loop. That shows only while the inner part is one variable, known to be below 600.
    """
    nodes = postorder(*stage.op.expressions)
    if not any(isinstance(each, Binary) and each.op.startswith("floor") for each in nodes):
        return substituter(root_values(stage, loops))
    names = {axis: index.counter(axis.name, 0, extent) for axis, extent in loops.extents.items()}
    steps = [substituter(root_values(stage, replace(loops, offsets={**names})))]
    for each in stage.relations:
        if isinstance(each, Split) and (factor := index.constant(loops.extents[each.inner])):
            whole = index.add(index.mul(names[each.outer], factor), names[each.inner])
            steps.append(substituter({names[each.parent]: whole}))
    steps.append(substituter({names[axis]: offset for axis, offset in loops.offsets.items()}))
    return lambda value: functools.reduce(lambda done, step: step(done), steps, value)
