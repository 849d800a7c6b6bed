"""Counts the instructions that convolutions execute on ARM, beside the least that they could.

Each kernel's real machine code runs in the emulator, packing and unpacking included. The minimum is
that of the direct algorithm, with nothing but the instruction set's widest exact multiply-add, so
Winograd can go below it.
"""

from dataclasses import dataclass

import numpy as np

import tedsl
from benchmarks.jobs import Convolution
from benchmarks.report import table
from tedsl import ops, te
from tedsl.testing import count_instructions, inner_loops

# For each processor: its target, and the multiply-adds in one instruction by type of data.
PROCESSORS = {
    "ARMv7": ("llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon", {"float32": 4, "uint8": 4}),
    "Cortex-A72": ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72", {"float32": 4, "uint8": 4}),
    "Cortex-A76": ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", {"float32": 4, "uint8": 16}),
}
# Layers of ResNet-18, as (size, in, out, kernel, stride).
LAYERS = ((28, 128, 128, 3, 1), (28, 128, 256, 3, 2), (28, 128, 256, 1, 2))


@dataclass(frozen=True)
class Count:
    per_multiply_add: float
    spills: int


def count(target: str, dtype: str, layer: tuple[int, ...]) -> Count:
    """Runs one layer, and refuses to report on a wrong answer."""
    size, depth, filters, side, stride = layer
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (1, depth, size, size)).astype(dtype)
    weight = rng.integers(-127, 128, (filters, depth, side, side))
    with tedsl.Target(target):
        x = te.placeholder(data.shape, dtype, "x")
        packed = te.constant(weight.astype("int8" if dtype == "uint8" else dtype), "weight")
        y = ops.conv2d(x, packed, stride=stride, padding=side // 2)
        kernel = tedsl.build(ops.schedule(y), [x, y])
    result = np.empty(y.shape, str(y.dtype))
    executed = count_instructions(kernel, data, result)

    padded = np.pad(data[0].astype("float64"), [(0, 0), *[(side // 2, side // 2)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
    expected = np.einsum("chwij,ocij->ohw", windows[:, ::stride, ::stride], weight, optimize=True)
    tolerance = 0 if dtype == "uint8" else 1e-4 * np.abs(expected).max()
    np.testing.assert_allclose(result[0], expected, rtol=0, atol=tolerance)
    hottest = inner_loops(kernel)[0]
    return Count(executed / (result.size * weight[0].size), hottest.spills)


def measure() -> str:
    rows, spills = [], 0
    for name, (target, widths) in PROCESSORS.items():
        for dtype, width in widths.items():
            counts = [count(target, dtype, layer) for layer in LAYERS]
            rows.append(
                [f"{name}, {dtype}", *(f"{x.per_multiply_add * width:.2f}" for x in counts)]
            )
            spills += sum(each.spills for each in counts)
    header = ["", *(Convolution(*each) for each in LAYERS)]
    return f"{table(header, rows)}\n\nSpills in all those hot loops together: {spills}."
