"""One node of a graph, as the function that declares its operator sees it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from tedsl.errors import ModelError, suggestion
from tedsl.frontend.graph.folding import contents, elements, reads_inputs, whole_number
from tedsl.frontend.graph.requirements import SizeNeeded, fixed
from tedsl.frontend.graph.values import Operand, Reshaped, Value, as_tensor, as_value
from tedsl.ops.sizes import Size, from_index
from tedsl.te import Tensor

if TYPE_CHECKING:
    from tedsl.frontend.onnx.scope import Scope


@dataclass(frozen=True, eq=False)
class TunableCall:
    """A call of an operator that has knobs, kept so that it can be repeated alone, and tuned."""

    operator: Callable[..., Tensor]
    operands: Sequence[Tensor | None]
    options: Mapping[str, Any]

    @property
    def kind(self) -> str:
        """Equal for calls that tuning cannot tell apart."""
        operands = [each and (each.dtype, each.shape) for each in self.operands[:2]]
        options = {name: value for name, value in self.options.items() if name != "zero_point"}
        return f"{self.operator.__name__}{operands}{options}"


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
    scope: "Scope"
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
            raise self.scope.phases.contents_needed(tensor, self.proto.input[position])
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
        return self.scope.phases.measured(tensor, self.proto.input[position])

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

    def tunable(
        self, operator: Callable[..., Tensor], *operands: Tensor | None, **options: Any
    ) -> Tensor:
        self.scope.layers.calls[self.layer] = TunableCall(operator, operands, options)
        return operator(*operands, **options)
