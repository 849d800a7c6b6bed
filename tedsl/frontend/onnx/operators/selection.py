"""Operators that pick or order elements by their values. Of most, the data decide how many."""

from typing import Any

from tedsl import ops, te
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.axes import checked_axis, replaced
from tedsl.ops.declaring.requirements import require
from tedsl.ops.declaring.sizes import Size, product, smaller
from tedsl.ops.moving.movement import reshaped
from tedsl.ops.moving.rearranging import Pick, picked
from tedsl.ops.sorting.suppression import kept_rows
from tedsl.te import Tensor


def top_k(node: Node) -> tuple[Value, ...]:
    """The results are in order even if `sorted` is 0."""
    count = node.attributes["k"] if "k" in node.attributes else node.size(1)
    require(count, "ge", 0, f"k is {count}")
    is_largest = bool(node.attributes.get("largest", 1))
    return ops.topk(node.tensor(0), count, node.attributes["axis"], is_largest)


def _flat(x: Tensor) -> Tensor:
    return reshaped(x, [product(x.shape)])


def _found(node: Node, padded: Tensor, count: Size) -> Tensor:
    return node.scope.region.first(node.carried(padded), count)


def _taken(x: Tensor, axis: int | None, positions: Tensor) -> Tensor:
    """The slices at these positions along an axis, or the elements at row-major ones."""
    x, axis = (_flat(x), 0) if axis is None else (x, checked_axis("axis", axis, x.ndim))
    element = lambda *i: x(*replaced(i, axis, positions[i[axis]]))
    return te.compute(replaced(x.shape, axis, *positions.shape), element, "kept")


def non_zero(node: Node) -> Value:
    x = node.tensor(0)
    padded, count = ops.flatnonzero(x)
    positions = _found(node, padded, node.counted(count))

    def element(axis: Any, j: Any) -> Any:
        value = te.const(0, "int64")
        for at, extent in enumerate(x.shape):
            own = positions[j] // te.const(product(x.shape[at + 1 :]), "int64") % extent
            value = te.if_then_else(axis.equal(at), own, value)
        return value

    return te.compute((x.ndim, *positions.shape), element, "indices")


def compress(node: Node) -> Value:
    x, condition, axis = node.tensor(0), node.tensor(1), node.attributes.get("axis")
    size = product(x.shape) if axis is None else x.shape[checked_axis("Compress", axis, x.ndim)]
    require(condition.ndim, "eq", 1, "its condition must be a list")
    padded, count = ops.flatnonzero(
        picked(condition, {0: Pick(0, smaller(condition.shape[0], size))})
    )
    return _taken(node.carried(x), axis, _found(node, padded, node.counted(count)))


def unique(node: Node) -> tuple[Value, ...]:
    x, axis = node.tensor(0), node.attributes.get("axis")
    first, inverse, counts, count = ops.unique(x, axis, bool(node.attributes["sorted"]))
    size = node.counted(count)
    first = _found(node, first, size)
    return (
        _taken(node.carried(x), axis, first),
        first,
        node.carried(inverse),
        _found(node, counts, size),
    )


def non_max_suppression(node: Node) -> Value:
    def number(position: int, default: Any) -> Any:
        return default if node.optional(position) is None else reshaped(node.tensor(position), [])

    limit = number(2, 0)
    if node.known(2) is not None:
        limit = max(0, min(int(node.array(2).item()), 2**31 - 1))
    options = number(3, 0.0), limit, number(4, None), bool(node.attributes["center_point_box"])
    kept, counts = ops.non_max_suppression(node.tensor(0), node.tensor(1), *options)
    total = node.counted(ops.sum(counts))
    return kept_rows(node.carried(kept), node.carried(counts), total)
