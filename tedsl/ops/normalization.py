"""Softmax and the norms."""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.axes import checked_axes, checked_axis, mean_along, reduce_along, widened, without
from tedsl.ops.checks import check_tensor, refusal
from tedsl.ops.functions import log1p
from tedsl.ops.sizes import product, same_shape
from tedsl.te import Tensor


def softmax(data: Tensor, axis: Any = -1) -> Tensor:
    """`exp(data)`, scaled to sum to one along an axis or several. Large values do not overflow."""
    axes, shifted = _shifted("softmax", data, axis)
    powers = te.compute(data.shape, lambda *i: te.exp(shifted(*i)), "softmax_exp")
    total = reduce_along(te.sum, powers, data.shape, axes, "softmax_sum")
    element = lambda *i: (powers(*i) / total(*without(i, axes))).astype(data.dtype)
    return te.compute(data.shape, element, "softmax")


def log_softmax(data: Tensor, axis: Any = -1) -> Tensor:
    """`log(softmax(data))`, which stays finite where the softmax would be zero."""
    axes, shifted = _shifted("log_softmax", data, axis)
    # Each greatest element adds exactly one. Summed apart, they cannot swamp the others.
    is_peak = lambda *i: shifted(*i).equal(0)
    lesser = lambda *i: te.if_then_else(is_peak(*i), 0, te.exp(shifted(*i)))
    peaks = reduce_along(te.sum, is_peak, data.shape, axes, "softmax_peaks")
    rest = reduce_along(te.sum, lesser, data.shape, axes, "softmax_sum")
    logarithm = te.compute(rest.shape, lambda *i: log1p(rest(*i) + (peaks(*i) - 1)), "softmax_log")
    element = lambda *i: (shifted(*i) - logarithm(*without(i, axes))).astype(data.dtype)
    return te.compute(data.shape, element, "log_softmax")


def _shifted(name: str, data: Tensor, axis: Any) -> tuple[list[int], Callable[..., Any]]:
    _check_floats(name, data)
    axes = checked_axes(name, axis, data.ndim)
    peak = reduce_along(te.max, lambda *i: widened(data(*i)), data.shape, axes, "softmax_max")
    return axes, lambda *i: data(*i) - peak(*without(i, axes))


def batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    """`(data - mean) / sqrt(variance + epsilon) * gamma + beta`, with one of each per channel."""
    _check_floats("batch_norm", data)
    axis = checked_axis("batch_norm", axis, data.ndim)
    for role, each in {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance}.items():
        _check_shape("batch_norm", role, each, [data.shape[axis]])
    scale = te.compute(
        gamma.shape, lambda c: gamma[c] / te.sqrt(widened(variance[c]) + epsilon), "norm_scale"
    )

    def element(*i: Any) -> Any:
        c = i[axis]
        return ((widened(data(*i)) - mean[c]) * scale[c] + beta[c]).astype(data.dtype)

    return te.compute(data.shape, element, "batch_norm")


def layer_norm(
    data: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    axis: Any = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Scales to mean 0 and variance 1 along an axis or several, whose shape gamma and beta have."""
    _check_floats("layer_norm", data)
    axes = sorted(checked_axes("layer_norm", axis, data.ndim))
    for role, each in {"gamma": gamma, "beta": beta}.items():
        if each is not None:
            _check_shape("layer_norm", role, each, [data.shape[at] for at in axes])
    mean, _, scale = moments(data, axes, epsilon)

    def element(*i: Any) -> Any:
        row, within = without(i, axes), [i[at] for at in axes]
        value = (data(*i) - mean(*row)) * scale(*row)
        value = value if gamma is None else value * gamma(*within)
        return (value if beta is None else value + beta(*within)).astype(data.dtype)

    return te.compute(data.shape, element, "layer_norm")


def moments(data: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the sum of squared deviations, and `1 / sqrt(variance + epsilon)`."""
    count = product(data.shape[at] for at in axes)
    mean = mean_along(data, data.dtype, data.shape, axes, "norm")
    deviation = lambda *i: (data(*i) - mean(*without(i, axes))) ** 2
    squares = reduce_along(te.sum, deviation, data.shape, axes, "norm_squares")
    scale = te.compute(mean.shape, lambda *i: te.rsqrt(squares(*i) / count + epsilon), "norm_scale")
    return mean, squares, scale


def _check_floats(name: str, data: Tensor) -> None:
    check_tensor(name, "data", data)
    if not data.dtype.is_float:
        raise refusal(name, f"the data is {data.dtype}", "convert it to a float type first")


def _check_shape(name: str, role: str, tensor: Tensor, shape: Sequence[Any]) -> None:
    check_tensor(name, role, tensor)
    if not same_shape(tensor.shape, shape):
        raise refusal(name, f"{role} has the shape {tensor.shape}", f"it needs {tuple(shape)}")
