"""TVM's `topi.nn`."""

from collections.abc import Sequence
from typing import Any

from tedsl import ops
from tedsl.compute.shapes import as_name
from tedsl.ops.declaring.checks import check_tensor, integers, one_of, refusal
from tedsl.ops.declaring.sizes import same_shape
from tedsl.te import Tensor
from tedsl.topi.forwarding import converted, factors

__all__ = [
    "batch_matmul", "conv2d_nchw", "conv2d_transpose_nchw", "dense", "depthwise_conv2d_nchw",
    "get_pad_tuple", "group_conv2d_nchw", "layer_norm", "leaky_relu", "log_softmax", "pad",
    "pool2d", "relu", "rms_norm", "softmax",
]  # fmt: skip


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return ops.relu(x)


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    """`ops.leaky_relu`."""
    return ops.leaky_relu(x, alpha)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`ops.softmax`."""
    return ops.softmax(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`ops.log_softmax`."""
    return ops.log_softmax(x, axis)


def layer_norm(
    data: Tensor, gamma: Tensor, beta: Tensor | None, axis: Any, epsilon: float = 1e-5
) -> Tensor:
    """`ops.layer_norm`."""
    return ops.layer_norm(data, gamma, beta, axis, epsilon)


def rms_norm(data: Tensor, weight: Tensor, axis: Any, epsilon: float = 1e-5) -> Tensor:
    """`ops.rms_norm`."""
    return ops.rms_norm(data, weight, axis, epsilon)


def dense(
    data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None
) -> Tensor:
    """`ops.dense`, on operands converted to `out_dtype`."""
    dtype = out_dtype or getattr(data, "dtype", None)
    offset = None if bias is None else converted(bias, dtype)
    return converted(ops.dense(*factors("dense", data, weight, dtype), offset), dtype)


def batch_matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    oshape: Any = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Tensor:
    """`ops.matmul`, of which the second operand is by default transposed."""
    pairs = zip(
        factors("batch_matmul", tensor_a, tensor_b, out_dtype),
        (transpose_a, transpose_b),
        strict=True,
    )
    result = ops.matmul(
        *(ops.transpose(x, [0, 2, 1]) if is_turned else x for x, is_turned in pairs)
    )
    if oshape is not None and not same_shape(oshape, result.shape):
        raise refusal("batch_matmul", f"its result is not {list(oshape)}", "leave oshape out")
    return converted(result, out_dtype or tensor_a.dtype)


def conv2d_nchw(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    out_dtype: str | None = None,
) -> Tensor:
    """`ops.conv2d`, on operands converted to `out_dtype`."""
    return convolved(Input, Filter, stride, padding, dilation, 1, out_dtype)


def group_conv2d_nchw(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    out_dtype: str | None = None,
) -> Tensor:
    """`conv2d_nchw` in groups of channels."""
    return convolved(Input, Filter, stride, padding, dilation, groups, out_dtype)


def depthwise_conv2d_nchw(
    Input: Tensor,
    Filter: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    out_dtype: str | None = None,
) -> Tensor:
    """`conv2d_nchw` with a group for each channel. The filter is (channels, multiplier, H, W)."""
    check_tensor("depthwise_conv2d_nchw", "filter", Filter, "CMHW")
    weight = ops.reshape(Filter, [-1, 1, *Filter.shape[2:]])
    return convolved(Input, weight, stride, padding, dilation, Filter.shape[0], out_dtype)


def convolved(
    data: Tensor,
    kernel: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    out_dtype: str | None,
    algorithm: str = "auto",
) -> Tensor:
    check_tensor("conv2d_nchw", "data", data, "NCHW")
    check_tensor("conv2d_nchw", "kernel", kernel, "OIHW")
    gaps = integers("conv2d_nchw", "dilation", dilation, 2, 1)
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[2:], gaps, strict=True)]
    operands = factors("conv2d_nchw", data, kernel, out_dtype)
    return ops.conv2d(
        *operands, None, stride, get_pad_tuple(padding, reach), gaps, groups, algorithm
    )


def conv2d_transpose_nchw(
    Input: Tensor,
    Filter: Tensor,
    strides: Any,
    padding: Any,
    out_dtype: str | None,
    output_padding: Any,
) -> Tensor:
    """`ops.conv_transpose`, on operands converted to `out_dtype`."""
    check_tensor("conv2d_transpose_nchw", "data", Input, "NCHW")
    check_tensor("conv2d_transpose_nchw", "filter", Filter, "IOHW")
    data, weight = (converted(each, out_dtype or Input.dtype) for each in (Input, Filter))
    sides = get_pad_tuple(padding, Filter.shape[2:])
    return ops.conv_transpose(data, weight, None, strides, sides, output_padding)


def pool2d(
    data: Tensor,
    kernel: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Tensor:
    """`ops.max_pool2d` or `ops.avg_pool2d`, on NCHW data. Only `max` can be dilated."""
    one_of("pool2d", "layout", layout, ["NCHW"])
    if one_of("pool2d", "pool_type", pool_type, ("max", "avg")) == "max":
        return ops.max_pool2d(data, kernel, stride, padding, dilation, ceil_mode)
    if integers("pool2d", "dilation", dilation, 2, 1) != (1, 1):
        raise refusal("pool2d", "an average cannot be dilated", "declare it with te.compute")
    return ops.avg_pool2d(data, kernel, stride, padding, ceil_mode, count_include_pad)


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
