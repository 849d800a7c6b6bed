"""Convolutions in any number of dimensions, as convolutions in two."""

from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ops.convolution.choose import conv2d
from tedsl.ops.declaring.axes import replaced
from tedsl.ops.declaring.broadcasting import Indexed, conformed
from tedsl.ops.declaring.checks import check_rank, check_tensor, integers
from tedsl.ops.declaring.requirements import Misfit, fixed, operator, require, require_shape
from tedsl.ops.declaring.sizes import Size, simplified
from tedsl.ops.declaring.tunable import tunable
from tedsl.ops.images.windows import (
    Window,
    checked_windows,
    counts_of,
    explicitly_padded,
    with_constant_padding,
)
from tedsl.ops.moving.movement import reshaped
from tedsl.te import Tensor


@operator
def conv(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` along every dimension after the batch and the channels, in `groups` of channels.

    `padding` is one number, one for each dimension, or all those before and then all after.
    """
    groups = check_operands("conv", data, weight, bias, groups)
    kernel = kernel_of(data, weight, bias, groups)
    windows = checked_windows("conv", len(kernel), kernel, stride, padding, dilation)
    counts_of(windows, data.shape[2:])
    return convolved(windows, groups, conv2d, data, weight, bias)


def check_operands(
    name: str, data: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> int:
    """Returns the number of groups."""
    check_rank(name, "data", data, 3)
    check_rank(name, "weight", weight, 3)
    if bias is not None:
        check_tensor(name, "bias", bias)
    return integers(name, "groups", groups, 1, 1)[0]


def kernel_of(data: Indexed, weight: Indexed, bias: Indexed | None, groups: int) -> list[int]:
    """The kernel's sizes, if the operands fit one another."""
    filters, depth, *kernel = (fixed(each, "the shape of its weights") for each in weight.shape)
    problem = f"the data {list(data.shape)} does not fit the weight {list(weight.shape)}"
    if data.ndim != weight.ndim or groups < 1 or filters % groups:
        raise Misfit(problem)
    require(data.shape[1], "eq", depth * groups, problem)
    if bias is not None:
        require_shape(bias.shape, [filters], "its bias")
    return kernel


def convolved(
    windows: Sequence[Window],
    groups: int,
    planar: Callable[..., Tensor],
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    """By `planar`, which works in two dimensions: one is an image one row high."""
    zero_point = options.get("zero_point", 0)
    data = conformed(data, replaced(data.shape, 1, weight.shape[1] * groups), "its data")
    if len(windows) > 2:
        batch, count = data.shape[0], simplified(windows[0].count(data.shape[2]))
        data, weight = _without_first_axis(windows[0], count, data, weight, zero_point)
        planes = convolved(windows[1:], groups, planar, data, weight, bias, **options)
        return te.compute(
            (batch, planes.shape[1], count, *planes.shape[2:]),
            lambda n, c, at, *rest: planes(n * count + at, c, *rest),
            "volume",
        )
    if len(windows) == 1:
        data, weight = (reshaped(x, (*x.shape[:2], 1, x.shape[2])) for x in (data, weight))
        row = convolved([Window(1), *windows], groups, planar, data, weight, bias, **options)
        return reshaped(row, (*row.shape[:2], simplified(row.shape[3])))
    data, windows = with_constant_padding(data, windows, zero_point)
    return tunable(
        planar,
        data,
        weight,
        bias,
        stride=[each.stride for each in windows],
        padding=[*(each.before for each in windows), *(each.after for each in windows)],
        dilation=[each.dilation for each in windows],
        groups=groups,
        **options,
    )


def _without_first_axis(
    window: Window, count: Size, data: Tensor, weight: Tensor, fill: int
) -> tuple[Tensor, Tensor]:
    """The first spatial axis's `count` windows join the batch, and their taps the channels."""
    filters, depth, taps, *kernel = weight.shape
    data, (window, *_) = explicitly_padded(data, [window, *(Window(1) for _ in kernel)], fill)

    def stacked(n: Any, c: Any, *rest: Any) -> Any:
        at = window.position(n % count, c // depth % taps)
        return data(n // count, c // (depth * taps) * depth + c % depth, at, *rest)

    return (
        te.compute(
            (simplified(data.shape[0] * count), data.shape[1] * taps, *data.shape[3:]),
            stacked,
            "stacked",
        ),
        te.compute(
            (filters, depth * taps, *kernel),
            lambda f, c, *rest: weight(f, c % depth, c // depth, *rest),
            "stacked_weight",
        ),
    )
