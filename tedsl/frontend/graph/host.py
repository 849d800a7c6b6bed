"""What all the regions of a network share: its inputs, and what passes between units."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tedsl import te
from tedsl.compute.shapes import bounded_size
from tedsl.compute.tensor import ancestry
from tedsl.frontend.graph.caches import Cache
from tedsl.frontend.graph.layers import Layers
from tedsl.frontend.graph.needs import ContentsNeeded, is_setting
from tedsl.ir.expr import Var
from tedsl.ops.declaring.sizes import Size, as_index
from tedsl.te import Tensor


class Host:
    """`pins` has a value for each measured size that is to be a constant, by its name."""

    def __init__(self, inputs: Sequence[Tensor], layers: Layers, pins: Mapping[str, int]) -> None:
        self.inputs, self.layers, self.pins = inputs, layers, pins
        self._sizes = {
            size for each in inputs for extent in each.op.extents for size in extent.free
        }
        # Each array, with the tensors that its contents come from.
        self._origins: dict[Tensor, Sequence[Tensor]] = dict.fromkeys(inputs, ())
        # A session's caches, by the tensor that the model sees as the past.
        self.caches: dict[Tensor, Cache] = {}

    def cache_of(self, past: object, axis: int) -> Cache | None:
        cache = self.caches.get(past) if isinstance(past, Tensor) else None
        return cache if cache is not None and cache.axis == axis else None

    def array(self, shape: Sequence[Size], dtype: Any, name: str, *origins: Tensor) -> Tensor:
        result = te.placeholder(shape, dtype, name)
        self._origins[result] = origins
        return result

    def is_array(self, tensor: Tensor) -> bool:
        return tensor in self._origins

    def variable(self, name: str, most: float = math.inf) -> Var:
        """A size that the host will set, as expressions of indices refer to it."""
        return bounded_size(name, most).lowered

    def is_computed(self, sizes: Iterable[Size]) -> bool:
        """Whether any of these sizes depends on more than the inputs' shapes."""
        return any(not as_index(each).free <= self._sizes for each in sizes)

    def inputs_behind(self, tensor: Tensor) -> list[Tensor]:
        found: set[Tensor] = set()
        pending = [tensor]
        while pending:
            ops = ancestry(each.op for each in pending)
            fresh = {op.outputs[0] for op in ops if self.is_array(op.outputs[0])} - found
            found |= fresh
            pending = [origin for each in fresh for origin in self._origins[each]]
        return [each for each in self.inputs if each in found]

    def contents_needed(self, tensor: Tensor, name: str) -> ContentsNeeded:
        return ContentsNeeded(name, [each.name for each in self.inputs_behind(tensor)])

    def is_from_settings(self, tensor: Tensor) -> bool:
        """Whether a model can be compiled for each value of the inputs that a tensor depends on."""
        inputs = self.inputs_behind(tensor)
        return bool(inputs) and all(is_setting(each.shape) for each in inputs)
