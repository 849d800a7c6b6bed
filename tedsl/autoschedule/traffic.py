"""What it costs to move data between the caches, in the slots of `costs.py`."""

import math
from typing import NamedTuple

from tedsl.autoschedule import costs
from tedsl.autoschedule.cuts import PANEL, Plan
from tedsl.autoschedule.graph import Node
from tedsl.autoschedule.indices import ceil_div
from tedsl.autoschedule.kernels import Box
from tedsl.cost.caches import RAMP_BYTES, Caches
from tedsl.target import Target
from tedsl.target.speeds import speeds_of

# How many times its own bytes compete for the caches while a tensor is used: when it is streamed
# into a result of its own size; when it is one link in a chain of attached stages; when every band
# reads it again, so that it stays recent; and when the panels of one band do.
_WITH_A_RESULT, _WITH_NEIGHBOURS, _WHEN_REREAD, _WITHIN_A_BAND = 2, 3, 1.2, 1.5
# A prefetcher takes this many times as long to pick up a row if it must pick up several at once.
_STREAMED_RAMPS = 4


class Fetch(NamedTuple):
    """What one band and one panel read of a tensor. `level` is that of its outermost reader.

    `exposed` is the share of the wait for it that arithmetic does not hide.
    """

    band: Box
    panel: Box
    level: int
    exposed: float

    def joined(self, other: "Fetch | None") -> "Fetch":
        if other is None or other == self:
            return self
        band, panel = enclosing(self.band, other.band), enclosing(self.panel, other.panel)
        return Fetch(band, panel, min(self.level, other.level), max(self.exposed, other.exposed))


def enclosing(a: Box, b: Box) -> Box:
    return a if a == b else tuple(map(max, a, b))


class Traffic:
    def __init__(self, target: Target) -> None:
        self._caches = Caches(target)
        pairs = zip(self._caches.cycles, costs.EXPOSED_FETCHES, strict=True)
        slots = speeds_of(target).multiplies
        self._rates = [0, *(cycles * slots * exposed for cycles, exposed in pairs)]

    def _rate(self, size: float) -> float:
        """The slots to fetch one byte, if this many bytes compete for the caches."""
        return self._rates[self._caches.missed(size)]

    def passing(self, node: Node) -> float:
        """The slots to read or write all of a tensor, in order."""
        size = node.elements * node.element_bytes
        return size * self._rate(_WITH_A_RESULT * size * node.growth)

    def keeping(self, node: Node, box: Box) -> float:
        """The slots to write and then read one box of an attached stage."""
        size = math.prod(box) * node.element_bytes
        return 2 * size * self._rate(_WITH_NEIGHBOURS * size)

    def fetching(self, node: Node, demand: Fetch, plan: Plan) -> float:
        """The slots that a kernel's tiles wait for a tensor that is stored whole."""
        size = node.element_bytes
        whole, band = node.elements * size, math.prod(demand.band) * size
        is_reread = plan.bands * band > 2 * whole
        first = band * self._rate(
            whole * (_WHEN_REREAD if is_reread else _WITH_A_RESULT * node.growth)
        )
        if first:
            ramp = RAMP_BYTES * (_STREAMED_RAMPS if plan.is_streamed else 1)
            first *= 1 + ramp / (size * _run(node, demand.panel))
        again = plan.panels * math.prod(demand.panel) * size - band
        again *= demand.level == PANEL and again > 0
        return plan.bands * (first + again * self._rate(_WITHIN_A_BAND * band)) * demand.exposed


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
