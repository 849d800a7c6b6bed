"""A plain Hamming distance becomes NEON's `vcnt` and `vpadal`, with one split and one vectorize.

On a machine that is not ARM the calls go through an emulator, which the extra `arm` installs.
"""

import numpy as np

import tedsl
from tedsl import te
from tedsl.testing import inner_loops

# How many bits of a query differ from those of each stored code.
codes = te.placeholder((100, 512), "uint8", "codes")
query = te.placeholder((512,), "uint8", "query")
k = te.reduce_axis((0, 512), "k")
distance = te.compute(
    (100,), lambda i: te.sum(te.popcount(codes[i, k] ^ query[k]).astype("uint16"), axis=k)
)

s = te.create_schedule(distance.op)
_, lanes = s[distance].split(k, factor=16)
s[distance].vectorize(lanes)

rng = np.random.default_rng(0)
stored, wanted = rng.integers(0, 256, (100, 512), "uint8"), rng.integers(0, 256, 512, "uint8")
expected = np.unpackbits(stored ^ wanted, axis=1).sum(axis=1)

for target, instructions in [
    ("llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon", {"vcnt", "vpadal"}),
    ("llvm -mtriple=aarch64-linux-gnu", {"cnt", "uadalp"}),
]:
    kernel = tedsl.build(s, [codes, query, distance], target)
    loop = inner_loops(kernel)[0]
    print(f"{target}\n{loop.text}\n")
    assert instructions <= set(loop.counts)
    np.testing.assert_array_equal(kernel(stored, wanted), expected)
