"""Estimates a register tile's time, for floats and integers alike.

One step of a tile of `rows` by `vectors` loads each operand once for every row or vector that it
depends on, and updates every result. It takes as long as the slowest of its arithmetic, its loads
and its latency. A 6 by 2 tile of a matrix product makes 12 updates from 8 loads, so arithmetic
decides. Times are in the slots of `costs.py`.
"""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from tedsl.autoschedule import costs
from tedsl.autoschedule.indices import BATCH, Loop, ceil_div
from tedsl.autoschedule.kernels import Part, ReadGroup
from tedsl.autoschedule.tiles import (
    ACCUMULATORS,
    SHORT_SUM,
    SMALL_STRIDE,
    Tile,
    fills_a_vector,
    fresh_share,
    steps_per_load,
)
from tedsl.lower.generation.whole_tiles import shorter_side
from tedsl.target.cpus import CACHE_LINE

# The most vectors across a tile. With a symbolic extent, the last tile may be of any width.
_MOST_VECTORS, _MOST_VECTORS_IF_SYMBOLIC = 8, 4
# Addresses this many bytes apart share a set of the first cache, which has at least 8 ways.
ALIASING_BYTES, _WAYS = 4096, 8
_MOST_ROWS = 16
# On NEON, only the first 16 registers can lend a lane of 16 bits.
_ROWS_OF_HALVES = 6
# The registers through which the operands of a matrix instruction pass.
_PASSING = 4
# Of a range this long that depends on the element, a tile's elements share nearly all.
_LONG_RANGE = 64
# An operand depends on neither of a tile's loops, on one of them, or on both.
_NEITHER, _COLUMN, _ROW, _BOTH = range(4)

Shape = tuple[int, int]
# The sides of the tiles along one loop, with how many there are of each.
Sides = Sequence[tuple[int, float]]


