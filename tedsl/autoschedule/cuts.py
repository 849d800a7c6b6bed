"""Cuts of a kernel's outer loops into bands of rows and, inside those, panels of columns."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tedsl.autoschedule.graph import Node
from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Box
from tedsl.autoschedule.sums import terms_per_pass
from tedsl.autoschedule.tiles import Tile

BAND, PANEL = 1, 2
# How many of the widest panels are priced.
_PANEL_WIDTHS = 5
# A loop of fewer grains than this may be cut unevenly even where an exact cut is near.
_FEW_GRAINS = 16
# The elements of a free row that one task of an elementwise stage takes.
_LONG_ROW = 4096
# And of a streamed sum, for one row of results and for more: a prefetcher needs time to be of use.
_STREAMED_ROWS = 512, 1024


@dataclass(eq=False)
class Plan:
    """How a kernel computes the part of its result that its loops cover in `sizes` trips.

    `band` gives the trips of a tile along each loop that is cut, outermost first, and `panel` the
    same for at most one more. `members` are the kernels computed inside, at `BAND` or `PANEL`.
    """

    tile: Tile
    sizes: dict[Loop, int]
    band: dict[Loop, int]
    panel: dict[Loop, int]
    # Whether its sum takes a few rows of a large operand at a time.
    is_streamed: bool = False
    members: list[tuple[Node, int, Box]] = field(default_factory=list)
    time: float = 0
    is_parallel: bool = False
    # Whether other nests will share its loop over bands.
    is_shared: bool = False

    def __post_init__(self) -> None:
        self.bands, self.panels = self.count(self.band), self.count(self.panel)

    @property
    def label(self) -> tuple[object, ...]:
        levels = tuple(level for _, level, _ in self.members)
        return tuple(self.band.values()), tuple(self.panel.values()), levels

    @property
    def shares_panels(self) -> bool:
        """Whether panels are independent, because no member serves several."""
        return all(level == PANEL for _, level, _ in self.members)

    def cuts(self, level: int = PANEL) -> dict[Loop, int]:
        return self.band | self.panel if level == PANEL else self.band

    def count(self, cuts: Mapping[Loop, int]) -> int:
        return math.prod(ceil_div(self.sizes[loop], size) for loop, size in cuts.items())

    def share(self, cuts: Mapping[Loop, int]) -> float:
        """Like `count`, with a short tile at the edge as a fraction."""
        return math.prod(self.sizes[loop] / size for loop, size in cuts.items())


def outer_loops(tile: Tile) -> list[Loop]:
    """The loops around a register tile, outermost first: batch loops, then in memory order."""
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


def candidates(tile: Tile, sizes: dict[Loop, int], widths: set[int]) -> Iterator[Plan]:
    """Each cut that is worth pricing. `widths` are panels that suit the kernels that it reads."""
    loops = [each for each in outer_loops(tile) if sizes[each] > 1 or not each.is_fixed]
    across = tile.row if tile.is_transposing else tile.column
    panels: list[dict[Loop, int]] = [{}]
    is_streamed = terms_per_pass(tile).is_streamed
    if across is not None and across in loops:
        grain, size = tile.sizes[across], sizes[across]
        options = {each for each in widths if each % grain == 0} | set(
            _lengths(size, grain)[-_PANEL_WIDTHS:]
        )
        if tile.is_heavy and tile.row and not is_streamed:
            options = {grain}
        if not across.is_fixed and tile.kernel.main is None and not tile.is_transposing:
            # A free row may be very long, and a task must outweigh the cost of handing it out.
            options = {grain * ceil_div(_LONG_ROW, grain)}
        if not across.is_fixed and is_streamed:
            options = {grain * ceil_div(_STREAMED_ROWS[tile.rows > 1], grain)}
        is_whole = across.is_fixed and max(options) >= size
        panels = [{across: each} for each in sorted(options) if each < size or not across.is_fixed]
        panels = [{}] * is_whole + panels[::-1]
    rest = [each for each in loops if each is not across]
    bands: list[dict[Loop, int]] = [{}] * all(each.is_fixed for each in rest[:1])
    for at, loop in enumerate(rest):
        lengths = reversed(_lengths(sizes[loop], tile.sizes.get(loop, 1)))
        cut = (each for each in lengths if each < sizes[loop] or not loop.is_fixed)
        bands += [dict.fromkeys(rest[:at], 1) | {loop: each} for each in cut]
        if tile.sizes.get(loop, 1) > 1:
            break
    return (Plan(tile, sizes, *each, is_streamed) for each in itertools.product(bands, panels))


def _lengths(size: int, grain: int) -> list[int]:
    """Lengths in whole grains that cut a loop into 1, 2, 4... pieces, exactly if they can."""
    count = ceil_div(size, grain)
    even = {ceil_div(count, 1 << power) for power in range(count.bit_length() + 1)}
    exact = {
        next((x for x in range(each, max(each * 2 // 3, each - 64), -1) if count % x == 0), each)
        for each in even
    }
    return [grain * each for each in sorted(even | exact if count < _FEW_GRAINS else exact)]
