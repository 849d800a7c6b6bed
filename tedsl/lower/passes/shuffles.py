"""Turns strided vector loads into whole-vector loads and shuffles.

Loads of neighbouring columns of one tile become a transposition, built so that they share its
intermediate steps. Any other stride is left to the back end, which goes lane by lane.
"""

from collections import defaultdict
from collections.abc import Iterable

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import as_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import (
    map_children,
    map_expressions,
    map_statements,
    nodes,
    own_expressions,
    rewriter,
    statements,
)
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.gathers import is_inside
from tedsl.lower.passes.zipping import SMALL_STRIDE
from tedsl.lower.program import Program
from tedsl.lower.remarks import report_stride
from tedsl.target import Target
from tedsl.target.instructions import rows_of, word_rows

# Shuffles within 128 bits are the cheap ones, on x86 and on NEON alike.
_BLOCK_BYTES = 16


def strides_to_shuffles(program: Program) -> Program:
    program = program.map_bodies(lambda body: _shuffled(body, program.target))
    for nest in program.all_nests:
        stores = (each for each in statements(nest.code) if isinstance(each, s.Store))
        loads = (each for each in nodes(nest.code) if isinstance(each, e.Load))
        accesses: list[e.Load | s.Store] = [*loads, *stores]
        for each in accesses:
            if isinstance(each.index, e.Ramp) and each.index.stride is not index.ONE:
                verb = "stores to" if isinstance(each, s.Store) else "loads from"
                report_stride(verb, each.buffer, each.index.stride)
    return program


def _row(buffer: Buffer, start: Expr, lanes: int) -> Expr:
    return e.Load(buffer, builder.ramp(start, index.ONE, lanes), None)


def _column(load: e.Load, ramp: e.Ramp) -> tuple[tuple[object, ...], Expr, int]:
    """What a load's neighbours share with it, and its base as a variable part and a constant."""
    constant = index.terms(ramp.base).get((), 0)
    base = index.sub(ramp.base, constant)
    return (load.buffer, base, ramp.stride, ramp.lanes), base, constant


def _certainly_evaluated(roots: Iterable[Expr]) -> set[Expr]:
    seen: set[Expr] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.reads_memory and node not in seen:
            seen.add(node)
            pending += node.operands[:1] if isinstance(node, e.IfThenElse) else node.operands
    return seen


def _shuffled(statement: Stmt, target: Target) -> Stmt:
    """Loads are neighbours only if they run together, which shows the rows to be in bounds."""
    parts = statement.statements if isinstance(statement, s.Block) else (statement,)
    stores = [
        each
        for part in parts
        if isinstance(part, s.Store | s.Together)
        for each in statements(part)
    ]
    columns: dict[tuple[object, ...], set[int]] = defaultdict(set)
    evaluated = _certainly_evaluated(each for store in stores for each in own_expressions(store))
    for node in evaluated:
        if isinstance(node, e.Load) and isinstance(node.index, e.Ramp) and node.mask is None:
            key, _, constant = _column(node, node.index)
            columns[key].add(constant)

    spread = {node: run for node in evaluated if (run := _spread_run(node)) is not None}
    runs = set(spread.values())

    def load(node: Expr) -> Expr:
        if node in spread and target.can("multiply_by_lane"):
            return _from_lane(node, spread[node], runs)
        if not isinstance(node, e.Load) or not isinstance(node.index, e.Ramp):
            return node
        stride = index.constant(node.index.stride)
        if stride == 1 or node.mask is not None:
            return node
        key, base, constant = _column(node, node.index)
        if (field := _field(node, base, constant, columns[key], target)) is not None:
            return field
        if stride is not None and abs(stride) <= SMALL_STRIDE:
            channel = _channel(node, base, constant, columns[key], target)
            return _deinterleaved(node.buffer, node.index, stride) if channel is None else channel
        width = target.lanes(node.buffer.dtype.bits)
        while width > 1 and constant in (siblings := columns[key]):
            low, high = min(siblings), max(siblings)
            first = min(constant - (constant - low) % width, high + 1 - width)
            present = len(siblings.intersection(range(first, first + width)))
            if first >= low and 2 * present >= max(width, 3):
                steps = (index.mul(node.index.stride, at) for at in range(node.index.lanes))
                starts = (index.add(base, first, each) for each in steps)
                return _transposed_column(
                    [_row(node.buffer, each, width) for each in starts], constant - first
                )
            width //= 2
        return node

    loads = rewriter(load)

    def rewritten(part: Stmt) -> Stmt:
        if isinstance(part, s.Store | s.Together):
            return map_statements(map_expressions(part, loads), _forwards)
        return map_children(part, lambda inner: _shuffled(inner, target))

    return s.block(map(rewritten, parts))


