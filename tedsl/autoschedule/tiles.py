"""The register tile: which loop gets the vector lanes, and which results are kept in flight."""

import math
from dataclasses import dataclass
from functools import cached_property

from tedsl.autoschedule.indices import BATCH, Loop
from tedsl.autoschedule.kernels import Kernel, Part, ReadGroup
from tedsl.ir.expr import Choice
from tedsl.support.limits import STENCIL_REACH
from tedsl.target import Target
from tedsl.target.instructions import Row, has_byte_dot_product

# Up to this stride, lanes are picked out of whole vectors.
SMALL_STRIDE = 4
# A reduction of at most this many terms is unrolled: a 3x3 window is.
SHORT_SUM = 9
# Vectors of partial sums that a tile of dot products keeps in all, and the most lanes for one.
ACCUMULATORS, _MOST_DEPTH = 4, 64
# With more terms than this, a sum's loop outweighs loading and storing its results.
_HEAVY_TERMS = 32
# The registers of terms in a dot product that repay adding up that many more lanes.
_LONG_DOT = 4
# The vectors of terms in an argmax that repay merging twice as many partial results.
_LONG_CHOICE = 512


@dataclass(frozen=True, eq=False)
class Tile:
    """`rows` iterations of `row` by `columns` of `column`, with vector lanes along `lane`.

    For `C[i, j] = sum(A[i, k] * B[k, j])`, `row` is `i`, and `column` and `lane` are `j`. With
    `B[j, k]`, `lane` may be `k` instead. The tile then `is_dots`: each result is a dot product, and
    takes `depth` lanes.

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
    packed: tuple[ReadGroup, ...] = ()
    dot: Loop | None = None
    terms: int = 1
    is_transposing: bool = False
    # The instruction that takes several rows and columns at once, if the tile uses one.
    matrix: Row | None = None
    is_tuned: bool = False

    @property
    def is_dots(self) -> bool:
        return self.lane is not None and self.lane.is_reduce

    @cached_property
    def is_heavy(self) -> bool:
        """Whether it is a long sum whose rows share a vector operand, as in a matrix product."""
        main = self.kernel.main
        if main is None or self.is_dots or main.terms <= _HEAVY_TERMS:
            return False
        return not any(each.loops >= {self.row, self.column} for each in main.accesses)

    @property
    def is_stored_whole(self) -> bool:
        """Whether its vectors fill memory without gaps, alone or with a few interleaved others."""
        step = 1 if self.lane is None else self.kernel.stored.step(self.lane)
        return step == 1 or step == math.prod(x.size for x in self.unrolled[-1:]) <= SMALL_STRIDE

    @cached_property
    def has_lanes_of_results(self) -> bool:
        """Whether the consumer can take a tile of dot products as vectors along its columns."""
        if not self.is_dots or self.column is None or len(self.kernel.subject.tensors) > 1:
            return False
        steps = (each.step(self.column) for each in self.kernel.consumer.accesses)
        return self.kernel.stored.step(self.column) == 1 and all(x in (0, 1) for x in steps)

    @cached_property
    def sliding(self) -> Loop | None:
        """A short reduce loop which, unrolled, lets neighbouring rows share their vectors."""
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
        """The terms that a result takes at each step: several vectors of them, in a small tile."""
        if self.lane is None or not self.is_dots:
            return 1
        if self.kernel.main and self.kernel.main.is_ragged:
            return self.lanes
        # The last tile of a free loop may have one result, whose sums must still overlap.
        results = self.rows * self.columns
        least = 1 + bool(self.column and not self.column.is_fixed and results <= ACCUMULATORS)
        wanted, most = max(least, ACCUMULATORS // results), _MOST_DEPTH
        if self._chooses and self.lane.size >= _LONG_CHOICE * self.lanes:
            wanted, most = 2 * wanted, 2 * most
        vectors = max(1, min(wanted, self.lane.size // self.lanes // 2))
        depth = min(self.lanes << vectors.bit_length() - 1, most)
        # Bytes are summed four to a lane, so it takes a whole register of them to fill the lanes.
        main, whole = self.kernel.main, self.target.vector_bytes
        are_bytes = main is not None and all(x.node.element_bytes == 1 for x in main.accesses)
        is_long = self.lane.size >= _LONG_DOT * whole and has_byte_dot_product(self.target)
        return max(depth, whole) if are_bytes and is_long else depth

    @property
    def _chooses(self) -> bool:
        """Whether each step waits for a test, as an argmax's does, with registers to hide that."""
        main = self.kernel.main
        reduction = getattr(main.node.op, "reduction", None) if main else None
        results = reduction.combiner.results if reduction else ()
        is_pair = len(results) == 2 and all(isinstance(each, Choice) for each in results)
        return is_pair and self.target.vector_registers >= 4 * len(results) * ACCUMULATORS

    @cached_property
    def sizes(self) -> dict[Loop, int]:
        sizes = {each: each.size for each in self.unrolled}
        sides = (self.row, self.rows), (self.column, self.columns)
        return sizes | {loop: size for loop, size in sides if loop is not None}


