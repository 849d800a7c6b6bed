"""Cuts each kernel into cache tiles, and decides which producers are computed inside them.

A kernel's outer loops are a `band` of rows and, inside it, a `panel` of columns. A producer may be
attached at either: that saves its trip through memory, and costs whatever neighbouring tiles both
compute or fetch. Every cut is priced, in the slots of `tiles.py`, and the cheapest is taken.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache


from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import Graph, Node
from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Box
from tedsl.autoschedule.sums import terms_per_pass
from tedsl.autoschedule.tiles import Tile, refitted
from tedsl.target import Target

ROOT, BAND, PANEL = range(3)
# Slots: the least work that repays waking threads, one wait for all of them, and starting a tile.
_THREADING_WORK, _BARRIER, _TASK = 12_000, 3_000, 60
# Slots to move a byte from the second cache, from the third, and from memory.
_NEAR, _FAR, _REMOTE = 1 / 48, 1 / 12, 1 / 6
_LAST_CACHE = 12 << 20
# Hardware prefetchers take about this many bytes to pick up a stream.
_RAMP_BYTES = 256
# These bound the code of one loop nest.
_MAX_MEMBERS, _MAX_SUMS = 12, 2
_OPTIONS = 8


@dataclass(eq=False)
class Plan:
    """How a kernel computes the part of its result that its loops cover in `sizes` trips.

    `band` gives the trips of a tile along each loop that is cut, outermost first, and `panel` the
    same for one more. `members` are the kernels computed inside, at `BAND` or `PANEL`.
    """

    tile: Tile
    sizes: dict[Loop, int]
    band: dict[Loop, int]
    panel: tuple[Loop, int] | None
    members: list[tuple[Node, int, Box]] = field(default_factory=list)
    time: float = 0
    is_parallel: bool = False

    @property
    def label(self) -> tuple[object, ...]:
        levels = tuple(level for _, level, _ in self.members)
        return tuple(self.band.values()), self.panel and self.panel[1], levels

    @property
    def bands(self) -> int:
        return math.prod(ceil_div(self.sizes[loop], size) for loop, size in self.band.items())

    @property
    def panels(self) -> int:
        return ceil_div(self.sizes[self.panel[0]], self.panel[1]) if self.panel else 1


@dataclass(frozen=True)
class _Demand:
    """What one band and one panel read of a tensor. `level` is that of its outermost reader."""

    band: Box
    panel: Box
    level: int
    # The share of the wait for it that arithmetic does not hide.
    exposed: float = 1

    def joined(self, other: "_Demand | None") -> "_Demand":
        if other is None:
            return self
        sides = (self.band, other.band), (self.panel, other.panel)
        band, panel = (tuple(map(max, *pair)) if pair[0] else () for pair in sides)
        return _Demand(band, panel, min(self.level, other.level), max(self.exposed, other.exposed))


class Groups:
    """`plans` has the plan of every kernel, each before those of its members."""

    def __init__(
        self, graph: Graph, tiles: Mapping[Node, Tile], target: Target, decisions: Decisions
    ) -> None:
        self._tiles, self._target, self._decisions = tiles, target, decisions
        self._first, self._second = (target.cache_bytes(level) * 3 // 4 for level in (1, 2))
        stored = (graph.nodes.get(stage.origin_op) for stage in graph.s.stages)
        self._ranks = {node: at for at, node in enumerate(stored) if node is not None}
        self._hosts = {part.node: node for node, x in tiles.items() for part in x.kernel.parts}
        self._time, self._reads = cache(self._time_of), cache(self._reads_of)
        self._is_free = cache(self._costs_nothing)
        self.plans: dict[Node, Plan] = {}
        for node in sorted(tiles, key=self._ranks.__getitem__, reverse=True):
            if node not in self.plans:
                self.plans[node] = plan = self._plan(node, node.shape, is_root=True)
                for member, _, box in plan.members:
                    self.plans[member] = self._plan(member, box, is_root=False)

    def _plan(self, node: Node, box: Box, is_root: bool) -> Plan:
        tile = self._tiles[node]
        sizes = tile.kernel.sizes(box)
        tile = tile if box == node.shape else refitted(tile, sizes)
        plans = []
        for band, panel in _cuts(tile, sizes, self._widths(node) if is_root else set()):
            can_host = is_root and not self._is_free(node)
            for outermost in (BAND, PANEL) if can_host and band and panel else (BAND,):
                plan = Plan(tile, sizes, band, panel)
                self._price(plan, outermost if can_host else PANEL + 1, is_root)
                plans.append(plan)
        plans.sort(key=lambda plan: plan.time)
        labelled = [(each.label, each) for each in plans[: None if is_root else 1]]
        return self._decisions.among(tile.kernel.subject, "cut", labelled, _OPTIONS)

    def _widths(self, node: Node) -> set[int]:
        """The tile widths of the sums that lead here, in which panels should come."""
        widths, pending = set(), [node]
        for each in itertools.islice(pending, _MAX_MEMBERS):
            pending += (x for x in self._reads(each, each.shape) if x in self._tiles)
            if self._tiles[each].kernel.main is not None:
                widths.add(self._tiles[each].columns)
        return widths

    def _time_of(self, node: Node, box: Box) -> float:
        tile = self._tiles[node]
        return tile.time(tile.kernel.sizes(box))

    def _reads_of(self, node: Node, box: Box) -> dict[Node, Box]:
        return self._boxes(node, self._tiles[node].kernel.sizes(box))

    def _boxes(self, node: Node, sizes: Mapping[Loop, int]) -> dict[Node, Box]:
        boxes: dict[Node, Box] = {}
        for part, access in self._tiles[node].kernel.accesses:
            if not (part.is_optional and access.node.is_constant):
                box = access.box(sizes)
                known = boxes.get(access.node, box)
                boxes[access.node] = tuple(max(pair) for pair in zip(box, known, strict=True))
        return boxes

    def _costs_nothing(self, node: Node) -> bool:
        """Whether lowering makes it a view, or has its producers write into it."""
        kernel = self._tiles[node].kernel
        if kernel.locals or node.operations or not kernel.host.accesses:
            return False
        if node.is_padding:
            sources = [each.node for each in kernel.host.accesses]
            return all(x.is_plain and not x.is_output and x.layout == node.layout for x in sources)
        (access, *others) = kernel.host.accesses
        is_flat = all(access.step(each) == kernel.stored.step(each) for each in kernel.loops)
        return is_flat and not others and not node.is_output and node.layout.is_declared

    def _rate(self, size: float) -> float:
        """The slots to fetch one byte of something that large."""
        if size <= self._second:
            return 0 if size <= self._first else _NEAR
        return _FAR if size <= _LAST_CACHE else _REMOTE

    def _passing(self, node: Node) -> float:
        """The slots to read or write all of a tensor, in order."""
        size = node.elements * node.element_bytes
        return size * self._rate(2 * size)

    def _fetching(self, node: Node, demand: _Demand, plan: Plan) -> float:
        """The slots that a kernel's tiles wait for a tensor that is stored whole."""
        whole, band, panel = (
            math.prod(each) * node.element_bytes for each in (node.shape, demand.band, demand.panel)
        )
        run = node.element_bytes * _run(node, demand.panel)
        is_reread = plan.bands * band > 2 * whole
        first = band * self._rate(whole * (1.2 if is_reread else 2)) * (1 + _RAMP_BYTES / run)
        again = max(0, plan.panels * panel - band) * (demand.level == PANEL)
        return plan.bands * (first + again * self._rate(1.5 * band)) * demand.exposed

    def _price(self, plan: Plan, outermost: int, is_root: bool) -> None:
        """Attaches each producer that gains by it, from `outermost` inwards, and sets the time."""
        kernel = plan.tile.kernel
        node = kernel.node
        band = plan.sizes | plan.band
        panel = band | dict([plan.panel] if plan.panel else [])
        wide, narrow = self._boxes(node, band), self._boxes(node, panel)
        exposed = _exposed(plan.tile)
        demands = {each: _Demand(wide[each], narrow[each], PANEL, exposed) for each in wide}
        written = _Demand(kernel.stored.box(band), kernel.stored.box(panel), PANEL, exposed)
        own = plan.tile.time(plan.sizes) + _TASK * plan.bands * plan.panels
        work, saved = own + self._fetching(node, written, plan), 0.0
        levels = [BAND] * (plan.bands > 1) + [PANEL] * (plan.panels > 1)
        inside, sums = {node}, int(_is_heavy(plan.tile))
        pending = [(-self._ranks[each], each) for each in demands]
        heapq.heapify(pending)
        while pending:
            _, source = heapq.heappop(pending)
            demand = demands[source]
            outside = self._fetching(source, demand, plan)
            options = []
            if (
                self._may_join(source, inside)
                and sums + _is_heavy(self._tiles[source]) <= _MAX_SUMS
            ):
                options = [
                    (self._attached(source, demand, level, plan, demands), level)
                    for level in levels
                    if outermost <= level <= (demand.level if plan.panels > 1 else PANEL)
                ]
            (time, extra), level = min(options, default=((math.inf, 0), ROOT))
            if time == math.inf or time + extra >= outside + (apart := self._apart(source)) * 0.99:
                work += outside
                continue
            work, saved, sums = work + time, saved + apart, sums + _is_heavy(self._tiles[source])
            inside.add(source)
            plan.members.append((source, level, demand.band if level == BAND else demand.panel))
            for each, more in self._demands(source, demand, level).items():
                if each not in demands:
                    heapq.heappush(pending, (-self._ranks[each], each))
                demands[each] = more.joined(demands.get(each))
        is_symbolic = not all(each.is_fixed for each in kernel.loops)
        plan.is_parallel = is_root and (work >= _THREADING_WORK or is_symbolic)
        if plan.is_parallel:
            shares_panels = all(level == PANEL for _, level, _ in plan.members)
            work *= self._imbalance(plan, shares_panels)
        plan.time = work * (1 + 0.01 * _edges(plan)) - saved

    def _may_join(self, node: Node, inside: set[Node]) -> bool:
        if node not in self._tiles or node.is_output or node in self.plans:
            return False
        is_private = all(self._hosts.get(each) in inside for each in node.users)
        is_copied = any(
            each.is_padding and self._is_free(each) for each in node.users if is_private
        )
        return is_private and len(inside) <= _MAX_MEMBERS and not (is_copied or self._is_free(node))

    def _apart(self, node: Node) -> float:
        """The slots that a kernel takes in a loop nest of its own."""
        reading = sum(map(self._passing, self._reads(node, node.shape)))
        time = self._time(node, node.shape) + self._passing(node)
        time += reading * _exposed(self._tiles[node])
        return time * 1.03 + _BARRIER * (time >= _THREADING_WORK)

    def _demands(self, node: Node, demand: _Demand, level: int) -> dict[Node, _Demand]:
        wide = self._reads(node, demand.band)
        narrow = self._reads(node, demand.panel) if level == PANEL else wide
        exposed = _exposed(self._tiles[node])
        return {each: _Demand(wide[each], narrow[each], level, exposed) for each in wide}

    def _attached(
        self, node: Node, demand: _Demand, level: int, plan: Plan, known: Mapping[Node, _Demand]
    ) -> tuple[float, float]:
        """The slots that a member takes, and those that it adds to fetching its own inputs."""
        box = demand.band if level == BAND else demand.panel
        if not _is_aligned(self._tiles[node], box):
            return math.inf, 0
        size = math.prod(box) * node.element_bytes
        count = plan.bands * (plan.panels if level == PANEL else 1)
        # The last tile along a loop may be short.
        cuts = [*plan.band.items(), *([plan.panel] if plan.panel and level == PANEL else [])]
        full = math.prod(plan.sizes[x] / (ceil_div(plan.sizes[x], n) * n) for x, n in cuts)
        least = node.elements / math.prod(box)
        time = max(count * full, min(count, least)) * (
            self._time(node, box) + _TASK + 2 * size * self._rate(3 * size)
        )
        extra = 0.0
        for each, more in self._demands(node, demand, level).items():
            extra += self._fetching(each, more.joined(known.get(each)), plan)
            extra -= self._fetching(each, known[each], plan) if each in known else 0
        return time, extra

    def _imbalance(self, plan: Plan, shares_panels: bool) -> float:
        """How much longer the last thread takes, over some likely numbers of threads."""
        cuts = [*plan.band.items(), *([plan.panel] if plan.panel and shares_panels else [])]
        tasks = math.prod(ceil_div(plan.sizes[loop], size) for loop, size in cuts)
        whole = math.prod(plan.sizes[loop] / size for loop, size in cuts)
        cores = max(2, self._decisions.cores)
        weights = (1, 0.5), (cores, 0.44), (2 * cores, 0.04), (4 * cores, 0.02)
        late = ((min(ceil_div(tasks, n), whole) * n / whole, weight) for n, weight in weights)
        return sum(factor * weight for factor, weight in late) + 0.05 / tasks


