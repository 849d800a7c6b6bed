"""Transposed convolution. Outputs with the same remainders by the strides are an ordinary one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.convolution.any_rank import check_operands, convolved
from tedsl.ops.convolution.choose import conv2d
from tedsl.ops.declaring.checks import check_floats, integers
from tedsl.ops.declaring.operands import converted
from tedsl.ops.declaring.requirements import fixed, operator, require, require_shape
from tedsl.ops.declaring.sizes import Size, simplified
from tedsl.ops.images.windows import Window, checked_windows
from tedsl.te import Tensor


@operator
def conv_transpose(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv`, with PyTorch's arguments. The weight is (in, out / groups, ...)."""
    groups, rank = check_operands("conv_transpose", data, weight, bias, groups), data.ndim - 2
    check_floats("conv_transpose", data)
    kernel = [fixed(each, "the shape of its weights") for each in weight.shape[2:]]
    require(
        len(kernel), "eq", rank, f"the weight {weight.shape} does not fit the data {data.shape}"
    )
    windows = checked_windows("conv_transpose", rank, kernel, stride, padding, dilation)
    extras = integers("conv_transpose", "output_padding", output_padding, rank, 0)
    crops = [
        (w.before, simplified(full_size(w, size) + extra - w.before - w.after))
        for w, size, extra in zip(windows, data.shape[2:], extras, strict=True)
    ]
    return cropped_transpose(data, weight, bias, windows, groups, crops)


def full_size(window: Window, size: Size) -> Size:
    """How many positions the windows reach, with no padding taken off."""
    return simplified((size - 1) * window.stride + window.span)


def cropped_transpose(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    windows: Sequence[Window],
    groups: int,
    crops: Sequence[tuple[Size, Size]],
) -> Tensor:
    """`crops` has, for each axis, how many positions are dropped first, and how many are kept."""
    wide = "float64" if data.dtype == "float64" else "float32"
    x, weight = converted(data, wide), converted(weight, wide)
    channels, width = (fixed(each, "the shape of its weights") for each in weight.shape[:2])
    require(channels % groups, "eq", 0, f"{groups} groups do not divide {channels} channels")
    if bias is not None:
        require_shape(bias.shape, [width * groups], "its bias")
    for _, kept in crops:
        require(kept, "ge", 1, "its pads leave nothing")
    parts = {
        each: _phase_convolution(x, weight, groups, each)
        for each in itertools.product(*map(_phases, windows))
    }

    def element(n: Any, c: Any, *place: Any) -> Any:
        full = [at + before for at, (before, _) in zip(place, crops, strict=True)]
        value = te.const(0, x.dtype)
        for phases, part in parts.items():
            phase, at, tests = 0, [], []
            sides = zip(phases, full, windows, part.shape[2:], crops, strict=True)
            for each, position, window, size, (before, kept) in sides:
                remainder = position % window.stride - each.remainders.start
                phase = phase * len(each.remainders) + remainder
                at.append(position // window.stride - each.lag)
                tests += [remainder >= 0, remainder < len(each.remainders), at[-1] >= 0]
                room = simplified(size - (before + kept - 1) // window.stride + each.lag)
                tests += [] if isinstance(room, int) and room > 0 else [at[-1] < size]
            group, count = c // width, part.shape[1] // (width * groups)
            channel = c + (group * (count - 1) + phase) * width
            value = te.if_then_else(te.all(*tests), part(n, channel, *at), value)
        return (value if bias is None else value + bias(c)).astype(data.dtype)

    shape = (x.shape[0], width * groups, *(size for _, size in crops))
    return te.compute(shape, element, "conv_transpose")


@dataclass(frozen=True)
class _Phases:
    """Along one axis of a transposed convolution: positions `q * stride + r` for these `r`.

    The first `r` takes `taps` weights, from `first` in steps of `step`, each `spacing` inputs
    further back, beginning `lag` back from `q`. Each further `r` takes the next weights along.
    """

    remainders: range
    taps: int
    first: int
    step: int
    spacing: int = 1
    lag: int = 0


def _phases(window: Window) -> list[_Phases]:
    """Those that take any weight. No kernel is filled up with zeros, which would spread a NaN."""
    stride, dilation = window.stride, window.dilation
    if dilation == 1:
        taps, longer = divmod(window.kernel, stride)
        runs = (range(longer), taps + 1), (range(longer, stride), taps)
        return [_Phases(run, count, run.start, stride) for run, count in runs if run and count]
    common = math.gcd(stride, dilation)
    step, found = stride // common, []
    for first in range(min(step, window.kernel)):
        lag, remainder = divmod(first * dilation, stride)
        taps = len(range(first, window.kernel, step))
        found.append(
            _Phases(range(remainder, remainder + 1), taps, first, step, dilation // common, lag)
        )
    return found


def _phase_convolution(x: Tensor, weight: Tensor, groups: int, phases: Sequence[_Phases]) -> Tensor:
    """Each of its groups has the result's channels once for each of these remainders."""
    depth, width = weight.shape[0] // groups, weight.shape[1]
    counts = [len(each.remainders) for each in phases]

    def flipped(f: Any, c: Any, *taps: Any) -> Any:
        group, place = f // (width * math.prod(counts)), []
        for at, (each, tap) in enumerate(zip(phases, taps, strict=True)):
            remainder = f // (width * math.prod(counts[at + 1 :])) % counts[at]
            place.append(each.first + remainder + (each.taps - 1 - tap) * each.step)
        return weight(group * depth + c, f % width, *place)

    shape = (groups * width * math.prod(counts), depth, *(each.taps for each in phases))
    reach = lambda each: (each.taps - 1) * each.spacing
    windows = [Window(each.taps, 1, reach(each), reach(each), each.spacing) for each in phases]
    return convolved(windows, groups, conv2d, x, te.compute(shape, flipped, "flipped"), None)
