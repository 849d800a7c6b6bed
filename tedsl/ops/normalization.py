"""The norms, which scale data by its own statistics or by stored ones."""

from collections.abc import Sequence
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import (
    checked_axes,
    checked_axis,
    mean_along,
    reduce_along,
    reduced,
    replaced,
    widened,
    without,
)
from tedsl.ops.declaring.broadcasting import broadcast_read, elementwise
from tedsl.ops.declaring.checks import check_floats, check_rank, check_tensor, integers, refusal
from tedsl.ops.declaring.requirements import fixed, operator, require, require_shape
from tedsl.ops.declaring.sizes import product, same, same_shape
from tedsl.ops.moving.movement import reshaped
from tedsl.ops.reductions import norm
from tedsl.te import Tensor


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
    check_floats("batch_norm", data)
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
    check_floats("layer_norm", data)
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


def _check_shape(name: str, role: str, tensor: Tensor, shape: Sequence[Any]) -> None:
    check_tensor(name, role, tensor)
    if not same_shape(tensor.shape, shape):
        raise refusal(name, f"{role} has the shape {tensor.shape}", f"it needs {tuple(shape)}")


def _trailing(name: str, data: Tensor, axis: Any, *parameters: Tensor | None) -> list[int]:
    """The axes. Each parameter must broadcast to the data."""
    check_floats(name, data)
    for each in (x for x in parameters if x is not None):
        check_tensor(name, "scale or bias", each)
        sizes = data.shape[max(0, data.ndim - each.ndim) :]
        wanted = [1 if same(a, 1) else b for a, b in zip(each.shape, sizes, strict=False)]
        require_shape(each.shape, wanted, "its scale or bias")
    return sorted(checked_axes(name, axis, data.ndim))


def standardized(
    data: Tensor, gamma: Tensor, beta: Tensor | None, axis: Any, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`layer_norm` with a gamma and a beta that broadcast, and its means and scales."""
    axes = _trailing("layer_norm", data, axis, gamma, beta)
    mean, _, scale = moments(data, axes, epsilon)

    def element(*i: Any) -> Any:
        row = without(i, axes)
        value = (data(*i) - mean(*row)) * scale(*row) * broadcast_read(gamma, i)
        return (value if beta is None else value + broadcast_read(beta, i)).astype(data.dtype)

    kept = lambda each: reduced(data.shape, axes, True, each)
    return te.compute(data.shape, element, "layer_norm"), kept(mean), kept(scale)


@operator
def rms_norm(
    data: Tensor, gamma: Tensor | None = None, axis: Any = -1, epsilon: float = 1e-5
) -> Tensor:
    """Divides by the root mean square along an axis or several. `gamma` broadcasts to the data."""
    axes, x = _trailing("rms_norm", data, axis, gamma), lambda *i: widened(data(*i))
    count = product(data.shape[at] for at in axes)
    squares = reduce_along(te.sum, lambda *i: x(*i) * x(*i), data.shape, axes, "squares")
    scale = te.compute(squares.shape, lambda *i: te.rsqrt(squares(*i) / count + epsilon), "scale")

    def element(*i: Any) -> Any:
        value = x(*i) * scale(*without(i, axes))
        return (value if gamma is None else value * broadcast_read(gamma, i)).astype(data.dtype)

    return te.compute(data.shape, element, "rms_norm")


@operator
def group_norm(
    data: Tensor,
    groups: int,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Scales each image's groups of channels to mean 0 and variance 1.

    `gamma` and `beta` have a value for each channel, or for each group.
    """
    check_floats("group_norm", data)
    check_rank("group_norm", "data", data, 2)
    channels = fixed(data.shape[1], "the number of channels")
    (groups,) = integers("group_norm", "groups", groups, 1, 1)
    require(channels % groups, "eq", 0, f"{groups} groups do not divide {channels} channels")
    width = channels // groups

    def at(parameter: Tensor, c: Any) -> Any:
        check_tensor("group_norm", "scale or bias", parameter)
        step = 1 if same_shape(parameter.shape, [channels]) else width
        require_shape(parameter.shape, [channels // step], "its scale or bias")
        return parameter(c // step)

    grouped = reshaped(data, replaced(data.shape, 1, groups, width)) if width > 1 else data
    mean, _, scale = moments(grouped, [*range(2, grouped.ndim)], epsilon)

    def element(n: Any, c: Any, *place: Any) -> Any:
        value = (data(n, c, *place) - mean[n, c // width]) * scale[n, c // width]
        value = value if gamma is None else value * at(gamma, c)
        return (value if beta is None else value + at(beta, c)).astype(data.dtype)

    return te.compute(data.shape, element, "group_norm")


@operator
def instance_norm(
    data: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    """`group_norm` with a group for each channel."""
    check_rank("instance_norm", "data", data, 2)
    return group_norm(data, fixed(data.shape[1], "the number of channels"), gamma, beta, epsilon)


def over_deviation(data: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """`(data - mean) / (deviation + epsilon)`."""
    mean, squares, _ = moments(data, axes, 0)
    count = product(data.shape[at] for at in axes)

    def element(*i: Any) -> Any:
        row = without(i, axes)
        return (data(*i) - mean(*row)) / (te.sqrt(squares(*row) / count) + epsilon)

    return te.compute(data.shape, lambda *i: element(*i).astype(data.dtype), "normalized")


@operator
def normalize(data: Tensor, axis: int = -1, order: int = 2) -> Tensor:
    """Divides by the `norm` along an axis. A row of zeros stays so."""
    check_floats("normalize", data)
    axis = checked_axis("normalize", axis, data.ndim)
    # float64 holds the square of any float32.
    length = norm(elementwise(lambda x: x.astype("float64"), data), axis, order=order)

    def element(*i: Any) -> Any:
        divisor = length(*without(i, [axis]))
        return te.if_then_else(divisor.equal(0), 0, data(*i) / divisor).astype(data.dtype)

    return te.compute(data.shape, element, "normalized")


@operator
def local_response_norm(
    data: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    """`data / (bias + alpha * mean(data**2)) ** beta`, the mean being over `size` channels."""
    check_floats("local_response_norm", data)
    check_rank("local_response_norm", "data", data, 2)
    k = te.reduce_axis((0, *integers("local_response_norm", "size", size, 1, 1)), "k")

    def nearby(n: Any, c: Any, *place: Any) -> Any:
        at = c + k - (size - 1) // 2
        value = widened(data(n, at, *place))
        return te.sum(value * value, axis=k, where=te.all(at >= 0, at < data.shape[1]))

    squares = te.compute(data.shape, nearby, "squares")
    element = lambda *i: data(*i) / te.power(bias + alpha / size * squares(*i), beta)
    return te.compute(data.shape, lambda *i: element(*i).astype(data.dtype), "lrn")


def training_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running: Sequence[Tensor],
    epsilon: float,
    momentum: float,
) -> tuple[Tensor, ...]:
    """`batch_norm` by the batch's own statistics, and the running ones moved towards those."""
    mean, squares, _ = moments(data, without(range(data.ndim), [1]), epsilon)
    variance = elementwise(lambda total: total / product(without(data.shape, [1])), squares)
    blend = lambda old, new: (old * momentum + new * (1 - momentum)).astype(old.dtype)
    updated = (elementwise(blend, *pair) for pair in zip(running, (mean, variance), strict=True))
    return batch_norm(data, gamma, beta, mean, variance, 1, epsilon), *updated
