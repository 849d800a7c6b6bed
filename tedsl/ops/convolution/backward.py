"""The gradient of a Winograd convolution, as convolutions.

Deriving it through the transforms would take twice the time of a direct sum's, and would spread a
NaN over its tile.
"""

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any

from tedsl import te
from tedsl.compute.hints import GradientRule
from tedsl.ops.convolution.direct import direct
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.declaring.axes import reduce_along
from tedsl.te import Tensor


def with_gradient(result: Tensor, conv: Convolution, convolve: Callable[..., Tensor]) -> Tensor:
    """Gives its rule to an undilated convolution in one group. `convolve` is `conv2d`."""
    if conv.bias is None or conv.bias.dtype.widened == conv.data.dtype:
        inputs = [each for each in (conv.data, conv.weight, conv.bias) if each is not None]
        rule = GradientRule(result.op, inputs, functools.partial(_gradients, conv, convolve))
        result.op.attrs = {**result.op.attrs, "gradient": rule}
    return result


def _gradients(
    conv: Convolution, convolve: Callable[..., Tensor], head: Tensor, wanted: Container[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    weight = conv.weight
    if conv.data in wanted:
        yield conv.data, _by_data(conv, convolve, head)
    if weight in wanted:
        data = conv.padded()
        n, h, w = (te.reduce_axis((0, conv.shape[at]), "nchw"[at]) for at in (0, 2, 3))

        def element(f: Any, c: Any, y: Any, x: Any) -> Any:
            return te.sum(head[n, f, h, w] * data(n, *conv.window(f, h, w, c, y, x)), [n, h, w])

        yield weight, te.compute(weight.shape, element, f"d_{weight.name}")
    if conv.bias is not None and conv.bias in wanted:
        yield conv.bias, reduce_along(te.sum, head, conv.shape, [0, 2, 3], f"d_{conv.bias.name}")


def _by_data(conv: Convolution, convolve: Callable[..., Tensor], head: Tensor) -> Tensor:
    filters, depth, height, width = conv.weight.shape
    rest = [taps - 1 - each for taps, each in zip(conv.kernel * 2, conv.padding, strict=True)]
    if conv.stride != (1, 1) or min(rest) < 0:
        # Of a copy, since the weights may depend on the data too.
        data = te.compute(conv.data.shape, lambda *at: conv.data(*at), conv.data.name)
        return te.gradient(direct(replace(conv, data=data, bias=None), {}), data, head)[0]
    turn = lambda c, f, y, x: conv.weight[f, c, height - 1 - y, width - 1 - x]
    turned = te.compute((depth, filters, height, width), turn, "turned")
    with conv.target:
        return convolve(head, turned, padding=rest)
