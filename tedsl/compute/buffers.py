"""The buffers through which the body of an intrinsic loads and stores its operands."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.compute.shapes import Extent, as_bound, as_extents, as_name, user_extent
from tedsl.errors import IntrinsicError, ScheduleWarning, user_location, warn
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer, row_major
from tedsl.ir.dtypes import DType, as_dtype
from tedsl.ir.expr import Address, Expr, Load, Ramp, Var
from tedsl.ir.promote import as_expr, convert
from tedsl.ir.stmt import Stmt


def malformed(summary: str, *details: str) -> IntrinsicError:
    return IntrinsicError(f"{summary} ({user_location()})", *details)


def as_list(given: Any, what: str) -> list[Any]:
    if not isinstance(given, list | tuple | range):
        raise malformed(f"{what} are {given!r:.60}", "give a list")
    return list(given)


@dataclass(frozen=True, eq=False)
class BoundBuffer:
    """How an intrinsic sees one operand. A stride that is a variable takes the actual one."""

    storage: Buffer
    offset_factor: int = 0

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def shape(self) -> list[Any]:
        return [user_extent(extent) for extent in self.storage.shape]

    @property
    def strides(self) -> list[Any]:
        return [user_extent(stride) for stride in self.storage.strides]

    @property
    def data(self) -> Expr:
        """A pointer to the first element, so that `elem_offset` is always zero."""
        return self.access_ptr("rw")

    @property
    def elem_offset(self) -> Extent:
        return Extent(0)

    @property
    def variables(self) -> set[Var]:
        return {each for part in (*self.storage.shape, *self.storage.strides) for each in part.free}

    def _position(self, begin: Any, lanes: int) -> Expr:
        """The offset of an element: one index for each dimension, or one for the whole block."""
        given = list(begin) if isinstance(begin, tuple | list) else [begin]
        strides = self.storage.strides if len(given) == len(self.storage.shape) else (index.ONE,)
        if len(given) != len(strides):
            raise malformed(
                f"the buffer `{self.name}` has {len(self.shape)} dimensions, not {len(given)}",
                "give one index for each",
            )
        step: Expr = index.ONE
        if given and isinstance(given[-1], Ramp):
            given[-1], step, lanes = given[-1].base, given[-1].stride, given[-1].lanes
            step = as_bound(step, "a stride")
        base = index.dot([as_bound(each, f"an index of `{self.name}`") for each in given], strides)
        return builder.ramp(base, index.mul(step, strides[-1] if strides else 1), lanes)

    def vload(self, begin: Any, dtype: object = None) -> Expr:
        """Loads consecutive elements from `begin`: as many as fill `dtype`."""
        wanted = self.dtype if dtype is None else as_dtype(dtype)
        loaded = Load(self.storage, self._position(begin, self._lanes_of(wanted)), None)
        return loaded if dtype is None else builder.reinterpret(wanted, loaded)

    def vstore(self, begin: Any, value: Any) -> Stmt:
        """Stores the lanes of `value` in consecutive elements from `begin`."""
        if isinstance(value, int | float):
            value = convert(value, self.dtype)
        stored = as_expr(value)
        if stored.dtype.scalar != self.dtype:
            raise malformed(
                f"cannot store {stored.dtype} in `{self.name}`, which holds {self.dtype}",
                "convert the value with .astype, or reinterpret it",
            )
        position = self._position(begin, stored.dtype.lanes)
        return s.Store(
            self.storage, position, convert(stored, self.dtype.with_lanes(position.dtype.lanes))
        )

    def _lanes_of(self, dtype: DType) -> int:
        if dtype.bytes % self.dtype.bytes:
            raise malformed(
                f"cannot load {dtype} from `{self.name}`, which holds {self.dtype}",
                "load a whole number of its elements",
            )
        return dtype.bytes // self.dtype.bytes

    def access_ptr(
        self,
        access_mask: object = "r",
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Any = 0,
    ) -> Expr:
        """A pointer to the element at `offset`, for `call_extern`."""
        return Address(self.storage, as_bound(offset, "an offset"))

    def __getitem__(self, indices: Any) -> Expr:
        return self.vload(indices)

    def __repr__(self) -> str:
        return f"Buffer({self.name!r}, shape={self.shape}, dtype={self.dtype})"


def decl_buffer(
    shape: Any,
    dtype: object = None,
    name: str = "buffer",
    data: object = None,
    strides: Sequence[Any] | None = None,
    elem_offset: object = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
) -> BoundBuffer:
    """A buffer to bind to an intrinsic's operand. Without `strides` it must be compact.

    With `offset_factor`, the operand must start at a multiple of that many elements. The memory
    planner places every buffer, whatever its `scope`. TVM's other options only give a warning.
    """
    idle = {
        "data": (data is not None, "the buffer's own `.data` points at its first element"),
        "elem_offset": (elem_offset is not None, "`.data` includes the offset; use offset_factor"),
        "data_alignment": (
            not isinstance(data_alignment, int) or data_alignment > 0,
            "operands are aligned to their elements; use offset_factor",
        ),
        "buffer_type": (
            not isinstance(buffer_type, str) or buffer_type,
            "write the broadcast in te.compute",
        ),
    }
    for option, (is_given, remedy) in idle.items():
        if is_given:
            warn(ScheduleWarning(f"`{option}` of the buffer `{name}` has no effect: {remedy}"))
    extents = as_extents(shape, as_name(name))
    given = as_list(() if strides is None else strides, f"the strides of `{name}`")
    steps = tuple(as_bound(each, f"a stride of `{name}`") for each in given)
    if any(each.reads_memory or not all(v.is_parameter for v in each.free) for each in steps):
        raise malformed(f"the strides of `{name}` are {given}", "give integers or te.var sizes")
    if not isinstance(offset_factor, numbers.Integral) or offset_factor < 0:
        raise malformed(f"the offset_factor of `{name}` is {offset_factor!r}", "give 0 or more")
    if steps and len(steps) != len(extents):
        raise malformed(
            f"the buffer `{name}` has {len(extents)} dimensions and {len(steps)} strides",
            "give one stride for each dimension",
        )
    element = as_dtype("float32" if dtype is None else dtype)
    return BoundBuffer(
        Buffer(name, element, extents, steps or row_major(extents)), int(offset_factor)
    )
