"""Gives each kernel its register tile, and lays out tensors to suit it.

Producers come first, so a kernel knows the layouts that it reads. If its lanes are not contiguous
in an operand, the operand is packed. If they are not in its result, that is stored in blocks, as
NCHWc is, or else computed aside and transposed.
"""

from dataclasses import replace

from tedsl.autoschedule import packing
from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Kernel, Part, ReadGroup
from tedsl.autoschedule.layouts import Layout
from tedsl.autoschedule.orientations import ranked_tiles
from tedsl.autoschedule.tiles import Tile, term_order
from tedsl.target import Target

# The tuner tries this many of the best shapes, along axes that are at most this much slower.
_OPTIONS, _CLOSE = 8, 1.5
# The vector updates that each element of an operand must feed, to repay a transposition.
_USES_WORTH_GATHERING = 12
# The products that each element must feed, to repay putting it beside that of the next row.
_USES_WORTH_PAIRING = 128
# The least terms that fill a block, and the most passes over an operand for which it is left alone.
_BLOCK_TERMS, _FEW_PASSES = 8, 2
# A stride that is a multiple of this many bytes reaches only a few sets of the first cache.
_ALIASING_BYTES = 1024
# The choices of loops for a tile that the tuner tries.
_ORIENTATIONS = 3


