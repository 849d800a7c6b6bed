"""Breaks long reductions into blocks, with `rfactor`: for accuracy, the caches and the threads.

Adding n floats one after another can lose n/4 units in the last place. In blocks of b, which are
then summed in blocks again, it loses about b/4 for each level.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tedsl.autoschedule.graph import GROWTH
from tedsl.autoschedule.indices import Sizes, ceil_div
from tedsl.autoschedule.kernels import Part
from tedsl.autoschedule.tiles import Tile
from tedsl.compute.axis import IterVar
from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import index
from tedsl.ir.expr import Binary, Read, postorder
from tedsl.schedule.handles import because
from tedsl.schedule.stage import Stage
from tedsl.support.limits import SUM_LEVELS
from tedsl.te import Schedule

# By the bits of a float: how many terms may be added in a row.
_CHAINS = {16: 8, 32: 128, 64: 128}
# A register tile may add this many times more, since blocks cost it a second set of accumulators.
_TILE_PATIENCE = 8
# The terms that a product of 16-bit floats adds in a row. Each block costs two terms' time.
_TILE_OF_HALVES = 32
# What a symbolic extent may reach, as far as accuracy goes.
_LONG = 1 << 21
# With at most this many results, threads share the terms instead, in blocks of at least so many.
_FEW_RESULTS, _SHARE = 256, 1 << 14
# Rows that are read side by side when each is a stream of its own.
_STREAMS = 8
# Terms this many bytes apart are each a stream: a prefetcher follows only so many.
_STREAM_BYTES = 2048
# The most rows in a thin product.
_THIN = 8
# The share of the second cache that one tile's operand may fill: a constant, and any other.
_CONSTANT_SHARE, _OPERAND_SHARE = 0.4, 0.75
# The terms in a pass that keeps an operand in cache, and in one over terms that lie far apart.
_CACHED_PASS, _SCATTERED_PASS = 256, 128
# What each of several symbolic extents is taken to reach, and a chain that has no limit.
_LONG_EACH, _UNLIMITED = 1 << 12, 1 << 40
# The least side of a box of terms, and the levels of boxes that a register tile can afford.
_LEAST_SIDE, _TILE_LEVELS = 4, 4
# A sum is shared in at most this many blocks, each of at least as many terms.
_MOST_BLOCKS = 64
# This many results fill a vector, so they give threads and lanes enough to do by themselves.
_ENOUGH_RESULTS = 8


@dataclass(frozen=True)
class Terms:
    """A reduce loop of a stage, with its number of trips if that is constant, or else a guess."""

    axis: IterVar
    count: int | None
    guess: int | None = None


@dataclass(frozen=True)
class Passes:
    """A sum in passes: all of a panel's results take `terms` terms before any takes more."""

    terms: int = 0
    is_streamed: bool = False


