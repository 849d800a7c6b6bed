"""One node of a graph, as the function that declares its operator sees it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tedsl import te
from tedsl.compute.tensor import ConstantOp, PlaceholderOp, ancestry
from tedsl.driver.build import build
from tedsl.errors import ModelError
from tedsl.frontend.values import Value, as_tensor
from tedsl.ops.checks import is_constant
from tedsl.te import Tensor


class ContentsNeeded(ModelError):
    """An operator needs, to be declared, the contents of a value that depends on `inputs`."""

    def __init__(self, name: str, inputs: Sequence[str]) -> None:
        super().__init__(
            f"the contents of `{name}` shape the program, but depend on the input `{inputs[0]}`",
            "make it an initialiser, or compute it from shapes and constants",
        )
        self.inputs = inputs


@dataclass(frozen=True, eq=False)
class Call:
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
    """`inputs` has None for one that is omitted. `types` has the model's element types by name.

    `layer` is what its stages are named after. `source` is the node that made the first input, if
    nothing else reads that.
    """

    layer: str
    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Value | None]
    types: Mapping[str, str]
    source: "Node | None"
    call: Call | None = field(default=None, init=False)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """With the defaults of the model's opset."""
        schema = onnx.defs.get_schema(self.proto.op_type, self.opset)
        defaults = [each.default_value for each in schema.attributes.values()]
        protos = [each for each in (*defaults, *self.proto.attribute) if each.type]
        values = {each.name: onnx.helper.get_attribute_value(each) for each in protos}
        return {name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()}

    @property
    def output_type(self) -> str:
        return self.types[self.proto.output[0]]

    def wants(self, position: int) -> bool:
        """Whether anything reads this output."""
        return position < len(self.proto.output) and self.proto.output[position] in self.types

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def value(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"its input {position} is missing", "export the model again")
        return value

    def values(self) -> list[Value]:
        return [self.value(position) for position in range(len(self.inputs))]

    def tensor(self, position: int) -> Tensor:
        return as_tensor(self.value(position))

    def known(self, position: int) -> np.ndarray | None:
        """An input's contents, unless it is omitted or depends on the model's inputs."""
        return None if self.optional(position) is None else contents(self.tensor(position))

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """A list, if it is given: an input in newer opsets, and an attribute in older ones."""
        if self.optional(position) is None:
            return self.attributes.get(attribute)
        array = self.known(position)
        if array is None:
            ops = ancestry([self.tensor(position).op])
            names = [op.name for op in ops if isinstance(op, PlaceholderOp)]
            raise ContentsNeeded(self.proto.input[position], names)
        return [int(each) for each in array.flat]

    def tunable(
        self, operator: Callable[..., Tensor], *operands: Tensor | None, **options: Any
    ) -> Tensor:
        self.call = Call(operator, operands, options)
        return operator(*operands, **options)


def contents(tensor: Tensor) -> np.ndarray | None:
    """What a tensor that depends on constants alone holds. It is compiled, and run here."""
    if isinstance(tensor.op, ConstantOp):
        return tensor.op.array
    if not is_constant(tensor):
        return None
    return np.asarray(build(te.create_schedule(tensor.op), [tensor], "llvm")())
