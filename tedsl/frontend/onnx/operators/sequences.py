"""Sequences of tensors, as exporters write for `unbind` and `stack`: lists, at compile time."""

from collections.abc import Mapping

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Value, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import Declare
from tedsl.frontend.onnx.operators.movement import joined, parts_of
from tedsl.ops.declaring.axes import checked_axis, without
from tedsl.ops.declaring.requirements import fixed


def _items(node: Node) -> list[Value]:
    items = node.inputs[0]
    if not isinstance(items, list):
        raise ModelError("its first input is not a sequence")
    return items


def _position(node: Node, at: int, count: int) -> int:
    """By default the last of `count`. A negative one counts from the sequence's end."""
    (position,) = node.integers(at) or [count - 1]
    position += len(_items(node)) if position < 0 else 0
    if not 0 <= position < count:
        raise ModelError(f"its position is outside a sequence of {len(_items(node))}")
    return position


def _insert(node: Node) -> list[Value]:
    items = _items(node)
    at = _position(node, 2, len(items) + 1)
    return [*items[:at], node.value(1), *items[at:]]


def _split(node: Node) -> list[Value]:
    x, sizes = node.value(0), node.sizes(1)
    axis = checked_axis("SplitToSequence", node.attributes["axis"], x.ndim)
    if sizes is not None and node.value(1).ndim:
        return parts_of(x, axis, sizes)
    length, size = (fixed(each, "what is split") for each in (x.shape[axis], (sizes or [1])[0]))
    parts = parts_of(x, axis, [min(size, length - start) for start in range(0, length, size)])
    if sizes is not None or node.attributes["keepdims"]:
        return parts
    return [reshaped(each, without(x.shape, [axis])) for each in parts]


def stacked(items: list[Value], axis: int) -> Value:
    axis = checked_axis("stacking", axis, items[0].ndim + 1)
    return joined([reshaped(x, [*x.shape[:axis], 1, *x.shape[axis:]]) for x in items], axis)


def _concat(node: Node) -> Value:
    return (stacked if node.attributes["new_axis"] else joined)(
        _items(node), node.attributes["axis"]
    )


OPERATORS: Mapping[str, Declare] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": lambda node: _items(node)[_position(node, 1, len(_items(node)))],
    "SequenceConstruct": Node.values,
    "SequenceEmpty": lambda node: [],
    "SequenceErase": lambda node: without(_items(node), [_position(node, 1, len(_items(node)))]),
    "SequenceInsert": _insert,
    "SequenceLength": lambda node: te.constant(np.int64(len(_items(node)))),
    "SplitToSequence": _split,
}
