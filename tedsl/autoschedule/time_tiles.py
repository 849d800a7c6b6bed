"""Runs several steps of a stencil on data that stay in cache, by skewing space against time.

A line is cut into tiles for the first cache. With more dimensions, rows stay whole, since short
ones defeat the prefetchers: a wave of them moves on, with each step a row behind the last.
"""

import math
from collections.abc import Sequence

from tedsl.autoschedule.indices import ceil_div
from tedsl.compute.axis import IterVar
from tedsl.schedule.analysis.distances import Distances
from tedsl.schedule.handles import because
from tedsl.schedule.stage import Stage
from tedsl.support.limits import SOUGHT_SKEW
from tedsl.target import Target
from tedsl.te import Schedule

# The steps in a tile of rows. The fewest still cut the traffic to memory, if only the last cache
# holds them.
_FEWEST_STEPS, _MOST_STEPS = 8, 16
# The steps in a tile of a line, and the least bytes in a tile that threads share.
_LINE_STEPS, _SHARED_BYTES = 64, 1 << 15


def tiling_skew(distances: Distances, is_kept: bool) -> int | None:
    """The skew of rows against time that allows tiles, if they need no more memory than none.

    Unless every step `is_kept`, only the last few are stored. Tiles keep that if no row is
    overwritten before its readers have run, so the skew must cover how far they read on both sides.
    """
    factor = distances.skew(0, 1)
    if factor is None or is_kept:
        return factor
    reach = max(map(abs, distances.extremes({1: 1})))
    return max(factor, int(reach)) if reach <= SOUGHT_SKEW else None


def is_worth_tiles(shape: Sequence[int], point_bytes: int, target: Target) -> bool:
    level = 1 if len(shape) == 2 else 2
    return shape[0] > 2 and 2 * math.prod(shape[1:]) * point_bytes > target.cache_bytes(level)


def tile_time(
    s: Schedule,
    stage: Stage,
    shape: Sequence[int],
    point_bytes: int,
    factor: int,
    target: Target,
    cores: int,
) -> tuple[IterVar, IterVar, IterVar]:
    """Returns the loops over tiles in time and in space, and the innermost loop."""
    time, rows, *rest = stage.op.axis
    row, steps = math.prod(shape[2:]) * point_bytes, ceil_div(shape[0], 2 * cores)
    if rest:
        fitting = target.cache_bytes(2) // (4 * row * max(factor, 1)) - 2
        steps = min(max(2, steps), _MOST_STEPS, max(_FEWEST_STEPS, fitting))
        height = max(8 * steps if fitting > 0 else steps, _SHARED_BYTES // row)
    else:
        # With a skew of whole vectors, every step's vectors are aligned.
        lanes = target.lanes(stage.op.outputs[0].dtype.bits)
        factor = ceil_div(factor, lanes) * lanes
        height = 1 << (target.cache_bytes(1) // (3 * row)).bit_length() - 1
        steps = max(2, min(steps, _LINE_STEPS, height // (4 * max(factor, 1))))
    with because(s, f"take {steps} steps at a time, on rows that stay in cache"):
        wave = stage.skew(time, rows, factor) if factor else rows
        slab, band, step, row_loop = stage.tile(time, wave, steps, height)
        if rest:
            stage.reorder(row_loop, step)
    return slab, band, rest[-1] if rest else row_loop
