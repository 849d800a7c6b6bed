"""Reductions along axes, the positions of extremes, and running sums and products."""

from collections.abc import Callable, Mapping
from typing import Any

from tedsl import ops, te
from tedsl.frontend.graph.values import Value, cast
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.lifting import Declare
from tedsl.ops.declaring.axes import checked_axes, checked_axis
from tedsl.ops.declaring.broadcasting import elementwise
from tedsl.te import Tensor

# Takes the data, the axes and `keepdims`. ONNX keeps the data's type, which NumPy may widen.
Reduce = Callable[[Tensor, list[int], bool], Tensor]


def _typed(reduce: Callable[..., Tensor], **options: Any) -> Reduce:
    return lambda x, axes, keeps: reduce(x, axes, keeps, dtype=x.dtype, **options)


def _log_sum(x: Tensor, axes: list[int], keeps: bool) -> Tensor:
    return elementwise(te.log, ops.sum(x, axes, keeps, None if x.dtype.is_float else "float64"))


def _sum_square(x: Tensor, axes: list[int], keeps: bool) -> Tensor:
    return ops.sum(elementwise(lambda each: each * each, x), axes, keeps, x.dtype)


REDUCTIONS: Mapping[str, Reduce] = {
    "ReduceL1": _typed(ops.norm, order=1),
    "ReduceL2": _typed(ops.norm),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": ops.logsumexp,
    "ReduceMax": ops.max,
    "ReduceMean": _typed(ops.mean),
    "ReduceMin": ops.min,
    "ReduceProd": _typed(ops.prod),
    "ReduceSum": _typed(ops.sum),
    "ReduceSumSquare": _sum_square,
}


def reduction(reduce: Reduce) -> Declare:
    def declare(node: Node) -> Value:
        x, given = node.tensor(0), node.integers(1, "axes")
        if not given and not node.attributes.get("noop_with_empty_axes"):
            given = [*range(x.ndim)]
        axes = sorted({checked_axis(node.proto.op_type, each, x.ndim) for each in given or ()})
        return cast(reduce(x, axes, bool(node.attributes["keepdims"])), x.dtype)

    return declare


def arg_extreme(find: Callable[..., Tensor]) -> Declare:
    def declare(node: Node) -> Value:
        get = node.attributes.get
        return find(node.tensor(0), get("axis"), get("keepdims"), get("select_last_index"))

    return declare


def cumulative(accumulate: Callable[..., Tensor]) -> Declare:
    def declare(node: Node) -> Value:
        x, given = node.tensor(0), node.attributes
        (axis,) = checked_axes(node.proto.op_type, node.integers(1), x.ndim)
        return accumulate(x, axis, given["exclusive"], given["reverse"], x.dtype)

    return declare
