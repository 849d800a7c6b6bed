"""TVM's `topi.nn`."""

from collections.abc import Sequence
from typing import Any

from tedsl import ops
from tedsl.compute.shapes import as_name
from tedsl.ops.checks import check_tensor, integers, refusal
from tedsl.te import Tensor

__all__ = ["get_pad_tuple", "pad", "relu"]


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return ops.relu(x)


def pad(
    data: Tensor,
    pad_before: Sequence[Any],
    pad_after: Sequence[Any] | None = None,
    pad_value: Any = 0.0,
    name: str = "PadInput",
) -> Tensor:
    """Pads each dimension with `pad_value`; by as much after as before, unless told otherwise."""
    check_tensor("pad", "data", data)
    after = pad_before if pad_after is None else pad_after
    if not all(isinstance(x, list | tuple) and len(x) == data.ndim for x in (pad_before, after)):
        raise refusal(
            "pad",
            f"the data has {data.ndim} dimensions, and the padding is {pad_before} and {after}",
            "give one width for each dimension",
        )
    result = ops.pad(data, list(zip(pad_before, after, strict=True)), constant_values=pad_value)
    result.op.name = as_name(name)
    return result


def get_pad_tuple(padding: Any, kernel: Sequence[int]) -> tuple[int, ...]:
    """(top, left, bottom, right) from one, two or four numbers, `"VALID"` or `"SAME"`.

    As in TVM, `"SAME"` ignores the stride, and puts an odd row or column first.
    """
    if padding == "SAME":
        return (*(size // 2 for size in kernel), *((size - 1) // 2 for size in kernel))
    return integers("get_pad_tuple", "padding", 0 if padding == "VALID" else padding, 4, 0)
