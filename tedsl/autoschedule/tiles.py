"""The register tile: which loop gets the vector lanes, and how many results are kept in flight.

One step of a tile of `rows` by `vectors` loads each operand once for every row or vector that it
depends on, and updates every result. It takes as long as its arithmetic, its loads or its latency.
Times are in slots: a core issues two vector instructions a cycle.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tedsl.autoschedule.indices import Loop, ceil_div
from tedsl.autoschedule.kernels import Access, Kernel, Part
from tedsl.target import Target

# Independent updates needed to keep two pipes of latency four busy.
_IN_FLIGHT = 8
# The slots that an in-order core loses in turning from arithmetic to loads, and back.
_STALL = 10
# The slots that one vector costs: to copy it, and to move it through a transposition.
COPY, TRANSPOSE = 2, 6
# Up to this stride, lanes are picked out of whole vectors.
SMALL_STRIDE = 4
# A reduction of at most this many terms is written out.
SHORT_SUM = 9


@dataclass(frozen=True, eq=False)
class Tile:
    """`rows` iterations of `row` by `columns` of `column`, with vector lanes along `lane`.

    That is the column loop, or else a reduce loop, of which each result then takes `depth` lanes.
    The `packed` operands will be laid out so that lanes are contiguous. `unrolled` loops are whole.
    Where one instruction sums several terms into each lane, it takes `terms` along the loop `dot`.
    """

    kernel: Kernel
    target: Target
    lane: Loop | None
    lanes: int
    row: Loop | None = None
    column: Loop | None = None
    rows: int = 1
    columns: int = 1
    unrolled: tuple[Loop, ...] = ()
    packed: tuple[Access, ...] = ()
    dot: Loop | None = None
    terms: int = 1
    is_transposing: bool = False
    # Whether each instruction takes two rows and two columns.
    is_matrix: bool = False
    is_tuned: bool = False

    @property
    def is_dots(self) -> bool:
        return self.lane is not None and self.lane.is_reduce

    @cached_property
    def is_heavy(self) -> bool:
        """Whether it is a long sum whose rows share a vector operand, as in a matrix product."""
        main = self.kernel.main
        if main is None or self.is_dots or main.terms <= 32:
            return False
        return not any(each.loops >= {self.row, self.column} for each in main.accesses)

    @property
    def is_stored_whole(self) -> bool:
        """Whether its vectors fill memory without gaps, alone or with a few interleaved others."""
        step = 1 if self.lane is None else self.kernel.stored.step(self.lane)
        return step == 1 or step == math.prod(x.size for x in self.unrolled[-1:]) <= SMALL_STRIDE

    @cached_property
    def sliding(self) -> Loop | None:
        """A short reduce loop which, written out, lets neighbouring rows share their vectors."""
        main = self.kernel.main
        vectors = (x for x in (main.accesses if main else []) if self.column in x.loops)
        loops = (
            loop
            for each in vectors
            for form in each.forms
            if self.row in form.slopes
            for loop in form.slopes
        )
        return next((x for x in loops if x.is_reduce and x.is_fixed and x.size <= SHORT_SUM), None)

    @property
    def depth(self) -> int:
        """The terms that a result takes at each step. Few results take several vectors each."""
        if self.lane is None or not self.is_dots:
            return 1
        vectors = max(1, min(4 // (self.rows * self.columns), self.lane.size // self.lanes // 2))
        return min(self.lanes << vectors.bit_length() - 1, 64)

    @cached_property
    def sizes(self) -> dict[Loop, int]:
        sizes = {each: each.size for each in self.unrolled}
        sides = (self.row, self.rows), (self.column, self.columns)
        return sizes | {loop: size for loop, size in sides if loop is not None}

    def load_cost(self, access: Access) -> float:
        """The slots that one vector of an operand takes."""
        step = 0 if self.lane is None else access.step(self.lane)
        if step in (0, 1) or access in self.packed:
            return 1
        if step <= SMALL_STRIDE:
            return max(step, 1) + 1
        unrolled = [*self.unrolled, self.row]
        unrolled += (k for x in self.kernel.locals if x.terms <= SHORT_SUM for k in x.reduce)
        is_square = math.isfinite(step) and any(x and 1 <= access.step(x) <= 2 for x in unrolled)
        return TRANSPOSE if is_square else 2 * self.lanes

    @cached_property
    def _steps(self) -> list["_Step"]:
        return [_Step(self, part) for part in self.kernel.parts if not part.is_optional]

    def resized(self, rows: int, columns: int) -> "Tile":
        tile = replace(self, rows=rows, columns=columns)
        tile.__dict__["_steps"] = self._steps
        return tile

    def time(self, sizes: Mapping[Loop, int]) -> float:
        """The slots that it takes to run the host's loops for these trips, edge tiles included."""
        inside = {*self.unrolled, self.row, self.column}
        tiles = math.prod(sizes[each] for each in self.kernel.loops if each not in inside)
        sides = [
            [(size, total // size), (total % size, 1)]
            for loop, size in ((self.row, self.rows), (self.column, self.columns))
            for total in [1 if loop is None else sizes[loop]]
        ]
        per_vector = 1 if self.is_dots else self.lanes
        return tiles * sum(
            down * across * step.time(rows, ceil_div(columns, per_vector), columns % per_vector)
            for rows, down in sides[0]
            for columns, across in sides[1]
            if rows and columns and down and across
            for step in self._steps
        )

    def fits(self) -> bool:
        """Whether the results and the operands that they share stay in registers."""
        vectors = self.columns if self.is_dots else ceil_div(self.columns, self.lanes)
        return all(step.fits(self.rows, vectors, self.target) for step in self._steps)


class _Step:
    """What one part of a kernel does for a tile, as a function of the tile's size."""

    def __init__(self, tile: Tile, part: Part) -> None:
        node = part.node
        self.copies = math.prod(each.size for each in (*tile.unrolled, *part.inner))
        self.copies //= math.prod(each.size for each in tile.unrolled if not part.moves(each))
        self.is_loop, self.is_dots = bool(part.reduce), tile.lane in part.reduce
        self.is_written_out = part.terms <= SHORT_SUM
        self.is_matrix = tile.is_matrix
        self.are_floats = node.tensors[0].dtype.is_float
        self.results, self.trips = len(node.tensors), float(part.terms)
        self.operations = max(node.operations, 1)
        if node.switches and tile.unrolled:
            # Each copy keeps one formula, and shares some of it with the others.
            self.operations *= 0.6 / max(each.size for each in tile.unrolled)
        self.finish = 2.0 if part.reduce and not self.is_written_out else 0.0
        if self.is_dots and tile.lane is not None:
            self.trips *= ceil_div(tile.lane.size, tile.lanes) / tile.lane.size
            self.finish += 3 * math.log2(min(tile.lanes, tile.lane.size))
        self.spare, self.is_grouped = 2 * (self.operations > 1), tile.dot in part.reduce
        self.is_in_order = tile.target.is_in_order and self.is_loop and not self.is_written_out
        # The steps that one register of a broadcast operand feeds, each from its own lane.
        self.steps = steps_per_load(tile, part)
        if tile.dot in part.reduce:
            self.trips, self.operations, self.spare = self.trips / tile.terms, 1, 1 + self.spare
        self.slowdown = 1 + (tile.lane in part.uneven) + 0.3 * (tile.row in part.uneven)
        # Loads of operands that depend on [neither, the column, the row, both].
        self.loads, self.vector_loads = [0.0] * 4, [0.0] * 4
        # The loads that a vector needs whatever the number of rows, as a stencil's border does.
        self.halo = 0.0
        for access in part.accesses:
            kind = 2 * (tile.row in access.loops) + (tile.column in access.loops)
            cost = tile.load_cost(access) * len(set(access.offsets)) / max(access.widths, default=1)
            if access.loops.isdisjoint([*tile.unrolled, *part.inner]):
                cost /= self.copies
            shares = self.is_written_out or tile.sliding in part.reduce
            if shares and kind == 3 and (fresh := _fresh(access, tile.row, part)) < 1:
                self.halo, cost = self.halo + cost * (1 - fresh), cost * fresh
            self.loads[kind] += cost
            self.vector_loads[kind] += cost * (tile.lane in access.loops)
        if part is tile.kernel.host:
            self.loads[3] += 1

    def time(self, rows: int, vectors: int, odd_lanes: int) -> float:
        counts, halo = (1, vectors, rows, rows * vectors), self.halo * vectors
        loads = halo + sum(a * b for a, b in zip(counts, self.loads, strict=True))
        wide = halo + sum(a * b for a, b in zip(counts, self.vector_loads, strict=True))
        if odd_lanes:
            # A vector is moved in pieces that are powers of two.
            pieces = 2 * (odd_lanes.bit_count() - 1)
            loads += pieces * (self.vector_loads[1] + rows * self.loads[3])
        latency = _IN_FLIGHT / self.copies if self.is_loop and not self.is_written_out else 0
        # Dot products make up for few results with several vectors each.
        latency = latency / max(1, 4 // (rows * vectors)) if self.is_dots else latency
        if self.steps > 1:
            loads -= rows * self.loads[2] * (1 - 1 / self.steps)
        step = max(counts[3] * self.operations, loads, latency) + 0.3 * (loads + wide)
        if self.is_in_order:
            step = max(counts[3] * self.operations, latency) + loads + _STALL / self.steps
        # An instruction that sums groups of terms has no form for part of a vector.
        step *= 1 + (self.is_grouped and odd_lanes > 0)
        return self.copies * self.slowdown * (self.trips * step + counts[3] * self.finish) + 1

    def fits(self, rows: int, vectors: int, target: Target) -> bool:
        held = rows * vectors * self.results * self.copies
        if not self.is_loop or rows * vectors == 1:
            return True
        if self.halo:
            # What rows share waits in registers too.
            return held <= (4 if self.is_written_out else target.vector_registers // 4)
        if self.is_written_out or self.loads[3]:
            # Little is shared, so more results than hide the latency only lengthen the code.
            return held <= min(_IN_FLIGHT, target.vector_registers // 2)
        if self.is_in_order and self.steps > 1 and self.are_floats:
            # All the loads of several steps come before their arithmetic.
            return held + self.steps * vectors + rows + self.spare <= target.vector_registers
        held += vectors * (rows > 1) * (1 + self.is_matrix) + self.spare
        if target.can("multiply_by_lane"):
            # Each row's values wait in lanes, and LLVM starts the next loads early.
            return held + rows <= target.vector_registers * 7 // 8
        # Without a fused instruction, products need registers too.
        return held + (1 if target.can("fused_multiply_add") else 3) <= target.vector_registers


def steps_per_load(tile: Tile, part: Part) -> int:
    """On NEON, how many steps of a sum take their scalar from the lanes of one register."""
    scalars = [x for x in part.accesses if tile.row in x.loops and tile.lane not in x.loops]
    if tile.is_matrix or not (scalars and part.reduce and tile.target.can("multiply_by_lane")):
        return 1
    widest = max(each.node.element_bytes for each in scalars) * tile.terms
    return max(1, tile.target.vector_bytes // widest)


def _fresh(access: Access, row: Loop | None, part: Part) -> float:
    """The share of what a row reads that the row before it did not."""
    terms = {each: each.size for each in part.reduce}
    shares = (
        abs(form.slopes[row]) / (access.spread[at] + form.span(terms) + 1)
        for at, form in enumerate(access.forms)
        if row is not None and row in form.slopes and form.is_exact
    )
    return min(1, max(shares, default=1))


def row_loops(kernel: Kernel, besides: Loop | None) -> list[Loop]:
    """The loops of which a tile may hold several iterations: each is dense in every local."""
    return [
        loop
        for loop in reversed(kernel.loops)
        if loop.size > 1 and loop not in kernel.switches and loop is not besides
        if loop.is_fixed or loop.size > 4
        if all(_is_dense(part, loop, besides) for part in kernel.locals)
    ]


def _is_dense(part: Part, loop: Loop, other: Loop | None) -> bool:
    own = [form for form in part.place if loop in form.slopes]
    return all(form.slopes[loop] == 1 and other not in form.slopes for form in own)


def shapes(tile: Tile, grain: int) -> Iterator[Tile]:
    """Every size of a tile that fits the registers. Its columns come in multiples of `grain`."""
    most_rows = 1 if tile.row is None else min(tile.row.size, 16)
    # Some multiplications by lane can take it from only half of the registers.
    if tile.row is not None and (tile.target.can("multiply_by_lane") or _evict_each_other(tile)):
        most_rows = min(most_rows, 8)
    least = 1 + tile.is_matrix
    most = 1 if tile.column is None else min(ceil_div(tile.column.size, grain), 8)
    for columns in range(grain, (most + 1) * grain, grain):
        for rows in range(least, most_rows + 1, least):
            sized = tile.resized(rows, columns)
            if not sized.fits() and (rows, columns) != (least, grain):
                break
            yield sized


def _evict_each_other(tile: Tile) -> bool:
    """Rows 4 KB apart share a set of the first cache, which has about eight ways."""
    assert tile.row is not None
    steps = (each.step(tile.row) * each.node.element_bytes for _, each in tile.kernel.accesses)
    return any(step and step % 4096 == 0 for step in steps)


def cost(tile: Tile, sizes: Mapping[Loop, int]) -> float:
    """A tile's time, with a little for each kind of edge, which is more code to compile."""
    sides = (tile.row, tile.rows, 0.004), (tile.column, tile.columns, 0.02)
    edges = sum(x for loop, size, x in sides if loop and (sizes[loop] % size or not loop.is_fixed))
    return tile.time(sizes) * (1 + edges + 0.0005 * tile.rows)


def term_order(part: Part, tile: Tile) -> list[Loop]:
    """The reduce loops, outermost first: those that jump furthest in the operands left in place."""
    if part.is_ordered or part.is_ragged or part.uneven:
        return list(part.reduce)
    fixed = [x for x in part.accesses if x not in tile.packed and not x.node.is_constant]
    fixed = [x for x in fixed if tile.lane not in x.loops or tile.is_dots] or fixed

    def place(loop: Loop) -> tuple[bool, bool, bool, float]:
        jump = max((each.step(loop) for each in fixed), default=0)
        return loop in (tile.lane, tile.dot), loop is tile.sliding, loop.size > 1, -jump

    return sorted(part.reduce, key=place)


def refitted(tile: Tile, sizes: Mapping[Loop, int]) -> Tile:
    """The tile with the number of rows that best suits these trips."""
    main = tile.kernel.main
    if not main or not tile.row or main.intrinsic or tile.kernel.switches or tile.is_tuned:
        return tile
    alike = (each for each in shapes(tile, tile.columns) if each.columns == tile.columns)
    return min(alike, key=lambda each: cost(each, sizes))


def stencil_rows(kernel: Kernel, lane: Loop | None) -> Loop | None:
    """A loop whose neighbouring iterations read the same elements, and so can share loads."""
    for loop in row_loops(kernel, lane):
        if any(_fresh(each, loop, part) < 1 for part, each in kernel.accesses):
            return loop
    return None
