"""Scheduling moves and size estimates that several operators share."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tedsl.ops.recipe import Group
from tedsl.target import Target
from tedsl.te import Schedule, Stage

# What a symbolic extent is taken to be where a default depends on it.
_TYPICAL_EXTENT = 64
# Independent multiply-adds needed to keep two pipes of latency four busy.
_IN_FLIGHT = 8
# Below about this many simple operations, waking threads costs more than it saves.
_THREADING_WORK = 2**15


def estimate(*extents: Any) -> int:
    """The product of extents, with a guess for each that is symbolic."""
    return math.prod(int(each) if isinstance(each, int) else _TYPICAL_EXTENT for each in extents)


def ceil_div(a: Any, b: int) -> Any:
    return (a + b - 1) // b


def largest_divisor(number: int, at_most: int) -> int:
    return max(each for each in range(1, at_most + 1) if number % each == 0)


def parallelize(stage: Stage, axes: Sequence[Any], work: int) -> Any:
    """Fuses these outermost loops, and shares them among threads if the work is worth it."""
    fused = stage.fuse(*axes) if len(axes) > 1 else axes[0]
    if work >= _THREADING_WORK:
        stage.parallel(fused)
    return fused


def unroll(stage: Stage, axes: Iterable[Any]) -> None:
    for axis in axes:
        stage.unroll(axis)


def _fits(target: Target, rows: int, vectors: int) -> bool:
    """Whether a tile's sums and operands stay in registers, with its steps unrolled."""
    held = rows * vectors + vectors
    if target.can("multiply_by_lane"):
        # Each row's values wait in lanes, and LLVM starts the next loads early.
        return held + rows <= target.vector_registers * 7 // 8
    # Without a fused instruction, products need registers too.
    return held + (1 if target.can("fused_multiply_add") else 3) <= target.vector_registers


def unroll_factors(target: Target) -> list[int]:
    """How many steps of a product to write out, the likely fastest first."""
    has_multiply_add = target.can("fused_multiply_add") or target.can("multiply_by_lane")
    return [4, 8, 2, 1] if has_multiply_add else [1, 2, 4]


def register_tiles(
    target: Target, rows: Any, columns: Any, bits: int = 32
) -> list[tuple[int, int]]:
    """Tiles `(broadcast rows, vectorised columns)` for a product, the likely fastest first.

    A step loads the columns' vectors, broadcasts a value for each row, and makes one multiply-add
    for each pair. It takes as long as its multiply-adds, its loads or its latency, edges included.
    """
    lanes, height, width = target.lanes(bits), max(1, estimate(rows)), max(1, estimate(columns))

    def step(count: int, vectors: int) -> float:
        return max(count * vectors, count + vectors, _IN_FLIGHT) + 0.3 * (count + 2 * vectors)

    def cost(tile: tuple[int, int]) -> float:
        pieces = [
            [(size, total // size), (total % size, total % size > 0)]
            for size, total in zip(tile, (height, ceil_div(width, lanes)), strict=True)
        ]
        edges = sum(side[1][1] for side in pieces)
        steps = sum(step(a, b) * m * n for a, m in pieces[0] for b, n in pieces[1])
        # Each edge is more code to compile, and an edge in the vectors wastes packed weights.
        return steps * (1 + 0.004 * edges + 0.02 * pieces[1][1][1])

    tiles = [
        (count, vectors)
        for vectors in range(1, min(8, ceil_div(width, lanes)) + 1)
        for count in range(1, min(height, 16) + 1)
        if _fits(target, count, vectors)
    ]
    return [(count, vectors * lanes) for count, vectors in sorted(tiles, key=cost)[:8]]


def store_tile(s: Schedule, group: Group, channel: Any, rows: Sequence[Any], column: Any) -> None:
    """Orders and annotates the innermost loops of an NCHW stage, so that its stores are vectors.

    The values come from a tile whose channels lie in lanes. Blocked, they are stored as they are;
    otherwise the lanes run along the columns, and the loads become a transposition.
    """
    stage = s[group.last]
    if group.block is None:
        stage.reorder(*rows, channel, column)
        unroll(stage, [*rows, channel])
        stage.vectorize(column)
    else:
        vector, lane = stage.split(channel, group.block)
        stage.reorder(vector, *rows, column, lane)
        unroll(stage, [vector, *rows, column])
        stage.vectorize(lane)
