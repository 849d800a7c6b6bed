"""Makes the scheduling calls for each plan, with the reason for each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.autoschedule.arrange import term_order
from tedsl.autoschedule.cuts import BAND, PANEL, Plan, outer_loops
from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import Node
from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Access, Box, Part
from tedsl.autoschedule.sums import Terms, cascade, terms_per_pass
from tedsl.autoschedule.tiles import SHORT_SUM, Tile
from tedsl.compute.axis import IterVar
from tedsl.ir.dtypes import MAX_LANES
from tedsl.schedule.handles import Stage, because
from tedsl.te import Schedule

# The most copies of its update that a step of a sum is written out in.
_MAX_COPIES = 128


@dataclass(frozen=True)
class Sites:
    """The loops of a stage in which others may be attached. A missing one is the root."""

    stage: Stage
    levels: Mapping[int, IterVar | None]
    tile: IterVar | None


def _split_axes(
    stage: Stage, axes: Sequence[IterVar], loops: Iterable[Loop]
) -> dict[Loop, IterVar]:
    rest, found = list(axes), {}
    for loop in loops:
        if loop.scale > 1:
            found[loop], rest[loop.position] = stage.split(rest[loop.position], loop.scale)
        else:
            found[loop] = rest[loop.position]
    return found


def _reorder(stage: Stage, loops: Sequence[IterVar]) -> None:
    if any(a is not b for a, b in zip(loops, stage.leaf_iter_vars, strict=True)):
        stage.reorder(*loops)


def _block(tile: Tile, accesses: Iterable[Access]) -> int | None:
    """The shortest run in which these accesses have the tile's lanes, if they are in blocks."""
    runs = (
        each.node.layout.run(at)
        for each in accesses
        for at, form in enumerate(each.forms)
        if tile.column in form.slopes
    )
    return min(filter(None, runs), default=None)


def _lanes(
    stage: Stage, column: IterVar, width: int, block: int | None, lanes: int
) -> list[IterVar]:
    """The loops over a tile's columns: its vectors, unless they can be one long one, and lanes."""
    if not block and (width > MAX_LANES or width & (width - 1)):
        block = lanes
    return list(stage.split(column, block)) if block and block < width else [column]


def _annotate(stage: Stage, unrolled: Iterable[IterVar], lane: IterVar | None) -> None:
    for each in unrolled:
        stage.unroll(each)
    if lane is not None:
        stage.vectorize(lane)