def fills_a_vector(results: int) -> bool:
    return results >= SMALL_STRIDE and results.bit_count() == 1


def steps_per_load(tile: Tile, part: Part) -> int:
    """On NEON, how many steps of a sum take their scalar from the lanes of one register."""
    scalars = [x for x in part.accesses if tile.row in x.loops and tile.lane not in x.loops]
    if tile.matrix or not (scalars and part.reduce and tile.target.can("multiply_by_lane")):
        return 1
    widest = max(each.node.element_bytes for each in scalars) * tile.terms
    return max(1, tile.target.vector_bytes // widest)


def fresh_share(access: ReadGroup, row: Loop | None, part: Part) -> float:
    """The share of what a row reads that the row before it did not."""
    terms = {each: each.size for each in part.reduce}
    shares = (
        abs(form.slopes[row]) / (access.spread[at] + form.span(terms) + 1)
        for at, form in enumerate(access.forms)
        if row is not None and row in form.slopes and form.is_exact
        # Reads that are further apart than a tile is tall, as a butterfly's are, share nothing.
        if access.gaps[at] < abs(form.slopes[row]) * min(row.size, STENCIL_REACH)
    )
    return min(1, max(shares, default=1))


def row_loops(kernel: Kernel, besides: Loop | None) -> list[Loop]:
    """The loops that a tile may span: each steps through every producer one element at a time."""
    return [
        loop
        for loop in reversed(kernel.loops)
        if loop.size > 1 and loop not in kernel.switches and loop is not besides
        if loop.is_fixed or loop.size > BATCH or loop.position > 0
        if all(_is_dense(part, loop, besides) for part in kernel.producers)
    ]


def _is_dense(part: Part, loop: Loop, other: Loop | None) -> bool:
    own = [form for form in part.place if loop in form.slopes]
    return all(form.slopes[loop] == 1 and other not in form.slopes for form in own)


def term_order(part: Part, tile: Tile) -> list[Loop]:
    """The reduce loops, outermost first: by how far they jump in unpacked operands."""
    if part.is_ordered or part.is_ragged or (part.uneven and not part.is_unlikely):
        return list(part.reduce)
    fixed = [x for x in part.accesses if x not in tile.packed and not x.node.is_constant]
    fixed = [x for x in fixed if tile.lane not in x.loops or tile.is_dots] or fixed

    def place(loop: Loop) -> tuple[bool, bool, bool, float]:
        jump = max((each.step(loop) for each in fixed), default=0)
        return loop in (tile.lane, tile.dot), loop is tile.sliding, loop.size > 1, -jump

    order = sorted(part.reduce, key=place)
    forms = [form.slopes for each in fixed for form in each.forms]
    beside = lambda loop: {x for own in forms if loop in own for x in own if not x.is_reduce}
    if order[2:] and not tile.sliding and beside(order[-1]) and tile.row in beside(order[-2]):
        # Once the last is unrolled, LLVM would carry each row's operands into the next trip.
        order[-3:-1] = order[-2], order[-3]
    return order


def stencil_rows(kernel: Kernel, lane: Loop | None) -> Loop | None:
    """A loop whose neighbouring iterations read the same elements, and so can share loads."""
    for loop in row_loops(kernel, lane):
        if any(fresh_share(each, loop, part) < 1 for part, each in kernel.accesses):
            return loop
    return None
