"""Cuts each kernel into cache tiles, and decides which producers are computed inside them.

A kernel that another reads may be attached at a band or at a panel of that one, and is then one of
its *members*. That saves its trip through memory, and costs whatever neighbouring tiles both
compute or fetch. Every cut is priced, and the cheapest is taken.
"""

import heapq
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

from tedsl.autoschedule import costs
from tedsl.autoschedule.cuts import BAND, PANEL, Plan, candidates
from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.graph import GROWTH, Graph, Node
from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Box, Kernel
from tedsl.autoschedule.tile_time import TileTime, refitted
from tedsl.autoschedule.tiles import Tile
from tedsl.autoschedule.traffic import Fetch, Traffic, enclosing
from tedsl.support.limits import NEST_MEMBERS, NEST_SUMS
from tedsl.target import Target

# How many producers further back are considered, in weighing whether one should be attached.
_FORESIGHT = 2
# The cuts that the tuner tries.
_OPTIONS = 8
# The tasks for a kernel that lowering will all but remove.
_TOKEN_TASKS = 8
# Past this many times its elements, a member does more than share a border with the next tile.
_REPEATED = 1.5
# A sum of more terms than this is never repeated so.
_LONG_SUM = 32
# A free loop that is guessed to be this short is a batch, or is known to be short.
_FEW_ROWS = 32