class TileTime:
    """The tiles along one choice of loops, as a function of their rows and columns."""

    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        # An unlikely sum is skipped only if all the lanes share its test.
        parts = (x for x in tile.kernel.parts if not x.is_unlikely or tile.lane in x.uneven)
        self._steps = [_Step(tile, each) for each in parts]
        self._lanes = 1 if tile.is_dots else tile.lanes
        inside = {*tile.unrolled, tile.row, tile.column}
        self._outside = [each for each in tile.kernel.loops if each not in inside]
        self._is_flattened = _is_flattened(tile)
        self._times: dict[Shape, float] = {}

    def _one(self, rows: int, columns: int) -> float:
        if (time := self._times.get((rows, columns))) is None:
            vectors, odd = ceil_div(columns, self._lanes), columns % self._lanes
            time = sum(step.time(rows, vectors, odd) for step in self._steps)
            self._times[rows, columns] = time
        return time

    def time(self, sizes: Mapping[Loop, int], shape: Shape | None = None) -> float:
        """The slots to run the consumer's loops for these trips, edge tiles included."""
        tile, total = self._tile, 0.0
        rows, columns = shape or (tile.rows, tile.columns)
        across = self._sides(tile.column, sizes, columns, self._lanes)
        for height, count in self._sides(tile.row, sizes, rows, 1):
            total += count * sum(times * self._one(height, width) for width, times in across)
        return total * math.prod(sizes[each] for each in self._outside)

    def _sides(self, loop: Loop | None, sizes: Mapping[Loop, int], side: int, grain: int) -> Sides:
        trips, kernel = sizes[loop] if loop else 1, self._tile.kernel
        is_open = loop and not loop.is_fixed and trips == loop.size > BATCH
        if is_open and kernel.main and not kernel.node.sizes.is_variant:
            return _likely_sides(trips, side, grain)
        if loop and loop is self._tile.lane and self._is_flattened:
            return [(side, trips / side)]
        full, short = divmod(trips, side)
        return [(side, full)] * (full > 0) + [(short, 1)] * (short > 0)

    def cost(self, sizes: Mapping[Loop, int], shape: Shape) -> float:
        """The time, with a little for each kind of edge, which is more code to compile."""
        extra = costs.EACH_ROW * shape[0]
        for loop, size, weight in zip(
            (self._tile.row, self._tile.column),
            shape,
            (costs.ROW_EDGE, costs.COLUMN_EDGE),
            strict=True,
        ):
            extra += weight if loop and (sizes[loop] % size or not loop.is_fixed) else 0
        time, lane = self.time(sizes, shape), self._tile.column
        if lane and not (lane.is_fixed or self._tile.is_dots or self._tile.is_stored_whole):
            time *= 1 + costs.FREE_LANES
        if row := self._tile.row:
            # A long fixed loop makes safer rows than a free one. A short one leaves no band to cut.
            others = [x for x in self._tile.kernel.loops if x is not row and x is not lane]
            is_long = lambda loop: loop.is_fixed and loop.size >= _MOST_ROWS
            is_inside = lambda loop: not loop.is_fixed and loop.position > row.position
            is_worse = any(map(is_inside if row.is_fixed else is_long, others)) and not is_long(row)
            time *= 1 + costs.FREE_ROWS * is_worse
        return time + extra * min(time, costs.WORTH_ANY_CODE)

    def instructions(self, sizes: Mapping[Loop, int], shape: Shape) -> float:
        """About how much code it is, with a version for each edge."""
        heights = self._sides(self._tile.row, sizes, shape[0], 1)
        widths = self._sides(self._tile.column, sizes, shape[1], self._lanes)
        return sum(
            step.instructions(rows, ceil_div(columns, self._lanes))
            for (rows, _), (columns, _), step in product(heights, widths, self._steps)
        )

    def shapes(self, grain: int) -> Iterator[Shape]:
        """Every shape that fits the registers. Its columns come in multiples of `grain`."""
        tile, least = self._tile, self._tile.matrix.side if self._tile.matrix else 1
        height = 1 if tile.row is None else min(tile.row.size, _most_rows(tile, tile.row))
        width = 1
        if tile.column is not None:
            most = _MOST_VECTORS if tile.column.is_fixed else _MOST_VECTORS_IF_SYMBOLIC
            if not tile.column.is_fixed and _is_brief_variant(tile):
                most = 1
            width = min(ceil_div(tile.column.size, grain), most)
        for columns in range(grain, (width + 1) * grain, grain):
            vectors = ceil_div(columns, self._lanes)
            for rows in range(least, height + 1, least):
                fits = all(step.fits(rows, vectors) for step in self._steps)
                if not fits and (rows, columns) != (least, grain):
                    break
                yield rows, columns


def _is_brief_variant(tile: Tile) -> bool:
    """Whether it is one of several copies, with sums so short that more vectors are only code."""
    kernel = tile.kernel
    return kernel.node.sizes.is_variant and all(each.terms <= SHORT_SUM for each in kernel.parts)


def _is_flattened(tile: Tile) -> bool:
    """Whether it is a plain row that will be fused with the loops around it into whole vectors."""
    kernel = tile.kernel
    if kernel.producers or tile.row or tile.unrolled or tile.lane is None:
        return False
    is_dense = all(_load_cost(tile, each) == 1 for _, each in kernel.accesses)
    return is_dense and kernel.run_of(tile.lane) >= tile.lanes


