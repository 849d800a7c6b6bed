"""A checked convolution, and the stages that every algorithm begins or ends with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tedsl import te
from tedsl.ops.declaring.checks import check_bias, check_tensor, integers, reads_inputs, refusal
from tedsl.ops.declaring.operands import estimate, filed, padded
from tedsl.records.knobs import Knobs
from tedsl.target import Target
from tedsl.te import Tensor


@dataclass(frozen=True, eq=False)
class Convolution:
    """NCHW data and OIHW weights. `padding` is (top, left, bottom, right)."""

    data: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    target: Target

    @property
    def kernel(self) -> tuple[int, int]:
        return self.weight.shape[2], self.weight.shape[3]

    @property
    def padded_size(self) -> tuple[Any, Any]:
        top, left, bottom, right = self.padding
        return self.data.shape[2] + (top + bottom), self.data.shape[3] + (left + right)

    @property
    def shape(self) -> tuple[Any, int, Any, Any]:
        """The result's."""
        sides = zip(self.padded_size, self.kernel, self.dilation, self.stride, strict=True)
        height, width = ((size - (k - 1) * d - 1) // step + 1 for size, k, d, step in sides)
        return self.data.shape[0], self.weight.shape[0], height, width

    @property
    def multiply_adds(self) -> int:
        return estimate(*self.shape, *self.weight.shape[1:])

    @property
    def workload(self) -> str:
        """What tuning records know it by, so this text may not change."""
        tensors = (f"{each.dtype}{list(each.shape)}" for each in (self.data, self.weight))
        return (
            f"conv2d({', '.join(tensors)}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}, groups={self.groups})"
        )

    def reduce_axes(self) -> list[Any]:
        """Fresh axes over a filter's channels, rows and columns."""
        pairs = zip(self.weight.shape[1:], ("ci", "kh", "kw"), strict=True)
        return [te.reduce_axis((0, extent), name) for extent, name in pairs]

    @property
    def knobs(self) -> Knobs:
        return self.attrs["knobs"]

    @cached_property
    def attrs(self) -> dict[str, Any]:
        return filed(self.workload, self.target, not reads_inputs(self.weight))

    def padded(self, size: tuple[Any, Any] | None = None, fill: Any = 0, depth: int = 0) -> Tensor:
        """The data with its border, and more of `fill` up to this size and number of channels."""
        batch, channels = self.data.shape[:2]
        shape = batch, depth or channels, *(size or self.padded_size)
        return padded(self.data, (0, 0, *self.padding[:2]), shape, fill)

    def window(self, c: Any, h: Any, w: Any, ci: Any, kh: Any, kw: Any) -> tuple[Any, Any, Any]:
        """The channel, row and column of the padded data that a weight meets, for one result."""
        group = c // (self.shape[1] // self.groups) if self.groups > 1 else 0
        return (
            group * self.weight.shape[1] + ci,
            h * self.stride[0] + kh * self.dilation[0],
            w * self.stride[1] + kw * self.dilation[1],
        )

    def result(self, value: Callable[..., Any]) -> Tensor:
        """The NCHW result, with the bias added."""

        def element(n: Any, c: Any, h: Any, w: Any) -> Any:
            return value(n, c, h, w) if self.bias is None else value(n, c, h, w) + self.bias[c]

        return te.compute(self.shape, element, "conv2d")


def checked_convolution(
    data: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    target: Target,
) -> Convolution:
    check_tensor("conv2d", "data", data, "NCHW")
    check_tensor("conv2d", "weight", weight, "OIHW")
    if not all(isinstance(each, int) and each > 0 for each in (*weight.shape, data.shape[1])):
        raise refusal(
            "conv2d",
            f"the weight's shape is {weight.shape}, and the data's {data.shape}",
            "channels and kernel sizes must be positive constants",
        )
    (groups,) = integers("conv2d", "groups", groups, 1, 1)
    if data.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise refusal(
            "conv2d",
            f"the data {data.shape} does not fit the weight {weight.shape} in {groups} groups",
            "the weight is (out channels, in channels / groups, height, width)",
        )
    check_bias("conv2d", bias, weight)
    conv = Convolution(
        data,
        weight,
        bias,
        integers("conv2d", "stride", stride, 2, 1),
        integers("conv2d", "padding", padding, 4, 0),
        integers("conv2d", "dilation", dilation, 2, 1),
        groups,
        target,
    )
    if any(isinstance(each, int) and each < 1 for each in conv.shape[2:]):
        raise refusal(
            "conv2d",
            f"the kernel {conv.kernel} is larger than the padded data {conv.padded_size}",
            "pad the data more",
        )
    return conv
