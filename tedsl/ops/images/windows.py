"""The sliding windows of pools and convolutions, in any number of dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tedsl import te
from tedsl.ops.declaring.checks import integers
from tedsl.ops.declaring.requirements import require
from tedsl.ops.declaring.sizes import Size, simplified
from tedsl.ops.moving.movement import padded
from tedsl.te import Tensor


@dataclass(frozen=True)
class Window:
    """How a window slides along one dimension, with `before` and `after` elements of padding."""

    kernel: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, size: Any) -> Any:
        """How many windows there are. Rounding up adds one only if it starts inside the data."""
        slack = self.before + self.after - self.span
        if self.ceil_mode:
            slack = max(slack, min(slack + self.stride - 1, self.before - 1))
        return (size + (slack + self.stride)) // self.stride

    def position(self, window: Any, offset: Any) -> Any:
        return window * self.stride + offset * self.dilation - self.before

    def overlap(self, window: Any, start: Any, stop: Any) -> Any:
        """How many of a window's elements lie in `range(start, stop)`."""
        origin = self.position(window, 0)
        first, last = ((end - origin + self.dilation - 1) // self.dilation for end in (start, stop))
        return te.max(te.min(last, self.kernel) - te.max(first, 0), 0)


def checked_windows(
    name: str,
    rank: int,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool = False,
) -> list[Window]:
    """`padding` is one number, one for each dimension, or all those before and then all after."""
    kernel = integers(name, "kernel_size", kernel, rank, 1)
    stride = kernel if stride is None else integers(name, "stride", stride, rank, 1)
    padding = integers(name, "padding", padding, 2 * rank, 0)
    dilation = integers(name, "dilation", dilation, rank, 1)
    sides = zip(kernel, stride, padding[:rank], padding[rank:], dilation, strict=True)
    return [Window(*side, ceil_mode=bool(ceil_mode)) for side in sides]


def counts_of(windows: Sequence[Window], sizes: Sequence[Size]) -> list[Size]:
    """How many windows there are along each dimension, which must be one or more."""
    counts = [simplified(w.count(size)) for w, size in zip(windows, sizes, strict=True)]
    for window, size, count in zip(windows, sizes, counts, strict=True):
        require(count, "ge", 1, f"a window of {window.span} does not fit in {size}")
    return counts


def with_constant_padding(
    x: Tensor, windows: Sequence[Window], fill: Any
) -> tuple[Tensor, list[Window]]:
    """If the padding is symbolic: the data padded, and windows that need no more."""
    if all(isinstance(side, int) for each in windows for side in (each.before, each.after)):
        return x, list(windows)
    return explicitly_padded(x, windows, fill)


def explicitly_padded(
    x: Tensor, windows: Sequence[Window], fill: Any
) -> tuple[Tensor, list[Window]]:
    widths = [(0, 0), (0, 0), *((each.before, each.after) for each in windows)]
    return padded(x, widths, "constant", fill), [replace(w, before=0, after=0) for w in windows]
