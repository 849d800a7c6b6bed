"""Makes the calls that give a kernel's consumer its bands, panels, threads and register tile."""

import math
from collections.abc import Collection

from tedsl.autoschedule import nests
from tedsl.autoschedule.cuts import BAND, PANEL, Plan, outer_loops
from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import Node
from tedsl.autoschedule.indices import Loop
from tedsl.autoschedule.kernels import Box
from tedsl.autoschedule.nests import Sites
from tedsl.autoschedule.sums import terms_per_pass
from tedsl.autoschedule.tiles import Tile, fills_a_vector
from tedsl.compute.axis import IterVar
from tedsl.schedule.handles import because
from tedsl.target.cpus import CACHE_LINE
from tedsl.te import Schedule

# A constant stage of this many elements is worth threads.
_LARGE_CONSTANT = 1 << 16
# In vectors: a row whose partial last vector hardly matters, and one that is worth padding.
_LONG_ROW, _ALIGNED_ROW = 8, 4
# Shares of the second cache. An operand above the first is evicted between its uses. A panel below
# the second can be fetched ahead without evicting the one in use.
_OPERAND_SHARE, _PANEL_SHARE = 2 / 3, 1 / 3
# So few panels of a batch are prefetched together.
_FEW_PANELS = 3
# Rows this many cache lines apart map to only a few sets of the first cache.
_FAR_LINES = 16


