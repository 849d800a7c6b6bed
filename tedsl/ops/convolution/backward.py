"""The gradient of a Winograd convolution, as convolutions.

Deriving it through the transforms would take twice the time of a direct sum's, and would spread a
NaN over its tile.
"""

import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

from tedsl import te
from tedsl.compute.hints import GradientRule
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.declaring.axes import reduce_along
from tedsl.te import Tensor

# How far a 3x3 window reaches past its first element.
_REACH = 2


def with_gradient(result: Tensor, conv: Convolution, convolve: Callable[..., Tensor]) -> Tensor:
    """Gives the result of a 3x3 convolution without strides its rule. `convolve` is `conv2d`."""
    is_alike = conv.bias is None or conv.bias.dtype.widened == conv.data.dtype
    if is_alike and max(conv.padding) <= _REACH:
        inputs = [each for each in (conv.data, conv.weight, conv.bias) if each is not None]
        rule = GradientRule(result.op, inputs, functools.partial(_gradients, conv, convolve))
        result.op.attrs = {**result.op.attrs, "gradient": rule}
    return result


def _gradients(
    conv: Convolution, convolve: Callable[..., Tensor], head: Tensor, wanted: Container[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    weight, (filters, depth, *window) = conv.weight, conv.weight.shape
    if conv.data in wanted:
        turn = lambda c, f, y, x: weight[f, c, _REACH - y, _REACH - x]
        turned = te.compute((depth, filters, *window), turn, "turned")
        with conv.target:
            result = convolve(head, turned, padding=[_REACH - each for each in conv.padding])
        yield conv.data, result
    if weight in wanted:
        data = conv.padded()
        n, h, w = (te.reduce_axis((0, conv.shape[at]), "nchw"[at]) for at in (0, 2, 3))

        def element(f: Any, c: Any, y: Any, x: Any) -> Any:
            return te.sum(head[n, f, h, w] * data[n, c, h + y, w + x], [n, h, w])

        yield weight, te.compute(weight.shape, element, f"d_{weight.name}")
    if conv.bias is not None and conv.bias in wanted:
        yield conv.bias, reduce_along(te.sum, head, conv.shape, [0, 2, 3], f"d_{conv.bias.name}")
