"""If, Loop and Scan. A branch is chosen at compile time where it can be, and a loop is unrolled."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.folding import contents, elements, reads_inputs
from tedsl.frontend.graph.requirements import SizeNeeded, fixed, require_condition
from tedsl.frontend.graph.values import Edge, Value, as_tensor, as_value, broadcast_read, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.movement import Pick, picked
from tedsl.frontend.onnx.operators.sequences import stacked
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, in_order
from tedsl.ir.rewrite import substitute
from tedsl.ops.axes import checked_axis, without
from tedsl.ops.sizes import as_index, from_index, same_shape
from tedsl.support.limits import UNROLLED_STEPS


def _outputs(node: Node, edges: Sequence[Edge]) -> tuple[Any, ...]:
    if len(edges) != len(node.proto.output):
        raise ModelError(
            f"its subgraph gives {len(edges)} values for {len(node.proto.output)} outputs"
        )
    node.output_types = [each.element_type for each in edges]
    return tuple(each.operand for each in edges)


def _edges(node: Node, positions: range) -> list[Edge]:
    pairs = ((node.inputs[at], node.input_types[at]) for at in positions)
    return [Edge(operand, kind) for operand, kind in pairs if operand is not None and kind]


def if_(node: Node) -> tuple[Any, ...]:
    graphs = node.attributes["then_branch"], node.attributes["else_branch"]
    if (known := node.known(0)) is not None:
        return _outputs(node, node.scope.subgraph(graphs[not known.item()], []))
    # What a branch needs of the sizes is gathered apart: it matters only if that branch is taken.
    scopes = [replace(node.scope, conditions={}) for _ in graphs]
    then, otherwise = (
        scope.subgraph(graph, []) for scope, graph in zip(scopes, graphs, strict=True)
    )
    pairs = [
        (as_value(a.operand), as_value(b.operand)) for a, b in zip(then, otherwise, strict=True)
    ]
    are_ranks_equal = all(a.ndim == b.ndim for a, b in pairs)
    if node.is_data(0) and not are_ranks_equal:
        raise node.scope.phases.contents_needed(node.tensor(0), node.proto.input[0])
    test = None
    if not node.is_data(0) or not all(same_shape(a.shape, b.shape) for a, b in pairs):
        test = _test_of_sizes(node)
    sides = [index.TRUE] * 2 if test is None else [test, builder.negate(test)]
    for scope, side in zip(scopes, sides, strict=True):
        for condition in scope.conditions:
            require_condition(builder.any_of([builder.negate(side), condition]), "")
    if test is not None and not are_ranks_equal:
        # As around a Squeeze of a dimension that may be 1. One kernel serves the larger sizes.
        large = {each: index.lift(1000 + at) for at, each in enumerate(in_order(test.free))}
        is_taken = substitute(test, large) is index.TRUE
        require_condition(sides[not is_taken], "")
        return _outputs(node, then if is_taken else otherwise)
    chosen = (_chosen(node.value(0), test, *pair) for pair in pairs)
    return _outputs(
        node, [Edge(x, edge.element_type) for x, edge in zip(chosen, then, strict=True)]
    )


def _test_of_sizes(node: Node) -> Expr:
    found = elements(node.tensor(0))
    return found[0] if found else index.compare("ne", as_index(node.size(0)), 0)


def _chosen(condition: Value, test: Expr | None, a: Value, b: Value) -> Value:
    holds = broadcast_read(condition, [0] * condition.ndim) if test is None else from_index(test)
    shape = a.shape
    if test is not None:
        pairs = zip(map(as_index, a.shape), map(as_index, b.shape), strict=True)
        shape = tuple(from_index(builder.select(test, *pair)) for pair in pairs)
    return te.compute(shape, lambda *i: te.if_then_else(holds, a(*i), b(*i)), "chosen")


def loop(node: Node) -> tuple[Any, ...]:
    limit = UNROLLED_STEPS + 1 if node.optional(0) is None else (node.integers(0) or [0])[0]
    is_conditional = node.optional(1) is not None
    going = Edge(node.value(1) if is_conditional else te.constant(np.True_), "bool")
    carried, rows = _edges(node, range(2, len(node.inputs))), []
    for step in range(limit):
        if is_conditional and not _is_true(node, going):
            break
        _check_steps(step + 1 if is_conditional else limit)
        counter = Edge(te.constant(np.int64(step)), "int64")
        going, *results = node.scope.subgraph(node.attributes["body"], [counter, going, *carried])
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    count = len(node.proto.output) - len(carried)
    return _outputs(node, [*carried, *_collected(rows, [0] * count, [0] * count)])


def _is_true(node: Node, edge: Edge) -> bool:
    tensor = as_tensor(as_value(edge.operand))
    if (known := contents(tensor)) is not None:
        return bool(known.item())
    if reads_inputs(tensor):
        raise node.scope.phases.contents_needed(tensor, f"the condition of {node.layer}")
    raise SizeNeeded("when it stops must not depend on a free dimension")


def _check_steps(count: int) -> None:
    if count > UNROLLED_STEPS:
        raise ModelError(f"a loop is unrolled, so it may have at most {UNROLLED_STEPS} steps")


def scan(node: Node) -> tuple[Any, ...]:
    if node.opset < 9:
        raise ModelError(
            "opset 8's Scan has a batch axis", "convert it with onnx.version_converter"
        )
    get, first = node.attributes.get, len(node.inputs) - node.attributes["num_scan_inputs"]
    carried, scanned = _edges(node, range(first)), range(first, len(node.inputs))
    options = lambda name, count: get(name) or [0] * count
    given = zip(scanned, options("scan_input_axes", len(scanned)), strict=True)
    axes = {at: checked_axis("Scan", axis, len(node.shape(at))) for at, axis in given}
    (length,) = {fixed(node.shape(at)[axis], "the length of a scan") for at, axis in axes.items()}
    _check_steps(length)

    def slice_of(at: int, step: int, is_backward: int) -> Edge:
        x, axis = node.tensor(at), axes[at]
        row = picked(x, {axis: Pick(length - 1 - step if is_backward else step, 1)})
        return Edge(reshaped(row, without(x.shape, [axis])), node.input_types[at] or "")

    rows = []
    for step in range(length):
        pairs = zip(scanned, options("scan_input_directions", len(scanned)), strict=True)
        slices = [slice_of(at, step, direction) for at, direction in pairs]
        results = node.scope.subgraph(node.attributes["body"], [*carried, *slices])
        carried = results[:first]
        rows.append(results[first:])
    count = len(node.proto.output) - first
    layout = options("scan_output_axes", count), options("scan_output_directions", count)
    return _outputs(node, [*carried, *_collected(rows, *layout)])


def _collected(
    rows: Sequence[Sequence[Edge]], axes: Sequence[int], directions: Sequence[int]
) -> list[Edge]:
    """What each step gave, stacked."""
    if axes and not rows:
        raise ModelError("it has no steps, so the shapes of its outputs are unknown")
    columns = zip(zip(*rows, strict=True), axes, directions, strict=True)
    return [
        Edge(
            stacked([as_value(x.operand) for x in edges[:: -1 if is_backward else 1]], axis),
            edges[0].element_type,
        )
        for edges, axis, is_backward in columns
    ]
