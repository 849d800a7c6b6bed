"""Fourier transforms, as products with a constant matrix. A complex number is a last axis of 2."""

import math
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.requirements import fixed, require, require_shape
from tedsl.frontend.graph.values import Value, cast, reshaped, widened_tensor
from tedsl.frontend.onnx.node import Node
from tedsl.ops.axes import checked_axis, replaced, without
from tedsl.ops.sizes import quotient
from tedsl.support.limits import FOURIER_POINTS
from tedsl.te import Tensor


def _matrix(length: int, shape: tuple[int, int, int, int], is_inverse: bool, dtype: str) -> Tensor:
    """Takes `shape[0]` numbers of `shape[1]` parts to `shape[2]` of `shape[3]`, all flattened."""
    if not 0 < length <= FOURIER_POINTS:
        raise ModelError(f"its length is {length}", f"it must be from 1 to {FOURIER_POINTS}")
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


def dft(node: Node) -> Value:
    x, get = cast(node.value(0), "float64"), node.attributes.get
    given = get("axis") if "axis" in node.attributes else (node.integers(2) or [-2])[0]
    axis, is_inverse, is_half = checked_axis("DFT", given, x.ndim), get("inverse"), get("onesided")
    size, parts = (fixed(x.shape[at], "the length of a transform") for at in (axis, -1))
    is_real = is_inverse and is_half
    (length,) = node.integers(1) or [2 * (size - 1) if is_real else size]
    used = min(size, length // 2 + 1 if is_real else length)
    bins, results = length // 2 + 1 if is_half and not is_inverse else length, 1 if is_real else 2
    others = without(x.shape[:-1], [axis])
    row = lambda *i: x(*i[:axis], i[-1] // parts, *i[axis:-1], i[-1] % parts)
    rows = te.compute((*others, used * parts), row, "rows")
    y = node.apply(
        "MatMul", rows, _matrix(length, (used, parts, bins, results), bool(is_inverse), x.dtype)
    )
    element = lambda *i: y(*without(i[:-1], [axis]), i[axis] * results + i[-1])
    result = te.compute((*replaced(x.shape[:-1], axis, bins), results), element, "dft")
    return cast(result, node.value(0).dtype)


def stft(node: Node) -> Value:
    x, window, (step,) = widened_tensor(node.value(0)), node.optional(2), node.integers(1) or [0]
    x = x if x.ndim == 3 else widened_tensor(reshaped(x, (*x.shape, 1)))
    (length,) = node.integers(3) or [
        fixed(x.shape[1] if window is None else window.shape[0], "a frame")
    ]
    parts = fixed(x.shape[2], "the parts of a number")
    if window is not None:
        require_shape(window.shape, [length], "its window")
    require(step, "ge", 1, f"its frame_step is {step}")
    require(x.shape[1], "ge", length, "its signal is shorter than a frame")
    count, bins = (
        quotient(x.shape[1] - length + step, step),
        length // 2 + 1 if node.attributes["onesided"] else length,
    )

    def framed(n: Any, frame: Any, i: Any) -> Any:
        value = x[n, frame * step + i // parts, i % parts]
        return value if window is None else value * window(i // parts)

    frames = te.compute((x.shape[0], count, length * parts), framed, "frames")
    y = node.apply("MatMul", frames, _matrix(length, (length, parts, bins, 2), False, x.dtype))
    return cast(reshaped(y, (x.shape[0], count, bins, 2)), node.value(0).dtype)
