"""Lists the register tiles that a kernel could have, and ranks them by their estimated time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tedsl.autoschedule import matrices, tiles
from tedsl.autoschedule.costs import COPY, TRANSPOSE, USUAL_SLOTS
from tedsl.autoschedule.indices import Loop
from tedsl.autoschedule.kernels import Kernel, Part, ReadGroup
from tedsl.autoschedule.packing import block_of, can_pack, may_be_blocked
from tedsl.autoschedule.tile_time import ALIASING_BYTES, Shape, TileTime
from tedsl.autoschedule.tiles import SMALL_STRIDE, Tile
from tedsl.compute.tensor import ComputeOp, PlaceholderOp
from tedsl.lower.passes.inline import summed_terms
from tedsl.lower.sum_instructions import terms_per_instruction
from tedsl.target import Target
from tedsl.target.cpus import CACHE_LINE

# A contiguous operand is packed too, if each element is read this often.
_REUSE_WORTH_PACKING = 32
# But not for a sum of fewer terms than this, nor if its rows are within this many vectors.
_TERMS_WORTH_PACKING, _NEAR_VECTORS = 16, 8
# How many of the innermost loops are tried as a tile's rows, or as the columns of dot products.
_CANDIDATES = 3
# A stencil of more operations than this has registers for two rows at a time, and not eight.
_LONG_STENCIL = 64
# The vectors in a long row; and the operations that repay a tile of rows, if its rows share them.
_LONG_ROW, _WORTH_SHARING = 2, 8
# The vectors of terms in a sum that repay picking its lanes out of interleaved channels.
_LONG_CHANNELS = 8
# With this many columns, lanes along them are as good as dot products.
_NARROW = 12
# A kernel is minor if it has fewer terms than this many instructions cost in slots.
_MINOR = 20_000
# A free sum may be so many times shorter than its guess, and its results no quicker to transpose.
_SHORTER_SUM = 8
# The instructions in a stage that packs or transposes.
_A_COPY = 200


def ranked_tiles(kernel: Kernel, target: Target) -> list[tuple[float, Tile, Shape]]:
    """Each choice of loops and shape with its time, packing included, the fastest first."""
    sizes, timed, price = kernel.sizes(kernel.node.shape), [], kernel.graph.price_of_code
    # Only beside much other work can a kernel's code matter more than a share of its own time.
    is_minor = all(
        kernel.graph.instances(x.node) < price * _MINOR for x in kernel.parts if not x.is_unlikely
    )
    for tile, grain in _orientations(kernel, target, is_minor):
        model, moving = TileTime(tile), _moving_cost(tile)
        for shape in model.shapes(grain) if grain else [(tile.rows, tile.columns)]:
            code = model.instructions(sizes, shape) + _A_COPY * bool(moving) if is_minor else 0
            timed.append((model.cost(sizes, shape) + moving + price * code, tile, shape))
    return sorted(timed, key=lambda each: each[0])


def _orientations(kernel: Kernel, target: Target, is_minor: bool) -> Iterator[tuple[Tile, int]]:
    """Each choice of loops for a tile, with the step between the widths to try, or else 0."""
    main = kernel.main
    bits = max(each.dtype.bits for part in kernel.parts for each in part.node.tensors)
    plain = Tile(kernel, target, None, target.lanes(max(bits, 8)), unrolled=tuple(kernel.switches))
    if main is not None and main.intrinsic is not None:
        row, lane = (next(iter(form.slopes), None) for form in main.place[-2:])
        height, width = map(int, main.intrinsic.op.shape)
        yield replace(plain, lane=lane, row=row, column=lane, rows=height, columns=width), 0
        return
    spatial = tiles.row_loops(kernel, None)
    if not spatial or (is_minor and not kernel.switches):
        yield replace(plain, lanes=1), 0
    is_ragged = any(each.is_ragged for each in kernel.producers)
    for lane in spatial:
        tile = _along(plain, lane)
        rows = [] if is_ragged else tiles.row_loops(kernel, lane)
        rows = [each for each in rows if each not in tile.unrolled]
        if main is None or kernel.is_written_out:
            yield from ((each, 0) for each in _of_a_map(tile, lane, rows))
            continue
        grain = tile.lanes if tile.is_stored_whole else block_of(tile)
        grain = max(grain, kernel.node.layout.run(lane.position) or 1)
        tile = _with_products(tile, lane, main)
        for each in (replace(tile, row=row) for row in _first(rows, _CANDIDATES)):
            matrix = matrices.instruction_for(each)
            yield replace(each, terms=matrix.terms, matrix=matrix) if matrix else each, grain
    if main is not None and main.may_fill_lanes:
        columns = [] if is_ragged else [each for each in spatial if each not in main.uneven]
        # A range may depend on the axes before it, so those keep their order.
        for lane in main.reduce[-1:] if is_ragged or main.uneven else main.reduce:
            # A ragged row's last terms are added one at a time, unless lanes can be masked.
            has_tail = is_ragged and not target.can(
                "masked_memory" if bits >= 32 else "masked_bytes"
            )
            is_long = lane.size > (_LONG_ROW * plain.lanes if has_tail else 2)
            # A long sum may also take its terms from interleaved channels, as from N x 3 points.
            most = SMALL_STRIDE if lane.size >= _LONG_CHANNELS * plain.lanes else 1
            if is_long and any(1 <= each.step(lane) <= most for each in main.accesses):
                packed = (x for x in main.accesses if _pays_to_turn(kernel, main, x, lane))
                tile = replace(plain, lane=lane, packed=tuple(packed))
                yield from ((each, 1) for each in _dots(tile, main, columns))


def _first(loops: list[Loop], count: int) -> list[Loop | None]:
    return [*loops[:count]] or [None]


def _dots(tile: Tile, main: Part, columns: list[Loop]) -> Iterator[Tile]:
    # A free loop needs code for the results that are left over. Shared loads repay that, and so
    # does adding up the lanes together, where the sum may be short.
    operands = [each for each in main.accesses if tile.lane in each.loops]
    if any(_is_streamed_by_rows(tile, main, each) for each in operands):
        tile = replace(tile, lanes=tile.lanes // 2)
    may_be_short = len(main.node.tensors) == 1 and not all(x.is_fixed for x in main.reduce)
    shares = lambda loop: may_be_short or any(loop not in each.loops for each in operands)
    if columns and not columns[0].is_fixed:
        columns = [*filter(shares, columns)]
    columns = [each for each in columns if each.is_fixed or shares(each)]
    for column in _first(columns, _CANDIDATES):
        rows = tiles.row_loops(tile.kernel, column) if column else []
        for row in _first([each for each in rows if each in columns], 2):
            yield replace(tile, row=row, column=column)


def _is_streamed_by_rows(tile: Tile, main: Part, access: ReadGroup) -> bool:
    """Whether a light sum waits for a caller's large matrix, in vectors as wide as a cache line.

    NumPy aligns to 16 bytes, so each of those would span two lines. Half as wide, they come faster.
    """
    size, count = access.node.element_bytes, tile.kernel.graph.instances(main.node)
    op = main.node.op
    is_light = main.node.operations <= 1 and isinstance(op, ComputeOp) and bool(summed_terms(op))
    is_wide = is_light and size * tile.lanes == CACHE_LINE
    is_large = count == access.elements > tile.target.cache_bytes(2) // size
    has_rows = 2 * _LONG_CHANNELS * tile.lanes <= main.terms < count // SMALL_STRIDE
    return is_wide and is_large and has_rows and isinstance(access.node.op, PlaceholderOp)


def _along(plain: Tile, lane: Loop) -> Tile:
    """A tile of one vector along a spatial loop, with what must be packed for it."""
    kernel, lanes, unrolled = plain.kernel, plain.lanes, plain.unrolled
    for access in (kernel.stored, *(each for _, each in kernel.accesses)):
        if (at := access.dimension(lane)) is not None and (run := access.node.layout.run(at)):
            lanes = min(lanes, run)
    step, last = kernel.stored.step(lane), kernel.loops[-1]
    if last is not lane and last.is_fixed and step == last.size <= SMALL_STRIDE:
        # A few interleaved channels are computed together.
        unrolled = (*(each for each in unrolled if each is not last), last)
    elif kernel.main is None and step != 1:
        lanes = min(lanes, _side(plain.target))
    tile = replace(plain, lane=lane, column=lane, lanes=lanes, columns=lanes, unrolled=unrolled)
    packed = (each for part, each in kernel.accesses if _pays_to_pack(tile, lane, part, each))
    return replace(tile, packed=tuple(packed))


def _side(target: Target) -> int:
    """The most that the side of a transposed square may be."""
    return max(8, target.lanes(32))


def _pays_to_pack(tile: Tile, lane: Loop, part: Part, access: ReadGroup) -> bool:
    graph, user, node = tile.kernel.graph, part.node, access.node
    is_copy = not (part.reduce or user.operations or user.is_guarded)
    if is_copy or not can_pack(graph, user, access, lane):
        return False
    step, is_summed = access.step(lane), not access.loops.isdisjoint(part.reduce)
    if node.is_constant:
        return step != 1 or is_summed
    reuse = graph.instances(user) * len(access.reads) / access.elements
    if step != 1:
        # An operand that is read once is transposed in registers, unless a guard separates the
        # loads.
        is_square = not tile.kernel.producers and not user.is_guarded and reuse < 2
        return not is_square and (step > SMALL_STRIDE or reuse > TRANSPOSE)
    if not is_summed or access.has_windows or part.terms < _TERMS_WORTH_PACKING:
        return False
    stride = min(access.step(each) for each in part.reduce if each in access.loops)
    return reuse >= _REUSE_WORTH_PACKING and not (
        node.is_plain and stride <= _NEAR_VECTORS * tile.lanes
    )


def _pays_to_turn(kernel: Kernel, main: Part, access: ReadGroup, lane: Loop) -> bool:
    """Whether dot products should have a copy of a few columns, in which those are rows."""
    reuse = kernel.graph.instances(main.node) / access.elements
    # A variant reads only a few columns of a tensor that is wide for the others.
    is_few = kernel.node.sizes.is_variant and access.elements < _NARROW * lane.size
    is_narrow = is_few or (access.step(lane) < _NARROW and len(main.reduce) == 1)
    is_narrow &= access.step(lane) > 1 and not main.is_ragged
    is_float = main.node.tensors[0].dtype.is_float
    is_worth = is_narrow and is_float and reuse >= _REUSE_WORTH_PACKING
    return is_worth and can_pack(kernel.graph, main.node, access, lane)


def _with_products(tile: Tile, lane: Loop, main: Part) -> Tile:
    """The tile with an instruction that sums several terms into each lane, if one applies."""
    terms = terms_per_instruction(tile.target, main.node.body[0])
    if terms == 1 or main.is_ordered or main.uneven or main.is_ragged:
        return tile

    def packable(access: ReadGroup, loop: Loop) -> bool:
        return can_pack(tile.kernel.graph, main.node, access, loop)

    along = [each for each in main.accesses if lane in each.loops]
    others = [each for each in main.accesses if each not in along]
    if not others or any(each.has_windows or not packable(each, lane) for each in along):
        return tile
    loops = [
        loop
        for loop in main.reduce
        if (loop.size % terms == 0 or loop.size > 8 * terms)
        and all(each.dimension(loop) is not None for each in along)
        and all(each.step(loop) == 1 or packable(each, loop) for each in others)
    ]
    if not loops:
        return tile
    dot = max(loops, key=lambda x: (all(each.step(x) == 1 for each in others), x.size))
    return replace(tile, dot=dot, terms=terms, packed=tuple({*tile.packed, *along}))


def _of_a_map(tile: Tile, lane: Loop, rows: list[Loop]) -> list[Tile]:
    """The tiles of a kernel with no sum. It needs several rows only to transpose or share loads."""
    kernel = tile.kernel
    if kernel.switches:
        return [tile]
    apart = [x for _, x in kernel.accesses if SMALL_STRIDE <= x.step(lane) < math.inf]
    for step, row in itertools.product((1, 2), rows):
        if any(each.step(row) == step for each in apart if each not in tile.packed):
            # Lowering turns the unrolled, strided loads of a square into a transposition.
            side = min(tile.lanes, _side(tile.target))
            square = replace(tile, lanes=side, columns=side, is_transposing=True)
            pixels = (x for x in rows if all(each.step(x) == row.size for each in apart))
            if row.is_fixed and row.size <= SMALL_STRIDE and (outer := next(pixels, None)):
                # A few interleaved channels make no side of a square, but a run of pixels does.
                square, row = replace(square, unrolled=(*square.unrolled, row)), outer
            return [replace(square, row=row, rows=min(side, row.size))]
    if shared := tiles.stencil_rows(kernel, lane):
        most = min(shared.size, 8 if kernel.node.operations <= _LONG_STENCIL else 2)
        steps = (
            x.step(shared) * x.node.element_bytes
            for x in (kernel.stored, *kernel.consumer.accesses)
        )
        # Rows that share a set of the first cache would evict one another.
        most = min(most, 2) if any(each and each % ALIASING_BYTES == 0 for each in steps) else most
        return [replace(tile, row=shared, rows=each) for each in (8, 4, 2, 1) if each <= most]
    found = [tile]
    for row in (each for each in rows if each.is_fixed):
        # As with a pixel's channels, which are all sampled at one place.
        common = (
            x for x in kernel.consumer.arithmetic.items() if lane in x[0][0] and row not in x[0][0]
        )
        if sum(USUAL_SLOTS[kind] * count for (_, kind), count in common) >= _WORTH_SHARING:
            found.append(replace(tile, row=row, rows=min(row.size, SMALL_STRIDE)))
    return found


def _moving_cost(tile: Tile) -> float:
    """The slots that packing the operands and transposing the result would take."""
    if tile.lane is None:
        return 0
    node = tile.kernel.node
    side = min(tile.lanes, _side(tile.target))
    moved = sum(
        each.elements * COPY / tile.lanes
        if each.step(tile.lane) == tile.terms == 1
        else each.elements * (TRANSPOSE + COPY) / side
        for each in tile.packed
        if not each.node.is_constant
    )
    if tile.is_dots or tile.is_stored_whole:
        return moved
    if may_be_blocked(tile):
        return moved + node.elements / 2 / tile.lanes
    if not tile.kernel.producers and (node.is_laid_out or not node.operations):
        return math.inf
    main = tile.kernel.main
    weight = _SHORTER_SUM if main and not all(each.is_fixed for each in main.reduce) else 1
    turning = node.elements * (TRANSPOSE + COPY) / max(min(node.shape[-1], side), side / 2)
    return moved + weight * turning
