"""Softmax and the norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.axes import checked_axes, checked_axis, reduce_along, widened, without
from tedsl.ops.checks import check_tensor, refusal, same_extent
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import estimate, parallelize
from tedsl.target.target import as_target
from tedsl.te import Schedule, Tensor


def softmax(data: Tensor, axis: Any = -1) -> Tensor:
    """`exp(data)`, scaled to sum to one along an axis or several. Large values do not overflow."""
    axes, shifted, stages = _shifted("softmax", data, axis)
    powers = te.compute(data.shape, lambda *i: te.exp(shifted(*i)), "softmax_exp")
    total = reduce_along(te.sum, powers, data.shape, axes, "softmax_sum")
    element = lambda *i: powers(*i) / total(*without(i, axes))
    return _by_rows("softmax", data, axes, element, [*stages, powers, total])


def log_softmax(data: Tensor, axis: Any = -1) -> Tensor:
    """`log(softmax(data))`, which stays finite where the softmax would be zero."""
    axes, shifted, stages = _shifted("log_softmax", data, axis)
    # Each greatest element adds exactly one. Summed apart, they cannot swamp the others.
    is_peak = lambda *i: shifted(*i).equal(0)
    lesser = lambda *i: te.if_then_else(is_peak(*i), 0, te.exp(shifted(*i)))
    peaks = reduce_along(te.sum, is_peak, data.shape, axes, "softmax_peaks")
    rest = reduce_along(te.sum, lesser, data.shape, axes, "softmax_sum")
    logarithm = te.compute(rest.shape, lambda *i: _log1p(rest(*i) + (peaks(*i) - 1)), "softmax_log")
    element = lambda *i: shifted(*i) - logarithm(*without(i, axes))
    return _by_rows("log_softmax", data, axes, element, [*stages, peaks, rest, logarithm])


def _log1p(x: Any) -> Any:
    """`log(1 + x)`, scaled to make up for the rounding of the sum."""
    rounded = 1 + x
    return te.if_then_else(rounded.equal(1), x, te.log(rounded) * (x / (rounded - 1)))


def _shifted(
    name: str, data: Tensor, axis: Any
) -> tuple[list[int], Callable[..., Any], list[Tensor]]:
    _check_floats(name, data)
    axes = checked_axes(name, axis, data.ndim)
    peak = reduce_along(te.max, lambda *i: widened(data(*i)), data.shape, axes, "softmax_max")
    return axes, lambda *i: data(*i) - peak(*without(i, axes)), [peak]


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
    stages = _, mean, _, scale = moments(data, axes, epsilon)

    def element(*i: Any) -> Any:
        row, within = without(i, axes), [i[at] for at in axes]
        value = (data(*i) - mean(*row)) * scale(*row)
        value = value if gamma is None else value * gamma(*within)
        return value if beta is None else value + beta(*within)

    return _by_rows("layer_norm", data, axes, element, stages)


def moments(data: Tensor, axes: Sequence[int], epsilon: float) -> list[Tensor]:
    """The sum, the mean, the sum of squared deviations, and `1 / sqrt(variance + epsilon)`."""
    count = math.prod(data.shape[at] for at in axes)
    total = reduce_along(te.sum, lambda *i: widened(data(*i)), data.shape, axes, "norm_sum")
    mean = te.compute(total.shape, lambda *i: total(*i) / count, "norm_mean")
    deviation = lambda *i: (data(*i) - mean(*without(i, axes))) ** 2
    squares = reduce_along(te.sum, deviation, data.shape, axes, "norm_squares")
    scale = te.compute(mean.shape, lambda *i: te.rsqrt(squares(*i) / count + epsilon), "norm_scale")
    return [total, mean, squares, scale]


def _by_rows(
    name: str,
    data: Tensor,
    axes: Sequence[int],
    element: Callable[..., Any],
    stages: Sequence[Tensor],
) -> Tensor:
    """Where the axes are the last ones, each row goes through every stage while it is in cache."""
    rows = data.ndim - len(axes)

    def apply(s: Schedule, group: Group) -> None:
        stage = s[group.last]
        row = parallelize(stage, stage.op.axis[:rows], 4 * estimate(*data.shape))
        stage.vectorize(stage.op.axis[-1])
        for each in stages:
            s[each].compute_at(stage, row)
            if loops := [*s[each].op.axis[rows:], *s[each].op.reduce_axis]:
                s[each].vectorize(loops[-1])

    has_rows = 0 < rows == min(axes, default=0)
    attrs = Recipe(tuple(stages), as_target(), apply).attrs if has_rows else None
    return te.compute(data.shape, lambda *i: element(*i).astype(data.dtype), name, attrs=attrs)


def _check_floats(name: str, data: Tensor) -> None:
    check_tensor(name, "data", data)
    if not data.dtype.is_float:
        raise refusal(name, f"the data is {data.dtype}", "convert it to a float type first")


def _check_shape(name: str, role: str, tensor: Tensor, shape: Sequence[Any]) -> None:
    check_tensor(name, role, tensor)
    if tensor.ndim != len(shape) or not all(map(same_extent, tensor.shape, shape)):
        raise refusal(name, f"{role} has the shape {tensor.shape}", f"it needs {tuple(shape)}")
