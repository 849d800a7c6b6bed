"""The indices of one element in two shapes that hold as many elements."""

from collections.abc import Sequence

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import index
from tedsl.ir.buffer import row_major
from tedsl.ir.expr import Expr, Read


def equal_runs(old: Sequence[Expr], new: Sequence[Expr]) -> list[tuple[range, range]]:
    """Cuts both shapes wherever they have had as many elements, which keeps the indices simple."""
    runs, start, taken = [], 0, 0
    counts = [index.mul(*new[:at]) for at in range(len(new) + 1)]
    for stop in range(1, len(old) + 1):
        count = index.mul(*old[:stop])
        end = next((at for at in range(taken, len(counts)) if counts[at] is count), None)
        if end is not None:
            runs.append((range(start, stop), range(taken, end)))
            start, taken = stop, end
    return [*runs, (range(start, len(old)), range(taken, len(new)))] if old[start:] else runs


def reshaped(element: Sequence[Expr], shape: Sequence[Expr], other: Sequence[Expr]) -> list[Expr]:
    """Where an element of `shape` lies in the `other`, in row-major order."""
    found = []
    for theirs, own in equal_runs(other, shape):
        flat = index.dot([element[at] for at in own], row_major([shape[at] for at in own]))
        is_first = True
        for at in theirs:
            position = index.floordiv(flat, index.mul(*other[at + 1 : theirs.stop]))
            position = position if is_first else index.floormod(position, other[at])
            found.append(index.ZERO if other[at] is index.ONE else position)
            is_first = is_first and other[at] is index.ONE
    return found


def is_reshape(op: Operation) -> bool:
    """Whether a stage only copies all of a tensor, in row-major order."""
    if not isinstance(op, ComputeOp) or op.reduction or len(op.body) > 1:
        return False
    if not isinstance(read := op.body[0], Read):
        return False
    source = read.tensor.op.extents
    if index.mul(*source) is not index.mul(*op.extents):
        return False
    own = [index.ZERO if axis.extent is index.ONE else axis.index for axis in op.axis]
    gap = index.sub(
        index.dot(read.indices, row_major(source)), index.dot(own, row_major(op.extents))
    )
    return index.interval(gap) == (0, 0)
