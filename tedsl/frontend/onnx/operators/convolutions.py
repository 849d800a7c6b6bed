"""Convolutions in any number of dimensions: of floats, quantised values and integers."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.requirements import fixed, require, require_shape
from tedsl.frontend.graph.values import (
    Value,
    as_tensor,
    broadcast_read,
    cast,
    conformed,
    reshaped,
    widened_tensor,
)
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.integer_products import (
    Layer,
    exact_sums,
    in_integers,
    zero_point_of,
)
from tedsl.frontend.onnx.operators.windows import (
    explicitly_padded,
    fitted_windows,
    windows_of,
    with_constant_padding,
)
from tedsl.ops.axes import replaced
from tedsl.ops.conv.choose import conv2d, int8_conv2d
from tedsl.ops.pooling import Window
from tedsl.ops.sizes import Size, simplified
from tedsl.te import Tensor


def conv(node: Node) -> Value:
    return convolution(node, node.value(0), node.value(1), node.optional(2))


def _kernel(node: Node, x: Value, weight: Value, bias: Value | None) -> list[int]:
    filters, depth, *kernel = (fixed(each, "the shape of its weights") for each in weight.shape)
    groups = node.attributes["group"]
    problem = f"the data {list(x.shape)} does not fit the weight {list(weight.shape)}"
    if x.ndim != weight.ndim or groups < 1 or filters % groups:
        raise ModelError(problem)
    require(x.shape[1], "eq", depth * groups, problem)
    if bias is not None:
        require_shape(bias.shape, [filters], "its bias")
    return kernel


def convolution(node: Node, x: Value, weight: Value, bias: Value | None) -> Value:
    """Convolves these operands as the node's attributes say."""
    windows, groups = fitted_windows(node, _kernel(node, x, weight, bias)), node.attributes["group"]
    result = in_integers(_integer_layer(node, windows), x, weight, 0, bias)
    if result is not None:
        return result
    offset = None if bias is None else widened_tensor(bias)
    operands = widened_tensor(x), widened_tensor(weight), offset
    return cast(convolved(node, windows, groups, conv2d, *operands), x.dtype)


def conv_integer(node: Node) -> Value:
    x, weight, zero = node.tensor(0), node.tensor(1), zero_point_of(node, 2)
    windows = fitted_windows(node, _kernel(node, x, weight, None))
    if node.optional(2) is not None and node.known(2) is None:
        x, windows = explicitly_padded(x, windows, broadcast_read(zero, [0] * zero.ndim))
    return exact_sums(_integer_layer(node, windows), x, zero, weight, zero_point_of(node, 3))


def _integer_layer(node: Node, windows: Sequence[Window]) -> Layer:
    groups = node.attributes["group"]

    def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, zero_point: int) -> Tensor:
        return convolved(node, windows, groups, int8_conv2d, x, weight, bias, zero_point=zero_point)

    return Layer(multiply, 1, groups)


