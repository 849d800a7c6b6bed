"""Storage that loops read and write."""

from collections.abc import Sequence
from dataclasses import dataclass

from tedsl.ir import index
from tedsl.ir.dtypes import DType
from tedsl.ir.expr import Expr, Position


@dataclass(frozen=True, eq=False)
class Buffer:
    """A block of elements. `shape` and `strides` count elements, and may be symbolic.

    One that holds work in progress `serves` the buffer of the stage whose work that is. One
    that `has_gaps` is a caller's view, of which only the elements are sure to be there.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    serves: "Buffer | None" = None
    has_gaps: bool = False

    @property
    def elements(self) -> Expr:
        """The length of the block, with any padding between its rows."""
        if self.has_gaps:
            return index.mul(*self.shape)
        return index.mul(self.shape[0], self.strides[0]) if self.shape else index.ONE

    @property
    def bytes(self) -> Expr:
        return index.mul(self.elements, self.dtype.bytes)

    def at(self, indices: Sequence[Expr]) -> Position:
        return Position(self, tuple(indices))


def row_major(shape: Sequence[index.Index]) -> tuple[Expr, ...]:
    """The strides of a compact array."""
    return tuple(index.mul(*shape[dimension + 1 :]) for dimension in range(len(shape)))


def compact(
    name: str, dtype: DType, shape: Sequence[index.Index], serves: Buffer | None = None
) -> Buffer:
    served = serves and (serves.serves or serves)
    return Buffer(name, dtype, tuple(map(index.lift, shape)), row_major(shape), served)
