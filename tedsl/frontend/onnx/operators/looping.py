"""Loop and Scan: what each of them repeats."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Edge, as_tensor, as_value
from tedsl.frontend.onnx.node import Node, Surroundings
from tedsl.frontend.onnx.operators.repetition import Repetition, repeated, steps_name
from tedsl.ops.declaring.axes import checked_axis, without
from tedsl.ops.declaring.broadcasting import broadcast_read
from tedsl.ops.declaring.folding import elements, whole_number
from tedsl.ops.declaring.requirements import collecting, equated
from tedsl.ops.declaring.sizes import Size, from_index, simplified
from tedsl.ops.moving.movement import reshaped, transpose
from tedsl.ops.moving.rearranging import Pick, picked

# Exporters write the greatest integer for a loop that has only its condition to stop it.
_ENDLESS = 2**62


def _edges(node: Node, positions: range) -> list[Edge]:
    pairs = ((node.inputs[at], node.input_types[at]) for at in positions)
    return [Edge(operand, kind) for operand, kind in pairs if operand is not None and kind]


def _true() -> Edge:
    return Edge(te.constant(np.True_), "bool")


def loop(node: Node) -> tuple[Any, ...]:
    is_conditional, state = node.optional(1) is not None, _edges(node, range(2, len(node.inputs)))
    if not is_conditional and node.optional(0) is None:
        raise ModelError("it has neither a count nor a condition, so it would never end")

    def step(scope: Surroundings, number: Size, state: Sequence[Edge]) -> list[Edge]:
        counter = Edge(te.compute((), lambda: te.const(number, "int64"), "step"), "int64")
        going, *results = scope.subgraph(node.attributes["body"], [counter, _true(), *state])
        return [going if is_conditional else _true(), *results]

    going = Edge(node.value(1), "bool") if is_conditional else _true()
    return node.results(repeated(node, Repetition(_count(node), going, state, step)))


def _count(node: Node) -> Size | None:
    if node.optional(0) is None:
        return None
    given = node.tensor(0)
    if (found := elements(given)) and (whole := whole_number(found[0])) is not None:
        count = from_index(whole)
    else:
        clamped = lambda: te.min(te.max(broadcast_read(given, [0] * given.ndim), 0), _ENDLESS - 1)
        count = node.counted(te.compute((), clamped, "count"), steps_name(node))
    return None if isinstance(count, int) and count >= _ENDLESS - 1 else count


def scan(node: Node) -> tuple[Any, ...]:
    if node.opset < 9:
        raise ModelError(
            "opset 8's Scan has a batch axis", "convert it with onnx.version_converter"
        )
    get, first = node.attributes.get, len(node.inputs) - node.attributes["num_scan_inputs"]
    scanned, columns = range(first, len(node.inputs)), len(node.proto.output) - first
    options = lambda name, count: get(name) or [0] * count
    given = zip(scanned, options("scan_input_axes", len(scanned)), strict=True)
    axes = {at: checked_axis("Scan", axis, len(node.shape(at))) for at, axis in given}
    length, *others = (node.shape(at)[axis] for at, axis in axes.items())
    with collecting() as conditions:
        for each in others:
            length = equated(length, each, f"it scans {length} and {each} slices together")
    node.require(conditions)

    def step(scope: Surroundings, number: Size, state: Sequence[Edge]) -> list[Edge]:
        def slice_of(at: int, is_backward: int) -> Edge:
            edge, axis = scope.edges[node.proto.input[at]], axes[at]
            x = as_tensor(as_value(edge.operand))
            row = picked(
                x, {axis: Pick(simplified(length - 1 - number if is_backward else number), 1)}
            )
            return Edge(reshaped(row, without(x.shape, [axis])), edge.element_type)

        slices = map(slice_of, scanned, options("scan_input_directions", len(scanned)))
        return [_true(), *scope.subgraph(node.attributes["body"], [*state, *slices])]

    results = repeated(node, Repetition(length, _true(), _edges(node, range(first)), step))
    layouts = options("scan_output_axes", columns), options("scan_output_directions", columns)
    return node.results([*results[:first], *map(_arranged, results[first:], *layouts)])


def _arranged(rows: Edge, axis: int, is_backward: int) -> Edge:
    x = as_tensor(as_value(rows.operand))
    x = picked(x, {0: Pick(x.shape[0] - 1, x.shape[0], -1)}) if is_backward else x
    order = [*range(1, x.ndim)]
    order.insert(checked_axis("Scan", axis, x.ndim), 0)
    return Edge(transpose(x, order) if order[0] else x, rows.element_type)
