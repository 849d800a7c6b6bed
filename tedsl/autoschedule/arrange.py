"""Chooses each kernel's lanes and register tile, and lays out tensors to suit them.

Producers come first, so a kernel knows the layouts that it reads. If its lanes are not contiguous
in an operand, the operand is packed. If they are not in its result, that is stored in blocks, as
NCHWc is, or else computed aside and transposed.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tedsl.autoschedule import tiles
from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Access, Kernel, Part
from tedsl.autoschedule.layouts import Layout
from tedsl.autoschedule.packing import blocked, can_pack, computed_aside, copied, in_panels
from tedsl.autoschedule.products import terms_per_instruction
from tedsl.autoschedule.tiles import COPY, SMALL_STRIDE, TRANSPOSE, Tile
from tedsl.compute.tensor import ComputeOp
from tedsl.ir import index
from tedsl.target import Target

# The tuner tries this many of the model's best shapes, along axes that are at most this much slower.
_OPTIONS, _CLOSE = 8, 1.5


class Arrangement:
    """`tiles` has the tile of each kernel, by its host."""

    def __init__(self, graph: Graph, target: Target, decisions: Decisions) -> None:
        self._graph, self._target, self._decisions = graph, target, decisions
        self.tiles: dict[Node, Tile] = {}
        stages = [each for each in graph.nodes.values() if each.is_plain and not each.is_constant]
        self._locals: dict[Node, list[Node]] = {}
        # Tensors whose layout some reader has been arranged for.
        self._settled: set[Node] = set()
        taken: set[Node] = set()
        for node in reversed(stages):
            if node.is_map and node not in taken:
                self._locals[node] = [each.node for each in Kernel(graph, node).locals]
                taken.update(self._locals[node])
        for node in stages:
            if node not in taken:
                if not node.is_map:
                    total, node = node, computed_aside(graph, node, "sum in registers, store once")
                    self._locals[node] = [total]
                self._arrange(node)

    def _kernel(self, node: Node) -> Kernel:
        return Kernel(self._graph, node, self._locals.get(node, []))

    def _arrange(self, node: Node) -> None:
        tile = self._choose(self._kernel(node))
        main = tile.kernel.main
        for access in main.accesses if main and tile.lane and not tile.is_dots else ():
            if main and not main.intrinsic and (loop := self._to_gather(tile, main, access)):
                layout = blocked(access, loop, self._run(access.node))
                self._lay_out(main, access, layout, f"keep neighbours along {loop.name} together")
                tile = self._rebound(tile)
                break
        for part, access in list(tile.kernel.accesses):
            assert tile.lane is not None or access not in tile.packed
            if tile.lane is None or access not in tile.packed:
                continue
            if access.has_windows or not part.reduce or access.loops.issuperset(tile.sizes):
                layout = blocked(access, tile.lane, max(tile.lanes, self._run(access.node)))
                self._lay_out(part, access, layout, f"make lanes along {tile.lane.name} contiguous")
            else:
                layout = in_panels(access, tile, term_order(part, tile))
                self._lay_out(part, access, layout, "pack it in the order in which tiles read it")
        self._settled.update(each.node for _, each in tile.kernel.accesses)
        self._store(self._rebound(tile, keeps_packed=False) if tile.packed else tile)

    def _lay_out(self, part: Part, access: Access, layout: Layout, reason: str) -> None:
        """Changes the producer's own layout if it is free to, and otherwise makes a copy."""
        node = access.node
        is_free = node.is_map and not (node.is_output or node.is_laid_out or node in self._settled)
        at = layout.order[-1][0]
        is_shareable = layout == Layout.blocked(len(node.shape), at, layout.radices[at][-1:])
        if len(node.users) > 1 and not (
            is_shareable and self._is_followed(node, at, layout.run(at) or 1)
        ):
            is_free = False
        if not is_free or self._locals.get(node) or (node.is_constant and len(node.users) > 1):
            node = copied(self._graph, part.node, access, reason)
        node.layout, node.is_laid_out = layout, True
        if not node.is_constant:
            self._arrange(node)

    def _rebound(self, tile: Tile, keeps_packed: bool = True) -> Tile:
        """The same tile, on the kernel as it is now that its operands have moved."""
        kernel = self._kernel(tile.kernel.node)
        loops = [*kernel.loops, *(kernel.main.reduce if kernel.main else ())]

        def same(old: Loop | None) -> Loop | None:
            if old is None:
                return None
            axis = [x for x in loops if (x.position, x.is_reduce) == (old.position, old.is_reduce)]
            return axis[-1] if old.scale == 1 else next(x for x in axis if x.scale <= old.scale)

        reads = {each.reads[0] for each in tile.packed if keeps_packed}
        return replace(
            tile,
            kernel=kernel,
            lane=same(tile.lane),
            row=same(tile.row),
            column=same(tile.column),
            dot=same(tile.dot),
            unrolled=tuple(filter(None, map(same, tile.unrolled))),
            packed=tuple(each for _, each in kernel.accesses if each.reads[0] in reads),
        )

    def _store(self, tile: Tile) -> None:
        """Makes the result's lanes contiguous, if they are not yet."""
        node, lane = tile.kernel.node, tile.lane
        self.tiles[node] = tile
        if lane is None or lane.is_reduce or self._is_stored_whole(tile):
            return
        if not self._is_welcome(tile) and not (tile.kernel.locals or node.operations):
            return
        layout = blocked(tile.kernel.stored, lane, self._block(tile))
        if not self._is_welcome(tile):
            copy = computed_aside(self._graph, node, "its lanes are not contiguous in the result")
            node.layout, node.is_laid_out = layout, True
            self._arrange(copy)
        node.layout = layout

    def _is_stored_whole(self, tile: Tile) -> bool:
        assert tile.lane is not None
        step = tile.kernel.stored.step(tile.lane)
        return step == 1 or step == math.prod(each.size for each in tile.unrolled[-1:]) <= 4

    def _run(self, node: Node) -> int:
        """The elements in a block of a tensor. Eight bytes are the narrowest load worth making."""
        size = node.tensors[0].dtype.bytes
        return max(self._target.lanes(max(32, 8 * size)), 8 if size <= 2 else 1)

    def _block(self, tile: Tile) -> int:
        return max(tile.lanes, self._run(tile.kernel.node))

    def _is_welcome(self, tile: Tile) -> bool:
        """Whether the result may be stored in blocks along the lanes: every reader can follow."""
        node, lane = tile.kernel.node, tile.lane
        assert lane is not None
        if node.is_output or node.is_laid_out or lane.scale != 1:
            return False
        siblings = [each for each in tile.kernel.loops if each.position == lane.position]
        if len(siblings) > 1 and lane.size % self._block(tile):
            return False
        return self._is_followed(node, lane.position, self._block(tile))

    def _is_followed(self, node: Node, dimension: int, block: int) -> bool:
        """Whether every reader walks a dimension so that blocks of it stay whole."""
        reads = [x for user in node.users for x in user.reads if x.tensor.op is node.tensors[0].op]
        is_open = all(x.is_plain and "intrinsic" not in x.op.attrs for x in node.users)
        return is_open and all(_follows_blocks(each.indices[dimension], block) for each in reads)

    def _choose(self, kernel: Kernel) -> Tile:
        sizes = kernel.sizes(kernel.node.shape)
        ranked = [
            (tiles.cost(each, sizes) + extra, each)
            for tile, grain in self._orientations(kernel)
            for extra in [self._moving_cost(tile)]
            for each in (tiles.shapes(tile, grain) if grain else [tile])
        ]
        ranked.sort(key=lambda pair: pair[0])
        near = {_axes(each) for time, each in ranked if time <= _CLOSE * ranked[0][0]}
        labelled = [(_axes(each), each) for _, each in ranked]
        axes = _axes(self._decisions.among(kernel.subject, "lanes", labelled, min(len(near), 3)))
        shapes = [((each.rows, each.columns), each) for label, each in labelled if label == axes]
        tile = self._decisions.among(kernel.subject, "tile", shapes, _OPTIONS)
        return tile if tile is shapes[0][1] else replace(tile, is_tuned=True)

    def _orientations(self, kernel: Kernel) -> Iterator[tuple[Tile, int]]:
        """Each choice of loops for a tile, with the step in which to try its width, if at all."""
        main, switches = kernel.main, tuple(kernel.switches)
        bits = max(x.dtype.bits for part in kernel.parts for x in part.node.tensors)
        lanes = self._target.lanes(max(bits, 8))
        if main is not None and main.intrinsic is not None:
            row, lane = (next(iter(form.slopes), None) for form in main.place[-2:])
            rows, columns = map(int, main.intrinsic.op.shape)
            yield Tile(kernel, self._target, lane, lanes, row, lane, rows, columns), 0
            return
        spatial = tiles.row_loops(kernel, None)
        if not spatial:
            yield Tile(kernel, self._target, None, 1, unrolled=switches), 0
        is_ragged = any(each.is_ragged for each in kernel.locals)
        for lane in spatial:
            tile = self._along(kernel, lane, lanes)
            rows = [] if is_ragged else tiles.row_loops(kernel, lane)
            if main is None or switches:
                yield from ((each, 0) for each in self._of_a_map(tile, rows))
                continue
            grain = tile.lanes if self._is_stored_whole(tile) else self._block(tile)
            grain = max(grain, kernel.node.layout.run(lane.position) or 1)
            tile = self._with_products(tile, main)
            for row in [each for each in rows if each not in tile.unrolled][:3] or [None]:
                yield replace(tile, row=row), grain
        if main is None or main.is_ordered:
            return
        for lane in main.reduce:
            if lane.size > 2 and any(each.step(lane) == 1 for each in main.accesses):
                sides = [None] if is_ragged or main.uneven else spatial[:3] or [None]
                for column in sides:
                    rows = tiles.row_loops(kernel, column)[:2] if column else []
                    for row in rows or [None]:
                        tile = Tile(kernel, self._target, lane, lanes, row, column, 1, 1, switches)
                        yield tile, 1

    def _with_products(self, tile: Tile, main: Part) -> Tile:
        """The tile with an instruction that sums several terms into each lane, if one applies."""
        assert isinstance(main.node.op, ComputeOp)
        terms = terms_per_instruction(self._target, main.node.op.body[0])
        if terms == 1 or main.is_ordered or main.uneven or main.is_ragged:
            return tile
        along = [each for each in main.accesses if tile.lane in each.loops]
        others = [each for each in main.accesses if each not in along]
        packable = partial(can_pack, self._graph, main.node)
        if not others or any(x.has_windows or not packable(x, tile.lane) for x in along):
            return tile
        loops = [
            loop
            for loop in main.reduce
            if (loop.size % terms == 0 or loop.size > 8 * terms)
            and all(each.dimension(loop) is not None for each in along)
            and all(each.step(loop) == 1 or packable(each, loop) for each in others)
        ]
        if not loops:
            return tile
        dot = max(loops, key=lambda x: (all(each.step(x) == 1 for each in others), x.size))
        return replace(tile, dot=dot, terms=terms, packed=tuple({*tile.packed, *along}))

    def _along(self, kernel: Kernel, lane: Loop, lanes: int) -> Tile:
        """A tile of one vector, with what must be packed for it."""
        for access in (kernel.stored, *(each for _, each in kernel.accesses)):
            if (at := access.dimension(lane)) is not None and (run := access.node.layout.run(at)):
                lanes = min(lanes, run)
        if kernel.main is None and kernel.stored.step(lane) != 1:
            lanes = min(lanes, max(8, self._target.lanes(32)))
        unrolled = list(kernel.switches)
        last = kernel.loops[-1]
        if last is not lane and last.is_fixed and kernel.stored.step(lane) == last.size <= 4:
            # A few interleaved channels are computed together.
            unrolled = [*(each for each in unrolled if each is not last), last]
        tile = Tile(kernel, self._target, lane, lanes, None, lane, 1, lanes, tuple(unrolled))
        packed = (each for part, each in kernel.accesses if self._pays_to_pack(tile, part, each))
        return replace(tile, packed=tuple(packed))

    def _pays_to_pack(self, tile: Tile, part: Part, access: Access) -> bool:
        assert tile.lane is not None
        if not can_pack(self._graph, part.node, access, tile.lane):
            return False
        node, step = access.node, access.step(tile.lane)
        if not (part.reduce or part.node.operations or part.node.is_guarded):
            return False
        is_summed = not access.loops.isdisjoint(part.reduce)
        if node.is_constant:
            return step != 1 or is_summed
        reuse = self._graph.instances(part.node) * len(access.reads) / node.elements
        if step != 1:
            # A test for the border would keep the loads of a square apart.
            is_square = not tile.kernel.locals and not part.node.is_guarded and reuse < 2
            return not is_square and (step > SMALL_STRIDE or reuse > TRANSPOSE)
        if not is_summed or access.has_windows:
            return False
        strides = (access.step(each) for each in part.reduce if each in access.loops)
        is_compact = node.is_plain and min(strides) <= 8 * tile.lanes
        return reuse >= 32 and part.terms >= 16 and not is_compact

    def _of_a_map(self, tile: Tile, rows: list[Loop]) -> Iterator[Tile]:
        """Without a sum to keep in flight, rows serve only to share loads."""
        assert tile.lane is not None
        kernel = tile.kernel
        if not kernel.switches:
            across = [x for _, x in kernel.accesses if tile.load_cost(x) > TRANSPOSE]
            for row in rows:
                if any(
                    each.step(row) == 1 and math.isfinite(each.step(tile.lane)) for each in across
                ):
                    # Written out, the loads of a square become a transposition.
                    side = min(tile.lanes, max(8, self._target.lanes(32)))
                    yield replace(
                        tile,
                        row=row,
                        rows=min(side, row.size),
                        lanes=side,
                        columns=side,
                        is_square=True,
                    )
                    return
            if row := tiles.stencil_rows(kernel, tile.lane):
                most = 4 if kernel.node.operations <= 64 else 2
                counts = [each for each in (most, 2, 8, 1) if each <= row.size]
                yield from (replace(tile, row=row, rows=each) for each in dict.fromkeys(counts))
                return
        yield tile

    def _moving_cost(self, tile: Tile) -> float:
        """The slots that packing the operands and transposing the result would take."""
        if tile.lane is None or tile.is_dots:
            return 0
        node = tile.kernel.node
        moved = sum(
            each.node.elements * (COPY if each.step(tile.lane) == 1 else TRANSPOSE + COPY)
            for each in tile.packed
            if not each.node.is_constant
        )
        if self._is_stored_whole(tile):
            return moved / tile.lanes
        if node.is_laid_out and not tile.kernel.locals:
            return math.inf
        if self._is_welcome(tile):
            return (moved + node.elements / 2) / tile.lanes
        if not tile.kernel.locals and not node.operations:
            return math.inf
        side = min(node.shape[-1], tile.lanes)
        return moved / tile.lanes + node.elements * (TRANSPOSE + COPY) / max(side, tile.lanes / 2)

    def _to_gather(self, tile: Tile, part: Part, access: Access) -> Loop | None:
        """The reduce loop along which a broadcast operand should be blocked, if any."""
        if tile.lane in access.loops or part.is_ordered:
            return None
        if tile.dot is not None:
            return tile.dot if access.step(tile.dot) > 1 else None
        loops = [each for each in part.reduce if access.dimension(each) is not None]
        if not loops or any(access.step(each) == 1 for each in loops) or access.node.is_constant:
            return None
        loop = max(loops, key=lambda each: each.size)
        assert tile.column is not None
        passes = ceil_div(tile.column.size, tile.columns)
        if loop.size < 8 or not can_pack(self._graph, part.node, access, loop):
            return None
        is_aliased = access.step(loop) * access.node.element_bytes % 1024 == 0
        pays = passes > 2 and (is_aliased or self._target.can("multiply_by_lane"))
        return (
            loop
            if self._decisions.choice(tile.kernel.subject, "gather", [pays, not pays])
            else None
        )


