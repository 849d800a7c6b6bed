"""Removes copies: a stage's buffer becomes a window on the buffer that it was copied from or to."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from tedsl.compute.reshaping import is_reshape
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir import builder, index
from tedsl.ir.buffer import Buffer, row_major
from tedsl.ir.expr import Choice, Expr, IfThenElse, Read
from tedsl.lower.program import Nest, Program
from tedsl.schedule.analysis.accesses import declared_set
from tedsl.schedule.analysis.clusters import Cluster, Demanded
from tedsl.schedule.analysis.storage import Storage, Window
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set


def _simple_stage(nest: Nest) -> Demanded | None:
    """A nest's stage, if it has only one, which is one value with no reduction."""
    if nest.cluster is None or len(nest.cluster.parts) > 1:
        return None
    (part,) = nest.cluster.parts
    is_plain = part.op.reduction is None and len(part.op.body) == 1
    return part if is_plain and not (part.is_rigid or part.op.carry) else None


def _intrinsic_operands(program: Program) -> set[Operation]:
    """What tensorized stages read and write. An intrinsic may rely on their strides and offsets."""
    found: set[Operation] = set()
    for nest in program.nests:
        for part in nest.cluster.parts if nest.cluster else ():
            if part.is_rigid:
                found |= {part.stage.key, *(each.op for each in part.op.input_tensors)}
    return found


def _keeps_offsets(window: Window, storage: Storage) -> bool:
    pairs = zip(window.strides, storage.buffers[0].strides, strict=True)
    return window.offset is index.ZERO and all(a is b for a, b in pairs)


def _fixed_gap(gap: Expr, points: Set) -> Expr | None:
    """The value of an index, if it is the same at all these points."""
    if affine.is_size(gap):
        return gap
    if not affine.is_affine(gap):
        return None
    low, high = poly.extremes(points, gap)
    return index.lift(int(low)) if low == high else None


def _pieces(value: Expr, points: Set) -> Iterator[tuple[Read, Set]]:
    """The parts of a stage that are plain copies, each with the read that it copies."""
    pending = [(value, points)]
    while pending:
        value, points = pending.pop()
        if isinstance(value, IfThenElse) and affine.is_affine(value.condition):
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
    producers = {x.stage.key: x for y in program.nests if y.cluster for x in y.cluster.members}

    def absorbing(part: Demanded) -> tuple[Demanded | None, dict[Operation, Storage]]:
        """What is left of a stage, if anything, and the new storage of its producers."""
        remaining, moved = part.needed, dict[Operation, Storage]()
        # A view is free whatever its source, so a stage that can become one is left to do so.
        is_view = _window_on(part, storage, fixed) is not None
        for read, points in () if is_view else _pieces(part.op.body[0], part.needed):
            op = read.tensor.op
            source, own = moved.get(op, storage[op]), storage[part.stage.key]
            is_free = source.window is None and source.buffers[0] not in fixed
            if op not in producers or len(source.buffers) > 1 or source.circular or not is_free:
                continue
            window = _window_in(part, own, read, points, producers[op], source)
            if window is not None and (op not in rigid or _keeps_offsets(window, source)):
                moved[op] = replace(source, window=window)
                remaining = (remaining - points).coalesce()
        if not moved:
            return part, moved
        return None if remaining.is_empty() else _remainder(part, remaining), moved

    nests: list[Nest] = []
    # Consumers first, so that a concatenation has its own place before its parts take theirs.
    for nest in reversed(program.nests):
        left = whole = _simple_stage(nest)
        # An update of its own donor has next to nothing to copy.
        donor = program.interface.donated.get(whole.stage.key.outputs[0]) if whole else None
        if whole is not None and not (donor is not None and _keeps(whole, donor)):
            with sessions.optional():
                left, moved = absorbing(whole)
                storage |= moved
        if whole is None or left is whole:
            nests.append(nest)
        elif left is not None:
            nests.append(replace(nest, cluster=Cluster((left,), whole.needed), model=None))
    return replace(program, nests=tuple(reversed(nests)), storage=storage)


def _keeps(part: Demanded, donor: Tensor) -> bool:
    value = part.op.body[0]
    return isinstance(value, Choice) and value.otherwise is Read(
        donor, tuple(axis.index for axis in part.op.axis)
    )