def terms_per_pass(tile: Tile) -> Passes:
    """Passes, if summing one tile to its end would overflow the cache or defeat the prefetcher."""
    main = tile.kernel.main
    if (
        main is None
        or tile.is_dots
        or tile.column is None
        or main.is_ragged
        or main.uneven
        or main.intrinsic
        or tile.matrix
    ):
        return Passes()
    cache = tile.target.cache_bytes(2)
    for access in main.accesses:
        strides = [access.step(each) for each in main.reduce if each in access.loops]
        if tile.column not in access.loops or not strides or tile.kernel.is_written_out:
            continue
        size = access.node.element_bytes
        is_large = access.elements * size > cache
        others = [each for each in tile.kernel.loops if each not in access.loops]
        sharing = math.prod(each.size for each in others)
        # A free matrix that few rows read may be of any size, and then nothing hides its misses.
        is_thin = sharing <= _THIN and all(each.is_fixed for each in others)
        may_be_long = is_thin and access.node.growth > GROWTH
        may_be_long &= all(access.has_free_step(x) for x in main.reduce if x in access.loops)
        is_long = is_large and min(strides) * size >= min(_STREAM_BYTES, cache // 128)
        if (is_long or may_be_long) and main.terms > 4 * _STREAMS:
            return Passes(_STREAMS, is_streamed=True)
        if not tile.row or tile.row in access.loops or sharing <= 2 * tile.rows:
            continue
        # Passes prevent packing an operand inside the tile. That costs a constant nothing.
        share = _CONSTANT_SHARE if access.node.is_constant else _OPERAND_SHARE
        if main.terms * tile.columns * size > cache * share:
            return Passes(_CACHED_PASS)
        # Terms that lie far apart each take whole lines, which no prefetcher fetches.
        if is_large and min(strides) > 4 * tile.columns and main.terms > 4 * _SCATTERED_PASS:
            return Passes(_SCATTERED_PASS)
    return Passes()


def _rounds(op: ComputeOp) -> int | None:
    """The bits of the narrowest float that a reduction adds, if it adds any."""
    results = op.reduction.combiner.results if op.reduction else ()
    sums = (x for x in postorder(*results) if isinstance(x, Binary) and x.op == "add")
    return min((each.dtype.bits for each in sums if each.dtype.is_float), default=None)


def _chain_of(part: Part, tile: Tile, op: ComputeOp) -> tuple[int | None, int, int]:
    """The bits that round, the terms in a block, and the most that may do without blocks."""
    is_rare = part.is_unlikely and part.terms <= _SHARE
    bits = None if part.is_ragged or is_rare else _rounds(op)
    leaf = most = _CHAINS[bits] if bits else _UNLIMITED
    is_shared = any(not each.loops.issuperset(tile.sizes) for each in part.accesses if each.loops)
    if is_shared and bits in (32, 64) and not tile.is_dots:
        leaf, most = 2 * leaf, _TILE_PATIENCE * leaf
    elif is_shared and bits and tile.is_heavy:
        leaf = most = _TILE_OF_HALVES
    if part is tile.kernel.main and (per_pass := terms_per_pass(tile).terms):
        leaf = most = min(leaf, per_pass)
    return bits, leaf, most


def in_boxes(stage: Stage, part: Part, tile: Tile, loops: list[Terms], kept: int) -> list[Terms]:
    """Makes a block of rows of a free length a box, so that it has many terms even if they are few.

    The loop over the boxes along the last of them goes outermost, since it mostly makes one trip.
    """
    assert isinstance(stage.op, ComputeOp)
    inner, (bits, leaf, _) = loops[: len(loops) - kept], _chain_of(part, tile, stage.op)
    most = [each.count or index.interval(each.axis.extent)[1] for each in inner]
    long = [at for at, count in enumerate(most) if count > _LEAST_SIDE]
    if len(long) < 2 or most[long[-1]] < math.inf or not bits or part.is_ordered or part.uneven:
        return loops
    short = math.prod(int(each) for each in most[long[0] :] if each <= _LEAST_SIDE)
    doublings = (leaf // short).bit_length() - 1
    if 1 << max(doublings, 0) // len(long) < _LEAST_SIDE:
        return loops
    levels = SUM_LEVELS if leaf == _CHAINS[bits] else _TILE_LEVELS
    boxes, within = list[Terms](), inner[long[0] :]
    for order, at in enumerate(long):
        side = 1 << (doublings + order) // len(long)
        outer, inside = stage.split(inner[at].axis, side)
        # Each of these loops takes a level of blocks, and another while any are left.
        boxes.insert(0, Terms(outer, None, _CHAINS[bits] ** (1 + (len(long) + order < levels))))
        within[at - long[0]] = Terms(inside, None)
    return [*inner[: long[0]], *boxes, *within, *loops[len(inner) :]]


def cascade(
    s: Schedule, stage: Stage, part: Part, tile: Tile, loops: list[Terms], kept: int
) -> Iterator[tuple[Stage, list[Terms], int]]:
    """Yields each level of a reduction, outermost first, with its reduce loops.

    The third value is how many terms one of its iterations adds, or 0 for the innermost level.
    The last `kept` loops fill vector lanes, and do not lengthen any sum.
    """
    assert isinstance(stage.op, ComputeOp)
    bits, leaf, most = _chain_of(part, tile, stage.op)
    fan = _CHAINS[bits] if bits else _UNLIMITED
    bounds = [each.count or index.interval(each.axis.extent)[1] for each in loops]
    guess = (_LONG if most == leaf else _LONG >> 6) if bounds.count(math.inf) == 1 else _LONG_EACH
    pairs = zip(loops, bounds, strict=True)
    counts = [x.guess or guess if n == math.inf else max(1, int(n)) for x, n in pairs]
    blocks = math.prod(counts[: len(counts) - kept]) / leaf
    fan = max(fan, math.ceil(blocks ** (1 / (SUM_LEVELS - 1)) - 1e-9))
    for _ in range(SUM_LEVELS):
        if (chain := math.prod(counts[: len(counts) - kept])) <= most:
            break
        most = leaf
        at = next(at for at, count in enumerate(counts) if count > 1)
        levels = math.ceil(math.log(chain / leaf, fan) - 1e-9)
        inner, count = chain // counts[at], counts[at]
        factor = max(leaf * fan ** (levels - 1) // inner, ceil_div(count, 2 * fan), 1)
        if loops[at].count is not None:
            nearby = *range(factor, max(factor // 2, factor - 256), -1), _power_of_two(factor)
            factor = next((each for each in nearby if count % each == 0), factor)
        else:
            # Blocks of a power of two are then cut into whole smaller ones.
            factor = _power_of_two(factor)
        why = (
            "to keep the operands in cache"
            if not bits or leaf != _CHAINS[bits]
            else "to round less"
        )
        with because(s, f"sum in blocks of {factor * inner} terms, {why}"):
            outer = stage.split(loops[at].axis, factor)[0] if factor > 1 else loops[at].axis
            partial = s.rfactor(stage.origin_op.outputs[0], outer)
        counts[at : at + 1] = [factor] * (factor > 1)
        loops[at : at + 1] = [Terms(outer, factor)] * (factor > 1)
        yield stage, [Terms(stage.op.reduce_axis[0], None)], factor * inner
        stage = s[partial[0] if isinstance(partial, tuple) else partial]
        loops = [Terms(k, old.count) for k, old in zip(stage.op.reduce_axis, loops, strict=True)]
    yield stage, loops, 0


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1


def _sums_rows(op: Operation) -> bool:
    """Whether each result has runs of terms to itself, unlike the sums of a matrix's columns."""
    own = {each.index for each in op.axis if each.extent is not index.ONE}
    reads = (x for x in postorder(*op.expressions) if isinstance(x, Read) and len(x.indices) > 1)
    return all(own.isdisjoint(x.indices[-1].free) for x in reads if x.free - own)


def share_terms(
    s: Schedule, fixed: Collection[Operation], variants: dict[Operation, Sizes]
) -> None:
    """Turns each long reduction with few results into many partial ones, for threads to share.

    Those expect the same sizes as their reduction, if it is among the `variants`.
    """
    stages = [
        each for each in s.stages if type(each.op) is ComputeOp and each.origin_op not in fixed
    ]
    stages = [each for each in stages if not hints_of(each.op).intrinsic]
    sizes = Sizes(each.op.extents for each in stages)
    for stage in stages:
        op = stage.op
        if not op.reduce_axis or any(index.constant(each) is None for each in op.extents):
            continue
        results = math.prod(map(sizes, op.extents))
        ends = [end for each in op.reduce_axis for end in (each.start, each.stop)]
        if results > _FEW_RESULTS or not all(x.is_parameter for end in ends for x in end.free):
            continue
        counts = [sizes(each.extent) for each in op.reduce_axis]
        at = next((at for at, count in enumerate(counts) if count > 1), 0)
        axis, inner = op.reduce_axis[at], math.prod(counts[at + 1 :])
        is_fixed = index.constant(axis.extent) is not None
        is_table = sum(sizes(each) > 1 for each in op.extents) > 1
        has_rows = results >= _ENOUGH_RESULTS and (is_table or _sums_rows(op))
        if has_rows or (is_fixed and results * math.prod(counts) < 16 * _SHARE):
            continue
        factor = ceil_div(_SHARE, results * inner)
        factor = max(factor, ceil_div(counts[at], _MOST_BLOCKS)) if is_fixed else factor
        factor = 1 << (factor - 1).bit_length()
        if is_fixed and (factor >= counts[at] or factor * inner < _MOST_BLOCKS):
            continue
        if not is_fixed and results >= _ENOUGH_RESULTS:
            continue
        with because(s, "there are few results, so threads share the terms"):
            s.rfactor(stage.origin_op.outputs[0], stage.split(axis, factor)[0])
        if stage.origin_op in variants:
            variants[stage.op.input_tensors[0].op] = variants[stage.origin_op]
