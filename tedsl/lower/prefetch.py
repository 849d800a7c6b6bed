"""Code that touches each cache line of the region which a later iteration will read."""

from collections.abc import Mapping, Sequence

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import Operation
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import HANDLE, INT32
from tedsl.ir.expr import Address, Expr, External, Var
from tedsl.ir.rewrite import loop, substitute
from tedsl.ir.stmt import Stmt
from tedsl.schedule import polyhedra as poly
from tedsl.schedule.boxes import Span, box
from tedsl.schedule.model import Site, StageModel
from tedsl.schedule.state import Prefetch
from tedsl.schedule.storage import Storage

_CACHE_LINE = 64
# llvm.prefetch's operands: a read, to be kept in every level, of data.
_HINTS = tuple(builder.const(each, INT32) for each in (0, 3, 1))


def prefetches(model: StageModel, storage: Mapping[Operation, Storage]) -> dict[int, Stmt]:
    """The code to run at each depth. It is only a hint: what has no fixed size is left out."""
    found: dict[int, Stmt] = {}
    for request in model.stage.prefetches:
        axis = model.stage.successor(request.axis)
        if axis is not None and request.tensor.op in storage:
            site = model.inside(axis)
            code = _prefetch(site, axis, request, storage[request.tensor.op])
            found[site.depth] = s.block([found.get(site.depth, s.NOTHING), code])
    return found


def _prefetch(site: Site, axis: IterVar, request: Prefetch, storage: Storage) -> Stmt:
    model, tensor = site.model, request.tensor
    family = list(model.family())
    uses = [
        use
        for each in family
        for use in each.uses
        if use.access.read.tensor is tensor and site.contains(use.site)
    ]
    if not uses or any(each.stage.key is tensor.op for each in family):
        return s.NOTHING
    home = storage.home(tensor.value_index)
    stored = [Var("stored") for _ in home.strides]
    regions = (
        poly.image(use.instances, stored, storage.place(use.access.read.indices)) for use in uses
    )
    region = poly.union(
        [poly.keep(each, [*site.variables, *stored]).remove_divs() for each in regions]
    )
    spans = box(poly.hull(region), stored, [Span(index.ZERO, index.ONE)] * len(stored))
    (variable,) = model.steps[model.depth_of(axis)].variables
    later = {variable: index.add(variable, request.distance)}

    def sweep(position: Expr, rest: Sequence[tuple[Span, Expr]]) -> Stmt:
        if not rest:
            call = External(
                "llvm.prefetch", (Address(home.base, position), *_HINTS), HANDLE, object()
            )
            return s.Evaluate(call)
        span, stride = rest[0]
        step = _CACHE_LINE // tensor.dtype.bytes if len(rest) == 1 else 1
        origin = span.origin
        for definition in reversed(model.steps[model.depth_of(axis) + 1 : site.depth]):
            origin = substitute(
                origin,
                dict(zip(definition.variables, getattr(definition, "values", ()), strict=True)),
            )
        start = index.add(position, index.mul(substitute(origin, later), stride))
        lines = index.ceildiv(span.extent, step)
        return loop(
            "line",
            index.ZERO,
            lines,
            "range",
            lambda at: sweep(index.add(start, index.mul(at, stride, step)), rest[1:]),
        )

    return sweep(home.offset, list(zip(spans, home.strides, strict=True)))
