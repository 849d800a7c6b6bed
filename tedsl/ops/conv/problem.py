"""A checked convolution, and the stages that every algorithm begins or ends with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tedsl import te
from tedsl.ops.checks import check_bias, check_tensor, integers, refusal
from tedsl.ops.recipe import Group, Recipe
from tedsl.ops.tiling import ceil_div, estimate, parallelize
from tedsl.target import Target
from tedsl.te import Schedule, Tensor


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
        """What tuning records know it by, so neither this text nor a knob's name may change."""
        tensors = (f"{each.dtype}{list(each.shape)}" for each in (self.data, self.weight))
        return (
            f"conv2d({', '.join(tensors)}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}, groups={self.groups})"
        )

    def reduce_axes(self) -> list[Any]:
        """Fresh axes over a filter's channels, rows and columns."""
        pairs = zip(self.weight.shape[1:], ("ci", "kh", "kw"), strict=True)
        return [te.reduce_axis((0, extent), name) for extent, name in pairs]

    def padded(self, n: Any, c: Any, h: Any, w: Any, fill: Any = 0) -> Any:
        """The element at a position in the padded data, or `fill` anywhere outside the data."""
        row, column = h - self.padding[0], w - self.padding[1]
        _, _, height, width = self.data.shape
        inside = te.all(row >= 0, row < height, column >= 0, column < width)
        return te.if_then_else(
            inside, self.data[n, c, row, column], te.const(fill, self.data.dtype)
        )

    def blocked_data(
        self, block: int, size: tuple[Any, Any] | None = None, step: tuple[int, ...] = (1, 1)
    ) -> Tensor:
        """The padded data as NCHWc, every `step`th row and column. Extra channels are zero."""
        batch, channels = self.data.shape[:2]
        height, width = size or self.padded_size

        def element(n: Any, c: Any, h: Any, w: Any, lane: Any) -> Any:
            value = self.padded(n, c * block + lane, h * step[0], w * step[1])
            return te.if_then_else(c * block + lane < channels, value, te.const(0, value.dtype))

        return te.compute(
            (batch, ceil_div(channels, block), height, width, block), element, "data_blocked"
        )

    def schedule_blocked_data(self, s: Schedule, group: Group, blocked: Tensor) -> None:
        """From blocked data it is a copy, if not a view; from NCHW, a transposition in squares."""
        stage = s[blocked]
        n, c, h, w, lane = stage.op.axis
        block = blocked.shape[-1]
        parallelize(stage, [n, c, h], estimate(*blocked.shape))
        if block == 1:
            stage.vectorize(w)
            return
        stage.vectorize(lane)
        if self.data not in group.blocks:
            _, within = stage.split(w, min(block, estimate(blocked.shape[3]) or 1))
            stage.unroll(within)

    def result(self, value: Callable[..., Any], recipe: Recipe) -> Tensor:
        """The NCHW result, with the bias added."""

        def element(n: Any, c: Any, h: Any, w: Any) -> Any:
            return value(n, c, h, w) if self.bias is None else value(n, c, h, w) + self.bias[c]

        return te.compute(self.shape, element, "conv2d", attrs=recipe.attrs)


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
