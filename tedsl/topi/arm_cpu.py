"""TVM's `topi.arm_cpu`. Each operator is declared for the current target, ARM or not."""

from typing import Any

from tedsl import ops
from tedsl.ops import bitserial_dense
from tedsl.ops.declaring.checks import check_tensor
from tedsl.te import Schedule, Tensor
from tedsl.topi.nn import convolved, get_pad_tuple

__all__ = [
    "bitserial_conv2d_nhwc", "bitserial_dense", "conv2d_nchw_spatial_pack", "conv2d_nchw_winograd",
    "schedule_bitserial_conv2d_nhwc", "schedule_bitserial_dense",
    "schedule_conv2d_nchw_spatial_pack", "schedule_conv2d_nchw_winograd",
]  # fmt: skip


def bitserial_conv2d_nhwc(
    data: Tensor,
    kernel: Tensor,
    stride: Any,
    padding: Any,
    activation_bits: int,
    weight_bits: int,
    pack_dtype: str,
    out_dtype: str,
    unipolar: bool,
) -> Tensor:
    """`ops.bitserial_conv2d`, with TVM's forms of padding."""
    check_tensor("bitserial_conv2d_nhwc", "kernel", kernel, "HWIO")
    sides = get_pad_tuple(padding, kernel.shape[:2])
    return ops.bitserial_conv2d(
        data, kernel, stride, sides, activation_bits, weight_bits, pack_dtype, out_dtype, unipolar
    )


def conv2d_nchw_spatial_pack(
    data: Tensor, kernel: Tensor, strides: Any, padding: Any, dilation: Any, out_dtype: str | None
) -> Tensor:
    """`ops.conv2d` with `algorithm="spatial_pack"`, on operands converted to `out_dtype`."""
    return convolved(data, kernel, strides, padding, dilation, 1, out_dtype, "spatial_pack")


def conv2d_nchw_winograd(
    data: Tensor, kernel: Tensor, strides: Any, padding: Any, dilation: Any, out_dtype: str | None
) -> Tensor:
    """`ops.conv2d` with `algorithm="winograd"`, on operands converted to `out_dtype`."""
    return convolved(data, kernel, strides, padding, dilation, 1, out_dtype, "winograd")


def _schedule(outs: Any) -> Schedule:
    """The schedule of these tensors, with the elementwise stages after an operator fused in."""
    return ops.schedule(outs)


schedule_bitserial_conv2d_nhwc = schedule_bitserial_dense = _schedule
schedule_conv2d_nchw_spatial_pack = schedule_conv2d_nchw_winograd = _schedule
