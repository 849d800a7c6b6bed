"""Sums the rows of a large matrix in one pass over it, as in `w @ A` and `(A @ x) @ A`.

Threads share bands of rows, so each reads long runs. Whatever a few rows' weights need of those
same rows is computed just before them, while they are in cache.
"""

from collections.abc import Collection, Mapping, Sequence

from tedsl.compute.hints import hints_of
from tedsl.compute.tensor import ComputeOp, Operation, PlaceholderOp
from tedsl.compute.ties import has_ties
from tedsl.ir import index
from tedsl.ir.expr import Read, postorder
from tedsl.schedule.handles import because, current_state
from tedsl.schedule.state import StageState
from tedsl.target import Target
from tedsl.te import Schedule

# The rows that are read side by side, and those in a band.
_ROWS, _BAND = 8, 256
# The least bytes in a row, and how many times the second cache the matrix must fill.
_ROW_BYTES, _CACHES = 2048, 8


def stream_rows(s: Schedule, fixed: Collection[Operation], target: Target) -> set[Operation]:
    """Returns the stages that it has dealt with."""
    done: set[Operation] = set()
    for stage in reversed(s.stages):
        op = stage.origin_op
        if op in fixed or op in done or not _is_a_plain_vector(op) or not op.reduce_axis:
            continue
        place = [op.reduce_axis[0].index, op.axis[0].index]
        matrices = [x for x in _reads(op) if _is_at(x, place) and _is_streamed(s, x, target)]
        if matrices and all(len(x.indices) < 2 or x in matrices for x in _reads(op)):
            weights = _weights(s, op, current_state(s).readers(), {*fixed, *done})
            done |= _schedule(s, op, weights, target.lanes(op.outputs[0].dtype.bits))
    return done


def _reads(op: Operation) -> list[Read]:
    return [each for each in postorder(*op.expressions) if isinstance(each, Read)]


def _is_at(read: Read, place: Sequence[object]) -> bool:
    return [*map(id, read.indices)] == [*map(id, place)]


def _is_a_plain_vector(op: Operation) -> bool:
    """Whether it has one fixed axis and one float value, and sums at most one whole fixed range."""
    if type(op) is not ComputeOp or op.carry or len(op.axis) != 1 or len(op.outputs) > 1:
        return False
    is_fixed = all(index.constant(each.extent) for each in (*op.axis, *op.reduce_axis))
    is_whole = op.reduction is None or (
        op.reduction.where is index.TRUE and not has_ties(op) and not op.reduce_axis[0].start.free
    )
    is_float = op.outputs[0].dtype.is_float and op.outputs[0].dtype.bits >= 32
    return is_fixed and is_whole and is_float and len(op.reduce_axis) < 2 and hints_of(op).is_plain


def _is_streamed(s: Schedule, read: Read, target: Target) -> bool:
    op, cache = read.tensor.op, target.cache_bytes(2)
    rows, columns = (index.constant(each) or 0 for each in op.extents)
    row = columns * read.dtype.bytes
    is_stored = type(op) is PlaceholderOp or op in s.outputs
    is_large = rows >= 2 * _BAND and rows * row >= _CACHES * cache
    return is_stored and is_large and _ROW_BYTES <= row <= cache // _ROWS


def _weights(
    s: Schedule,
    op: Operation,
    readers: Mapping[Operation, Sequence[StageState]],
    fixed: Collection[Operation],
) -> list[Operation]:
    """The vectors that only this sum needs, an element for each row, consumers first."""
    rows = {op: op.reduce_axis[0].index}

    def is_by_row(source: Operation, reader: Operation) -> bool:
        own = (each for each in _reads(reader) if each.tensor.op is source)
        return reader in rows and all(_is_at(each, [rows[reader]]) for each in own)

    for each in reversed([x.origin_op for x in s.stages]):
        if each in fixed or each in s.outputs or not _is_a_plain_vector(each):
            continue
        place = [axis.index for axis in (*each.axis, *each.reduce_axis)]
        matrices = (x for x in _reads(each) if len(x.indices) > 1)
        is_along = all(_is_at(x, place) and type(x.tensor.op) is PlaceholderOp for x in matrices)
        if is_along and readers[each] and all(is_by_row(each, x.key) for x in readers[each]):
            rows[each] = each.axis[0].index
    return [*rows][1:]


def _schedule(
    s: Schedule, op: Operation, weights: Sequence[Operation], lanes: int
) -> set[Operation]:
    with because(s, f"threads share bands of {_BAND} rows"):
        partial = s.rfactor(op.outputs[0], s[op].split(op.reduce_axis[0], _BAND)[0])
        assert not isinstance(partial, tuple)
        stage, (band, column) = s[partial], partial.op.axis
        stage.parallel(band)
    with because(s, f"read {_ROWS} whole rows side by side"):
        rows, row = stage.split(partial.op.reduce_axis[0], _ROWS)
        columns, lane = stage.split(column, 2 * lanes)
        stage.reorder(rows, columns, row, lane)
        stage.unroll(row)
        stage.vectorize(lane)
    for each in weights:
        with because(s, "it reads the rows that are summed next"):
            s[each].compute_at(stage, rows)
            if each.reduce_axis:
                terms, lane = s[each].split(each.reduce_axis[0], lanes)
                s[each].reorder(terms, each.axis[0], lane)
                s[each].unroll(each.axis[0])
            s[each].vectorize(lane if each.reduce_axis else each.axis[0])
    return {partial.op, *weights}
