"""Code that touches each cache line of the region which a later iteration will read."""

from collections.abc import Mapping

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation, Tensor
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import HANDLE, INT32
from tedsl.ir.expr import Address, Expr, External, Var
from tedsl.ir.rewrite import loop, substitute
from tedsl.ir.stmt import Stmt
from tedsl.lower.remarks import dropped
from tedsl.schedule.analysis.loop_map import Definition
from tedsl.schedule.analysis.model import Site, StageModel
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.boxes import Range, box
from tedsl.schedule.state import Prefetch
from tedsl.target.cpus import CACHE_LINE


def prefetches(model: StageModel, storage: Mapping[Operation, Storage]) -> dict[int, Stmt]:
    """The code to run at each depth. It is only a hint: what has no fixed size is left out."""
    found: dict[int, Stmt] = {}
    for request in model.stage.prefetches:
        axis = model.stage.successor(request.axis)
        code: Stmt = s.NOTHING
        if axis is not None and request.tensor.op in storage:
            site = model.inside(axis)
            code = _prefetch(site, axis, request, storage[request.tensor.op])
            found[site.depth] = s.block([found.get(site.depth, s.NOTHING), code])
        if code is s.NOTHING:
            origin = s.Origin(model.stage.name, request.axis.name, request.location, "prefetch")
            why = f"the loop reads no stored `{request.tensor.name}` that is computed outside it"
            dropped(origin, why, "prefetch a tensor that the loop reads from memory")
    return found


def prefetch_line(buffer: Buffer, position: Expr, level: int) -> Stmt:
    """Asks for the line that holds an element, as far in as the cache of this level."""
    # llvm.prefetch's operands: a read, how near to keep it, and data rather than code.
    hints = (builder.const(each, INT32) for each in (0, 4 - level, 1))
    call = External("llvm.prefetch", (Address(buffer, position), *hints), HANDLE, object())
    return s.Evaluate(call)


def _prefetch(site: Site, axis: IterVar, request: Prefetch, storage: Storage) -> Stmt:
    model, tensor = site.model, request.tensor
    home, depth = storage.home(tensor.value_index), model.depth_of(axis)
    ranges = _region(site, tensor, storage)
    if ranges is None:
        return s.NOTHING
    corner = index.add(home.offset, index.dot([covered.origin for covered in ranges], home.strides))
    for step in reversed(model.steps[depth + 1 : site.depth]):
        assert isinstance(step, Definition)
        corner = substitute(corner, dict(zip(step.variables, step.values, strict=True)))
    (variable,) = model.steps[depth].variables
    corner = substitute(corner, {variable: index.add(variable, request.distance)})

    # Rows that are read whole make one run, however short each is.
    extents, strides = [each.extent for each in ranges], list(home.strides)
    while len(extents) > 1 and index.mul(extents[-1], strides[-1]) is strides[-2]:
        extents[-2:], strides[-2:] = [index.mul(*extents[-2:])], strides[-1:]

    def sweep(position: Expr, dimension: int) -> Stmt:
        if dimension == len(extents):
            return prefetch_line(home.base, position, level=1)
        step = CACHE_LINE // tensor.dtype.bytes if dimension == len(extents) - 1 else 1
        stride = index.mul(strides[dimension], step)

        def line(at: Expr) -> Stmt:
            return sweep(index.add(position, index.mul(at, stride)), dimension + 1)

        return loop("line", index.ZERO, index.ceildiv(extents[dimension], step), "range", line)

    return sweep(corner, 0)


def _region(site: Site, tensor: Tensor, storage: Storage) -> list[Range] | None:
    """The box in a tensor's buffer that is read at a site, unless it is computed there."""
    family = list(site.model.family())
    uses = [
        use
        for each in family
        for use in each.uses
        if use.access.read.tensor is tensor and site.contains(use.site)
    ]
    if not uses or any(each.stage.key is tensor.op for each in family):
        return None
    stored = [Var("stored") for _ in storage.ranges]
    regions = (
        poly.image(use.instances, stored, storage.place(use.access.read.indices)) for use in uses
    )
    region = poly.union(
        [poly.keep(each, [*site.variables, *stored]).remove_divs() for each in regions]
    )
    return box(poly.hull(region), stored, [Range(index.ZERO, index.ONE)] * len(stored))
