"""Winograd convolution in integers, for targets that multiply int16 about as fast as int8.

Scaled to whole numbers, the transformed data and weights fit int16. The sums may wrap around in
int32, but they end as a known multiple of the result modulo 2**32, which gives the result exactly
if it is small enough. The weights must prove that it is.
"""

import math
from typing import Any

import numpy as np

from tedsl import te
from tedsl.ops.convolution.cook_toom import Transforms, transforms
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.convolution.tiles import Tiles, possible_tiles
from tedsl.ops.convolution.winograd import results
from tedsl.ops.declaring.operands import ceil_div, estimate, padded, round_up
from tedsl.ops.int8.operands import Operands, extreme_products
from tedsl.te import Tensor

# The square of the denominators' common multiple in F(outputs, 3).
_MULTIPLES = {2: 2**2, 4: 24**2}
# With rows that sum to no more, int8 weights stay within int16 when both sides are transformed.
_ROW_SUM = 15
# The vector instructions that a core runs while one byte arrives from beyond its own caches.
_FETCH_COST = 0.6


def _whole_transforms(outputs: int) -> Transforms:
    exact, scale = transforms(outputs, 3, whole=True), math.isqrt(_MULTIPLES[outputs])
    weight = np.array([[round(each * scale) for each in row] for row in exact.weight])
    moved = np.where(np.abs(weight).sum(axis=1) > _ROW_SUM, 2, 1)
    matrices = np.array(exact.output) * moved, weight // moved[:, None], np.array(exact.data)
    return Transforms(*(tuple(tuple(map(int, row)) for row in each) for each in matrices))


def _twos(number: int) -> int:
    return (number & -number).bit_length() - 1


def exact_sizes(conv: Convolution) -> list[int]:
    """The outputs along a tile's side with which no data can give a wrong result."""
    if not possible_tiles(conv) or conv.weight.dtype != "int8":
        return []
    extremes = extreme_products(conv.weight, str(conv.data.dtype))
    if extremes is None:
        return []
    largest = max(np.abs(each.sum(axis=(1, 2, 3))).max() for each in extremes)
    return [size for size, each in _MULTIPLES.items() if largest < 2 ** (31 - _twos(each))]


def cost(conv: Convolution, outputs: int, operands: Operands) -> float:
    """One image's time in vector instructions: that of F(outputs, 3), or of a direct sum for 0."""
    _, filters, height, width = conv.shape
    depth, target = conv.weight.shape[1], conv.target
    vectors = ceil_div(filters, target.lanes(32))
    if not outputs:
        weight_bytes = estimate(*conv.weight.shape) * np.dtype(operands.weight_type).itemsize
        sums = estimate(height, width, *conv.weight.shape[1:]) * vectors
        return sums * _instructions(operands) + _FETCH_COST * weight_bytes
    tiles = ceil_div(height, outputs) * ceil_div(width, outputs)
    products = tiles * depth * vectors * _instructions(Operands(target, "int16", 0))
    moves = tiles * (8 * ceil_div(depth, max(8, target.lanes(32))) + 12 * vectors)
    return float((outputs + 2) ** 2 * (max(products, 2 * _FETCH_COST * depth * filters) + moves))


def _instructions(operands: Operands) -> float:
    """For each vector of products. Where none also accumulates, widening and adding cost more."""
    is_fused = Operands(operands.target, "uint8", 0, "uint8", "int8").run == 4 or operands.run != 2
    return (3 if operands.group == 2 else 1 if is_fused else 2) / operands.run


def in_integers(conv: Convolution, zero_point: int, outputs: int) -> Tensor:
    """The bias must already take off what the zero point adds."""
    tiles = Tiles(conv, outputs)
    filters, depth = conv.weight.shape[:2]
    depth = round_up(depth, Operands(conv.target, "int16", 0).run)
    data = conv.padded(tiles.data_size, zero_point, depth)
    weight = padded(conv.weight, [0] * 4, (filters, depth, 3, 3), name="weight_pad")
    multiple = results(tiles, data, weight, [_whole_transforms(outputs)] * 2, "int16", "int32")
    return conv.result(lambda *at: _exact_quotient(multiple(*at), _MULTIPLES[outputs]))


def _exact_quotient(multiple: Any, divisor: int) -> Any:
    """An odd factor has an inverse modulo 2**32. A factor of two costs the top bit."""
    twos = _twos(divisor)
    inverse = pow(divisor >> twos, -1, 2**32)
    return (multiple * te.const((inverse + 2**31) % 2**32 - 2**31, "int32")) >> twos
