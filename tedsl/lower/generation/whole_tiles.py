"""Computes a partial register tile whole, so that its sum has no tests and no masked updates.

    for k in range(K):                      for k in range(K):
        for i in unrolled(rows):       ->       for i in unrolled(6):
            t[i] += a[i, k] * b[k]                  t[i] += a[min(i, rows - 1), k] * b[k]

The tile has a buffer of its own, and nothing reads the extra elements. What they are computed from
must only be safe to load. A read stays as it is if it cannot leave its buffer, as in a padded
panel. Otherwise a row repeats the last real one, and lanes are masked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tedsl.compute.tensor import Operation
from tedsl.ir import builder, index
from tedsl.ir.expr import Checked, Expr, External, IfThenElse, Read, Var, postorder
from tedsl.ir.rewrite import rewriter, substitute
from tedsl.lower.generation.statements import vector_loop
from tedsl.lower.passes.ranges import slope_of
from tedsl.schedule.analysis.loop_map import Loop
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.sets import affine, ast_build
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.support.limits import MAX_LANES
from tedsl.target import Target


def register_loops(model: StageModel) -> list[Loop]:
    """The spatial loops of an attached sum, if they are all written out and it can do no harm."""
    loops = [x for x in model.loops if not x.is_reduce and x.extent is not index.ONE]
    is_private = model.site and not (model.stage.rolling or model.group or model.stored_in)
    if not is_private or model.op.reduction is None or model.op.carry or model.is_rigid:
        return []
    own = {each.variable for each in loops}
    is_written_out = all(
        model.stage.kind(each.axis) in ("unrolled", "vectorized")
        and 0 < (index.constant(each.extent) or 0) <= MAX_LANES
        for each in loops
    )
    if not is_written_out or model.where is not index.TRUE or model.stage.looked_up:
        return []
    nodes = list(postorder(*model.values, *model.init))
    reads = (at for each in nodes if isinstance(each, Read) for at in each.indices)
    is_harmless = all(map(affine.is_affine, reads)) and not any(
        isinstance(each, Checked | External | IfThenElse) for each in nodes
    )
    is_free = not any(each.needs & own for each in model.definitions)
    return loops if is_harmless and is_free else []


def shorter_side(side: int, grain: int, has_lanes: bool) -> int:
    """That of the smaller tile which does for a short remainder, or 0 if there is none."""
    count = -(-side // grain)
    if has_lanes or count <= 2:
        return grain * (-(-count // 2) if has_lanes and count > 1 else 0)
    # Rows go in pairs: a second one only fills the pipes while the first waits for its sums.
    return grain * 2 * -(-count // 4)


class PartialTile:
    """A tile at one place in the code, where `known` holds."""

    def __init__(self, model: StageModel, loops: Sequence[Loop], known: Set) -> None:
        if poly.existentials(model.elements & known):
            # The bounds of the loops outside often divide a size, and say nothing of the tile.
            elements, domain = (each.gist(known) for each in (model.elements, model.domain))
            known = known.remove_divs()
            model = replace(model, elements=elements & known, domain=domain & known)
        self._model, self._loops = model, loops
        self._variables = [each.variable for each in loops]
        self._elements = (model.elements & known).coalesce()
        self._started = poly.eliminate(self._elements, self._variables).coalesce()
        self._lane = next((x.variable for x in loops if x is vector_loop(model)), None)

    def _varies(self, variables: Sequence[Var]) -> bool:
        """Whether the values that these loops take depend on the loops or sizes outside."""
        others = [each for each in self._variables if all(each is not x for x in variables)]
        points = poly.eliminate(self._elements, others)
        outside = [each for each in poly.parameters(points) if each not in set(variables)]
        return not (poly.eliminate(points, outside) & self._started).is_subset(points)

    def can_be_filled(self, storage: Mapping[Operation, Storage]) -> bool:
        """Whether its shape varies, all its elements take the same terms, and it gathers none."""
        if self._elements.is_empty() or poly.existentials(self._elements):
            return False
        reads = (x for x in postorder(*self._model.values) if isinstance(x, Read))
        places = (storage[x.tensor.op].place(x.indices) for x in reads if self._lane in x.free)
        if self._lane is not None and any(
            any(self._lane in at.free for at in rest) or slope_of(last, self._lane) != 1
            for *rest, last in places
        ):
            return False
        terms = poly.eliminate(self._model.domain & self._elements, self._variables)
        return self._varies(self._variables) and (terms & self._elements).is_subset(
            self._model.domain
        )

    def shorter(self, target: Target) -> Set | None:
        """If just one side varies: where it is so short that a smaller tile has its own code."""
        sides = ([x for x in self._variables if x in at.free] for at in self._model.element)
        varying = [each for each in sides if each and self._varies(each)]
        if len(varying) != 1:
            return None
        variable = varying[0][0]
        low, high = poly.extremes(self._elements, variable)
        grain = target.lanes(self._model.values[0].dtype.bits) if variable is self._lane else 1
        has_lanes = any(each is self._lane for each in varying[0])
        if low > 0 or not (half := shorter_side(int(high + 1), grain, has_lanes)):
            return None
        longer = self._elements & poly.where([affine.relation("ge", variable, half)])
        return poly.eliminate(longer, self._variables).gist(self._started).complement()

    def filled(self, storage: Mapping[Operation, Storage], target: Target) -> StageModel | None:
        """The stage on the box around its elements, if its buffer holds that."""
        model, sides = self._model, []
        for loop in self._loops:
            low, high = map(int, poly.extremes(self._elements, loop.variable))
            if loop.variable is self._lane:
                low, high = 0, min(1 << high.bit_length(), int(loop.variable.bounds[1]) + 1) - 1
            sides += affine.within(loop.variable, low, high + 1)
        own = (each for is_reduce, each in model.loop_map.constraints if not is_reduce)
        elements = self._started & poly.where([*sides, *own])
        if not _is_stored(storage[model.stage.key], model.element, elements):
            return None
        domain = poly.eliminate(model.domain & self._elements, self._variables) & elements
        inner = {each.stage.key for each in model.attached}

        def safe(value: Expr, real: Set, whole: Set) -> Expr:
            def read(node: Expr) -> Expr:
                if not isinstance(node, Read) or node.free.isdisjoint(self._variables):
                    return node
                # What lies in a buffer's padding may be subnormal, which is slow on Intel's cores.
                is_stale = node.dtype.is_float and node.tensor.op not in inner
                is_masked = is_stale and self._lane in node.free and target.can("masked_memory")
                if not is_masked and _is_stored(storage[node.tensor.op], node.indices, whole):
                    return node
                return self._limited(node, real, whole)

            return rewriter(read)(value)

        values = [safe(each, model.domain & self._elements, domain) for each in model.values]
        init = [safe(each, self._elements, elements) for each in model.init]
        return replace(model, elements=elements, domain=domain, values=values, init=init)

    def _limited(self, read: Read, real: Set, whole: Set) -> Expr:
        """A value that loads only what some real element loads too."""
        moving = [each for each in self._variables if each in read.free]
        others = [each for each in self._variables if each not in read.free]
        points = poly.eliminate(real, others)
        if whole.is_subset(points):
            return read
        if len(moving) > 1 or moving[0] is self._lane or points.coalesce().n_basic_set() > 1:
            test = ast_build.condition(points, whole)
            return builder.if_then_else(test, read, builder.const(0, read.dtype))
        line = poly.along(poly.eliminate(self._elements, others), moving)
        first, last = (
            ast_build.function(each.gist_params(self._started).coalesce())
            for each in (line.dim_min(0), line.dim_max(0))
        )
        return substitute(read, {moving[0]: index.minimum(index.maximum(moving[0], first), last)})


def _is_stored(storage: Storage, element: Sequence[Expr], points: Set) -> bool:
    """Whether a stage's own buffer has room for an element, at all these points."""
    if storage.window is not None or storage.circular:
        return False
    pairs = zip(storage.place(element), storage.ranges, strict=True)
    bounds = [x for position, covered in pairs for x in affine.within(position, 0, covered.extent)]
    return all(map(affine.is_affine, bounds)) and points.is_subset(poly.where(bounds))