def _remainder(part: Demanded, remaining: Set) -> Demanded:
    """The stage on just what is left for it to do, without the branches that are never taken."""

    def pruned(value: Expr, points: Set) -> Expr:
        if not isinstance(value, IfThenElse) or not affine.is_affine(value.condition):
            return value
        taken = poly.where([value.condition])
        inside, outside = points & taken, points - taken
        if inside.is_empty() or outside.is_empty():
            return pruned(value.otherwise if inside.is_empty() else value.then, points)
        return builder.if_then_else(
            value.condition, pruned(value.then, inside), pruned(value.otherwise, outside)
        )

    stage = replace(part.stage, op=part.op.mapped(lambda value: pruned(value, remaining)))
    return Demanded(stage, remaining)


def _window_in(
    part: Demanded, own: Storage, read: Read, points: Set, producer: Demanded, source: Storage
) -> Window | None:
    """Where the producer would have to live for this copy to have nothing to do."""
    home = own.home()
    if not all(map(affine.is_affine, read.indices)):
        is_whole = is_reshape(part.op) and declared_set(part.op).is_subset(points)
        if not is_whole or not (_is_declared(own, part) and _is_declared(source, producer)):
            return None
        return Window(home.base, home.offset, source.buffers[0].strides)
    address = own.offset([axis.index for axis in part.op.axis])
    stored = source.place(read.indices)
    for strides in (source.buffers[0].strides, home.strides):
        if len(strides) == len(stored):
            offset = _fixed_gap(index.sub(address, index.dot(stored, strides)), points)
            if offset is not None:
                is_whole = _copies_all(producer, read, points)
                return Window(home.base, offset, strides) if is_whole else None
    return None


def _is_declared(storage: Storage, part: Demanded) -> bool:
    """Whether a stage is stored whole and compact, in row-major order."""
    axes = [axis.index for axis in part.op.axis]
    gap = index.sub(storage.offset(axes), index.dot(axes, row_major(part.op.extents)))
    return index.interval(index.sub(gap, storage.home().offset)) == (0, 0)


def _copies_all(producer: Demanded, read: Read, points: Set) -> bool:
    axes = [axis.index for axis in producer.op.axis]
    return producer.needed.is_subset(poly.keep(poly.image(points, axes, read.indices), axes))


def copies_to_views(program: Program) -> Program:
    """A copy, a reshape or a contiguous slice becomes another name for its source."""
    storage = dict(program.storage)
    pinned = program.fixed | {each.window.base for each in storage.values() if each.window}
    rigid = _intrinsic_operands(program)
    nests = []
    for nest in program.nests:
        if (part := _simple_stage(nest)) is not None:
            key, window = part.stage.key, None
            with sessions.optional():
                window = _window_on(part, storage, pinned)
            if window is not None and (key not in rigid or _keeps_offsets(window, storage[key])):
                storage[key] = replace(storage[key], window=window)
                continue
        nests.append(nest)
    return replace(program, nests=tuple(nests), storage=storage)


def _window_on(
    part: Demanded, storage: Mapping[Operation, Storage], pinned: Collection[Buffer]
) -> Window | None:
    """If a stage is a copy: the part of its source that holds the same, in the same order."""
    read, own = part.op.body[0], storage[part.stage.key]
    is_free = own.window is None and own.buffers[0] not in pinned
    if not isinstance(read, Read) or not is_free or part.needed.is_empty():
        return None
    source, output = storage[read.tensor.op], read.tensor.value_index
    address = own.offset([axis.index for axis in part.op.axis])
    place, base = source.offset(read.indices, output), source.home(output).base
    if (offset := _fixed_gap(index.sub(place, address), part.needed)) is not None:
        return Window(base, offset, own.buffers[0].strides)
    if not is_reshape(part.op) or not _is_declared(own, part):
        return None
    # A reshape also keeps any gaps between its source's rows, unless it joins those rows.
    strides = []
    for axis in part.op.axis:
        stride, place = index.linear_in(place, axis.index) or (axis.index, place)
        strides.append(stride)
    is_regular = all(map(affine.is_size, (place, *strides)))
    is_dense = all(each is index.ONE for each in strides[-1:])
    return Window(base, place, tuple(strides)) if is_regular and is_dense else None
