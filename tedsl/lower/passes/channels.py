"""Writes the channels of interleaved data, such as RGB, with one store.

    for c in range(3):
        y[c:48:3] = x[c, 0:16]    ->   y[0:48] = interleave(x[0, 0:16], x[1, 0:16], x[2, 0:16])

On NEON that is `st3`. Loads of channels are joined by `strides_to_shuffles`.
"""

from collections.abc import Sequence

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import buffers_read, map_statements, nodes, statements, substitute_in
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.ranges import slope_of
from tedsl.lower.passes.zipping import SMALL_STRIDE, zipped
from tedsl.lower.program import Program
from tedsl.support.limits import UNROLLED_CHANNEL_STATEMENTS


def unroll_channels(program: Program) -> Program:
    """Writes out each short loop over the channels that vectors read or write."""

    def unrolled(loop: Stmt) -> Stmt:
        if not isinstance(loop, s.For) or loop.kind != "range" or not _is_over_channels(loop):
            return loop
        places = ({loop.var: index.add(loop.start, at)} for at in range(loop.trips or 0))
        return s.block(substitute_in(loop.body, each) for each in places)

    return program.map_bodies(lambda body: map_statements(body, unrolled))


def _stride(position: Expr) -> int:
    return (isinstance(position, e.Ramp) and index.constant(position.stride)) or 0


def _is_over_channels(loop: s.For) -> bool:
    if not 1 < (trips := loop.trips or 0) <= SMALL_STRIDE:
        return False
    inner = list(statements(loop.body))
    if len(inner) > UNROLLED_CHANNEL_STATEMENTS or any(isinstance(x, s.Allocate) for x in inner):
        return False
    return any(
        trips <= _stride(each) <= SMALL_STRIDE and abs(slope_of(each.operands[0], loop.var)) == 1
        for each in nodes(loop.body)
    ) and not any(isinstance(each, s.For | s.Let) for each in inner)


def interleave_stores(program: Program) -> Program:
    """Joins the stores that together write every channel of some pixels."""

    def joined(statement: Stmt) -> Stmt:
        if not isinstance(statement, s.Block):
            return statement
        parts, result, at = statement.statements, [], 0
        while at < len(parts):
            first = parts[at]
            count = _stride(first.index) if isinstance(first, s.Store) else 0
            whole = _woven(parts[at : at + count], count) if 1 < count <= SMALL_STRIDE else None
            result.append(first if whole is None else whole)
            at += 1 if whole is None else count
        return s.block(result)

    return program.map_bodies(lambda body: map_statements(body, joined))


def _woven(parts: Sequence[Stmt], count: int) -> s.Store | None:
    stores = [
        x for x in parts if isinstance(x, s.Store) and x.mask is None and _stride(x.index) == count
    ]
    if len(stores) < count:
        return None
    buffer, lanes = stores[0].buffer, stores[0].index.dtype.lanes
    bases = [each.index.operands[0] for each in stores]
    offsets = [index.constant(index.sub(each, bases[0])) for each in bases]
    least = min(each or 0 for each in offsets)
    if set(offsets) != set(range(least, least + count)) or any(
        each.buffer is not buffer or each.index.dtype.lanes != lanes or _reads_another(each)
        for each in stores
    ):
        return None
    values = [stores[offsets.index(least + at)].value for at in range(count)]
    picks = (at * lanes + lane for lane in range(lanes) for at in range(count))
    position = e.Ramp(index.add(bases[0], least), index.ONE, count * lanes)
    # Where the channels are treated alike, they need never be taken apart.
    whole = zipped(values, gathers=False)
    return s.Store(buffer, position, builder.shuffle(values, picks) if whole is None else whole)


def _reads_another(store: s.Store) -> bool:
    """Whether a store reads elements of its buffer that it does not write, and another might."""
    loads = (each for each in nodes(store) if isinstance(each, e.Load))
    return store.buffer in buffers_read(store) and any(
        each.buffer is store.buffer and each.index is not store.index for each in loads
    )