def _is_heavy(tile: Tile) -> bool:
    return tile.kernel.main is not None and not tile.is_dots and tile.kernel.main.terms > 32


def _exposed(tile: Tile) -> float:
    return 0.4 if _is_heavy(tile) and tile.rows > 1 else 1


def _edges(plan: Plan) -> int:
    cuts = [*plan.band.items(), *([plan.panel] if plan.panel else [])]
    return sum(plan.sizes[loop] % size > 0 for loop, size in cuts)


def _run(node: Node, box: Box) -> int:
    """How many elements of a box lie together in memory."""
    run = 1
    for at, part in reversed(node.layout.order):
        bounds = [node.shape[at], *node.layout.radices[at], 1]
        whole = ceil_div(bounds[part], bounds[part + 1])
        covered = min(whole, ceil_div(box[at], bounds[part + 1]))
        run *= covered
        if covered < whole:
            break
    return run


def _is_aligned(tile: Tile, box: Box) -> bool:
    """Whether a box of a kernel's result is made of whole blocks, panels and split loops."""
    kernel = tile.kernel
    units = [
        (loop.position, loop.scale) for loop in kernel.loops if loop.scale <= box[loop.position]
    ]
    if tile.column is not None and (kernel.main or not kernel.node.layout.is_declared):
        is_packed = any(not each.node.layout.is_declared for _, each in kernel.accesses)
        if is_packed or not kernel.node.layout.is_declared:
            units.append((tile.column.position, tile.columns * tile.column.scale))
    return all(box[at] == kernel.node.shape[at] or box[at] % unit == 0 for at, unit in units)


