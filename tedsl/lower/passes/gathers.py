"""Vector loads whose lanes are not evenly spaced, with the least work a lane at a time."""

from collections.abc import Callable, Sequence

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX, INT32, as_dtype, make_dtype
from tedsl.ir.expr import Expr, Var
from tedsl.ir.offsets import as_data
from tedsl.ir.rewrite import substitute
from tedsl.ir.spans import span_of
from tedsl.lower.passes.masks import steps_compared
from tedsl.lower.passes.zipping import SMALL_STRIDE
from tedsl.support.limits import SHUFFLED_WINDOWS, TABLE_LOOKUPS
from tedsl.target import Target
from tedsl.target.instructions import rows_of, word_rows

# A lookup's positions are bytes.
_TABLE_BYTES = 256


def is_inside(buffer: Buffer, position: Expr) -> bool:
    """Whether every value that a position can take is within the buffer."""
    low, high = index.interval(position)
    is_plain = not (position.reads_memory or buffer.has_gaps)
    return is_plain and low >= 0 and high < index.interval(buffer.elements)[0]


def from_windows(buffer: Buffer, positions: Sequence[Expr]) -> Expr | None:
    """The elements at these positions, if they lie in a few short runs: loads and a shuffle."""
    # Each window's first position, and its lanes' distances from that.
    windows: dict[Expr, dict[int, int]] = {}
    for lane, position in enumerate(positions):
        for first, offsets in windows.items():
            offset = index.constant(index.sub(position, first))
            ends = [offset or 0, *offsets.values()]
            if offset is not None and max(ends) - min(ends) < 2 * len(positions):
                offsets[lane] = offset
                break
        else:
            windows[position] = {lane: 0}
            if len(windows) > min(SHUFFLED_WINDOWS, max(1, len(positions) // 4)):
                return None
    loads: list[Expr] = []
    picks: dict[int, int] = {}
    for first, offsets in windows.items():
        starts, width = _covering(buffer, first, min(offsets.values()), max(offsets.values()))
        before = sum(each.dtype.lanes for each in loads)
        for start in starts:
            loads.append(
                e.Load(buffer, builder.ramp(index.add(first, start), index.ONE, width), None)
            )
        for lane, offset in offsets.items():
            is_second = offset >= starts[0] + width
            picks[lane] = before + is_second * width + offset - starts[is_second]
    return builder.shuffle(loads, [picks[lane] for lane in range(len(positions))])


def _covering(buffer: Buffer, first: Expr, least: int, most: int) -> tuple[list[int], int]:
    """The offsets and the length of one load that covers these offsets, or else of two.

    The length is a power of two, since LLVM aborts on some shuffles of other loads.
    """
    width = 1 << (most - least).bit_length()
    starts = [least, most + 1 - width]
    # An aligned load is likelier to be one that the loop makes anyway.
    starts.sort(key=lambda start: (index.terms(first).get((), 0) + start) % width != 0)
    for start in starts:
        ends = (index.add(first, start + each) for each in (0, width - 1))
        if width == most - least + 1 or all(is_inside(buffer, each) for each in ends):
            return [start], width
    return [least, most + 1 - width // 2], width // 2


def from_strided_tail(buffer: Buffer, ramp: e.Ramp, live: Expr) -> Expr | None:
    """The first `live` lanes of a load with a small stride: masked whole vectors, and a shuffle."""
    stride, lanes = index.constant(ramp.stride) or 0, ramp.lanes
    if not 1 < stride <= SMALL_STRIDE or buffer.has_gaps:
        return None
    steps = e.Ramp(builder.const(0, INT32), builder.const(1, INT32), lanes)
    rows: list[Expr] = []
    for start in range(0, stride * lanes, lanes):
        count = builder.cast(INT32, index.add(index.mul(live, stride), 1 - stride - start))
        mask = builder.compare("lt", steps, builder.broadcast(count, lanes))
        rows.append(e.Load(buffer, e.Ramp(index.add(ramp.base, start), index.ONE, lanes), mask))
    return builder.shuffle(rows, range(0, stride * lanes, stride))


def from_table(
    target: Target, load: e.Load, lane: Var, vector: Callable[[Expr], Expr]
) -> Expr | None:
    """A load whose position is data with a short span, as a lookup in registers.

    `vector` widens that data, and gives 0 in lanes that are not active.
    """
    moving = [
        (atoms, k)
        for atoms, k in index.terms(load.index).items()
        if any(lane in x.free for x in atoms)
    ]
    if len(moving) != 1 or len(moving[0][0]) != 1 or load.dtype.kind == "bool":
        return None
    (((atom,), stride),) = moving
    if (data := _data_in(atom)) is None:
        return None
    low, high = span_of(data)
    if isinstance(atom, e.Checked):
        low, high = 0, min(high, (index.constant(atom.extent) or 0) - 1)
    start, count = (
        index.add(index.sub(load.index, index.mul(atom, stride)), low * stride),
        high - low + 1,
    )
    rows = word_rows(target, load.dtype.bits) or rows_of(target).get("table[a]", ())
    largest = max((row.terms * as_dtype(row.result).bytes for row in rows), default=0)
    ends = start, index.add(start, (count - 1) * stride)
    fits = 1 < count <= min(TABLE_LOOKUPS * largest, _TABLE_BYTES) // load.dtype.bytes
    if not fits or not all(is_inside(load.buffer, each) for each in ends):
        return None
    positions = vector(data)
    if isinstance(atom, e.Checked):
        start = index.add(start, _zero_if_inside(positions, index.lift(count), atom))
    table = (
        from_windows(load.buffer, [index.add(start, at) for at in range(count)])
        if stride == 1
        else None
    )
    if table is None:
        table = e.Load(load.buffer, e.Ramp(start, index.lift(stride), count), None)
    positions = builder.binary("sub", positions, builder.const(low, positions.dtype))
    return builder.call("lookup", table, positions)


def _data_in(atom: Expr) -> Expr | None:
    return as_data(atom.index if isinstance(atom, e.Checked) else atom)


def _zero_if_inside(positions: Expr, count: Expr, check: e.Checked) -> Expr:
    """An index that is 0, and that fails the check if any lane is not below `count`."""
    unsigned = builder.cast(make_dtype("uint", positions.dtype.bits, 1), positions)
    # A negative lane is past the type's greatest value, as an unsigned number.
    stop = index.minimum(
        index.maximum(count, 0), min(positions.dtype.range[1], INDEX.range[1] - 1) + 1
    )
    if index.interval(stop)[1] > unsigned.dtype.range[1]:
        unsigned = builder.cast(make_dtype("uint", 2 * positions.dtype.bits, 1), unsigned)
    limit = builder.broadcast(builder.cast(unsigned.dtype, stop), unsigned.dtype.lanes)
    outside = builder.compare("ge", unsigned, limit)
    worst = builder.cast(INDEX, builder.cast(positions.dtype, builder.call("greatest", unsigned)))
    return _checked_if_any(outside, worst, check)


def _checked_if_any(outside: Expr, worst: Expr, check: e.Checked) -> Expr:
    """An index that is 0. If any lane is outside, it makes the check on the `worst` position."""
    failing = index.sub(e.Checked(worst, check.extent, check.message), worst)
    return builder.if_then_else(builder.call("any", outside), failing, index.ZERO)


def from_positions(
    load: e.Load, lane: Var, count: int, vector: Callable[[Expr], Expr]
) -> Expr | None:
    """A load at positions that come from data or from floats, in lanes that are all active.

    The positions are computed and checked as vectors. Only the loads are made a lane at a time.
    """
    base, lanes = load.index, [index.lift(0)] * count
    # The parts that surely fit an int32 are added up as a vector. `reach` bounds that sum.
    reach: float = 0
    total: Expr | None = None
    for atoms, factor in index.terms(load.index).items():
        moving = [each for each in atoms if lane in each.free and each is not lane]
        if not moving:
            continue
        atom, stride = moving[0], index.mul(factor, *(x for x in atoms if x is not moving[0]))
        if lane in stride.free or (data := _data_in(atom)) is None:
            return None
        values, base = vector(data), index.sub(base, index.mul(atom, stride))
        if isinstance(atom, e.Checked):
            base = index.add(base, _zero_if_inside(values, atom.extent, atom))
        is_plain = isinstance(values, e.Load) and isinstance(values.index, e.Ramp)
        low, high = index.interval(atom) if isinstance(atom, e.Checked) else span_of(data)
        step = index.constant(stride)
        if step and not is_plain and (most := reach + max(-low, high) * abs(step)) < 2**31:
            values, reach = builder.cast(INT32, values), most
            values = builder.binary("mul", values, builder.const(step, values.dtype))
            total = values if total is None else builder.binary("add", total, values)
            continue
        lanes = [
            index.add(x, index.mul(_lane_of(values, at), stride)) for at, x in enumerate(lanes)
        ]
    if total is not None:
        lanes = [index.add(each, _lane_of(total, at)) for at, each in enumerate(lanes)]
    firsts = (substitute(base, {lane: index.lift(at)}) for at in range(count))
    places = (index.add(*each) for each in zip(firsts, lanes, strict=True))
    return builder.concatenate([e.Load(load.buffer, each, None) for each in places])


def _lane_of(values: Expr, at: int) -> Expr:
    """One lane as an index. Loading it again is cheaper than taking it out of a vector."""
    match values:
        case e.Load(buffer, e.Ramp(first, stride), None):
            return builder.cast(
                INDEX, e.Load(buffer, index.add(first, index.mul(stride, at)), None)
            )
    return builder.cast(INDEX, builder.shuffle([values], [at]))


def checked_at_ends(position: Expr, lane: Var, count: index.Index) -> Expr:
    """An index whose checks of evenly spaced lanes are made on the first and the last alone."""

    def lifted(atom: Expr) -> Expr:
        if not isinstance(atom, e.Checked) or not (linear := index.linear_in(atom.index, lane)):
            return atom
        step, first = linear
        ends = (first, index.add(first, index.mul(step, index.sub(count, 1))))
        zeros = (index.sub(builder.checked(x, atom.extent, atom.message), x) for x in ends)
        return atom if step is index.ZERO else index.add(atom.index, *zeros)

    return index.map_atoms(position, lifted) if isinstance(position, e.Poly) else lifted(position)


def from_masked_run(load: e.Load, lane: Var, mask: Expr) -> Expr | None:
    """Neighbouring elements at a place that data decide. Only the lanes in the mask are checked."""
    checks: list[Expr] = []
    count = mask.dtype.lanes

    def lifted(atom: Expr) -> Expr:
        linear = index.linear_in(atom.index, lane) if isinstance(atom, e.Checked) else None
        if not isinstance(atom, e.Checked) or linear is None or linear[0] is not index.ONE:
            return atom
        ends = [e.Ramp(index.sub(linear[1], x), index.ONE, count) for x in (0, atom.extent)]
        before, after = steps_compared("lt", ends[0], 0), steps_compared("ge", ends[1], 0)
        assert before is not None and after is not None
        outside = builder.binary("and", mask, builder.binary("or", before, after))
        lanes = e.Ramp(builder.const(0, INT32), builder.const(1, INT32), count)
        last = builder.call(
            "greatest", builder.select(outside, lanes, builder.const(0, lanes.dtype))
        )
        failing = _checked_if_any(outside, index.add(linear[1], builder.cast(INDEX, last)), atom)
        room = index.sub(atom.extent, count)
        overhangs = index.compare("lt", linear[1], 0), index.compare("gt", linear[1], room)
        checks.append(builder.if_then_else(builder.any_of(overhangs), failing, index.ZERO))
        return atom.index

    position = load.index
    position = (
        index.map_atoms(position, lifted) if isinstance(position, e.Poly) else lifted(position)
    )
    linear = index.linear_in(position, lane)
    if linear is None or linear[0] is not index.ONE:
        return None
    run = e.Load(load.buffer, e.Ramp(index.add(linear[1], *checks), index.ONE, count), mask)
    # With no lane in the mask, even the place may not be there to read.
    return builder.if_then_else(builder.call("any", mask), run, builder.const(0, run.dtype))
