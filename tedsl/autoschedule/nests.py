"""Scheduling moves that a kernel's consumer and its producers share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tedsl.autoschedule.indices import Loop
from tedsl.autoschedule.kernels import ReadGroup
from tedsl.autoschedule.tiles import Tile
from tedsl.compute.axis import IterVar
from tedsl.schedule.stage import Stage
from tedsl.support.limits import MAX_LANES


@dataclass(frozen=True)
class Sites:
    """The consumer's loops in which other stages may be attached: by level, and around one tile."""

    stage: Stage
    levels: Mapping[int, IterVar]
    tile: IterVar | None


def split_axes(stage: Stage, axes: Sequence[IterVar], loops: Iterable[Loop]) -> dict[Loop, IterVar]:
    rest, found = list(axes), {}
    for loop in loops:
        if loop.scale > 1:
            found[loop], rest[loop.position] = stage.split(rest[loop.position], loop.scale)
        else:
            found[loop] = rest[loop.position]
    return found


def reorder(stage: Stage, loops: Sequence[IterVar]) -> None:
    if any(a is not b for a, b in zip(loops, stage.leaf_iter_vars, strict=True)):
        stage.reorder(*loops)


def block_along_lanes(tile: Tile, accesses: Iterable[ReadGroup]) -> int | None:
    """The shortest run in which these accesses have the tile's lanes, if they are in blocks."""
    runs = (
        each.node.layout.run(at)
        for each in accesses
        for at, form in enumerate(each.forms)
        if tile.column in form.slopes
    )
    return min(filter(None, runs), default=None)


def vectors(stage: Stage, column: IterVar, tile: Tile, block: int | None) -> list[IterVar]:
    """A tile's columns as a loop over vectors and one over lanes, or as one long vector."""
    width = tile.columns
    if not block or block >= width:
        block = tile.lanes if width > MAX_LANES or width & (width - 1) else width
    return list(stage.split(column, block)) if block < width else [column]


def annotate(stage: Stage, unrolled: Iterable[IterVar], lanes: Sequence[IterVar]) -> None:
    for each in unrolled:
        stage.unroll(each)
    if lanes:
        stage.vectorize(lanes[-1])


def reason_for(tile: Tile) -> str:
    if tile.lane is None:
        return "no loop is long enough for lanes"
    sides = " by ".join(f"{size} of {loop.name}" for loop, size in tile.sizes.items() if size > 1)
    if tile.kernel.main is not None:
        return f"keep {sides or 'one result'} in registers, with lanes along {tile.lane.name}"
    if tile.is_transposing:
        return f"transpose in squares of {sides}"
    if tile.rows > 1 or tile.unrolled:
        return f"{sides} share their loads, with lanes along {tile.lane.name}"
    return f"{tile.lane.name} is contiguous, so it gets the lanes"
