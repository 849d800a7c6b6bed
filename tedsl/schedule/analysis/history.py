"""How much of a recurrence's history is computed, and how much is stored.

A consumer that reads only the last step still needs every step computed, but not kept:

    u = allocate(float32[100, n])            u = allocate(float32[2, n])
    for t in range(100):                ->   for t in range(100):
        u[t, :] = f(u[t - 1, :])                 u[t % 2, :] = f(u[(t - 1) % 2, :])

One step is enough for a scan whose update reads only the element that it replaces.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tedsl.compute.tensor import Operation
from tedsl.ir import index
from tedsl.ir.expr import Expr, IfThenElse, Read, Var
from tedsl.ir.rewrite import substituter
from tedsl.schedule.analysis.accesses import declared_set
from tedsl.schedule.analysis.bounds import elements_read
from tedsl.schedule.analysis.dependences import Writes, own_uses
from tedsl.schedule.analysis.model import Site, StageModel, Use, tile_axes
from tedsl.schedule.analysis.storage import Storage, temporary_storage
from tedsl.schedule.sets import affine
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.boxes import Range
from tedsl.schedule.sets.polyhedra import Set


def check_history(model: StageModel, needed: Set) -> None:
    """Refuses a cell whose demand isl has had to widen beyond what its recurrence computes."""
    declared = declared_set(model.op)
    for use in own_uses(model, model.group or [model]):
        if use.site.model is not model and all(map(affine.is_affine, use.access.read.indices)):
            read = elements_read(use.instances, use.access, model.op) & declared
            if not read.is_subset(needed):
                raise model.stage.refusal(
                    "lower",
                    f"only part of it is computed, and `{use.site.model.stage.name}` may read more",
                    "attach that stage further in, or read all of the recurrence",
                    location=use.site.model.stage.made_by,
                )


def write_update_directly(model: StageModel, models: Mapping[Operation, StageModel]) -> None:
    """Has a scan's update write into the scan's own storage, if it computes just those elements."""
    value = model.values[0]
    if not isinstance(value, IfThenElse) or not isinstance(value.then, Read):
        return
    update = models.get(value.then.tensor.op)
    if update is None or update.site is None or update.stored_in is not None:
        return
    stage, site = update.stage, update.site
    is_plain = not (stage.layout or stage.alignments or stage.rolling or tile_axes(stage))
    if not is_plain or len(update.values) > 1 or update.op.carry or update.op.is_opaque:
        return
    is_inside = site.model is model or site.model.is_partner_of(model)
    deeper = [each for each in model.attached if each.site and each.site.depth > site.depth]
    if not is_inside or deeper or update.group or not site.contains(Site(model, len(model.steps))):
        return
    pairs = zip(value.then.indices, model.element, strict=True)
    if not all(a is b for a, b in pairs) or not affine.is_affine(value.condition):
        return
    later = model.elements & poly.where([value.condition, *site.links(model)])
    axes = [axis.index for axis in update.op.axis]
    copied = poly.keep(poly.image(later, axes, model.element), [*site.variables, *axes])
    is_exact = all(step.link for step in model.definitions if step.needs & {*site.variables})
    if is_exact and copied.is_equal(update.needed):
        model.update, update.stored_in = update, model.stage.key


def folded(model: StageModel, storage: Storage, outside: Iterable[Use]) -> Storage:
    """The storage with one dimension made circular, if that saves memory.

    `outside` are the reads by stages that run after the recurrence.
    """
    if model.stage.rolling or model.domain.is_empty() or tile_axes(model.stage):
        return storage
    writes, uses = Writes(model), list(own_uses(model, model.group or [model]))
    if any(tile_axes(use.site.model.stage) for use in (*uses, *outside)):
        return storage
    carry = model.op.carry
    assert carry is not None
    lanes = {x.variable for x in model.loops if model.stage.kind(x.axis) == "vectorized"}
    stored = _stored(storage, model.element)
    # A vector would wrap around in a dimension that moves with its lanes, so those come last.
    for at in sorted(range(len(stored)), key=lambda each: bool(stored[each].free & lanes)):
        sign = -1 if storage.layout is None and at in carry.downward else 1
        is_free = storage.layout is None and at in carry.free
        window = math.inf if is_free else _window(writes, storage, at, sign, uses, outside)
        if window == 2 and at == 0 and storage.layout is None:
            late = [each for each in uses if not _is_read_in_time(model, each)]
            window = _window(writes, storage, at, sign, late, outside)
        if window < index.interval(storage.ranges[at].extent)[1]:
            ranges = list(storage.ranges)
            ranges[at] = Range(index.ZERO, index.lift(int(window)))
            return replace(temporary_storage(model.stage, ranges), circular=frozenset([at]))
    return storage


def _is_read_in_time(model: StageModel, use: Use) -> bool:
    """Whether a read of a scan's last step is done before its update would overwrite that element.

    The update writes each element once, and after all the stages that it reads.
    """
    update, reader, (step, *place) = model.update, use.site.model, use.access.read.indices
    if update is None or update.site is None or update.op.reduction or update.attached:
        return False
    around, (time, *space) = {*update.site.variables}, model.element
    if any(each.free & around for each in space) or not time.free <= around:
        return False
    while reader.site is not None and not _is_same_site(reader.site, update.site):
        reader = reader.site.model
    if reader.site is None or reader.group:
        return False
    ahead = poly.where([affine.relation("ne", step, index.sub(update.site.model.element[0], 1))])
    if not affine.is_affine(step) or not (use.instances & ahead).is_empty():
        return False
    if reader is update:
        return all(a is b for a, b in zip(place, update.element[1:], strict=True))
    siblings = {x.stage.key: x for each in model.group or [model] for x in each.attached}
    before = [update]
    for each in before:
        read = (siblings.get(x.access.read.tensor.op) for y in each.family() for x in y.uses)
        before += [x for x in dict.fromkeys(read) if x is not None and x not in before]
    return reader in before


def _is_same_site(a: Site, b: Site) -> bool:
    return a.model is b.model and a.depth == b.depth


def _stored(storage: Storage, element: Sequence[Expr]) -> list[Expr]:
    if storage.layout is None:
        return list(element)
    bind = substituter(dict(zip(storage.layout.variables, element, strict=True)))
    return [bind(each) for each in storage.layout.indices]


def _window(
    writes: Writes, storage: Storage, at: int, sign: int, uses: list[Use], outside: Iterable[Use]
) -> float:
    """How far apart two elements must be along a dimension before they may share a place.

    An element further on than that is written after the first, and after its every read.
    """
    model, newer = writes.model, _stored(storage, writes.element)
    older = [Var("older") for _ in model.element]
    place = _stored(storage, older)
    distance = index.mul(index.sub(newer[at], place[at]), sign)
    aligned = [
        affine.relation("eq", a, b)
        for x, (a, b) in enumerate(zip(newer, place, strict=True))
        if x != at
    ]
    inside = [
        x for v, n in zip(older, model.op.extents, strict=True) for x in affine.within(v, 0, n)
    ]
    ahead = poly.where([*aligned, *inside, affine.relation("gt", distance, 0)])
    own = Site(model, len(model.steps))
    clashes: list[Set] = []
    for use in outside:
        read = poly.image(
            use.instances & poly.where(use.access.guard.conditions), older, use.access.read.indices
        )
        known = [*older, *(model.site.variables if model.site else ())]
        clashes.append(writes.points & poly.keep(read, known).remove_divs() & ahead)
    touches = [(model.elements, own, model.element)] + [
        (
            use.instances & poly.where(use.access.guard.conditions),
            use.site,
            [*use.access.read.indices],
        )
        for use in uses
    ]
    window = 1.0
    for instances, site, element in touches:
        pairs = writes.beside(poly.image(instances, older, element), site) & ahead
        clashes += [pairs & poly.where(case.conditions) for case in writes.may_precede(site)]
    for each in clashes:
        if not each.is_empty():
            window = max(window, poly.extremes(each, distance)[1] + 1)
            if window >= index.interval(storage.ranges[at].extent)[1]:
                break
    return window
