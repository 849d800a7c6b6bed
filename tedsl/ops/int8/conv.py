"""`int8_conv2d`: hands a convolution of 8-bit integers to an algorithm."""

from tedsl.ops.conv.problem import Convolution
from tedsl.ops.int8.depthwise import depthwise
from tedsl.ops.int8.direct import direct
from tedsl.ops.int8.product import check_operands
from tedsl.records import Knobs
from tedsl.te import Tensor


def int8_conv2d(conv: Convolution, knobs: Knobs, zero_point: int = 0) -> Tensor:
    """`sum((data - zero_point) * weight) + bias` in int32. Padding counts as the zero point."""
    check_operands("conv2d", conv.data, conv.bias, zero_point)
    if 1 < conv.groups == conv.data.shape[1] == conv.weight.shape[0]:
        return depthwise(conv, knobs, int(zero_point))
    return direct(conv, knobs, int(zero_point))
