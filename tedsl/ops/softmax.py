"""Softmax and its relatives."""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import checked_axes, reduce_along, widened, without
from tedsl.ops.declaring.checks import check_floats
from tedsl.ops.declaring.sizes import flat_position
from tedsl.ops.reductions import extreme_position
from tedsl.te import Tensor


def softmax(data: Tensor, axis: Any = -1) -> Tensor:
    """`exp(data)`, scaled to sum to one along an axis or several. Large values do not overflow."""
    axes, shifted = _shifted("softmax", data, axis)
    powers = te.compute(data.shape, lambda *i: te.exp(shifted(*i)), "softmax_exp")
    total = reduce_along(te.sum, powers, data.shape, axes, "softmax_sum")
    element = lambda *i: (powers(*i) * (1 / total(*without(i, axes)))).astype(data.dtype)
    return te.compute(data.shape, element, "softmax")


def log_softmax(data: Tensor, axis: Any = -1) -> Tensor:
    """`log(softmax(data))`, which stays finite where the softmax would be zero."""
    axes, shifted = _shifted("log_softmax", data, axis)
    # Each greatest element adds exactly one. Summed apart, they cannot swamp the others.
    is_peak = lambda *i: shifted(*i).equal(0)
    lesser = lambda *i: te.exp(shifted(*i)) - is_peak(*i)
    peaks = reduce_along(te.sum, is_peak, data.shape, axes, "softmax_peaks")
    rest = reduce_along(te.sum, lesser, data.shape, axes, "softmax_sum")
    logarithm = te.compute(
        rest.shape, lambda *i: te.log1p(rest(*i) + (peaks(*i) - 1)), "softmax_log"
    )
    element = lambda *i: (shifted(*i) - logarithm(*without(i, axes))).astype(data.dtype)
    return te.compute(data.shape, element, "log_softmax")


def _shifted(name: str, data: Tensor, axis: Any) -> tuple[list[int], Callable[..., Any]]:
    check_floats(name, data)
    axes = checked_axes(name, axis, data.ndim)
    peak = reduce_along(te.max, lambda *i: widened(data(*i)), data.shape, axes, "softmax_max")
    peak.op.attrs = {"cancels": True}
    return axes, lambda *i: data(*i) - peak(*without(i, axes))


def hardmax(data: Tensor, axes: Sequence[int]) -> Tensor:
    """One at the first of the greatest elements along these axes, and zero elsewhere."""
    found, sizes = (
        extreme_position(data, axes, te.max, is_last=False),
        [data.shape[at] for at in axes],
    )
    is_first = lambda i: found(*without(i, axes)).equal(
        flat_position([i[at] for at in axes], sizes)
    )
    return te.compute(data.shape, lambda *i: is_first(i).astype(data.dtype), "hardmax")