class Arrangement:
    """`tiles` has the tile of each kernel, by its consumer."""

    def __init__(self, graph: Graph, target: Target, decisions: Decisions) -> None:
        self._graph, self._target, self._decisions = graph, target, decisions
        self.tiles: dict[Node, Tile] = {}
        self._producers: dict[Node, list[Node]] = {}
        # Tensors whose layout some reader has been arranged for.
        self._settled: set[Node] = set()
        stages = [each for each in graph.nodes.values() if each.is_plain and not each.is_constant]
        taken: set[Node] = set()
        for node in reversed(stages):
            if node.is_map and node not in taken:
                self._producers[node] = [each.node for each in Kernel(graph, node).producers]
                taken.update(self._producers[node])
        for node in (each for each in stages if each not in taken):
            consumer = node
            if not node.is_map:
                consumer = packing.computed_aside(graph, node, "sum in registers, and store once")
                self._producers[consumer] = [node]
            self._arrange(consumer)

    def _kernel(self, node: Node) -> Kernel:
        return Kernel(self._graph, node, self._producers.get(node, []))

    def _arrange(self, node: Node) -> None:
        tile = self._gathered(self._chosen(self._kernel(node)))
        for part, access in list(tile.kernel.accesses):
            if tile.lane is None or access not in tile.packed:
                continue
            is_dotted = access.node.is_constant and tile.dot in access.loops
            is_streamed = access.loops.issuperset(tile.sizes) and not is_dotted
            if tile.is_dots:
                layout = Layout.blocked(len(access.forms), access.dimension(tile.lane) or 0, ())
                self._lay_out(part, access, layout, f"make lanes along {tile.lane.name} contiguous")
            elif access.has_windows or not part.reduce or is_streamed:
                block = max(tile.lanes, packing.run_of(access.node, self._target))
                layout = packing.blocked(access, tile.lane, block)
                self._lay_out(part, access, layout, f"make lanes along {tile.lane.name} contiguous")
            else:
                layout = packing.in_panels(access, tile, term_order(part, tile))
                self._lay_out(part, access, layout, "pack it in the order in which tiles read it")
        self._settled.update(each.node for _, each in tile.kernel.accesses)
        self._store(replace(self._rebound(tile), packed=()) if tile.packed else tile)

    def _chosen(self, kernel: Kernel) -> Tile:
        ranked, among = ranked_tiles(kernel, self._target), self._decisions.among
        axes = {tile: _axes(tile) for tile in {tile for _, tile, _ in ranked}}
        near = {axes[tile] for time, tile, _ in ranked if time <= _CLOSE * ranked[0][0]}
        labels = [(axes[tile], axes[tile]) for _, tile, _ in ranked]
        chosen = among(kernel.subject, "lanes", labels, min(len(near), _ORIENTATIONS))
        shapes = [(shape, (tile, shape)) for _, tile, shape in ranked if axes[tile] == chosen]
        tile, (rows, columns) = among(kernel.subject, "tile", shapes, _OPTIONS)
        return replace(tile, rows=rows, columns=columns, is_tuned=(rows, columns) != shapes[0][0])

    def _gathered(self, tile: Tile) -> Tile:
        """Packs the broadcast operand, `a` in `a[i, k] * b[k, j]`, if it is strided in `k`."""
        main = tile.kernel.main
        if main is None or tile.lane is None or tile.is_dots or main.intrinsic or main.is_ordered:
            return tile
        for access in (each for each in main.accesses if tile.lane not in each.loops):
            if tile.matrix and (layout := self._paired(tile, main, access)):
                self._lay_out(main, access, layout, "one load then takes a pair of rows")
                return self._rebound(tile)
            if loop := self._to_gather(tile, main, access):
                layout = packing.blocked(access, loop, packing.run_of(access.node, self._target))
                if access.node.is_constant and tile.dot is None:
                    # A constant is packed at build, so all its terms can be made contiguous.
                    layout = Layout.blocked(len(layout.radices), layout.order[-1][0], ())
                self._lay_out(main, access, layout, f"keep neighbours along {loop.name} together")
                return self._rebound(tile)
        return tile

    def _paired(self, tile: Tile, main: Part, access: ReadGroup) -> Layout | None:
        """The layout in which the rows for a matrix instruction lie together, if that pays."""
        row, column, dot = tile.row, tile.column, tile.dot
        if not (row and column and dot and packing.can_pack(self._graph, main.node, access, dot)):
            return None
        uses = self._graph.instances(main.node) / access.elements
        if uses < _USES_WORTH_PAIRING and not access.node.is_constant:
            return None
        if access.dimension(row) is not None and not access.has_windows:
            across = replace(tile, lane=row, columns=tile.rows)
            return packing.in_panels(access, across, term_order(main, tile))
        return packing.in_phases(access, row, packing.blocked(access, dot, tile.terms))

    def _to_gather(self, tile: Tile, main: Part, access: ReadGroup) -> Loop | None:
        """The reduce loop along which a broadcast operand should be made contiguous, if any."""
        if tile.dot is not None:
            return tile.dot if access.step(tile.dot) > 1 else None
        loops = [each for each in main.reduce if access.dimension(each) is not None]
        if not loops or any(access.step(each) == 1 for each in loops):
            return None
        loop = max(loops, key=lambda each: each.size)
        if loop.size < _BLOCK_TERMS or not packing.can_pack(self._graph, main.node, access, loop):
            return None
        if access.node.is_constant:
            size = access.elements * access.node.element_bytes
            is_large = size > self._target.cache_bytes(1)
            return loop if is_large and tile.row in access.loops else None
        passes = ceil_div(tile.column.size, tile.columns) if tile.column else 1
        is_aliased = access.step(loop) * access.node.element_bytes % _ALIASING_BYTES == 0
        uses = self._graph.instances(main.node) / tile.lanes / access.elements
        is_sparse = tile.row is not None and access.step(tile.row) > 1
        is_worth = is_aliased or (is_sparse and uses >= _USES_WORTH_GATHERING)
        pays = passes > _FEW_PASSES and (is_worth or self._target.can("multiply_by_lane"))
        return loop if self._decisions.choice(main.node, "gather", [pays, not pays]) else None

    def _lay_out(self, part: Part, access: ReadGroup, layout: Layout, reason: str) -> None:
        """Changes the producer's own layout if it is free to, and otherwise makes a copy."""
        node, at = access.node, layout.order[-1][0]
        if layout == node.layout:
            return
        is_fixed = node.is_output or node.is_laid_out or node in self._settled
        is_fixed |= sum(each.node is node for each in part.accesses) > 1
        if len(node.users) > 1 and not is_fixed:
            is_block = layout == Layout.blocked(len(node.shape), at, layout.radices[at][-1:])
            is_followed = is_block and packing.is_followed(node, at, layout.run(at) or 1)
            is_fixed = node.is_constant or not is_followed
        if is_fixed or not node.is_map or self._producers.get(node):
            node = packing.copied(self._graph, part.node, access, reason)
        node.layout, node.is_laid_out = layout, True
        if not node.is_constant:
            self._arrange(node)

    def _rebound(self, tile: Tile) -> Tile:
        """The same tile, on the kernel as it is now that its operands have moved."""
        kernel = self._kernel(tile.kernel.node)
        loops = [*kernel.loops, *(kernel.main.reduce if kernel.main else ())]

        def same(old: Loop | None) -> Loop | None:
            if old is None:
                return None
            axis = [x for x in loops if (x.position, x.is_reduce) == (old.position, old.is_reduce)]
            return next(each for each in axis if each.scale <= old.scale)

        reads = {each.reads[0] for each in tile.packed}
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
        if lane is None or tile.is_dots or tile.is_stored_whole:
            return
        layout = packing.blocked(tile.kernel.stored, lane, packing.block_of(tile))
        if packing.may_be_blocked(tile):
            node.layout = layout
        elif tile.kernel.producers or node.operations:
            reason = "its lanes are not contiguous in the result, so it is transposed afterwards"
            copy = packing.computed_aside(self._graph, node, reason)
            node.layout, node.is_laid_out = layout, True
            self._arrange(copy)


def _axes(tile: Tile) -> tuple[int | None, ...]:
    loops = tile.lane, tile.row, tile.column
    return tuple(None if x is None else ~x.position if x.is_reduce else x.position for x in loops)
