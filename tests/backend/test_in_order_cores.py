"""On an in-order core, a register tile's step makes its loads before its multiply-adds."""

import numpy as np

import tedsl
from tedsl import te
from tedsl.testing import inner_loops

A53 = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53"


def test_all_loads_come_before_the_first_multiply_add(rng):
    A, B = te.placeholder((16, 128), name="A"), te.placeholder((128, 8), name="B")
    k = te.reduce_axis((0, 128), "k")
    C = te.compute((16, 8), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s = te.create_schedule(C.op)
    tile = s[s.cache_write(C, "local")]
    tile.compute_at(s[C], s[C].split(C.op.axis[0], 4)[0])
    outer, inner = tile.split(tile.op.reduce_axis[0], 4)
    rows, columns = tile.op.axis
    tile.reorder(outer, inner, rows, columns)
    tile.unroll(inner)
    tile.unroll(rows)
    tile.vectorize(columns)
    kernel = tedsl.build(s, [A, B, C], A53)
    before, _, after = inner_loops(kernel)[0].text.partition("\tfmla")
    assert "\tld" in before
    assert after.count("\tfmla") == 31
    assert "\tld" not in after
    a, b = rng.standard_normal(A.shape, "float32"), rng.standard_normal(B.shape, "float32")
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)
