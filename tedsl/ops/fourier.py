"""Fourier transforms, as products with a constant matrix. A complex number is a last axis of 2."""

import math
from typing import Any

from tedsl import te
from tedsl.ops.declaring.axes import checked_axis, replaced, widened, without
from tedsl.ops.declaring.checks import check_floats, check_rank, check_tensor, integers, refusal
from tedsl.ops.declaring.operands import converted
from tedsl.ops.declaring.requirements import fixed, operator, require, require_shape
from tedsl.ops.declaring.sizes import quotient
from tedsl.ops.declaring.tunable import tunable
from tedsl.ops.matmul import matmul
from tedsl.ops.moving.movement import reshaped
from tedsl.support.limits import FOURIER_POINTS
from tedsl.te import Tensor


def _matrix(length: int, shape: tuple[int, int, int, int], is_inverse: bool, dtype: str) -> Tensor:
    """Takes `shape[0]` numbers of `shape[1]` parts to `shape[2]` of `shape[3]`, all flattened."""
    if not 0 < length <= FOURIER_POINTS:
        raise refusal("dft", f"its length is {length}", f"it must be from 1 to {FOURIER_POINTS}")
    _, parts, _, results = shape

    def element(row: Any, column: Any) -> Any:
        n, k = row // parts, column // results
        angle = (n * k % length).astype("float64") * ((2 if is_inverse else -2) * math.pi / length)
        turn = column % results - row % parts
        value = te.if_then_else(turn.equal(0), te.cos(angle), te.sin(angle) * turn)
        if results == 1:
            # Half a spectrum stands for the whole: all but its ends have a mirror image.
            value *= te.if_then_else(te.any(n.equal(0), (2 * n).equal(length)), 1, 2)
        return (value / length if is_inverse else value).astype(dtype)

    return te.compute((shape[0] * parts, shape[2] * results), element, "twiddles")


def _parts(name: str, data: Tensor) -> int:
    check_floats(name, data)
    check_rank(name, "data", data, 2)
    parts = fixed(data.shape[-1], "the parts of a number")
    if parts not in (1, 2):
        raise refusal(name, f"the last axis has {parts} elements", "give it 1 if real, or 2")
    return parts


@operator
def dft(
    data: Tensor,
    length: int | None = None,
    axis: int = -2,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    """The transform along an axis, which is first cut or padded to `length`, of up to 8,192.

    The last axis has 1 element for real numbers, or 2 for complex ones. `onesided` gives half the
    spectrum of a real signal, or with `inverse` takes that half.
    """
    parts, x = _parts("dft", data), converted(data, "float64")
    axis = checked_axis("dft", axis, x.ndim)
    require(axis, "lt", x.ndim - 1, "its last axis holds the parts of a number")
    size, is_real = fixed(x.shape[axis], "the length of a transform"), inverse and onesided
    length = (2 * (size - 1) if is_real else size) if length is None else length
    used = min(size, length // 2 + 1 if is_real else length)
    bins, results = length // 2 + 1 if onesided and not inverse else length, 1 if is_real else 2
    others = without(x.shape[:-1], [axis])
    row = lambda *i: x(*i[:axis], i[-1] // parts, *i[axis:-1], i[-1] % parts)
    rows = te.compute((*others, used * parts), row, "rows")
    matrix = _matrix(length, (used, parts, bins, results), bool(inverse), x.dtype)
    y = tunable(matmul, rows if others else reshaped(rows, (1, *rows.shape)), matrix)
    element = lambda *i: y(*(without(i[:-1], [axis]) or [0]), i[axis] * results + i[-1])
    return converted(
        te.compute((*replaced(x.shape[:-1], axis, bins), results), element, "dft"), data.dtype
    )


@operator
def stft(
    data: Tensor, length: int, step: int, window: Tensor | None = None, onesided: bool = True
) -> Tensor:
    """The transforms of frames of [batch, samples, 1 or 2], as [batch, frames, bins, 2]."""
    parts = _parts("stft", data)
    check_tensor("stft", "data", data, "NTP")
    length, step = integers("stft", "its frames' length and step", [length, step], 2, 1)
    if window is not None:
        check_tensor("stft", "window", window)
        require_shape(window.shape, [length], "its window")
    require(data.shape[1], "ge", length, "its signal is shorter than a frame")
    count = quotient(data.shape[1] - length + step, step)
    bins = length // 2 + 1 if onesided else length

    def framed(n: Any, frame: Any, i: Any) -> Any:
        value = widened(data[n, frame * step + i // parts, i % parts])
        return value if window is None else value * window(i // parts)

    frames = te.compute((data.shape[0], count, length * parts), framed, "frames")
    y = tunable(matmul, frames, _matrix(length, (length, parts, bins, 2), False, frames.dtype))
    return converted(reshaped(y, (data.shape[0], count, bins, 2)), data.dtype)
