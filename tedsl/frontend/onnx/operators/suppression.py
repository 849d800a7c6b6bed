"""NonMaxSuppression. Its work depends on how many boxes are left, so it is written as loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tedsl import te, tir
from tedsl.frontend.graph.requirements import require_shape
from tedsl.frontend.graph.values import Value, as_tensor, broadcast_read, reshaped
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.selection import found_rows, sort_key
from tedsl.ops.sizes import larger, product, smaller
from tedsl.te import Tensor


def non_max_suppression(node: Node) -> Value:
    boxes, scores = node.tensor(0), node.tensor(1)
    batch, classes, size = scores.shape
    require_shape(boxes.shape, [batch, size, 4], "its boxes")

    def number(position: int, default: np.generic) -> Tensor:
        given = node.optional(position)
        return te.constant(default) if given is None else as_tensor(reshaped(given, []))

    def corner(n: Any, j: Any, at: Any) -> Any:
        """The two low coordinates, and then the two high ones."""
        a, b = boxes[n, j, at % 2], boxes[n, j, at % 2 + 2]
        if node.attributes["center_point_box"]:
            return te.if_then_else(at < 2, a - b / 2, a + b / 2)
        return te.if_then_else(at < 2, te.min(a, b), te.max(a, b))

    def key(*i: Any) -> Any:
        least = node.optional(4)
        is_high = True if least is None else scores(*i) > broadcast_read(least, [0])
        return te.if_then_else(is_high, sort_key(scores(*i)), te.min_value("int32"))

    limit, overlap = number(2, np.int64(0)), number(3, np.float32(0))
    most = (
        size if node.optional(2) is not None and node.known(2) is None else _known_limit(node, size)
    )
    inputs = [
        te.compute((batch, size, 4), corner, "corners"),
        te.compute(scores.shape, key, "keys"),
        te.compute((1,), lambda _: te.min(limit(), size).astype("int32"), "limit"),
        te.compute((1,), lambda _: overlap(), "overlap"),
    ]
    shapes = [(product([batch, classes, most]), 3), (1,), (size,)]
    rows, count, _ = te.extern(shapes, inputs, _select, "selected", ["int64", "int32", "int32"])
    return found_rows(node, [rows], [0], count[0])[0]


def _known_limit(node: Node, size: Any) -> Any:
    (limit,) = node.integers(2) or [0]
    return size if limit >= 2**31 else smaller(larger(limit, 0), size)


def _select(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
    """For each class: takes the best box that is left, drops those that overlap it, and repeats.

    The last output is room for the list of the boxes that are left.
    """
    (corners, keys, limit, overlap), body = ins, tir.ir_builder.create()
    rows, count, left = map(body.buffer_ptr, outs)
    length, best, before = (
        body.allocate("int32", (1,), name) for name in ("length", "best", "before")
    )
    batch, classes, size = keys.shape

    def keep(box: Any, condition: Any) -> None:
        with body.if_scope(condition):
            left[length[0]] = box
            length[0] = length[0] + 1

    count[0] = 0
    with body.for_range(0, batch, "n") as n, body.for_range(0, classes, "c") as c:
        length[0] = 0
        with body.for_range(0, size, "j") as j:
            keep(j, keys[n, c, j] > te.min_value("int32"))
        with body.for_range(0, limit[0], "step"), body.if_scope(length[0] > 0):
            best[0], before[0] = left[0], length[0]
            with body.for_range(1, before[0], "j") as j:
                is_better = keys[n, c, left[j]] > keys[n, c, best[0]]
                best[0] = te.if_then_else(is_better, left[j], best[0])
            for column, value in enumerate((n, c, best[0])):
                rows[count[0], column] = value
            count[0], length[0] = count[0] + 1, 0
            with body.for_range(0, before[0], "j") as j:
                a, b = ([corners[n, box, at] for at in range(4)] for box in (best[0], left[j]))
                is_dropped = te.any(left[j].equal(best[0]), _overlaps(a, b, overlap[0]))
                keep(left[j], ~is_dropped)
    with body.for_range(count[0], outs[0].shape[0], "row") as row:
        for column in range(3):
            rows[row, column] = 0
    return body.get()


def _overlaps(a: Sequence[Any], b: Sequence[Any], most: Any) -> Any:
    """Whether two boxes' intersection is over this share of their union."""
    height, width = (te.min(a[at + 2], b[at + 2]) - te.max(a[at], b[at]) for at in range(2))
    first, second = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    shared = height * width
    return te.all(height > 0, width > 0, shared / (first + second - shared) > most)