class Groups:
    """`plans` has the plan of every kernel, each before those of its members."""

    def __init__(
        self, graph: Graph, tiles: Mapping[Node, Tile], target: Target, decisions: Decisions
    ) -> None:
        self._tiles, self._decisions, self._traffic = tiles, decisions, Traffic(target)
        stored = (graph.nodes.get(stage.origin_op) for stage in graph.s.stages)
        self._ranks = {node: at for at, node in enumerate(stored) if node is not None}
        consumers = {part.node: node for node, x in tiles.items() for part in x.kernel.parts}
        self._readers = {node: {consumers.get(each, each) for each in node.users} for node in tiles}
        self._models = {node: TileTime(tile) for node, tile in tiles.items()}
        self._time, self._reads = cache(self._time_of), cache(self._reads_of)
        self._is_free, self._apart = cache(self._costs_nothing), cache(self._time_apart)
        self._shrinks, self._demands = cache(self._shrinks_a_sum), cache(self._demands_of)
        self.plans: dict[Node, Plan] = {}
        for node in sorted(tiles, key=self._ranks.__getitem__, reverse=True):
            if node not in self.plans:
                self.plans[node] = plan = self._plan(node, node.shape, is_root=True)
                for member, _, box in plan.members:
                    self.plans[member] = self._plan(member, box, is_root=False)

    def _plan(self, node: Node, box: Box, is_root: bool) -> Plan:
        tile = self._tiles[node]
        sizes = tile.kernel.sizes(box)
        if not is_root and not tile.is_heavy:
            return Plan(tile, sizes, {}, {})
        tile = tile if box == node.shape else refitted(tile, sizes)
        if self._is_free(node) and is_root:
            plan = min(
                candidates(tile, sizes, set()), key=lambda x: abs(x.bands * x.panels - _TOKEN_TASKS)
            )
            return self._priced(plan, self._models[node].time(sizes), [], is_root)
        plans, own = [], self._models[node].time(sizes, (tile.rows, tile.columns))
        for plan in candidates(tile, sizes, self._widths(node) if is_root else set()):
            levels = [BAND] * (plan.bands > 1) + [PANEL] * (plan.panels > 1)
            if any(not x.is_fixed and n >= sizes[x] > _FEW_ROWS for x, n in plan.band.items()):
                # There will be more bands than guessed, and each might repeat a member's work.
                levels = []
            plans.append(self._priced(plan, own, levels * is_root, is_root))
            if len(levels) > 1 and not plan.shares_panels:
                plans.append(self._priced(replace(plan, members=[]), own, [PANEL], is_root))
        plans.sort(key=lambda plan: plan.time)
        labelled = [(each.label, each) for each in plans[: None if is_root else 1]]
        return self._decisions.among(tile.kernel.subject, "cut", labelled, _OPTIONS)

    def _widths(self, node: Node) -> set[int]:
        """The tile widths of the products that this kernel reads. Panels should fit them."""
        widths, pending = set(), [node]
        for each in itertools.islice(pending, NEST_MEMBERS):
            pending += (x for x in self._reads(each, each.shape) if x in self._tiles)
            if self._tiles[each].is_heavy:
                widths.add(self._tiles[each].columns)
        return widths

    def _time_of(self, node: Node, box: Box) -> float:
        """The slots that a member takes for one box, if that is made of whole tiles."""
        tile = self._tiles[node]
        if not _is_aligned(tile, box):
            return math.inf
        return (
            self._models[node].time(tile.kernel.sizes(box))
            + costs.TASK
            + self._traffic.keeping(node, box)
        )

    def _reads_of(self, node: Node, box: Box) -> dict[Node, Box]:
        return self._boxes(node, self._tiles[node].kernel.sizes(box))

    def _boxes(self, node: Node, sizes: Mapping[Loop, int]) -> dict[Node, Box]:
        boxes: dict[Node, Box] = {}
        for part, access in self._tiles[node].kernel.accesses:
            if not (part.is_unlikely and access.node.is_constant):
                box = access.box(sizes)
                boxes[access.node] = enclosing(box, boxes.get(access.node, box))
        return boxes

    def _costs_nothing(self, node: Node) -> bool:
        """Whether lowering makes it a view, or has its producers write into it."""
        kernel = self._tiles[node].kernel
        if kernel.producers or node.operations or not kernel.consumer.accesses:
            return False
        if node.is_padding:
            sources = [each.node for each in kernel.consumer.accesses]
            return all(x.is_plain and not x.is_output and x.layout == node.layout for x in sources)
        (access, *others) = kernel.consumer.accesses
        is_flat = all(access.step(each) == kernel.stored.step(each) for each in kernel.loops)
        return is_flat and not others and not node.is_output and node.layout.is_declared

    def _time_apart(self, node: Node) -> float:
        """The slots that a kernel takes in a loop nest of its own."""
        if self._is_free(node):
            return 0
        tile, passing = self._tiles[node], self._traffic.passing
        reading = sum(map(passing, self._reads(node, node.shape))) * _exposed(tile)
        time = self._models[node].time(tile.kernel.sizes(node.shape)) + passing(node) + reading
        is_large = node.elements * node.element_bytes > tile.target.cache_bytes(2)
        # A free stage's traffic is already priced for its growth.
        extra = costs.OWN_NEST + costs.LARGE_BUFFER * (is_large and node.growth == 1)
        return time * (1 + extra) + costs.BARRIER * (time >= costs.WORTH_THREADS)

    def _priced(self, plan: Plan, own: float, levels: list[int], is_root: bool) -> Plan:
        """Attaches each producer that gains by it, at one of these levels, and sets the time."""
        kernel, fetching = plan.tile.kernel, self._traffic.fetching
        band, panel, exposed = plan.sizes | plan.band, plan.sizes | plan.cuts(), _exposed(plan.tile)
        wide, narrow = self._boxes(kernel.node, band), self._boxes(kernel.node, panel)
        demands = {each: Fetch(wide[each], narrow[each], PANEL, exposed) for each in wide}
        written = Fetch(kernel.stored.box(band), kernel.stored.box(panel), PANEL, exposed)
        work = own + costs.TASK * plan.bands * plan.panels + fetching(kernel.node, written, plan)
        inside, saved = {kernel.node}, 0.0
        pending = [(-self._ranks[each], each) for each in demands]
        heapq.heapify(pending)
        while pending:
            _, source = heapq.heappop(pending)
            outside = fetching(source, demands[source], plan)
            total, time, level = self._inside(source, demands, inside, plan, levels, _FORESIGHT)
            if total >= outside:
                work += outside
                continue
            work, saved, demand = work + time, saved + self._apart(source), demands[source]
            inside.add(source)
            plan.members.append((source, level, demand.band if level == BAND else demand.panel))
            for each, more in self._demands(source, demand, level).items():
                if each not in demands:
                    heapq.heappush(pending, (-self._ranks[each], each))
                demands[each] = more.joined(demands.get(each))
        is_symbolic = not all(each.is_fixed for each in kernel.loops)
        plan.is_parallel = is_root and (work >= costs.WORTH_THREADS or is_symbolic)
        work *= self._imbalance(plan) if plan.is_parallel else 1
        edges = sum(plan.sizes[loop] % size > 0 for loop, size in plan.cuts().items())
        plan.time = work * (1 + costs.TILE_EDGE * edges) - saved
        return plan

    def _inside(
        self,
        node: Node,
        demands: Mapping[Node, Fetch],
        inside: set[Node],
        plan: Plan,
        levels: list[int],
        foresight: int,
    ) -> tuple[float, float, int]:
        """For a producer at its best level: the slots that it adds, its own time, and the level."""
        best = math.inf, math.inf, BAND
        if not levels or not self._may_join(node, inside):
            return best
        for kernel in (self._tiles[each].kernel for each in self._readers[node]):
            loops = plan.cuts() if kernel is plan.tile.kernel else kernel.loops
            if _is_read_crosswise(node, kernel, loops) or _is_read_from_its_start(node, kernel):
                return best
        demand, fetching, inside = demands[node], self._traffic.fetching, inside | {node}
        for level in (each for each in levels if each <= demand.level):
            box, cuts = demand.band if level == BAND else demand.panel, plan.cuts(level)
            count = max(plan.share(cuts), min(plan.count(cuts), node.elements / math.prod(box)))
            time = count * self._time(node, box)
            if count * math.prod(box) > _REPEATED * node.elements:
                main = self._tiles[node].kernel.main
                if main is not None and main.terms > _LONG_SUM:
                    continue
                time *= GROWTH if _stands_still(node, box, cuts) else 1
            if time == math.inf:
                continue
            total, more = time - self._apart(node), self._demands(node, demand, level)
            after = {**demands, **{x: each.joined(demands.get(x)) for x, each in more.items()}}
            for each in more:
                cost = fetching(each, after[each], plan)
                if foresight:
                    ahead = self._inside(each, after, inside, plan, levels, foresight - 1)
                    cost = min(cost, ahead[0])
                total += cost - (fetching(each, demands[each], plan) if each in demands else 0)
            best = min(best, (total, time, level))
        return best

    def _may_join(self, node: Node, inside: set[Node]) -> bool:
        if node not in self._tiles or node.is_output or node.is_apart or node in self.plans:
            return False
        if not self._readers[node] <= inside or len(inside) > NEST_MEMBERS:
            return False
        room = NEST_SUMS - sum(self._tiles[each].is_heavy for each in (node, *inside))
        # In `(x @ up) @ down`, the wide middle result matters most. So the second product does not
        # take the last place in a nest, which would leave the first outside.
        return room > 0 or (room == 0 and not self._shrinks(node))

    def _shrinks_a_sum(self, node: Node) -> bool:
        """Whether it is a product, and the only reader of one at least twice its size."""
        inside, pending = {node}, [node] * self._tiles[node].is_heavy
        for reader in itertools.islice(pending, NEST_MEMBERS):
            for each in self._reads(reader, reader.shape):
                if each in inside or each not in self._tiles or not self._readers[each] <= inside:
                    continue
                inside.add(each)
                if not self._tiles[each].is_heavy:
                    pending.append(each)
                elif each.elements >= 2 * node.elements:
                    return True
        return False

    def _demands_of(self, node: Node, demand: Fetch, level: int) -> dict[Node, Fetch]:
        wide = self._reads(node, demand.band)
        narrow = self._reads(node, demand.panel) if level == PANEL else wide
        exposed = _exposed(self._tiles[node])
        return {each: Fetch(wide[each], narrow[each], level, exposed) for each in wide}

    def _imbalance(self, plan: Plan) -> float:
        """How much longer the last thread takes, over some likely numbers of threads."""
        cuts = plan.cuts(PANEL if plan.shares_panels else BAND)
        tasks, whole, cores = plan.count(cuts), plan.share(cuts), max(2, self._decisions.cores)
        weights = [(1, costs.ONE_THREAD), *((x * cores, y) for x, y in costs.MORE_CORES.items())]
        late = (min(ceil_div(tasks, n), whole) * n / whole * weight for n, weight in weights)
        return sum(late) + costs.FEW_TASKS / tasks


