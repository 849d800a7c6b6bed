"""TVM's `sort`, `argsort` and `topk`."""

from typing import Any

from tedsl import ops
from tedsl.ops.declaring.checks import one_of, refusal
from tedsl.te import Tensor
from tedsl.topi.forwarding import converted


def sort(data: Tensor, axis: int = -1, is_ascend: Any = 1) -> Tensor:
    """`ops.sort`."""
    return ops.sort(data, axis, not is_ascend)


def argsort(
    data: Tensor,
    valid_count: None = None,
    axis: int = -1,
    is_ascend: Any = 1,
    dtype: str = "float32",
) -> Tensor:
    """`ops.argsort`, in `dtype`. There is no `valid_count`."""
    if valid_count is not None:
        raise refusal("argsort", "it was given a valid_count", "set the other scores to -inf")
    return converted(ops.argsort(data, axis, not is_ascend), dtype)


def topk(
    data: Tensor,
    k: Any = 1,
    axis: int = -1,
    ret_type: str = "both",
    is_ascend: bool = False,
    dtype: str = "int64",
) -> Tensor | list[Tensor]:
    """`ops.topk`: the `values`, the `indices` or `both`. A `k` below 1 means all."""
    kind = one_of("topk", "ret_type", ret_type, ("both", "values", "indices"))
    count = data.shape[axis] if isinstance(k, int) and k < 1 else k
    values, indices = ops.topk(data, count, axis, not is_ascend)
    indices = converted(indices, dtype)
    return [values, indices] if kind == "both" else values if kind == "values" else indices
