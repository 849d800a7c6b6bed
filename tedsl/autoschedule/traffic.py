"""What it costs to move data between the caches, in the slots of `tile_time.py`."""

import math
from dataclasses import dataclass

from tedsl.autoschedule.cuts import PANEL, Plan
from tedsl.autoschedule.graph import Node
from tedsl.autoschedule.indices import ceil_div
from tedsl.autoschedule.kernels import Box
from tedsl.target import Target

# Slots to move a byte from the second cache, from the third, and from memory.
_NEAR, _FAR, _REMOTE = 1 / 48, 1 / 12, 1 / 6
_LAST_CACHE = 12 << 20
# Hardware prefetchers take about this many bytes to pick up a stream.
_RAMP_BYTES = 256


@dataclass(frozen=True)
class Fetch:
    """What one band and one panel read of a tensor. `level` is that of its outermost reader.

    `exposed` is the share of the wait for it that arithmetic does not hide.
    """

    band: Box
    panel: Box
    level: int
    exposed: float

    def joined(self, other: "Fetch | None") -> "Fetch":
        if other is None:
            return self
        band, panel = enclosing(self.band, other.band), enclosing(self.panel, other.panel)
        return Fetch(band, panel, min(self.level, other.level), max(self.exposed, other.exposed))


def enclosing(a: Box, b: Box) -> Box:
    return tuple(map(max, zip(a, b, strict=True)))


class Traffic:
    def __init__(self, target: Target) -> None:
        self._first, self._second = (target.cache_bytes(level) * 3 // 4 for level in (1, 2))

    def _rate(self, size: float) -> float:
        """The slots to fetch one byte of something that large."""
        if size <= self._second:
            return 0 if size <= self._first else _NEAR
        return _FAR if size <= _LAST_CACHE else _REMOTE

    def passing(self, node: Node) -> float:
        """The slots to read or write all of a tensor, in order."""
        size = node.elements * node.element_bytes
        return size * self._rate(2 * size)

    def keeping(self, node: Node, box: Box) -> float:
        """The slots to write and then read a part of a tensor, among a few others like it."""
        size = math.prod(box) * node.element_bytes
        return 2 * size * self._rate(3 * size)

    def fetching(self, node: Node, demand: Fetch, plan: Plan) -> float:
        """The slots that a kernel's tiles wait for a tensor that is stored whole."""
        size = node.element_bytes
        whole, band = node.elements * size, math.prod(demand.band) * size
        is_reread = plan.bands * band > 2 * whole
        first = band * self._rate(whole * (1.2 if is_reread else 2))
        if first:
            first *= 1 + _RAMP_BYTES / (size * _run(node, demand.panel))
        again = plan.panels * math.prod(demand.panel) * size - band
        again *= demand.level == PANEL and again > 0
        return plan.bands * (first + again * self._rate(1.5 * band)) * demand.exposed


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
