"""Emulated instructions per multiply-add of the bit-serial convolution, beside the fewest possible.

The layer is 1x56x56x64 by 3x3x64x64, and the count includes packing both operands. NEON needs an
`and`, a count and an accumulation for 128 products of bits, so that is the minimum, loads apart.
"""

import numpy as np

import tedsl
from benchmarks.report import table
from tedsl import ops, te
from tedsl.testing import count_instructions
from tedsl.topi.testing import conv2d_nhwc_python

TARGETS = {
    "ARMv7": "llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon",
    "Cortex-A72": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72",
    "Cortex-A76": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76",
}
# (activation bits, weight bits), unipolar, followed by ReLU
CASES = [
    ((1, 1), False, False),
    ((2, 1), False, False),
    ((1, 1), True, False),
    ((2, 1), True, False),
    ((2, 1), True, True),
]
_MINIMUM = 3 / 128


def excess(target: str, bits: tuple[int, int], unipolar: bool, relu: bool) -> float:
    """How many times the minimum the kernel executes. Its result is checked."""
    with tedsl.Target(target):
        data = te.placeholder((1, 56, 56, 64), "uint32", "data")
        weight = te.placeholder((3, 3, 64, 64), "uint32", "weight")
        out = ops.bitserial_conv2d(data, weight, 1, 1, *bits, unipolar=unipolar)
        out = ops.relu(out) if relu else out
        kernel = tedsl.build(ops.schedule(out), [data, weight, out])
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2 ** bits[0], data.shape, np.uint32)
    w = rng.integers(0, 2 ** bits[1], weight.shape, np.uint32)
    result = np.empty(out.shape, np.int16)
    executed = count_instructions(kernel, x, w, result)
    expected = conv2d_nhwc_python(x, 2.0 * w - (2 ** bits[1] - 1) if unipolar else w, 1, 1)
    np.testing.assert_array_equal(result, expected.clip(0) if relu else expected)
    return executed / (result.size * w[..., 0].size * bits[0] * bits[1] * _MINIMUM)


def measure() -> str:
    rows = (
        [
            f"{bits[0]} x {bits[1]}{', unipolar' * unipolar}{', ReLU' * relu}",
            *(f"{excess(target, bits, unipolar, relu):.2f}" for target in TARGETS.values()),
        ]
        for bits, unipolar, relu in CASES
    )
    return table(["activation x weight bits", *TARGETS], rows)
