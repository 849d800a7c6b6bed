"""Direct convolution: the sum as it is defined, over an image or over its pixels in one row."""

from collections.abc import Callable
from typing import Any

from tedsl import te
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.declaring.axes import widened
from tedsl.ops.declaring.operands import typical
from tedsl.ops.declaring.sizes import larger
from tedsl.te import Tensor

# A free row that is typically this short leaves much of its last register tile empty.
_SHORT_ROW = 32
# The multiply-adds for each element read or written, at which copying those costs next to nothing.
_WORTH_COPYING = 64


def direct(conv: Convolution, attrs: dict[str, Any]) -> Tensor:
    if _has_short_rows(conv):
        return _as_a_matrix_product(conv, attrs)
    return conv.result(te.compute(conv.shape, window_sum(conv, conv.padded()), "sums", attrs=attrs))


def window_sum(conv: Convolution, data: Tensor) -> Callable[..., Any]:
    """The result at `n, c, h, w`, from padded data."""
    axes = conv.reduce_axes()

    def total(n: Any, c: Any, h: Any, w: Any) -> Any:
        value, weight = data(n, *conv.window(c, h, w, *axes)), conv.weight(c, *axes)
        return te.sum(widened(value) * widened(weight), axis=axes)

    return total


def _has_short_rows(conv: Convolution) -> bool:
    """Whether it is a large pointwise one, whose rows the scheduler cannot join: they are free."""
    (filters, depth, *kernel), width = conv.weight.shape, conv.shape[3]
    is_large = filters * depth >= _WORTH_COPYING * (filters + depth)
    is_short = not isinstance(width, int) and typical(width) <= _SHORT_ROW
    return kernel == [1, 1] and conv.groups == 1 and is_large and is_short


def _as_a_matrix_product(conv: Convolution, attrs: dict[str, Any]) -> Tensor:
    (batch, filters, *sides), data = conv.shape, conv.padded()
    # A side such as `w // 2 - 1` is negative for some sizes, and its product would not be.
    height, width = (larger(each, 0) for each in sides)
    depth, (down, right) = conv.weight.shape[1], conv.stride
    shape = batch, height, width, depth
    image = te.compute(shape, lambda n, h, w, c: data[n, c, h * down, w * right], "pixels")
    flat = batch, height * width, depth
    pixels = te.compute(flat, lambda n, p, c: image[n, p // width, p % width, c], "pixel_rows")
    ci = te.reduce_axis((0, depth), "ci")

    def total(n: Any, p: Any, c: Any) -> Any:
        return te.sum(widened(pixels[n, p, ci]) * widened(conv.weight[c, ci, 0, 0]), axis=ci)

    sums = te.compute((batch, height * width, filters), total, "sums", attrs=attrs)
    shape = batch, height, width, filters
    rows = te.compute(shape, lambda n, h, w, c: sums[n, h * width + w, c], "sum_rows")
    return conv.result(lambda n, c, h, w: rows[n, h, w, c])
