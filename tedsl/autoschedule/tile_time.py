"""The one model of a register tile's time, for floats and integers alike.

One step of a tile of `rows` by `vectors` loads each operand once for every row or vector that it
depends on, and updates every result. It takes as long as its arithmetic, its loads or its latency.
Times are in slots: a core issues two vector instructions a cycle.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Part, ReadGroup
from tedsl.autoschedule.tiles import SHORT_SUM, SMALL_STRIDE, Tile, fresh_share, steps_per_load
from tedsl.target.cpus import CACHE_LINE

# The slots that one vector costs: to copy it, and to move it through a transposition.
COPY, TRANSPOSE = 2, 6
# The slots that it costs to fetch a line for the sake of one element.
_LINE = 3
# Independent updates needed to keep two pipes of latency four busy.
_IN_FLIGHT = 8
# The slots that an in-order core loses in turning from arithmetic to loads, and back.
_STALL = 10
# In a kernel that takes longer than this, compiling its edges hardly counts.
_WORTH_ANY_CODE = 2e7
# An operand depends on neither of a tile's loops, on one of them, or on both.
_NEITHER, _COLUMN, _ROW, _BOTH = range(4)

Shape = tuple[int, int]


class TileTime:
    """The tiles along one choice of loops, as a function of their rows and columns."""

    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self._steps = [_Step(tile, each) for each in tile.kernel.parts if not each.is_optional]
        self._lanes = 1 if tile.is_dots else tile.lanes
        inside = {*tile.unrolled, tile.row, tile.column}
        self._outside = [each for each in tile.kernel.loops if each not in inside]
        self._times: dict[Shape, float] = {}

    def _one(self, rows: int, columns: int) -> float:
        if (time := self._times.get((rows, columns))) is None:
            vectors, odd = ceil_div(columns, self._lanes), columns % self._lanes
            time = sum(step.time(rows, vectors, odd) for step in self._steps)
            self._times[rows, columns] = time
        return time

    def time(self, sizes: Mapping[Loop, int], shape: Shape | None = None) -> float:
        """The slots that it takes to run the host's loops for these trips, edge tiles included."""
        tile, total = self._tile, 0.0
        rows, columns = shape or (tile.rows, tile.columns)
        down, short = divmod(sizes[tile.row] if tile.row else 1, rows)
        across, narrow = divmod(sizes[tile.column] if tile.column else 1, columns)
        for height, count in ((rows, down), (short, short > 0)):
            for width, times in ((columns, across), (narrow, narrow > 0)):
                total += count * times and count * times * self._one(height, width)
        return total * math.prod(sizes[each] for each in self._outside)

    def cost(self, sizes: Mapping[Loop, int], shape: Shape) -> float:
        """The time, with a little for each kind of edge, which is more code to compile."""
        extra = 0.0005 * shape[0]
        for loop, size, weight in zip(
            (self._tile.row, self._tile.column), shape, (0.004, 0.02), strict=True
        ):
            extra += weight if loop and (sizes[loop] % size or not loop.is_fixed) else 0
        time = self.time(sizes, shape)
        return time + extra * min(time, _WORTH_ANY_CODE)

    def shapes(self, grain: int) -> Iterator[Shape]:
        """Every shape that fits the registers. Its columns come in multiples of `grain`."""
        tile, least = self._tile, 1 + self._tile.is_matrix
        height = 1 if tile.row is None else min(tile.row.size, _most_rows(tile, tile.row))
        width = 1 if tile.column is None else min(ceil_div(tile.column.size, grain), 8)
        # A symbolic extent may end anywhere in a tile, and that last part is slow.
        width = width if tile.column is None or tile.column.is_fixed else min(width, 4)
        for columns in range(grain, (width + 1) * grain, grain):
            vectors = ceil_div(columns, self._lanes)
            for rows in range(least, height + 1, least):
                fits = all(step.fits(rows, vectors) for step in self._steps)
                if not fits and (rows, columns) != (least, grain):
                    break
                yield rows, columns


def refitted(tile: Tile, sizes: Mapping[Loop, int]) -> Tile:
    """The tile with the number of rows that best suits these trips."""
    main = tile.kernel.main
    if not main or not tile.row or main.intrinsic or tile.kernel.switches or tile.is_tuned:
        return tile
    model = TileTime(tile)
    alike = (each for each in model.shapes(tile.columns) if each[1] == tile.columns)
    return replace(tile, rows=min(alike, key=lambda each: model.cost(sizes, each))[0])


def _most_rows(tile: Tile, row: Loop) -> int:
    """Rows 4 KB apart share a cache set, and NEON takes some lanes from half its registers only."""
    steps = (each.step(row) * each.node.element_bytes for _, each in tile.kernel.accesses)
    is_crowded = any(step and step % 4096 == 0 for step in steps)
    return 8 if is_crowded or tile.target.can("multiply_by_lane") else 16


def _load_cost(tile: Tile, access: ReadGroup) -> float:
    """The slots that one vector of an operand takes."""
    step = 0 if tile.lane is None else access.step(tile.lane)
    if step == 0 and tile.row is not None and not access.node.is_constant:
        # Unless its terms lie together, each step needs fresh lines, which far rows cannot share.
        terms = [k for part in tile.kernel.locals for k in part.reduce if k in access.loops]
        if terms and all(access.step(k) > 1 for k in terms):
            return 1 + _LINE * min(
                1, access.step(tile.row) * access.node.element_bytes / CACHE_LINE
            )
    if step in (0, 1) or access in tile.packed:
        return 1
    if step <= SMALL_STRIDE:
        return max(step, 1) + 1
    unrolled = [*tile.unrolled, tile.row]
    unrolled += (k for x in tile.kernel.locals if x.terms <= SHORT_SUM for k in x.reduce)
    is_square = math.isfinite(step) and any(x and 1 <= access.step(x) <= 2 for x in unrolled)
    return TRANSPOSE if is_square else 2 * tile.lanes