def outer_loops(tile: Tile) -> list[Loop]:
    """The loops around a tile, outermost first. Those that change a shared operand lead."""
    kernel = tile.kernel
    shared = [
        each
        for each in (kernel.main.accesses if kernel.main else [])
        if tile.column in each.loops and tile.row not in each.loops
    ]

    def rank(loop: Loop) -> tuple[bool, float]:
        is_batch = any(loop in each.loops for each in shared) and loop is not tile.column
        step = loop.scale * tile.sizes.get(loop, 1)
        indices = [step * (at == loop.position) for at in range(len(kernel.node.shape))]
        return not is_batch, -kernel.node.layout.offset(indices, kernel.node.shape)

    return sorted((each for each in kernel.loops if each not in tile.unrolled), key=rank)


def _cuts(
    tile: Tile, sizes: Mapping[Loop, int], widths: set[int]
) -> Iterator[tuple[dict[Loop, int], tuple[Loop, int] | None]]:
    """Each band and panel worth pricing."""
    loops = [each for each in outer_loops(tile) if sizes[each] > 1 or not each.is_fixed]
    is_transposing = tile.kernel.main is None and tile.row is not None and tile.rows == tile.lanes
    across = tile.row if is_transposing else tile.column
    panels: list[tuple[Loop, int] | None] = [None]
    if across in loops and across is not None:
        grain, size = tile.sizes[across], sizes[across]
        options = {each for each in widths if each % grain == 0} | set(_lengths(size, grain)[-5:])
        if _is_heavy(tile) and tile.row and not terms_per_pass(tile).is_streamed:
            options = {grain}
        panels = [(across, each) for each in sorted(options) if each < size or not across.is_fixed]
        panels += [None] * (across.is_fixed and (size in options or not panels))
    rest = [each for each in loops if each is not across]
    bands: list[dict[Loop, int]] = [{}] * all(each.is_fixed for each in rest[:1])
    for at, loop in enumerate(rest):
        lengths = _lengths(sizes[loop], tile.sizes.get(loop, 1))
        cut = (each for each in lengths if each < sizes[loop] or not loop.is_fixed)
        bands += [dict.fromkeys(rest[:at], 1) | {loop: each} for each in cut]
        if tile.sizes.get(loop, 1) > 1:
            break
    yield from itertools.product(bands, panels)


def _lengths(size: int, grain: int) -> list[int]:
    """Lengths in whole grains that cut a loop evenly into 1, 2, 4... pieces, or exactly."""
    count = ceil_div(size, grain)
    even = {ceil_div(count, 1 << power) for power in range(count.bit_length() + 1)}
    exact = {
        next((x for x in range(each, max(each * 2 // 3, each - 64), -1) if count % x == 0), each)
        for each in even
    }
    return [grain * each for each in sorted(even | exact if count < 16 else exact)]
