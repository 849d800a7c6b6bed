"""`int8_conv2d`: hands a convolution of 8-bit integers to an algorithm."""

import numpy as np

from tedsl.ops.conv.problem import Convolution
from tedsl.ops.int8 import winograd
from tedsl.ops.int8.depthwise import depthwise
from tedsl.ops.int8.direct import direct
from tedsl.ops.int8.product import FETCH_COST, Product, check_operands
from tedsl.ops.tiling import estimate
from tedsl.records.knobs import Knobs
from tedsl.te import Tensor


def int8_conv2d(conv: Convolution, knobs: Knobs, zero_point: int = 0) -> Tensor:
    """`sum((data - zero_point) * weight) + bias` in int32. Padding counts as the zero point."""
    check_operands("conv2d", conv.data, conv.bias, zero_point)
    if 1 < conv.groups == conv.data.shape[1] == conv.weight.shape[0]:
        return depthwise(conv, knobs, int(zero_point))
    outputs = knobs.choice("int8.winograd", _winograd_sizes(conv))
    if outputs:
        return winograd.winograd(conv, knobs, int(zero_point), outputs)
    return direct(conv, knobs, int(zero_point))


def _winograd_sizes(conv: Convolution) -> list[int]:
    """Those that are exact, and 0 for the direct algorithm, the likely fastest first."""
    costs = {each: winograd.instructions(conv, each) for each in winograd.exact_sizes(conv)}
    if not costs:
        return [0]
    _, filters, height, width = conv.shape
    product = Product.choose(conv.target, conv.weight, 1, filters, width)
    row = product.instructions(filters, width, estimate(*conv.weight.shape[1:]))
    weight_bytes = estimate(*conv.weight.shape) * np.dtype(product.weight_type).itemsize
    costs[0] = height * row + FETCH_COST * weight_bytes
    return sorted(costs, key=costs.__getitem__)