def _axes(tile: Tile) -> tuple[int | None, ...]:
    loops = tile.lane, tile.row, tile.column
    return tuple(x and (-1 - x.position if x.is_reduce else x.position) for x in loops)


def term_order(part: Part, tile: Tile) -> list[Loop]:
    """The reduce loops, outermost first: those that jump furthest in the operands left in place."""
    if part.is_ordered or part.is_ragged or part.uneven:
        return list(part.reduce)
    fixed = [x for x in part.accesses if x not in tile.packed and not x.node.is_constant]
    fixed = [x for x in fixed if tile.lane not in x.loops or tile.is_dots] or fixed

    def distance(loop: Loop) -> tuple[bool, bool, bool, float]:
        return (
            loop in (tile.lane, tile.dot),
            loop is tile.sliding,
            loop.size > 1,
            -max((x.step(loop) for x in fixed), default=0),
        )

    return sorted(part.reduce, key=distance)


def _follows_blocks(position: index.Expr, block: int) -> bool:
    """Whether an index is one variable, or pairs of it, plus whole blocks."""
    terms = {atoms: factor for atoms, factor in index.terms(position).items() if factor % block}
    offset = terms.pop((), 0) % block
    return len(terms) == 1 and all(
        offset < factor <= 2 and len(atoms) == 1 and not atoms[0].operands
        for atoms, factor in terms.items()
    )
