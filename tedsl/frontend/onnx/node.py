"""One node of a graph, as the function that declares its operator sees it."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import onnx

from tedsl.errors import ModelError, suggestion
from tedsl.frontend.graph.needs import SizeNeeded
from tedsl.frontend.graph.regions import Region
from tedsl.frontend.graph.values import (
    Edge,
    Operand,
    Reshaped,
    Value,
    as_tensor,
    as_value,
    map_tensors,
    tensors_of,
)
from tedsl.frontend.onnx.ordering import names_read
from tedsl.ir.expr import Expr
from tedsl.ops.declaring.checks import reads_inputs
from tedsl.ops.declaring.folding import contents, elements, whole_number
from tedsl.ops.declaring.requirements import fixed, require
from tedsl.ops.declaring.sizes import Size, as_index, from_index, product
from tedsl.te import Tensor


class Surroundings(Protocol):
    """What a node can ask of the scope that it is declared in."""

    @property
    def edges(self) -> Mapping[str, Edge]: ...

    @property
    def opsets(self) -> Mapping[str, int]: ...

    @property
    def region(self) -> Region: ...

    @property
    def owner(self) -> str | None: ...

    @property
    def copies(self) -> int: ...

    @property
    def seeds(self) -> Sequence[Any]: ...

    def at_step(self, number: Size) -> "Surroundings": ...

    def copied(self, count: int) -> "Surroundings": ...

    def within(self, region: Region, edges: Mapping[str, Edge]) -> "Surroundings": ...

    def subgraph(self, graph: onnx.GraphProto, arguments: Sequence[Edge]) -> list[Edge]: ...

    def apply(
        self, layer: str, kind: str, operands: Sequence[Operand | None], attributes: dict[str, Any]
    ) -> Operand: ...


@dataclass(frozen=True)
class Captured:
    """All that a node and its subgraphs read, as arrays, and the level at which those are ready."""

    edges: Mapping[str, Edge]
    tensors: Sequence[Tensor]
    level: int


@dataclass(eq=False)
class Node:
    """`inputs` has None for one that is omitted.

    `layer` is what its stages are named after. `input_types` and `output_types` are the model's
    element types, which may be narrower than the tensors'. `wanted` has the positions of the
    outputs that are read. `source` is the node that made the first input, if no other reads that.
    """

    layer: str
    proto: onnx.NodeProto
    schema: onnx.defs.OpSchema | None
    scope: Surroundings
    inputs: Sequence[Operand | None]
    input_types: Sequence[str | None]
    output_types: list[str | None]
    wanted: Collection[int]
    source: "Node | None"
    # Whether it has asked for a size that only running the model so far can tell.
    has_measured: bool = field(default=False, init=False)

    @property
    def opset(self) -> int:
        return self.scope.opsets.get("", 0)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """With the defaults of the model's opset. An empty string counts as omitted."""
        described = self.schema.attributes.values() if self.schema else ()
        protos = (*(each.default_value for each in described), *self.proto.attribute)
        values = {}
        for each in protos:
            value = onnx.helper.get_attribute_value(each) if each.type else b""
            if not isinstance(value, bytes):
                values[each.name] = value
            elif value:
                values[each.name] = value.decode(errors="replace")
        return values

    def choice(self, name: str, options: Collection[str], default: str = "") -> str:
        """An attribute that names one of these options."""
        value = self.attributes.get(name, default)
        if value not in options:
            raise ModelError(f"{name} is {value!r}", suggestion(value, options))
        return str(value)

    @property
    def output_type(self) -> str:
        return self.output_types[0] or str(self.value(0).dtype)

    def wants(self, position: int) -> bool:
        return position in self.wanted

    def optional(self, position: int) -> Value | None:
        operand = self.inputs[position] if position < len(self.inputs) else None
        return None if operand is None else as_value(operand)

    def value(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"its input {position} is missing", "export the model again")
        return value

    def values(self) -> list[Value]:
        return [self.value(position) for position in range(len(self.inputs))]

    def tensor(self, position: int) -> Tensor:
        return as_tensor(self.value(position))

    def optional_tensor(self, position: int) -> Tensor | None:
        return None if self.optional(position) is None else self.tensor(position)

    def tensors(self) -> list[Tensor]:
        return [as_tensor(each) for each in self.values()]

    def shape(self, position: int) -> tuple[Size, ...]:
        operand = self.inputs[position]
        return operand.shape if isinstance(operand, Reshaped) else self.value(position).shape

    def known(self, position: int) -> np.ndarray | None:
        """An input's contents, unless it is omitted or depends on the model's inputs."""
        return None if self.optional(position) is None else contents(self.tensor(position))

    def is_data(self, position: int) -> bool:
        """Whether an input depends on the contents of the model's inputs."""
        return reads_inputs(self.tensor(position))

    def array(self, position: int) -> np.ndarray:
        """The contents of an input on which the program depends."""
        array, tensor = self.known(position), self.tensor(position)
        if array is not None:
            return array
        if reads_inputs(tensor):
            raise self.scope.region.host.contents_needed(tensor, self.proto.input[position])
        raise SizeNeeded(f"`{self.proto.input[position]}` must not depend on a free dimension")

    def sizes(self, position: int, attribute: str = "") -> list[Size] | None:
        """Integers, which may be symbolic: an input in newer opsets, an attribute in older ones."""
        if self.optional(position) is None:
            return self.attributes.get(attribute)
        tensor = self.tensor(position)
        found = [whole_number(each) for each in elements(tensor) or ()]
        if found and not any(each is None for each in found):
            return [from_index(each) for each in found if each is not None]
        if (array := self.known(position)) is not None:
            return [int(each) for each in array.flat]
        self.has_measured = True
        return self._measured(tensor, self.proto.input[position])

    def _measured(self, tensor: Tensor, name: str) -> list[Size]:
        region = self.scope.region
        is_set = region.host.is_from_settings(tensor) and region.loop is None
        if is_set and all(each.dtype != "bool" for each in region.host.inputs_behind(tensor)):
            raise region.host.contents_needed(tensor, name)
        if tensor.ndim > 1:
            raise ModelError(f"`{name}` must be a list, and has the shape {tensor.shape}")
        count = math.prod(fixed(each, f"the length of `{name}`") for each in tensor.shape)
        return [region.measured(tensor, at, name) for at in range(count)]

    def size(self, position: int) -> Size:
        sizes = self.sizes(position)
        if sizes is None or len(sizes) != 1:
            raise ModelError(f"its input {position} must be one integer")
        return sizes[0]

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """Like `sizes`, for integers that must be constants, such as axes."""
        if self.optional(position) is None:
            return self.attributes.get(attribute)
        if self.known(position) is None and not self.is_data(position):
            return [fixed(each, f"its input {position}") for each in self.sizes(position) or ()]
        return [int(each) for each in self.array(position).flat]

    def apply(self, kind: str, *operands: Operand | None, **attributes: Any) -> Any:
        """The first output of another operator, as the newest opset defines it."""
        return self.scope.apply(self.layer, kind, operands, attributes)

    def carried(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor once the host has measured something."""
        self.scope.region.host.layers.claim(tensor, self.layer)
        return self.scope.region.carried(tensor)

    def counted(self, count: Tensor, name: str = "") -> Size:
        """A size from a tensor of one integer that is never negative."""
        self.scope.region.host.layers.claim(count, self.layer)
        return self.scope.region.measured(count, 0, name or f"{self.layer}.found", is_count=True)

    def test(self, condition: Tensor) -> Expr:
        """A tensor of one bool, as a condition that the host can evaluate."""
        require(product(condition.shape), "eq", 1, "its condition must be one bool")
        return self.scope.region.test(condition, f"{self.layer}.test")

    def require(self, conditions: Iterable[Expr]) -> None:
        for each in conditions:
            self.scope.region.require(each, f"the node `{self.layer}` needs {each}")

    def captured(self) -> Captured:
        region, edges = self.scope.region, {x: self.scope.edges[x] for x in names_read(self.proto)}
        for name, edge in edges.items():
            edges[name] = Edge(map_tensors(edge.operand, self.carried), edge.element_type)
        tensors = [x for each in edges.values() for x in tensors_of(each.operand)]
        lazy = (x.operand for x in edges.values() if isinstance(x.operand, Reshaped))
        sizes = (size for each in lazy for extent in each.shape for size in as_index(extent).free)
        return Captured(edges, tensors, max([region.level_of(sizes), *map(region.level, tensors)]))

    def results(self, edges: Sequence[Edge]) -> tuple[Operand, ...]:
        """The node's outputs, which are those of a subgraph."""
        if len(edges) != len(self.proto.output):
            raise ModelError(
                f"its subgraph gives {len(edges)} values for {len(self.proto.output)} outputs"
            )
        self.output_types = [each.element_type for each in edges]
        return tuple(each.operand for each in edges)