@functools.cache
def _likely_sides(guess: int, side: int, grain: int) -> Sides:
    """The mean over lengths around a guess. A last tile is filled out to one of two sizes."""
    lengths = range(guess - min(guess // 2, side), guess + min(guess // 2, side))
    half = shorter_side(side, grain, has_lanes=grain > 1)
    halves = sum(0 < each % side <= half for each in lengths)
    tiles = sum(ceil_div(each, side) for each in lengths)
    counts = (side, tiles - halves), (half, halves)
    return [(each, count / len(lengths)) for each, count in counts if count]


def refitted(tile: Tile, sizes: Mapping[Loop, int]) -> Tile:
    """The tile with the number of rows that best suits these trips."""
    main = tile.kernel.main
    if not main or not tile.row or main.intrinsic or tile.kernel.is_written_out or tile.is_tuned:
        return tile
    model = TileTime(tile)
    alike = (each for each in model.shapes(tile.columns) if each[1] == tile.columns)
    return replace(tile, rows=min(alike, key=lambda each: model.cost(sizes, each))[0])


def _most_rows(tile: Tile, row: Loop) -> int:
    """Fewer if the rows would evict each other, and on NEON, where a multiplication by a lane can
    name only some of the registers."""
    if tile.is_dots and not row.is_fixed:
        return _MOST_VECTORS_IF_SYMBOLIC
    steps = (each.step(row) * each.node.element_bytes for _, each in tile.kernel.accesses)
    is_crowded = any(step and step % ALIASING_BYTES == 0 for step in steps)
    # Rows whose distance is free may do so too, and each takes a register for its address.
    is_crowded |= any(each.has_free_step(row) for _, each in tile.kernel.accesses)
    if tile.target.can("multiply_by_lane"):
        is_half = any(x.node.tensors[0].dtype.is_half for _, x in tile.kernel.accesses)
        return _ROWS_OF_HALVES if is_half and not tile.matrix else _WAYS
    return _WAYS if is_crowded else _MOST_ROWS


def _load_cost(tile: Tile, access: ReadGroup, has_rows: bool = True) -> float:
    """The slots that one vector of an operand takes. A tile that `has_rows` can transpose it."""
    step = 0 if tile.lane is None else access.step(tile.lane)
    if step == 0 and tile.row is not None and not access.node.is_constant:
        # A broadcast operand that is strided along the sum touches a new line at every step. Rows
        # share that line only if they are near each other.
        terms = [k for part in tile.kernel.producers for k in part.reduce if k in access.loops]
        if terms and all(access.step(k) > 1 for k in terms):
            return 1 + costs.LINE * min(
                1, access.step(tile.row) * access.node.element_bytes / CACHE_LINE
            )
    if step in (0, 1) or access in tile.packed:
        return 1
    if step <= SMALL_STRIDE:
        return max(step, 1) + 1
    unrolled = [*tile.unrolled, tile.row if has_rows else None]
    unrolled += (k for x in tile.kernel.producers if x.terms <= SHORT_SUM for k in x.reduce)
    is_square = math.isfinite(step) and any(x and 1 <= access.step(x) <= 2 for x in unrolled)
    # Lanes in one set of the first cache evict one another, so each load fetches a line.
    is_crowded = step * access.node.element_bytes % ALIASING_BYTES == 0 and tile.lanes > _WAYS // 2
    lane = costs.GATHERED_LANE + costs.LINE * is_crowded
    return costs.TRANSPOSE if is_square else lane * tile.lanes


def _are_channels(tile: Tile, access: ReadGroup) -> bool:
    """Whether a tile's columns are interleaved in an operand, as the x, y and z of points are."""
    if tile.lane is None or tile.column is None:
        return False
    return access.step(tile.column) == 1 < access.step(tile.lane) <= SMALL_STRIDE


def _in_tile(counts: Sequence[float], rows: int, vectors: int) -> float:
    """The total of something that is counted by the loops that it depends on."""
    return (
        counts[_NEITHER]
        + vectors * counts[_COLUMN]
        + rows * (counts[_ROW] + vectors * counts[_BOTH])
    )


class _Step:
    """The arithmetic and the loads that one stage of a kernel needs for one register tile."""

    def __init__(self, tile: Tile, part: Part) -> None:
        self._tile, self._part = tile, part
        written_out = (*filter(part.moves, tile.unrolled), *part.inner)
        self._copies = math.prod(each.size for each in written_out)
        self._is_looped = part.terms > SHORT_SUM
        self._is_dots, self._is_grouped = tile.lane in part.reduce, tile.dot in part.reduce
        self._is_in_order = tile.target.is_in_order and self._is_looped
        self._in_flight = costs.updates_in_flight(tile.target)
        self._per_load = steps_per_load(tile, part)
        self._slowdown = 1.0
        if part.is_ragged or part.terms < _LONG_RANGE:
            self._slowdown += (tile.lane in part.uneven) + costs.UNEVEN_ROWS * (
                tile.row in part.uneven
            )
        self._count_arithmetic()
        self._count_loads()
        if self._is_dots or self._loads[_BOTH] or self._halo:
            # Each step loads all that it adds, so more pipes would not help.
            self._in_flight = min(self._in_flight, 2 * ACCUMULATORS)

    def _kind(self, loops: Collection[Loop]) -> int:
        return _ROW * (self._tile.row in loops) + _COLUMN * (self._tile.column in loops)

    def _count_arithmetic(self) -> None:
        tile, node = self._tile, self._part.node
        self._trips, self._operations = float(self._part.terms), [0.0] * 4
        slots, written_out = costs.slots_by_kind(tile.target), [*tile.unrolled, *self._part.inner]
        for (loops, kind), count in self._part.arithmetic.items():
            copies = self._copies if loops.isdisjoint(written_out) and not node.switches else 1
            if tile.column and tile.column not in loops and not tile.kernel.producers:
                # It is the same along a row, so LLVM computes it before the row's loop.
                copies *= ceil_div(tile.column.size, tile.lanes)
            self._operations[self._kind(loops)] += slots[kind] * count / copies
        own = self._kind([each for each in (tile.row, tile.column) if each])
        self._operations[own] = max(self._operations[own], 1)
        if node.switches and tile.unrolled:
            # Each unrolled copy keeps only the formula that its index selects.
            kept = costs.AFTER_SHARING / max(each.size for each in tile.unrolled)
            self._operations = [each * kept for each in self._operations]
        # The registers for temporary values.
        self._spare = 2 * (sum(self._operations) > 1) * len(node.tensors[:2]) + self._is_grouped
        self._finish, self._halvings = costs.FINISHING * self._is_looped, 0.0
        if self._is_dots and tile.lane is not None:
            # The last step of a free length needs a mask, and a register to blend through.
            self._spare += 3 * (not tile.lane.is_fixed)
            self._trips *= ceil_div(tile.lane.size, tile.lanes) / tile.lane.size
            self._halvings = math.log2(min(tile.lanes, tile.lane.size))
        if self._is_grouped:
            self._trips, self._operations = self._trips / tile.terms, [0, 0, 0, 1]
        if self._is_grouped and tile.matrix:
            self._in_flight *= costs.MATRIX_LATENCY

    def _count_loads(self) -> None:
        tile, part = self._tile, self._part
        self._loads, self._wide, self._kept = [0.0] * 4, [0.0] * 4, [0.0] * 4
        # What the loads cost besides, in a tile with too few rows to transpose them.
        self._gathers, self._is_gathering = [0.0] * 4, False
        # The loads for a stencil's border rows, which do not grow with the tile's height.
        self._halo = 0.0
        can_share = not self._is_looped or tile.sliding in part.reduce
        for access in part.accesses:
            kind = self._kind(access.loops)
            reads = len(set(access.offsets)) / max(access.widths, default=1)
            cost = _load_cost(tile, access) * reads
            self._is_gathering |= tile.lane is not None and access.step(tile.lane) == math.inf
            self._gathers[kind] += _load_cost(tile, access, has_rows=False) * reads - cost
            if access.loops.isdisjoint([*tile.unrolled, *part.inner]):
                cost /= self._copies
            if self._is_looped and access.loops and access.loops.isdisjoint(part.reduce):
                # It is loaded once, before the sum's loop.
                cost /= self._trips
                self._kept[kind] += reads
            if self._is_dots and _are_channels(tile, access):
                # The columns pick their lanes out of the same loads.
                self._loads[kind - _COLUMN] += cost - reads
                cost = reads
            if can_share and kind == _BOTH:
                fresh = fresh_share(access, tile.row, part)
                self._halo, cost = self._halo + cost * (1 - fresh), cost * fresh
            self._loads[kind] += cost / (self._per_load if kind == _ROW else 1)
            self._wide[kind] += cost * (tile.lane in access.loops)
        self._loads[_BOTH] += part is tile.kernel.consumer
        if self._is_grouped and tile.matrix:
            # A register holds the terms of a few rows, or of a few columns.
            self._loads[_ROW] /= tile.matrix.side
            self._loads[_COLUMN] *= tile.lanes / tile.matrix.side

    def time(self, rows: int, vectors: int, odd_lanes: int) -> float:
        tile = self._tile
        if tile.has_lanes_of_results and not self._part.reduce and fills_a_vector(vectors):
            vectors = ceil_div(vectors, tile.lanes)
        results = rows * vectors
        loads, wide = (
            _in_tile(each, rows, vectors) + vectors * self._halo
            for each in (self._loads, self._wide)
        )
        if rows < SMALL_STRIDE:
            loads += _in_tile(self._gathers, rows, vectors)
        if odd_lanes:
            # Part of a vector is moved in pieces that are powers of two.
            pieces = 2 * (odd_lanes.bit_count() - 1)
            loads += pieces * (self._wide[_COLUMN] + rows * self._loads[_BOTH])
        latency = self._in_flight / self._copies * self._is_looped
        # Extra accumulators hide latency in small tiles: see `Tile.depth`.
        latency /= max(1, ACCUMULATORS // results) if self._is_dots else 1
        arithmetic = max(_in_tile(self._operations, rows, vectors), latency)
        if self._is_in_order:
            step = arithmetic + loads + costs.STALL / self._per_load
        else:
            step = max(arithmetic, loads) + costs.UNHIDDEN_LOADS * (loads + wide)
        # `sdot` and its like take only whole vectors, so a partial one is twice as slow.
        step *= 1 + (self._is_grouped and odd_lanes > 0)
        finish = results * self._finish + costs.HALVING * self._folding(results)
        return self._copies * self._slowdown * (self._trips * step + finish) + 1

    def instructions(self, rows: int, vectors: int) -> float:
        step = _in_tile(self._operations, rows, vectors) + _in_tile(self._loads, rows, vectors)
        steps = 1 if self._is_looped else self._trips
        return self._copies * (steps * step + costs.HALVING * self._folding(rows * vectors))

    def _folding(self, results: int) -> float:
        """The steps that add up the lanes of dot products. Lowering joins those of plain sums."""
        if len(self._part.node.tensors) > 1 or results == 1:
            return results * self._halvings
        levels = range(1, math.ceil(self._halvings) + 1)
        return costs.JOINED_HALVING * sum(ceil_div(results, 2**each) for each in levels)

    def fits(self, rows: int, vectors: int) -> bool:
        """Whether the results and the operands that they share stay in registers."""
        tile, tensors = self._tile, self._part.node.tensors
        held, registers = rows * vectors * len(tensors) * self._copies, tile.target.vector_registers
        if not self._part.reduce or rows * vectors == 1:
            return True
        if self._is_gathering and vectors > 1 and not self._is_dots:
            # Such loads hide any latency by themselves, and are much code.
            return False
        held += int(_in_tile(self._kept, rows, vectors))
        if self._halo:
            # A stencil also keeps the vectors that neighbouring rows share.
            return held <= (registers // 4 if self._is_looped else 4)
        if not self._is_looped or self._loads[_BOTH]:
            # No loads are shared, so a tile needs only enough results to hide the latency.
            return held <= min(self._in_flight, registers // 2)
        if self._is_in_order and self._per_load > 1 and tensors[0].dtype.is_float:
            # For an in-order core, the loads of several steps are made before their arithmetic.
            return held + self._per_load * vectors + rows + self._spare <= registers
        if tile.matrix:
            # One side of the tile waits in registers, while the other passes through a few.
            sides = rows // tile.matrix.side, vectors * tile.lanes // tile.matrix.side
            return held + min(sides) + _PASSING <= registers
        held += vectors * (rows > 1) + self._spare
        if tile.target.can("multiply_by_lane"):
            # Each row has a register of scalars. An eighth is left for loads that LLVM starts
            # early.
            return held + rows <= registers * 7 // 8
        # Without a fused instruction, products need registers too.
        return held + (1 if tile.target.can("fused_multiply_add") else 3) <= registers
