"""Operators on the patches under sliding windows, beyond their maxima and means."""

import math
from collections.abc import Sequence
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import is_inside, reduce_along, reduced, widened
from tedsl.ops.declaring.checks import check_tensor
from tedsl.ops.declaring.operands import converted
from tedsl.ops.declaring.requirements import fixed, operator, require_shape
from tedsl.ops.declaring.sizes import Size, flat_position, product
from tedsl.ops.images.windows import Window, checked_windows, counts_of
from tedsl.te import Tensor


def norms_in(data: Tensor, windows: Sequence[Window] | None, order: float) -> Tensor:
    """The p-norm of each window, or with none of each whole channel."""
    power = lambda *i: te.power(te.abs(data(*i).astype("float64")), float(order))
    root = lambda total: te.power(total, 1 / order).astype(data.dtype)
    axes, sizes = range(2, data.ndim), data.shape[2:]
    if windows is None:
        total = reduce_along(te.sum, power, data.shape, axes, "powers")
        return reduced(data.shape, axes, True, lambda *i: root(total(*i)))
    offsets = [te.reduce_axis((0, each.kernel), f"k{at}") for at, each in enumerate(windows)]

    def powers(n: Any, c: Any, *place: Any) -> Any:
        at = [w.position(p, k) for w, p, k in zip(windows, place, offsets, strict=True)]
        return te.sum(power(n, c, *at), axis=offsets, where=is_inside(at, sizes))

    sums = te.compute((*data.shape[:2], *counts_of(windows, sizes)), powers, "powers")
    return te.compute(sums.shape, lambda *i: root(sums(*i)), "lp_pool")


def maximum_positions(
    x: Tensor, windows: Sequence[Window], maxima: Tensor, is_column_major: bool
) -> Tensor:
    """Where each maximum first occurs, as an index into the flattened input."""
    sizes = x.shape[2:]
    offsets = [te.reduce_axis((0, each.kernel), f"k{at}") for at, each in enumerate(windows)]
    strides = [product(sizes[at + 1 :]) for at in range(len(sizes))]
    volume = te.const(product(sizes), "int64")

    def first(n: Any, c: Any, *place: Any) -> Any:
        at = [w.position(p, k) for w, p, k in zip(windows, place, offsets, strict=True)]
        inside = is_inside(at, sizes)
        is_peak = te.any(x(n, c, *at).equal(maxima(n, c, *place)), te.isnan(x(n, c, *at)))
        flat = flat_position(at, sizes).astype("int64")
        found = te.if_then_else(inside, te.if_then_else(is_peak, flat, volume), volume)
        return te.min(found, axis=offsets)

    within = te.compute(maxima.shape, first, "first")

    def index(n: Any, c: Any, *place: Any) -> Any:
        flat = within(n, c, *place)
        if is_column_major:
            flat = sum(
                flat // strides[k] % sizes[k] * product(sizes[:k]) for k in range(len(sizes))
            )
        return (n * x.shape[1] + c).astype("int64") * volume + flat

    return te.compute(maxima.shape, index, "indices")


@operator
def col2im(
    columns: Tensor,
    sizes: Sequence[Size],
    kernel_size: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
) -> Tensor:
    """Sums [batch, channels * taps, windows] back into images of these sizes, as PyTorch's fold."""
    check_tensor("col2im", "data", columns, "NCL")
    windows = checked_windows("col2im", len(sizes), kernel_size, stride, padding, dilation)
    counts, block = counts_of(windows, sizes), [each.kernel for each in windows]
    batch, taps = columns.shape[0], math.prod(block)
    channels = fixed(columns.shape[1], "the length of a column") // taps
    require_shape(columns.shape, [batch, channels * taps, product(counts)], "its input")
    offsets = [te.reduce_axis((0, each), f"k{at}") for at, each in enumerate(block)]

    def total(n: Any, c: Any, *place: Any) -> Any:
        triples = zip(windows, place, offsets, strict=True)
        starts = [(p + w.before - k * w.dilation, w.stride) for w, p, k in triples]
        at = [start // step for start, step in starts]
        is_taken = te.all(is_inside(at, counts), *((a % step).equal(0) for a, step in starts))
        value = columns(n, c * taps + flat_position(offsets, block), flat_position(at, counts))
        return te.sum(widened(value), axis=offsets, where=is_taken)

    return converted(te.compute((batch, channels, *sizes), total, "image"), columns.dtype)
