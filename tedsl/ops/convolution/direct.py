"""Direct convolution: the sum as it is defined."""

from typing import Any

from tedsl import te
from tedsl.ops.convolution.problem import Convolution
from tedsl.ops.declaring.axes import widened
from tedsl.te import Tensor


def direct(conv: Convolution, attrs: dict[str, Any]) -> Tensor:
    data, axes = conv.padded(), conv.reduce_axes()

    def total(n: Any, c: Any, h: Any, w: Any) -> Any:
        value, weight = data(n, *conv.window(c, h, w, *axes)), conv.weight(c, *axes)
        return te.sum(widened(value) * widened(weight), axis=axes)

    return conv.result(te.compute(conv.shape, total, "sums", attrs=attrs))