class ConsumerScheduler:
    """The loops end up in this order: `_outer`, over bands and panels; `_points`, over the register
    tiles of a panel; and those of one register tile."""

    def __init__(self, s: Schedule, plan: Plan, decisions: Decisions) -> None:
        self._s, self._plan, self._decisions = s, plan, decisions
        self._tile, self._kernel = plan.tile, plan.tile.kernel
        self._stage = s[self._kernel.node.tensors[0]]
        self._outer: dict[Loop, IterVar] = {}
        self._points: dict[Loop, IterVar] = {}

    def schedule(self, attached: Collection[Node]) -> Sites:
        """What is `attached` anywhere is in cache whenever it is read."""
        s, stage, node = self._s, self._stage, self._kernel.node
        with because(s, "split where an index or a layout divides, so that all are linear"):
            rest = nests.split_axes(stage, stage.op.axis, self._kernel.loops)
        self._cut(rest)
        with because(s, nests.reason_for(self._tile)):
            self._tile_loops(rest)
        if not node.layout.is_declared:
            with because(s, "store it so that each vector is contiguous, here and for its readers"):
                stage.transform_layout(node.layout.place)
        levels = self._share()
        if PANEL not in levels and terms_per_pass(self._tile).terms:
            with because(s, "all of it is one panel"):
                levels[PANEL] = stage.fuse()
        last = next(reversed(self._points.values()), levels.get(PANEL))
        if last is None and self._kernel.producers:
            with because(s, "one tile is all that there is"):
                last = stage.fuse()
        self._prefetch(levels, attached)
        self._stagger()
        return Sites(stage, levels, last)

    def _cut(self, rest: dict[Loop, IterVar]) -> None:
        """Takes the loops over bands and panels out of `rest`."""
        use = "a cache tile" if self._plan.members or self._kernel.main else "a task"
        for loop, size in self._plan.cuts().items():
            if size == 1:
                self._outer[loop] = rest.pop(loop)
            else:
                with because(self._s, f"{size} of {loop.name} make {use}"):
                    self._outer[loop], rest[loop] = self._stage.split(rest[loop], size)

    def _tile_loops(self, rest: dict[Loop, IterVar]) -> None:
        tile, stage, kernel = self._tile, self._stage, self._kernel
        block = nests.block_along_lanes(tile, [kernel.stored, *kernel.consumer.accesses])
        # A plain row needs no split: lowering cuts it into vectors, and masks what is left.
        is_strip = not kernel.producers and not block and not tile.is_transposing
        # `transform_layout` replaces the loops unless one has been split, so split at least one.
        is_whole = len(stage.leaf_iter_vars) == len(kernel.node.shape)
        must_split = is_whole and not kernel.node.layout.is_declared
        inner, cuts = {}, self._plan.cuts()
        for loop in (each for each in outer_loops(tile) if each in rest):
            size = tile.sizes.get(loop, 1)
            trips = cuts.get(loop, loop.size if loop.is_fixed else math.inf)
            if not must_split and (
                (is_strip and loop is tile.lane) or (size > 1 and trips <= size)
            ):
                inner[loop] = rest[loop]
            elif size > 1 or must_split:
                self._points[loop], inner[loop] = stage.split(rest[loop], size)
                must_split = False
            else:
                self._points[loop] = rest[loop]
        lanes = []
        if tile.column is not None and tile.column in inner and not tile.is_dots:
            lanes = nests.vectors(stage, inner.pop(tile.column), tile, block)
        elif tile.column in inner and tile.has_lanes_of_results and fills_a_vector(tile.columns):
            lanes = [inner.pop(tile.column)]
        unrolled = [*lanes[:-1], *reversed(inner.values()), *(rest[x] for x in tile.unrolled)]
        innermost = [*lanes[-1:], *unrolled] if is_strip else [*unrolled, *lanes[-1:]]
        nests.reorder(stage, [*self._outer.values(), *self._points.values(), *innermost])
        if is_strip and tile.lane is not None and lanes and not unrolled:
            lanes = [self._flattened(tile.lane, lanes[0])]
        nests.annotate(stage, unrolled, lanes)

    def _flattened(self, loop: Loop, lane: IterVar) -> IterVar:
        """Fuses a short vector loop with those around it, as far as memory is contiguous."""
        plan, lanes = self._plan, self._tile.lanes

        def is_whole(each: Loop) -> bool:
            return each.is_fixed and plan.sizes[each] == each.size and each not in plan.cuts()

        if not is_whole(loop) or loop.size >= _LONG_ROW * lanes or loop.size % lanes == 0:
            return lane
        run, fused = loop.size, [lane]
        for outer in reversed(list(self._points)):
            if not self._kernel.continues(outer, loop, run):
                break
            run *= outer.size
            fused.insert(0, self._points.pop(outer))
            if not is_whole(outer) or run % lanes == 0:
                break
        return self._stage.fuse(*fused) if len(fused) > 1 else lane

    def _share(self) -> dict[int, IterVar]:
        """Gives the bands to threads, and the panels too if no member is shared between them."""
        plan, loops = self._plan, list(self._outer.values())
        shared = loops[:-1] if plan.panel and not plan.shares_panels else loops[:]
        if shared and plan.is_parallel:
            with because(self._s, "tiles are independent, so threads share them"):
                fused = self._stage.fuse(*shared) if len(shared) > 1 else shared[0]
                outer = fused
                if plan.is_shared:
                    # What is attached in a shared loop would run before all that share it.
                    outer, fused = self._stage.split(fused, 1)
                self._stage.parallel(outer)
            loops[: len(shared)] = shared = [fused]
        return {level: each[-1] for level, each in ((BAND, shared), (PANEL, loops)) if each}

    def _prefetch(self, levels: dict[int, IterVar], attached: Collection[Node]) -> None:
        """Fetches the next panel of an operand that is too large to stay in cache."""
        tile, main, plan = self._tile, self._kernel.main, self._plan
        if main is None or tile.row is None or plan.sizes[tile.row] <= 1:
            return
        cache = tile.target.cache_bytes(2)
        for access in main.accesses:
            node = access.node
            if tile.row in access.loops or not node.is_laid_out or node in attached:
                continue
            batches = access.loops - {tile.column}
            fitting = cache * _PANEL_SHARE / (main.terms * tile.columns * node.element_bytes)
            sites, is_small = [levels[PANEL]] if plan.panel else [], fitting >= 1
            # After a band's few panels of a batch come another band's, and not the next of those.
            panels = math.prod(plan.band.get(each, plan.sizes[each]) for each in batches)
            if not sites or panels > min(fitting, _FEW_PANELS):
                sites += [y for x, y in self._points.items() if x in batches and plan.sizes[x] > 1]
            pays = node.elements * node.element_bytes > cache * _OPERAND_SHARE
            if (
                sites
                and is_small
                and self._decisions.choice(main.node, "prefetch", [pays, not pays])
            ):
                with because(self._s, "fetch the next panel while this one is used"):
                    self._stage.prefetch(node.tensors[0], sites[-1], 1)

    def _stagger(self) -> None:
        """Pads the rows that one tile touches together, to put them in different cache sets."""
        kernel = self._kernel
        for part, access in [(kernel.consumer, kernel.stored), *kernel.accesses]:
            node, loops = access.node, {*kernel.switches, *part.inner}
            moved = [at for at, form in enumerate(access.forms) if loops & form.slopes.keys()]
            is_fixed = node.is_output or node.is_constant or node.is_padding or not node.is_map
            if not moved or is_fixed or not node.layout.is_declared:
                continue
            if (
                math.prod(node.shape[moved[-1] + 1 :]) * node.element_bytes
                >= _FAR_LINES * CACHE_LINE
            ):
                stage, line = self._s[node.tensors[0]], CACHE_LINE // node.tensors[0].dtype.bytes
                with because(self._s, "rows a power of two apart would share a set of the cache"):
                    stage.storage_align(stage.op.axis[moved[-1]], 2 * line, line)


def align_rows(s: Schedule, tile: Tile, box: Box) -> None:
    """Starts each row of an attached stage's buffer on a vector's boundary."""
    node = tile.kernel.node
    is_odd = (
        len(box) > 1
        and box[-2] > 1
        and box[-1] > _ALIGNED_ROW * tile.lanes
        and box[-1] % tile.lanes
    )
    if is_odd and node.layout.is_declared and not tile.kernel.switches:
        stage = s[node.tensors[0]]
        with because(s, "start each row on a vector's boundary"):
            stage.storage_align(stage.op.axis[-2], tile.lanes, 0)


def schedule_constant(s: Schedule, node: Node) -> None:
    """A stage that depends on constants alone runs once, at build, so its code is kept short."""
    stage = s[node.tensors[0]]
    loops = list(stage.op.axis)
    if not node.layout.is_declared:
        with because(s, "it is constant, so it is packed once, at build"):
            loops = stage.transform_layout(node.layout.place)
    if node.elements >= _LARGE_CONSTANT:
        with because(s, "threads share the work at build"):
            stage.parallel(loops[0])
