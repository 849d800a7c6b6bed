"""Removes copies: a stage's buffer becomes a window on the buffer that it was copied from or to."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from tedsl.compute.reshaping import is_reshape
from tedsl.compute.tensor import Operation
from tedsl.ir import builder, index
from tedsl.ir.buffer import Buffer, row_major
from tedsl.ir.expr import Expr, IfThenElse, Read
from tedsl.lower.program import Nest, Program
from tedsl.schedule.analysis.bounds import declared_set
from tedsl.schedule.analysis.model import StageModel, model_stage
from tedsl.schedule.analysis.storage import Storage, Window
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set


def _is_simple(model: StageModel | None) -> bool:
    """Whether a stage is one value with no reduction, and nothing else lives in its loops."""
    return (
        model is not None
        and model.op.reduction is None
        and len(model.values) == 1
        and not model.attached
        and not (model.is_rigid or model.group or model.op.carry)
    )


def _intrinsic_operands(program: Program) -> set[Operation]:
    """What tensorized stages read and write. An intrinsic may rely on their strides and offsets."""
    found: set[Operation] = set()
    for nest in program.nests:
        for model in nest.model.family() if nest.model else ():
            if model.is_rigid:
                found |= {model.stage.key, *(use.access.read.tensor.op for use in model.uses)}
    return found


def _keeps_offsets(window: Window, storage: Storage) -> bool:
    pairs = zip(window.strides, storage.buffers[0].strides, strict=True)
    return window.offset is index.ZERO and all(a is b for a, b in pairs)


def _fixed_gap(gap: Expr, points: Set) -> Expr | None:
    """The value of an index, if it is the same at all these points."""
    if poly.is_size(gap):
        return gap
    if not poly.is_affine(gap):
        return None
    low, high = poly.extremes(points, gap)
    return index.lift(int(low)) if low == high else None


def _pieces(value: Expr, points: Set) -> Iterator[tuple[Read, Set]]:
    """The parts of a stage that are plain copies, each with the read that it copies."""
    pending = [(value, points)]
    while pending:
        value, points = pending.pop()
        if isinstance(value, IfThenElse) and poly.is_affine(value.condition):
            taken = poly.where([value.condition])
            pending += [
                (value.otherwise, (points - taken).coalesce()),
                (value.then, points & taken),
            ]
        elif isinstance(value, Read) and not points.is_empty():
            yield value, points


def write_into_consumers(program: Program) -> Program:
    """Producers of a concatenation, a padding or a reshaped output write straight into it."""
    storage = dict(program.storage)
    fixed, rigid = program.fixed, _intrinsic_operands(program)
    producers = {x.stage.key: x for nest in program.nests if nest.model for x in nest.model.members}

    def absorbing(model: StageModel) -> tuple[StageModel | None, dict[Operation, Storage]]:
        """What is left of a stage, if anything, and the new storage of its producers."""
        remaining, moved = model.needed, dict[Operation, Storage]()
        # A view is free whatever its source, so a stage that can become one is left to do so.
        is_view = _window_on(model, storage, fixed) is not None
        for read, points in () if is_view else _pieces(model.op.body[0], model.needed):
            op = read.tensor.op
            source, own = moved.get(op, storage[op]), storage[model.stage.key]
            is_free = source.window is None and source.buffers[0] not in fixed
            if op not in producers or len(source.buffers) > 1 or source.circular or not is_free:
                continue
            window = _window_in(model, own, read, points, producers[op], source)
            if window is not None and (op not in rigid or _keeps_offsets(window, source)):
                moved[op] = replace(source, window=window)
                remaining = (remaining - points).coalesce()
        if not moved:
            return model, moved
        return None if remaining.is_empty() else _remainder(model, remaining), moved

    nests: list[Nest] = []
    # Consumers first, so that a concatenation has its own place before its parts take theirs.
    for nest in reversed(program.nests):
        model = nest.model
        if model is not None and _is_simple(model):
            with poly.optional():
                model, moved = absorbing(model)
                storage |= moved
        if model is nest.model or model is not None:
            nests.append(nest if model is nest.model else replace(nest, model=model))
    return replace(program, nests=tuple(reversed(nests)), storage=storage)


def _remainder(model: StageModel, remaining: Set) -> StageModel:
    """The stage on just what is left for it to do, without the branches that are never taken."""

    def pruned(value: Expr, points: Set) -> Expr:
        if not isinstance(value, IfThenElse) or not poly.is_affine(value.condition):
            return value
        taken = poly.where([value.condition])
        inside, outside = points & taken, points - taken
        if inside.is_empty() or outside.is_empty():
            return pruned(value.otherwise if inside.is_empty() else value.then, points)
        return builder.if_then_else(
            value.condition, pruned(value.then, inside), pruned(value.otherwise, outside)
        )

    stage = replace(model.stage, op=model.op.mapped(lambda value: pruned(value, remaining)))
    return model_stage(stage, None, remaining, model.ranges)


def _window_in(
    model: StageModel, own: Storage, read: Read, points: Set, producer: StageModel, source: Storage
) -> Window | None:
    """Where the producer would have to live for this copy to have nothing to do."""
    home = own.home()
    if not all(map(poly.is_affine, read.indices)):
        is_whole = is_reshape(model.op) and declared_set(model.op).is_subset(points)
        if not is_whole or not (_is_declared(own, model) and _is_declared(source, producer)):
            return None
        return Window(home.base, home.offset, source.buffers[0].strides)
    address = own.offset([axis.index for axis in model.op.axis])
    stored = source.place(read.indices)
    for strides in (source.buffers[0].strides, home.strides):
        if len(strides) == len(stored):
            offset = _fixed_gap(index.sub(address, index.dot(stored, strides)), points)
            if offset is not None:
                is_whole = _copies_all(producer, read, points)
                return Window(home.base, offset, strides) if is_whole else None
    return None


def _is_declared(storage: Storage, model: StageModel) -> bool:
    """Whether a stage is stored whole and compact, in row-major order."""
    axes = [axis.index for axis in model.op.axis]
    gap = index.sub(storage.offset(axes), index.dot(axes, row_major(model.op.extents)))
    return index.interval(index.sub(gap, storage.home().offset)) == (0, 0)


def _copies_all(producer: StageModel, read: Read, points: Set) -> bool:
    axes = [axis.index for axis in producer.op.axis]
    return producer.needed.is_subset(poly.keep(poly.image(points, axes, read.indices), axes))


def copies_to_views(program: Program) -> Program:
    """A copy, a reshape or a contiguous slice becomes another name for its source."""
    storage = dict(program.storage)
    pinned = program.fixed | {each.window.base for each in storage.values() if each.window}
    rigid = _intrinsic_operands(program)
    nests = []
    for nest in program.nests:
        model = nest.model
        if model is not None and _is_simple(model):
            key, window = model.stage.key, None
            with poly.optional():
                window = _window_on(model, storage, pinned)
            if window is not None and (key not in rigid or _keeps_offsets(window, storage[key])):
                storage[key] = replace(storage[key], window=window)
                continue
        nests.append(nest)
    return replace(program, nests=tuple(nests), storage=storage)


def _window_on(
    model: StageModel, storage: Mapping[Operation, Storage], pinned: Collection[Buffer]
) -> Window | None:
    """If a stage is a copy: the part of its source that holds the same, in the same order."""
    read, own = model.op.body[0], storage[model.stage.key]
    is_free = own.window is None and own.buffers[0] not in pinned
    if not isinstance(read, Read) or not is_free or model.needed.is_empty():
        return None
    source, output = storage[read.tensor.op], read.tensor.value_index
    address = own.offset([axis.index for axis in model.op.axis])
    offset = _fixed_gap(index.sub(source.offset(read.indices, output), address), model.needed)
    if offset is None:
        return None
    return Window(source.home(output).base, offset, own.buffers[0].strides)
