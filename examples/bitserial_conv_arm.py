"""A bit-serial convolution for a Raspberry Pi 3: read its inner loop, then run its machine code.

On any other machine the call goes through an emulator, which the extra `arm` installs.
"""

import numpy as np

import tedsl
from tedsl import ops, te
from tedsl.testing import inner_loops
from tedsl.topi.testing import conv2d_nhwc_python

PI = "llvm -device=arm_cpu -model=bcm2837 -mtriple=armv7l-linux-gnueabihf -mattr=+neon"

# Two bits an activation, and one a weight, which stands for +1 or -1. The ReLU is fused in.
with tedsl.Target(PI):
    data = te.placeholder((1, 56, 56, 64), "uint32", "data")
    weight = te.placeholder((3, 3, 64, 64), "uint32", "weight")
    conv = ops.bitserial_conv2d(data, weight, 1, 1, activation_bits=2, weight_bits=1)
    out = ops.relu(conv)
    kernel = tedsl.build(ops.schedule(out), [data, weight, out])

assembly = kernel.get_source("asm")
loop = next(each for each in inner_loops(kernel) if each.counts["vpadal"])
print(f"{loop.text}\n\n{loop}\n")
for instruction in ("vcnt", "vpadd", "vpadal"):
    assert instruction in assembly
    print(f"{instruction}: {assembly.count(instruction)} in the kernel")

rng = np.random.default_rng(0)
x, w = rng.integers(0, 4, data.shape, np.uint32), rng.integers(0, 2, weight.shape, np.uint32)
expected = conv2d_nhwc_python(x, np.where(w, 1, -1), 1, 1).clip(0)
np.testing.assert_array_equal(kernel(x, w), expected)
where = "in the emulator" if kernel.emulated else "on this CPU"
print(f"\nAll {expected.size:,} results, computed {where}, equal NumPy's.")
