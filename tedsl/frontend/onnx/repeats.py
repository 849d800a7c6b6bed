"""Recognises a node that works out the same sizes as an earlier one, so that it is declared once.

In an export with free dimensions most nodes do only that, and each layer repeats them.
"""

import math
from collections.abc import Hashable
from typing import Any

from tedsl.frontend.onnx.functions import kind_of
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.checks import reads_inputs
from tedsl.ops.declaring.sizes import as_index
from tedsl.te import Tensor

_ON_SIZES = frozenset({
    "Add", "Cast", "Concat", "Constant", "ConstantOfShape", "Div", "Equal", "Gather", "Mul",
    "Reshape", "Shape", "Slice", "Squeeze", "Sub", "Unsqueeze", "Where",
})  # fmt: skip
# The most elements in a list of sizes, and the most bytes in a node that makes one.
_SHORT_LIST, _SHORT_NODE = 16, 1024


def key_of(node: Node) -> Hashable | None:
    """What decides a node's result, unless it plainly does something else."""
    proto, kind = node.proto, kind_of(node.proto)
    if kind not in _ON_SIZES or node.schema is None or proto.ByteSize() > _SHORT_NODE:
        return None
    operands: list[Any] = list(node.inputs)
    if kind == "Shape" and len(operands) == 1 and isinstance(operands[0], Tensor):
        operands = [*map(as_index, operands[0].shape)]
    elif not all(each is None or _is_short_list(each) for each in operands):
        return None
    attributes = [each.SerializeToString() for each in proto.attribute]
    return node.scope.region, node.opset, kind, *node.input_types, *attributes, _Same(operands)


def holds_sizes(operand: object) -> bool:
    return isinstance(operand, Tensor) and _is_short_list(operand) and not reads_inputs(operand)


def _is_short_list(operand: object) -> bool:
    if not isinstance(operand, Tensor) or operand.dtype.is_float:
        return False
    return (
        all(isinstance(x, int) for x in operand.shape) and math.prod(operand.shape) <= _SHORT_LIST
    )


class _Same:
    """Compares by identity, since `==` on tensors and on sizes builds a comparison."""

    def __init__(self, things: list[Any]) -> None:
        self._things, self._identities = things, tuple(map(id, things))

    def __hash__(self) -> int:
        return hash(self._identities)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._identities == other._identities