def _spread_run(node: Expr) -> e.Load | None:
    """The element, or the run of them, that this vector repeats. It may widen them."""
    match node:
        case e.Broadcast(e.Load(dtype="float32" | "float16") as load):
            return load
        case e.Broadcast(e.Cast("float32", e.Load(dtype="float16") as load)):
            return load
        case e.Broadcast(e.Cast("int32" | "uint32", e.Load() as load)):
            return load if load.dtype.is_integer and load.dtype.bits <= 16 else None
        case e.Shuffle((e.Load(_, e.Ramp(_, e.Const(1), count), None) as load,), picks):
            repeats = picks == tuple(range(count)) * (len(picks) // count)
            return load if repeats and load.dtype.bytes == 4 else None
    return None


def _from_lane(node: Expr, run: e.Load, runs: set[e.Load]) -> Expr:
    """Neighbours that are all repeated share a load, and are multiplied from its lanes."""
    length = run.dtype.lanes
    start = builder.first_of(run.index)
    for count in (8, 4, 2):
        if count * max(run.dtype.bytes, 2) > _BLOCK_BYTES or count * run.dtype.bytes < 8:
            continue
        lane = index.terms(start).get((), 0) // length % count
        first = index.sub(start, lane * length)
        if all(
            _row(run.buffer, index.add(first, at * length), length) in runs for at in range(count)
        ):
            picks = list(range(lane * length, (lane + 1) * length)) * (node.dtype.lanes // length)
            shared = builder.shuffle([_row(run.buffer, first, count * length)], picks)
            return builder.cast(node.dtype, shared)
    return node


def _forwards(statement: Stmt) -> Stmt:
    """A store that runs backwards becomes a reversal and a plain store."""
    match statement:
        case s.Store(buffer, e.Ramp(base, e.Const(-1), lanes), value, None):
            forwards = e.Ramp(index.sub(base, lanes - 1), index.ONE, lanes)
            return s.Store(buffer, forwards, builder.shuffle([value], reversed(range(lanes))))
    return statement


def _field(
    load: e.Load, base: Expr, constant: int, siblings: set[int], target: Target
) -> Expr | None:
    """Small integers as one register of words, shifted. Widening them again then costs nothing."""
    ramp, buffer = load.index, load.buffer
    assert isinstance(ramp, e.Ramp)
    if not (buffer.dtype.is_integer and buffer.dtype.bits <= 16 and word_rows(target)):
        return None
    stride, count = index.constant(ramp.stride) or 0, 32 // buffer.dtype.bits
    words = stride // count
    if words not in (1, 2, 4, 8) or stride % count or ramp.lanes != target.lanes(32):
        return None
    first = constant - (constant - min(siblings, default=0)) % stride
    if not siblings >= {constant, first, first + stride - 1}:
        return None
    size, (word, place) = count * ramp.lanes, divmod(constant - first, count)
    rows = (_row(buffer, index.add(base, first + at * size), size) for at in range(words))
    vectors = [builder.reinterpret(as_dtype("uint32").with_lanes(ramp.lanes), x) for x in rows]
    while len(vectors) > 1:
        picks = range(word % 2, 2 * ramp.lanes, 2)
        vectors = [builder.shuffle(vectors[x : x + 2], picks) for x in range(0, len(vectors), 2)]
        word //= 2
    shift = builder.const(place * buffer.dtype.bits, vectors[0].dtype)
    return builder.cast(load.dtype, builder.binary("shr", vectors[0], shift))


def _channel(
    load: e.Load, base: Expr, constant: int, siblings: set[int], target: Target
) -> Expr | None:
    """One channel of a load of whole pixels, which is NEON's `ld3`, where all of them exist."""
    ramp, buffer = load.index, load.buffer
    assert isinstance(ramp, e.Ramp)
    stride, lanes = index.constant(ramp.stride) or 0, ramp.lanes
    if stride < 2 or lanes & (lanes - 1) or constant not in siblings:
        return None

    is_structure = target.can("structure_memory")
    # Where no instruction permutes a whole register of bytes, LLVM has good shuffles for one load.
    permutes = any(
        row.terms >= target.vector_bytes > 16 for row in rows_of(target).get("table[a]", ())
    )
    is_one_load = is_structure or (buffer.dtype.bits == 8 and lanes >= 16 and not permutes)

    def picked(start: int) -> Expr:
        length = stride * lanes if is_one_load else lanes
        firsts = range(start, start + stride * lanes, length)
        pixels = [_row(buffer, index.add(base, each), length) for each in firsts]
        return builder.shuffle(pixels, range(constant - start, stride * lanes, stride))

    first = constant - (constant - min(siblings)) % stride
    last = index.add(base, first + stride * lanes - 1)
    if first + stride - 1 <= max(siblings) or is_inside(buffer, last):
        return picked(first)
    # Where the channels after these may not be there, those before them may be.
    earlier = max(siblings) + 1 - stride
    if earlier >= min(siblings) or is_inside(buffer, index.add(base, earlier)):
        return picked(earlier)
    is_known = all(each.is_parameter for each in buffer.elements.free) and not buffer.has_gaps
    if not is_structure or not is_known:
        return None
    has_room = index.compare("lt", last, buffer.elements)
    return builder.if_then_else(has_room, picked(first), _deinterleaved(buffer, ramp, stride))


def _deinterleaved(buffer: Buffer, ramp: e.Ramp, stride: int) -> Expr:
    """Covers the elements with vectors, the last pulled back so as to end on the last element."""
    lanes = ramp.lanes
    wanted = [stride * at for at in range(lanes)]
    low, high = min(wanted), max(wanted)
    if stride == 0:
        return builder.broadcast(e.Load(buffer, ramp.base, None), lanes)
    starts = [min(each, high + 1 - lanes) for each in range(low, high + 1, lanes)]
    rows = [_row(buffer, index.add(ramp.base, start), lanes) for start in starts]
    holders = [(each - low) // lanes for each in wanted]
    return builder.shuffle(
        rows, [row * lanes + each - starts[row] for row, each in zip(holders, wanted, strict=True)]
    )


def _transposed_column(rows: list[Expr], column: int) -> Expr:
    """One column of the rows. Each square of them costs `width * log2(width)` shuffles in all."""
    width = rows[0].dtype.lanes
    squares = [rows[at : at + width] for at in range(0, len(rows), width)]
    parts = [
        _square_column(square + square[-1:] * (width - len(square)), column) for square in squares
    ]
    return builder.shuffle(parts, range(len(rows)))


def _square_column(rows: list[Expr], column: int) -> Expr:
    """Interleaves pairs of vectors in ever longer runs, keeping the half that has the column."""
    width = len(rows)
    block = min(width, max(2, _BLOCK_BYTES // rows[0].dtype.scalar.bytes))
    # Which column each lane holds; it is the same in every vector of a level.
    held = list(range(width))
    run = 1
    while len(rows) > 1:
        span = max(block, 2 * run)
        upper = held.index(column) % span >= span // 2
        picks = [
            side * width + start + upper * span // 2 + offset + lane
            for start in range(0, width, span)
            for offset in range(0, span // 2, run)
            for side in (0, 1)
            for lane in range(run)
        ]
        rows = [builder.shuffle(pair, picks) for pair in zip(rows[::2], rows[1::2], strict=True)]
        held = [held[pick % width] for pick in picks]
        run *= 2
    return rows[0]
