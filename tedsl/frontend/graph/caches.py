"""A session's tensors, which grow where they lie.

The model sees the past as the first `length` positions of a store that has room for more. What it
appends to that is written into the store, which the kernel takes as a donated input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import replaced, widened
from tedsl.ops.declaring.requirements import require
from tedsl.ops.declaring.sizes import Size
from tedsl.te import Tensor

# The name of the size that counts a session's positions, and that of the output with the next one.
LENGTH, NEXT_LENGTH = "session.length", "session.next_length"


@dataclass(frozen=True)
class Carried:
    """`inputs` maps each output that is kept to the input that it becomes."""

    capacity: int
    inputs: Mapping[str, str]


class Cache:
    def __init__(self, store: Tensor, axis: int, length: Size) -> None:
        self.store, self.axis, self.length = store, axis, length
        self.past = self._first(store, length)
        # For each tensor that is the past and more: the store, with that more written to it.
        self.updates: dict[Tensor, Tensor] = {}

    def _first(self, store: Tensor, count: Size) -> Tensor:
        shape = replaced(store.shape, self.axis, count)
        return te.compute(shape, lambda *i: widened(store(*i)), f"{self.store.name}.filled")

    def extended(
        self, total: Size, is_new: Callable[..., Any], value: Callable[..., Any]
    ) -> Tensor:
        """The first `total` positions, with `value` at the indices where `is_new` holds."""
        store = self.store
        require(total, "le", store.shape[self.axis], "it would go past the session's capacity")
        element = lambda *i: te.if_then_else(is_new(*i), value(*i).astype(store.dtype), store(*i))
        updated = te.compute(store.shape, element, f"{store.name}.updated")
        present = self._first(updated, total)
        self.updates[present] = updated
        return present