def convolved(
    node: Node,
    windows: Sequence[Window],
    groups: int,
    operator: Callable[..., Tensor],
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    """By `operator`, which works in two dimensions: one is an image one row high."""
    zero_point = options.get("zero_point", 0)
    data = conformed(data, replaced(data.shape, 1, weight.shape[1] * groups), "its data")
    if len(windows) > 2:
        batch, count = data.shape[0], simplified(windows[0].count(data.shape[2]))
        data, weight = _without_first_axis(windows[0], count, data, weight, zero_point)
        planes = convolved(node, windows[1:], groups, operator, data, weight, bias, **options)
        return te.compute(
            (batch, planes.shape[1], count, *planes.shape[2:]),
            lambda n, c, at, *rest: planes(n * count + at, c, *rest),
            "volume",
        )
    if len(windows) == 1:
        data, weight = (
            as_tensor(reshaped(x, (*x.shape[:2], 1, x.shape[2]))) for x in (data, weight)
        )
        row = convolved(
            node, [Window(1), *windows], groups, operator, data, weight, bias, **options
        )
        return as_tensor(reshaped(row, (*row.shape[:2], simplified(row.shape[3]))))
    data, windows = with_constant_padding(data, windows, zero_point)
    return node.tunable(
        operator,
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


def conv_transpose(node: Node) -> Value:
    """Outputs that have the same remainders by the strides are an ordinary convolution."""
    x, weight, bias = widened_tensor(node.value(0)), widened_tensor(node.value(1)), node.optional(2)
    channels, width, *kernel = (fixed(each, "the shape of its weights") for each in weight.shape)
    windows, groups = windows_of(node, kernel), node.attributes["group"]
    require(channels % groups, "eq", 0, f"{groups} groups do not divide {channels} channels")
    if bias is not None:
        require_shape(bias.shape, [width * groups], "its bias")
    crops = _crops(node, windows, x.shape[2:])
    parts = {
        each: _phase_convolution(node, x, weight, groups, each)
        for each in itertools.product(*map(_phases, windows))
    }

    def element(n: Any, c: Any, *place: Any) -> Any:
        full = [at + before for at, (before, _) in zip(place, crops, strict=True)]
        value = te.const(0, x.dtype)
        for phases, part in parts.items():
            channel, at, tests = c, [], []
            for each, position, window, size in zip(
                phases, full, windows, part.shape[2:], strict=True
            ):
                remainder = position % window.stride - each.remainders.start
                channel = channel * len(each.remainders) + remainder
                at.append(position // window.stride - each.lag)
                tests += [
                    remainder >= 0,
                    remainder < len(each.remainders),
                    at[-1] >= 0,
                    at[-1] < size,
                ]
            value = te.if_then_else(te.all(*tests), part(n, channel, *at), value)
        return (value if bias is None else value + bias(c)).astype(node.value(0).dtype)

    shape = (x.shape[0], width * groups, *(size for _, size in crops))
    return te.compute(shape, element, "conv_transpose")


def _crops(node: Node, windows: Sequence[Window], sizes: Sequence[Size]) -> list[tuple[Size, Size]]:
    """For each axis, how many positions of the full result are dropped first, and how many kept."""
    get, rank = node.attributes.get, len(windows)
    auto, wanted = get("auto_pad", "NOTSET"), (get("output_shape") or [None] * rank)[-rank:]
    crops = []
    for w, size, extra, kept in zip(
        windows, sizes, get("output_padding") or [0] * rank, wanted, strict=True
    ):
        full = simplified((size - 1) * w.stride + w.span + extra)
        if kept is None and not auto.startswith("SAME"):
            before, kept = w.before, simplified(full - w.before - w.after)
        else:
            kept = simplified(size * w.stride) if kept is None else kept
            total = max(0, fixed(full - kept, "its padding"))
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
        require(kept, "ge", 1, "its pads leave nothing")
        crops.append((before, kept))
    return crops


def _phase_convolution(
    node: Node, x: Tensor, weight: Tensor, groups: int, phases: Sequence[_Phases]
) -> Tensor:
    """It has a channel for each channel of the result and each of these remainders."""
    depth, width = weight.shape[0] // groups, weight.shape[1]
    counts = [len(each.remainders) for each in phases]

    def flipped(f: Any, c: Any, *taps: Any) -> Any:
        channel, place = f // math.prod(counts), []
        for at, (each, tap) in enumerate(zip(phases, taps, strict=True)):
            remainder = f // math.prod(counts[at + 1 :]) % counts[at]
            place.append(each.first + remainder + (each.taps - 1 - tap) * each.step)
        return weight(channel // width * depth + c, channel % width, *place)

    shape = (groups * width * math.prod(counts), depth, *(each.taps for each in phases))
    reach = lambda each: (each.taps - 1) * each.spacing
    windows = [Window(each.taps, 1, reach(each), reach(each), each.spacing) for each in phases]
    return convolved(node, windows, groups, conv2d, x, te.compute(shape, flipped, "flipped"), None)