class _Step:
    """What one part of a kernel does for a tile."""

    def __init__(self, tile: Tile, part: Part) -> None:
        self._tile, self._part = tile, part
        written_out = (*filter(part.moves, tile.unrolled), *part.inner)
        self._copies = math.prod(each.size for each in written_out)
        self._is_looped = part.terms > SHORT_SUM
        self._is_dots, self._is_grouped = tile.lane in part.reduce, tile.dot in part.reduce
        self._is_in_order = tile.target.is_in_order and self._is_looped
        self._per_load = steps_per_load(tile, part)
        self._slowdown = 1 + (tile.lane in part.uneven) + 0.3 * (tile.row in part.uneven)
        self._count_arithmetic()
        self._count_loads()

    def _count_arithmetic(self) -> None:
        tile, node = self._tile, self._part.node
        self._trips, self._operations = float(self._part.terms), max(node.operations, 1)
        if node.switches and tile.unrolled:
            # Each copy keeps one formula, and shares some of it with the others.
            self._operations *= 0.6 / max(each.size for each in tile.unrolled)
        self._spare = 2 * (self._operations > 1) + self._is_grouped
        self._finish = 2.0 * self._is_looped
        if self._is_dots and tile.lane is not None:
            self._trips *= ceil_div(tile.lane.size, tile.lanes) / tile.lane.size
            self._finish += 3 * math.log2(min(tile.lanes, tile.lane.size))
        if self._is_grouped:
            self._trips, self._operations = self._trips / tile.terms, 1

    def _count_loads(self) -> None:
        tile, part = self._tile, self._part
        self._loads, self._wide = [0.0] * 4, [0.0] * 4
        # The loads that a vector needs whatever the number of rows, as a stencil's border does.
        self._halo = 0.0
        can_share = not self._is_looped or tile.sliding in part.reduce
        for access in part.accesses:
            kind = _ROW * (tile.row in access.loops) + _COLUMN * (tile.column in access.loops)
            reads = len(set(access.offsets)) / max(access.widths, default=1)
            cost = _load_cost(tile, access) * reads
            if access.loops.isdisjoint([*tile.unrolled, *part.inner]):
                cost /= self._copies
            if can_share and kind == _BOTH:
                fresh = fresh_share(access, tile.row, part)
                self._halo, cost = self._halo + cost * (1 - fresh), cost * fresh
            self._loads[kind] += cost / (self._per_load if kind == _ROW else 1)
            self._wide[kind] += cost * (tile.lane in access.loops)
        self._loads[_BOTH] += part is tile.kernel.host

    def time(self, rows: int, vectors: int, odd_lanes: int) -> float:
        results = rows * vectors
        loads, wide = (
            x[_NEITHER] + vectors * (x[_COLUMN] + self._halo) + rows * x[_ROW] + results * x[_BOTH]
            for x in (self._loads, self._wide)
        )
        if odd_lanes:
            # Part of a vector is moved in pieces that are powers of two.
            pieces = 2 * (odd_lanes.bit_count() - 1)
            loads += pieces * (self._wide[_COLUMN] + rows * self._loads[_BOTH])
        latency = _IN_FLIGHT / self._copies * self._is_looped
        # Dot products make up for few results with several vectors each.
        latency /= max(1, 4 // results) if self._is_dots else 1
        arithmetic = max(results * self._operations, latency)
        if self._is_in_order:
            step = arithmetic + loads + _STALL / self._per_load
        else:
            step = max(arithmetic, loads) + 0.3 * (loads + wide)
        # An instruction that sums groups of terms has no form for part of a vector.
        step *= 1 + (self._is_grouped and odd_lanes > 0)
        return self._copies * self._slowdown * (self._trips * step + results * self._finish) + 1

    def fits(self, rows: int, vectors: int) -> bool:
        """Whether the results and the operands that they share stay in registers."""
        tile, tensors = self._tile, self._part.node.tensors
        held, registers = rows * vectors * len(tensors) * self._copies, tile.target.vector_registers
        if not self._part.reduce or rows * vectors == 1:
            return True
        if self._halo:
            # What rows share waits in registers too.
            return held <= (registers // 4 if self._is_looped else 4)
        if not self._is_looped or self._loads[_BOTH]:
            # Little is shared, so more results than hide the latency only lengthen the code.
            return held <= min(_IN_FLIGHT, registers // 2)
        if self._is_in_order and self._per_load > 1 and tensors[0].dtype.is_float:
            # All the loads of several steps come before their arithmetic.
            return held + self._per_load * vectors + rows + self._spare <= registers
        held += vectors * (rows > 1) * (1 + tile.is_matrix) + self._spare
        if tile.target.can("multiply_by_lane"):
            # Each row's values wait in lanes, and LLVM starts the next loads early.
            return held + rows <= registers * 7 // 8
        # Without a fused instruction, products need registers too.
        return held + (1 if tile.target.can("fused_multiply_add") else 3) <= registers