class Emitter:
    """Schedules one kernel: its host's loops, and then its locals inside them."""

    def __init__(self, s: Schedule, plan: Plan, decisions: Decisions) -> None:
        self._s, self._plan, self._decisions = s, plan, decisions
        self._tile, self._kernel = plan.tile, plan.tile.kernel
        self._stage = s[self._kernel.node.tensors[0]]
        self._points: dict[Loop, IterVar] = {}

    def emit(self) -> Sites:
        sites = self._host()
        for part in self._kernel.locals:
            self._local(part, sites)
        self._prefetch(sites)
        self._align()
        return sites

    def _host(self) -> Sites:
        s, plan, tile, stage = self._s, self._plan, self._tile, self._stage
        node = self._kernel.node
        with because(s, "split where an index or a layout divides, so that all are linear"):
            rest = _split_axes(stage, stage.op.axis, self._kernel.loops)
        # Loops that were all still the declared axes would be replaced by those of a layout.
        must_split = not node.layout.is_declared and len(rest) == len(node.shape)
        outer = self._cut(rest)
        must_split &= len(stage.leaf_iter_vars) == len(node.shape)
        block = _block(tile, [self._kernel.stored, *self._kernel.host.accesses])
        is_strip = not self._kernel.locals and not block and not tile.is_transposing
        sizes = plan.sizes | plan.cuts()
        inner: dict[Loop, IterVar] = {each: rest.pop(each) for each in tile.unrolled}
        with because(s, self._about_tile()):
            for loop in (each for each in outer_loops(tile) if each in rest):
                size = tile.sizes.get(loop, 1)
                is_cut = loop in outer
                is_whole = (sizes[loop] if is_cut else loop.size) <= size and (
                    is_cut or loop.is_fixed
                )
                if must_split:
                    self._points[loop], within = stage.split(rest[loop], size)
                    inner[loop], must_split = within, False
                elif (is_strip and loop is tile.lane) or (size > 1 and is_whole):
                    inner[loop] = rest[loop]
                elif size > 1:
                    self._points[loop], inner[loop] = stage.split(rest[loop], size)
                else:
                    self._points[loop] = rest[loop]
            lanes = [inner.pop(tile.column)] if tile.column in inner and not tile.is_dots else []
            lanes = _lanes(stage, lanes[0], tile.columns, block, tile.lanes) if lanes else []
            unrolled = [*lanes[:-1], *reversed(inner.values())]
            unrolled.sort(key=lambda each: any(each is inner[x] for x in tile.unrolled))
            if tile.unrolled:
                unrolled[-len(tile.unrolled) :] = [inner[each] for each in tile.unrolled]
            innermost = [*lanes, *unrolled] if is_strip else [*unrolled, *lanes[-1:]]
            _reorder(stage, [*outer.values(), *self._points.values(), *innermost])
            if is_strip and lanes and not unrolled:
                lanes = [self._flattened(lanes[0])]
            _annotate(stage, unrolled, lanes[-1] if lanes else None)
        if not node.layout.is_declared:
            with because(s, "store it so that each vector is contiguous, here and for its readers"):
                stage.transform_layout(node.layout.place)
        levels = self._share(outer)
        last = next(reversed(self._points.values()), None)
        if last is None and self._kernel.locals and not outer:
            with because(s, "one tile is all that there is"):
                last = stage.fuse()
        return Sites(stage, levels, levels[PANEL] if last is None else last)

    def _about_tile(self) -> str:
        tile = self._tile
        if tile.lane is None:
            return "there is one result"
        sides = " by ".join(
            f"{size} of {loop.name}" for loop, size in tile.sizes.items() if size > 1
        )
        if self._kernel.main is not None:
            return f"keep {sides or 'one result'} in registers, with lanes along {tile.lane.name}"
        if tile.is_transposing:
            return f"transpose in squares of {sides}"
        if tile.rows > 1 or tile.unrolled:
            return f"{sides} share their loads, with lanes along {tile.lane.name}"
        return f"{tile.lane.name} is contiguous, so it gets the lanes"

    def _cut(self, rest: dict[Loop, IterVar]) -> dict[Loop, IterVar]:
        """Takes the loops over bands and panels out of `rest`."""
        plan, outer = self._plan, {}
        for loop, size in plan.cuts().items():
            if size == 1:
                outer[loop] = rest.pop(loop)
                continue
            use = "a cache tile" if plan.members or self._kernel.main else "a task"
            with because(self._s, f"{size} of {loop.name} make {use}"):
                outer[loop], rest[loop] = self._stage.split(rest[loop], size)
        return outer

    def _flattened(self, lane: IterVar) -> IterVar:
        """The lane loop, fused with the loops around it while memory runs on without a gap."""
        loop, accesses = self._tile.lane, [self._kernel.stored, *self._kernel.host.accesses]
        assert loop is not None
        is_odd = loop.size < 8 * self._tile.lanes and loop.size % self._tile.lanes
        if (
            not is_odd
            or self._plan.panel
            or self._plan.sizes[loop] < loop.size
            or not loop.is_fixed
        ):
            return lane
        run, fused = loop.size, [lane]
        for outer in reversed(list(self._points)):
            if outer.size > 1 and not self._kernel.continues(outer, loop, run, accesses):
                break
            run *= outer.size
            fused.insert(0, self._points.pop(outer))
            if (
                self._plan.sizes[outer] < outer.size
                or outer in self._plan.band
                or not outer.is_fixed
            ):
                break
        return self._stage.fuse(*fused) if len(fused) > 1 else lane

    def _share(self, outer: Mapping[Loop, IterVar]) -> dict[int, IterVar | None]:
        """Gives the bands to threads, and the panels too if no member is shared between them."""
        plan, loops = self._plan, list(outer.values())
        panel = loops[-1] if loops else None
        is_apart = plan.panel and not plan.shares_panels
        shared = loops[:-1] if is_apart else loops
        if not shared or not plan.is_parallel:
            return {BAND: shared[-1] if shared else None, PANEL: panel}
        with because(self._s, "tiles are independent, so threads share them"):
            fused = self._stage.fuse(*shared) if len(shared) > 1 else shared[0]
            self._stage.parallel(fused)
        return {BAND: fused, PANEL: panel if is_apart else fused}

    def _local(self, part: Part, sites: Sites) -> None:
        s, tile = self._s, self._tile
        stage = s[part.node.tensors[0]]
        is_main = part is self._kernel.main
        if part.intrinsic is not None:
            with because(s, "the declaration offers an intrinsic for this tile"):
                if sites.tile is not None:
                    stage.compute_at(sites.stage, sites.tile)
                stage.tensorize(stage.op.axis[-2], part.intrinsic)
            return
        with because(s, "walk the terms in the order in which they lie in memory"):
            axes = _split_axes(stage, stage.op.reduce_axis, part.reduce)
            order = term_order(part, tile)
            loops = [Terms(axes[each], each.size if each.is_fixed else None) for each in order]
            has_lanes = tile.lane in part.reduce or tile.dot in part.reduce
            width = tile.depth * tile.terms
            if has_lanes and (order[-1].size > width or not order[-1].is_fixed):
                steps, lane = stage.split(loops[-1].axis, width)
                count = loops[-1].count and ceil_div(loops[-1].count, width)
                loops[-1:] = [Terms(steps, count), Terms(lane, width)]
            _reorder(stage, [*stage.op.axis, *(each.axis for each in loops)])
        per_pass = terms_per_pass(tile).terms if is_main else 0
        parent, site = sites.stage, sites.levels[PANEL] if per_pass else sites.tile
        levels = list(cascade(s, part, tile, loops, int(has_lanes)))
        for stage, terms, each in levels:
            if site is not None:
                with because(s, "it stays in registers" if not per_pass else "it stays in cache"):
                    stage.compute_at(parent, site)
            is_wide = bool(per_pass and each)
            with because(s, self._about_tile()):
                site, inside = self._tiled(stage, part, terms, is_wide, is_innermost=not each)
            parent, site = stage, site if each > per_pass else inside

    def _tiled(
        self, stage: Stage, part: Part, terms: list[Terms], is_wide: bool, is_innermost: bool
    ) -> tuple[IterVar | None, IterVar | None]:
        """Puts one tile of a local innermost. Returns its last reduce loop, and its last around it."""
        tile = self._tile
        sizes = tile.sizes | {each: each.size for each in part.inner}
        extra = len(stage.op.axis) - len(part.place)
        spans = [1] * extra + [int(each.span(sizes)) + 1 for each in part.place]
        moving = [at + extra for at, x in enumerate(part.place) if tile.column in x.slopes]
        column = moving[0] if moving and not tile.is_dots else None
        order = sorted(range(len(spans)), key=lambda at: at == column)
        axes: list[Any] = list(stage.op.axis)
        if order != sorted(order):
            moved = stage.transform_layout(lambda *indices: [indices[at] for at in order])
            axes = [moved[order.index(at)] for at in range(len(order))]
        points, unrolled, lanes, within = [], [], [], []
        for at in order:
            if spans[at] == 1:
                points.append(axes[at])
                continue
            if is_wide:
                point, axes[at] = stage.split(axes[at], spans[at])
                points.append(point)
            if at == column:
                lanes = _lanes(stage, axes[at], spans[at], _block(tile, part.accesses), tile.lanes)
            else:
                unrolled.append(axes[at])
        unrolled += lanes[:-1]
        reduce = [each.axis for each in terms]
        if is_innermost and tile.lane in part.reduce:
            lanes = [reduce.pop()]
        elif is_innermost and terms and not part.is_ragged:
            within = [reduce.pop()] if tile.dot in part.reduce else []
            terms = terms[: len(reduce)]
            reduce, written = self._steps(stage, part, terms, math.prod(spans) // tile.lanes)
            unrolled = [*written, *unrolled]
        if part.is_ragged:
            spatial = [*points, *unrolled, *lanes[-1:]]
            loops = (
                [*spatial, *reduce] if not tile.is_dots else [*points, *unrolled, *reduce, *lanes]
            )
        else:
            outside = [*reduce, *points] if is_wide else [*points, *reduce]
            loops = [*outside, *unrolled, *lanes[-1:], *within]
        _reorder(stage, loops)
        _annotate(stage, [] if part.is_optional else unrolled, lanes[-1] if lanes else None)
        last = reduce[-1] if reduce else None
        return last, points[-1] if is_wide and points else last

    def _steps(
        self, stage: Stage, part: Part, terms: list[Terms], vectors: int
    ) -> tuple[list[IterVar], list[IterVar]]:
        """The reduce loops that stay loops, and those that are written out."""
        loops = [each.axis for each in terms]
        counts = [each.count or math.inf for each in terms]
        tile = self._tile
        if part.is_optional or part.uneven:
            return loops, []
        if math.prod(counts) <= SHORT_SUM:
            return [], loops
        last = term_order(part, tile)[-1]
        is_sliding = any(
            {last, tile.row} <= form.slopes.keys() for x in part.accesses for form in x.forms
        )
        # Written out, neighbouring taps share their loads, and those need registers to wait in.
        if is_sliding and 2 * vectors > tile.target.vector_registers:
            return loops, []
        is_fused = tile.target.can("fused_multiply_add") or tile.target.can("multiply_by_lane")
        options = [SHORT_SUM] if is_sliding else [4, 8, 2, 1] if is_fused else [1, 2, 4]
        most = self._decisions.choice(part.node, "unroll", options)
        most = min(most, _MAX_COPIES // max(vectors, 1), int(200 // (part.node.operations + 1)) + 1)
        if counts[-1] <= most:
            return loops[:-1], loops[-1:]
        if most <= 1 or is_sliding:
            return loops, []
        steps, step = stage.split(loops[-1], most)
        return [*loops[:-1], steps], [step]

    def _prefetch(self, sites: Sites) -> None:
        """Fetches the next panel of an operand that is too large to stay in cache."""
        tile, main = self._tile, self._kernel.main
        if main is None or tile.row is None or self._plan.sizes[tile.row] <= 1:
            return
        cache, attached = tile.target.cache_bytes(2), {node for node, _, _ in self._plan.members}
        for access in main.accesses:
            node = access.node
            if tile.row in access.loops or not node.is_laid_out or node in attached:
                continue
            changing = [loop for each, loop in self._points.items() if each in access.loops]
            batch = [
                x
                for each, x in self._points.items()
                if x in changing and each is not tile.column and self._plan.sizes[each] > 1
            ]
            site = batch[-1] if batch else sites.levels[PANEL] if self._plan.panel else None
            is_small = main.terms * tile.columns * node.element_bytes <= cache // 3
            pays = node.elements * node.element_bytes > cache * 2 // 3
            if (
                site is not None
                and is_small
                and self._decisions.choice(main.node, "prefetch", [pays, not pays])
            ):
                with because(self._s, "fetch the next panel while this one is used"):
                    self._stage.prefetch(node.tensors[0], site, 1)

    def _align(self) -> None:
        """Staggers rows that one tile touches together, which might all share a cache set."""
        kernel = self._kernel
        pairs = [(kernel.host, kernel.stored), *kernel.accesses]
        for part, access in pairs:
            node, loops = access.node, {*kernel.switches, *part.inner}
            moved = [at for at, form in enumerate(access.forms) if loops & form.slopes.keys()]
            if not moved or node.is_output or not node.is_map or not node.layout.is_declared:
                continue
            is_far = math.prod(node.shape[moved[-1] + 1 :]) * node.element_bytes >= 1024
            if is_far and not node.is_constant and not node.is_padding:
                stage, line = self._s[node.tensors[0]], 64 // node.tensors[0].dtype.bytes
                with because(self._s, "rows a power of two apart would share a set of the cache"):
                    stage.storage_align(stage.op.axis[moved[-1]], 2 * line, line)


def align_rows(s: Schedule, tile: Tile, box: Box) -> None:
    """Starts each row of an attached stage's buffer on a vector's boundary."""
    node = tile.kernel.node
    is_odd = len(box) > 1 and box[-2] > 1 and box[-1] > 4 * tile.lanes and box[-1] % tile.lanes
    if is_odd and node.layout.is_declared and not tile.kernel.switches:
        stage = s[node.tensors[0]]
        with because(s, "start each row on a vector's boundary"):
            stage.storage_align(stage.op.axis[-2], tile.lanes, 0)


def emit_constant(s: Schedule, node: Node) -> None:
    """A stage that depends on constants alone runs once, at build, so its code is kept short."""
    stage = s[node.tensors[0]]
    loops = list(stage.op.axis)
    if not node.layout.is_declared:
        with because(s, "it is constant, so it is packed once, at build"):
            loops = stage.transform_layout(node.layout.place)
    if node.elements >= 1 << 16:
        with because(s, "threads share the work at build"):
            stage.parallel(loops[0])