def _stands_still(node: Node, box: Box, cuts: Collection[Loop]) -> bool:
    """Whether each tile of a free loop computes the same box again, and not just a border."""
    sides = zip(node.op.extents, node.shape, box, strict=True)
    moving = sum(bool(extent.free) and side < whole for extent, whole, side in sides)
    return moving < sum(not each.is_fixed for each in cuts)


def _is_read_crosswise(node: Node, kernel: Kernel, loops: Collection[Loop]) -> bool:
    """As `p` is in `p[i, j] + p[j, i]`, where one box round a tile's reads may be all of it."""
    groups = [each for _, each in kernel.accesses if each.node is node]
    moves = lambda group: tuple(x.slopes.get(loop) for x in group.forms for loop in loops)
    return len(groups) > 1 and len({*map(moves, groups)}) > 1


def _is_read_from_its_start(node: Node, kernel: Kernel) -> bool:
    """As `x` is in `sum(x[k], k < i)` for a free `i`, however short that is guessed to be."""
    reads = ((part, each) for part, each in kernel.accesses if each.node is node)
    is_open = lambda loop, access: not loop.is_fixed and loop not in access.loops
    return any(
        is_open(x, each) for part, each in reads if not part.is_unlikely for x in part.uneven
    )


def _exposed(tile: Tile) -> float:
    """The share of a kernel's waits for memory that its arithmetic does not hide."""
    return costs.UNHIDDEN_TRAFFIC if tile.is_heavy and tile.rows > 1 else 1


def _is_aligned(tile: Tile, box: Box) -> bool:
    """Whether a box of a kernel's result is made of whole blocks, panels and split loops."""
    kernel = tile.kernel
    units = [(x.position, x.scale) for x in kernel.loops if x.scale <= box[x.position]]
    is_packed = kernel.main and any(not x.node.layout.is_declared for _, x in kernel.accesses)
    if tile.column is not None and (is_packed or not kernel.node.layout.is_declared):
        units.append((tile.column.position, tile.columns * tile.column.scale))
    return all(box[at] == kernel.node.shape[at] or box[at] % unit == 0 for at, unit in units)
