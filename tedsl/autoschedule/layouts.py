"""How a tensor is stored: its dimensions cut into parts, and the order of those parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tedsl.autoschedule.indices import Form, Loop, ceil_div


@dataclass(frozen=True)
class Layout:
    """A dimension with the radices (40, 16) has the parts `i // 40`, `i % 40 // 16`, `i % 40 % 16`.

    `order` lists every (dimension, part), outermost first.
    """

    radices: tuple[tuple[int, ...], ...]
    order: tuple[tuple[int, int], ...]

    @staticmethod
    def declared(rank: int) -> "Layout":
        return Layout(((),) * rank, tuple((at, 0) for at in range(rank)))

    @staticmethod
    def blocked(rank: int, dimension: int, radices: tuple[int, ...]) -> "Layout":
        """The last part of one dimension goes innermost, as the `c` of NCHWc does."""
        own = tuple(radices if at == dimension else () for at in range(rank))
        parts = [(at, part) for at in range(rank) for part in range(len(own[at]) + 1)]
        parts.sort(key=lambda each: each == (dimension, len(radices)))
        return Layout(own, tuple(parts))

    @property
    def is_declared(self) -> bool:
        return self == Layout.declared(len(self.radices))

    def run(self, dimension: int) -> int | None:
        """How many neighbours along a dimension lie together, if it is cut and innermost."""
        is_innermost = self.order[-1][0] == dimension
        return self.radices[dimension][-1] if is_innermost and self.radices[dimension] else None

    def place(self, *indices: Any) -> list[Any]:
        """The stored indices of an element."""
        parts = []
        for value, radices in zip(indices, self.radices, strict=True):
            own = []
            for radix in radices:
                own.append(value // radix)
                value = value % radix
            parts.append([*own, value])
        return [parts[at][part] for at, part in self.order]

    def offset(self, indices: Sequence[int], shape: Sequence[int]) -> int:
        """How far into a tensor of this shape an element lies."""
        offset = 0
        for (at, part), position in zip(self.order, self.place(*indices), strict=True):
            bounds = [shape[at], *self.radices[at], 1]
            offset = offset * ceil_div(bounds[part], bounds[part + 1]) + position
        return offset

    def step(self, forms: Sequence[Form], loop: Loop, shape: Sequence[int]) -> float:
        """How many elements apart two iterations of a loop are, in a tensor of this shape."""
        slopes = [form.slopes.get(loop, 0) for form in forms]
        if math.inf in slopes:
            return math.inf
        moved = [max(1, int(abs(each))) if each else 0 for each in slopes]
        # An index such as `x // 2` stays on one element for several iterations.
        return self.offset(moved, shape) * min([1, *(abs(each) for each in slopes if each)])
