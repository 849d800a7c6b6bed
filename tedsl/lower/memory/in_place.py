"""Proves that a stage may write over one of its inputs: no byte is read after it is overwritten."""

from collections.abc import Sequence
from dataclasses import replace

from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.lower.memory.liveness import lifetimes
from tedsl.lower.program import Footprint, Nest, Program
from tedsl.schedule.analysis.dependences import Writes
from tedsl.schedule.analysis.groups import classes
from tedsl.schedule.analysis.model import StageModel, Use
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.sets import polyhedra as poly


def prove_in_place(program: Program) -> Program:
    def proved(nest: Nest) -> Nest:
        answers = (pair for pair in nest.role.questions if can_overwrite(program, nest, *pair))
        return replace(nest, overwrites=tuple(answers))

    return program.each_nest(proved)


def permissions(
    nests: Sequence[Nest], footprints: Sequence[Footprint]
) -> dict[Buffer, tuple[Buffer, ...]]:
    """For each buffer, the temporaries that die in its first writer and that it may overwrite."""
    live, found = lifetimes(footprints), dict[Buffer, tuple[Buffer, ...]]()
    for position, nest in enumerate(nests):
        for written, source in nest.overwrites:
            is_used = written in live and source in live
            if is_used and live[written][0] == position == live[source][1]:
                found[written] = *found.get(written, ()), source
    return found


def can_overwrite(program: Program, nest: Nest, written: Buffer, source: Buffer) -> bool:
    """Whether the nest computes the same with both buffers starting at one address."""
    model = nest.model
    if model is None or written is source or model.is_rigid or model.update:
        return False
    if model.group:
        return _is_read_first(program, model.members, written, source)
    own = program.storage[model.stage.key]
    if own.circular:
        return False
    output = next(at for at in range(len(own.buffers)) if own.home(at).base is written)
    tensors = ((use, use.access.read.tensor) for inner in model.family() for use in inner.uses)
    uses = [use for use, t in tensors if program.storage[t.op].home(t.value_index).base is source]
    with sessions.optional():
        return not any(_may_conflict(program, model, output, use) for use in uses)
    return False


def _is_read_first(
    program: Program, members: Sequence[StageModel], written: Buffer, source: Buffer
) -> bool:
    """For maps that share all their loops: whether an element is read only just before it goes."""
    depth = len(members[0].steps)
    if any(
        x.op.reduction or x.op.carry or x.attached or x.is_rigid or len(x.steps) != depth
        for x in members
    ):
        return False
    if any(each.steps_shared_with(members[0]) < len(each.loops) for each in members):
        return False
    order = [each for part in classes(members, depth) for each in part]
    homes = [(x, at) for x in order for at in range(len(x.values))]
    writers = [(x, at) for x, at in homes if program.storage[x.stage.key].home(at).base is written]
    # Other iterations write other addresses, provided that the reader makes only the writer's.
    if len(writers) != 1 or not all(x.elements.is_subset(writers[0][0].elements) for x in members):
        return False
    ((writer, output),) = writers
    address = program.storage[writer.stage.key].offset(writer.element, output)
    for model in order:
        for read in (use.access.read for use in model.uses):
            theirs, at = program.storage[read.tensor.op], read.tensor.value_index
            is_same = (
                theirs.offset(read.indices, at) is address
                and read.dtype.bytes == written.dtype.bytes
            )
            is_early = order.index(model) <= order.index(writer)
            if theirs.home(at).base is source and not (is_same and is_early):
                return False
    return True


def _may_conflict(program: Program, model: StageModel, output: int, use: Use) -> bool:
    read = use.access.read
    own, theirs = program.storage[model.stage.key], program.storage[read.tensor.op]
    width, read_width = own.buffers[output].dtype.bytes, read.dtype.bytes
    write_at, read_at = (
        own.offset(model.element, output),
        theirs.offset(read.indices, read.tensor.value_index),
    )
    is_own_read = use.site.model is model and model.op.reduction is None
    if is_own_read and write_at is read_at and width == read_width:
        return False
    writes = Writes(model)
    twin = writes.twin
    if affine.is_affine(write_at) and affine.is_affine(read_at):
        distance = index.sub(index.mul(twin(write_at), width), index.mul(read_at, read_width))
        overlap: list[Expr] = [
            affine.relation("gt", distance, -width),
            affine.relation("lt", distance, read_width),
        ]
    elif _same_arrangement(own, theirs) and width == read_width:
        pairs = zip(own.place(model.element), theirs.place(read.indices), strict=True)
        overlap = list(
            filter(affine.is_affine, (affine.relation("eq", twin(a), b) for a, b in pairs))
        )
    else:
        return True
    clashes = writes.beside(use.instances, use.site)
    clashes &= poly.where([*overlap, *use.access.guard.conditions])
    cases = writes.may_precede(use.site, lockstep=True)
    return any(not (clashes & poly.where(case.conditions)).is_empty() for case in cases)


def _same_arrangement(a: Storage, b: Storage) -> bool:
    """Whether two elements share an address only if they have the same indices."""
    if a.window is not None or b.window is not None:
        return False
    first, second = a.buffers[0].strides, b.buffers[0].strides
    return len(first) == len(second) and all(x is y for x, y in zip(first, second, strict=True))
