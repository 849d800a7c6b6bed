"""The stages of a bit-serial product: one declaration for every target.

With `x = sum(x_i << i)` and `w = sum(w_j << j)` in bit planes, the dot product of `x` and `w` is
`sum(popcount(x_i & w_j) << (i + j))`. A dense layer is the convolution of one row by a 1x1 kernel.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ir.dtypes import DType
from tedsl.ops.bitserial.counters import counter_for
from tedsl.ops.bitserial.tile import Depth, tile_intrinsic, tiles, word_bytes
from tedsl.ops.declaring.operands import ceil_div, filed
from tedsl.target import Target
from tedsl.te import Tensor


@dataclass(frozen=True, eq=False)
class Product:
    """`data` and `weight` read elements in NHWC and HWIO order, within these shapes.

    `padding` is (top, left, bottom, right). The result is NHWC, or for `is_dense` just WC.
    """

    name: str
    data: Callable[..., Any]
    data_shape: tuple[Any, ...]
    weight: Callable[..., Any]
    weight_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    activation_bits: int
    weight_bits: int
    unipolar: bool
    pack_dtype: DType
    out_dtype: str
    is_dense: bool = False

    @property
    def depth(self) -> Depth:
        rows, columns, channels, _ = self.weight_shape
        run = columns * ceil_div(channels, 8 * word_bytes(self.pack_dtype))
        return Depth(self.activation_bits, self.weight_bits, rows, run, self.pack_dtype)

    @property
    def pixel_size(self) -> int:
        """The elements that hold one bit of every input channel: a whole number of words."""
        return self.depth.run // self.weight_shape[1] * self.depth.parts

    @property
    def padded_size(self) -> tuple[Any, Any]:
        top, left, bottom, right = self.padding
        return self.data_shape[1] + (top + bottom), self.data_shape[2] + (left + right)

    @property
    def shape(self) -> tuple[Any, ...]:
        sides = zip(self.padded_size, self.weight_shape, self.stride, strict=False)
        height, width = ((size - kernel) // step + 1 for size, kernel, step in sides)
        return self.data_shape[0], height, width, self.weight_shape[3]

    @property
    def workload(self) -> str:
        """What tuning records know it by."""
        return (
            f"{self.name}({list(self.data_shape)}, {list(self.weight_shape)}, "
            f"stride={self.stride}, padding={self.padding}, "
            f"bits=({self.activation_bits}, {self.weight_bits}))"
        )

    def packed(self, read: Callable[[Any], Any], bit: Any, element: Any) -> Any:
        """One element of a bit plane of the channels that `read` gives.

        Any order of the channels will do. In this one, neighbouring elements take neighbouring
        channels, so that a vector of them is packed with no shuffles.
        """
        channels, spacing = self.weight_shape[2], self.pixel_size
        parts = []
        for place in range(ceil_div(channels, spacing)):
            channel = place * spacing + element
            value = read(channel)
            is_narrow = value.dtype == "bool" or value.dtype.bits < self.pack_dtype.bits
            value = value.astype(self.pack_dtype) if is_narrow else value
            zero, one, shift = (te.const(each, value.dtype) for each in (0, 1, place))
            part = ((value >> bit.astype(value.dtype)) & one) << shift
            parts.append(te.if_then_else(channel < channels, part, zero))
        return functools.reduce(operator.or_, parts).astype(self.pack_dtype)


def _data_planes(product: Product) -> Tensor:
    """A padded row of a plane is one axis, so that a kernel's row meets one run of words."""
    batch, height, width, _ = product.data_shape
    rows, columns = product.padded_size

    def element(n: Any, bit: Any, h: Any, x: Any) -> Any:
        row, column = h - product.padding[0], x // product.pixel_size - product.padding[1]
        part = product.packed(
            lambda channel: product.data(n, row, column, channel), bit, x % product.pixel_size
        )
        inside = te.all(row >= 0, row < height, column >= 0, column < width)
        return te.if_then_else(inside, part, te.const(0, product.pack_dtype))

    shape = (batch, product.activation_bits, rows, columns * product.pixel_size)
    return te.compute(shape, element, "data_planes")


def _weight_planes(product: Product, depth: Depth, channels: int) -> Tensor:
    filters, words = product.weight_shape[3], product.pixel_size // depth.parts

    def element(co: Any, bit: Any, kh: Any, word: Any, vc: Any, part: Any) -> Any:
        value = product.packed(
            lambda channel: product.weight(kh, word // words, channel, co * channels + vc),
            bit,
            word % words * depth.parts + part,
        )
        return te.if_then_else(co * channels + vc < filters, value, te.const(0, product.pack_dtype))

    shape = (ceil_div(filters, channels), depth.weight_bits, depth.rows, depth.run, channels)
    return te.compute((*shape, depth.parts), element, "weight_planes")


def _activation_sums(product: Product, planes: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of each padded pixel's channels, and the sum of those under each result's kernel."""
    size = product.pixel_size
    bit, part = (
        te.reduce_axis((0, product.activation_bits), "bit"),
        te.reduce_axis((0, size), "part"),
    )

    def of_pixel(n: Any, h: Any, w: Any) -> Any:
        count = te.popcount(planes[n, bit, h, w * size + part]).astype("int32")
        return te.sum(count << bit, axis=[bit, part])

    pixels = te.compute((product.shape[0], *product.padded_size), of_pixel, "pixel_sums")
    kh = te.reduce_axis((0, product.weight_shape[0]), "kh")
    kw = te.reduce_axis((0, product.weight_shape[1]), "kw")

    def of_window(n: Any, h: Any, w: Any) -> Any:
        row, column = h * product.stride[0] + kh, w * product.stride[1] + kw
        return te.sum(pixels[n, row, column], axis=[kh, kw])

    return pixels, te.compute(product.shape[:3], of_window, "window_sums")


def declare(product: Product, target: Target) -> Tensor:
    """The result. Its sums offer the scheduler an intrinsic for one register tile."""
    batch, height, width, filters = product.shape
    counter, size, depth = counter_for(target), product.pixel_size, product.depth
    attrs = filed(product.workload, target)
    pixels, channels = attrs["knobs"].choice(
        "bitserial.tile", tiles(counter, depth, target.vector_registers, width, filters)
    )
    data, weight = _data_planes(product), _weight_planes(product, depth, channels)

    def accumulate(n: Any, h: Any, co: Any, w: Any, vc: Any) -> Any:
        top, left = h * product.stride[0], w * product.stride[1] * size
        return depth.sum(
            lambda bit, kh, word, part: data[n, bit, top + kh, left + word * depth.parts + part],
            lambda bit, kh, word, part: weight[co, bit, kh, word, vc, part],
        )

    attrs["intrinsic"] = tile_intrinsic(counter, depth, pixels, channels)
    shape = batch, height, weight.shape[0], width, channels
    sums = te.compute(shape, accumulate, "sums", attrs=attrs)
    totals = _activation_sums(product, data) if product.unipolar else ()

    def element(n: Any, h: Any, w: Any, c: Any) -> Any:
        value = sums[n, h, c // channels, w, c % channels]
        if totals:
            # A weight counts as 2*w - (2**bits - 1), so one popcount serves both polarities.
            value = 2 * value - (2**product.weight_bits - 1) * totals[-1][n, h, w]
        return value.astype(product.out_dtype)

    if product.is_dense:
        return te.compute((width, filters), lambda m, c: element(0, 0, m, c), product.name)
    return te.compute(product.shape, element, product.name)
