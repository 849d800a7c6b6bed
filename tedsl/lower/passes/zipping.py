"""Interleaves the lanes of vectors that differ only in which neighbouring element they read.

x[0:8:2] * w[0],  x[1:8:2] * w[1]   ->   x[0:8] * repeat(w[0:2])
"""

from collections.abc import Sequence

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import rebuild
from tedsl.lower.remarks import report_stride
from tedsl.support.limits import GROUPED_NODES

# With a stride up to this, the lanes of a load come from a few whole vectors.
SMALL_STRIDE = 4


class _UnlikeError(Exception):
    """The vectors cannot be interleaved without shuffling each."""


def is_small(root: Expr) -> bool:
    """Whether an expression is short enough to interleave. It stops counting once it knows."""
    seen, pending = {root}, [root]
    while pending and len(seen) <= GROUPED_NODES:
        fresh = set(pending.pop().operands) - seen
        seen |= fresh
        pending += fresh
    return len(seen) <= GROUPED_NODES


def zipped(vectors: Sequence[Expr], gathers: bool) -> Expr | None:
    """One vector with a lane of each in turn. With `gathers`, a load may be one for each lane."""
    if not is_small(vectors[0]):
        return None
    try:
        return _Zipper(gathers).zip(tuple(vectors), vectors[0].dtype.lanes)
    except _UnlikeError:
        return None


class _Zipper:
    def __init__(self, gathers: bool) -> None:
        self._gathers = gathers
        self._done: dict[tuple[tuple[Expr, ...], int], Expr] = {}

    def zip(self, parts: tuple[Expr, ...], lanes: int) -> Expr:
        """A scalar among `parts` stands for itself in each of the `lanes`."""
        key = tuple(each.value if isinstance(each, e.Broadcast) else each for each in parts), lanes
        if key not in self._done:
            self._done[key] = self._zip(*key)
        return self._done[key]

    def _zip(self, parts: tuple[Expr, ...], lanes: int) -> Expr:
        first, count = parts[0], len(parts)
        if any(each.dtype != first.dtype for each in parts):
            raise _UnlikeError
        if first.dtype.lanes == 1 and len(set(parts)) == 1:
            return builder.broadcast(first, count * lanes)
        if all(_is_alike(first, each) for each in parts):
            if isinstance(first, e.Load) and first.mask is None:
                return self._load(first, [each.operands[0] for each in parts], lanes)
            if isinstance(first, e.Shuffle) and len(first.vectors) == 1:
                source = self.zip(tuple(x.operands[0] for x in parts), first.vectors[0].dtype.lanes)
                picks = [pick * count + at for pick in first.picks for at in range(count)]
                return builder.shuffle([source], picks * (lanes // len(first.picks)))
            is_lanewise = isinstance(first, e.Binary | e.Compare | e.Cast | e.Select) or (
                isinstance(first, e.Call) and first.name in ("abs", "not", "popcount")
            )
            if isinstance(first, e.Call) and first.name == "reinterpret":
                is_lanewise = first.dtype.lanes == first.args[0].dtype.lanes
            if is_lanewise and all(each.dtype != INDEX for each in first.operands):
                columns = zip(*(each.operands for each in parts), strict=True)
                return rebuild(first, [self.zip(column, lanes) for column in columns])
        if first.dtype.lanes > 1:
            raise _UnlikeError
        return builder.shuffle(parts, list(range(count)) * lanes)

    def _load(self, first: e.Load, positions: list[Expr], lanes: int) -> Expr:
        count, buffer = len(positions), first.buffer
        bases = [builder.first_of(each) for each in positions]
        step = index.sub(bases[1], bases[0])
        are_even = all(index.sub(x, bases[0]) is index.mul(step, at) for at, x in enumerate(bases))
        if not isinstance(first.index, e.Ramp):
            loads = [e.Load(buffer, each, None) for each in bases]
            if are_even and 0 < (index.constant(step) or 0) <= SMALL_STRIDE:
                loads = [e.Load(buffer, e.Ramp(bases[0], step, count), None)]
            return builder.shuffle(loads, list(range(count)) * lanes)
        stride = first.index.stride
        if not are_even or any(getattr(each, "stride", None) is not stride for each in positions):
            raise _UnlikeError
        if stride is index.mul(step, count):
            return e.Load(buffer, e.Ramp(bases[0], step, count * lanes), None)
        is_near = abs(index.constant(stride) or 2 * SMALL_STRIDE) <= SMALL_STRIDE
        if not self._gathers or is_near or step is not index.ONE:
            raise _UnlikeError
        report_stride("loads from", buffer, stride)
        starts = (index.add(bases[0], index.mul(stride, lane)) for lane in range(lanes))
        return builder.concatenate([e.Load(buffer, e.Ramp(x, step, count), None) for x in starts])


def _is_alike(a: Expr, b: Expr) -> bool:
    """Whether two nodes differ only in their operands."""
    keys = ("op", "name", "buffer", "picks", "is_fused")
    return (
        type(a) is type(b)
        and [each.dtype for each in a.operands] == [each.dtype for each in b.operands]
        and all(getattr(a, key, None) == getattr(b, key, None) for key in keys)
    )
