"""Sums of absolute differences that are read as signed bytes, which `psadbw` cannot make."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
@pytest.mark.parametrize("terms", [2, 4, 6, 8, 16, 32])
def test_differences_keep_their_sign(terms, dtype, is_stored, rng):
    a, b = (te.placeholder((9, terms), "uint8") for _ in range(2))
    gap = te.compute(a.shape, lambda *i: (te.max(a[i], b[i]) - te.min(a[i], b[i])).astype("int8"))
    k = te.reduce_axis((0, terms))
    total = te.compute((9,), lambda i: te.sum(gap[i, k].astype(dtype), k))
    s = te.create_schedule(total.op)
    s[total].vectorize(k)
    if is_stored:
        s[gap].compute_at(s[total], total.op.axis[0])
        s[gap].vectorize(gap.op.axis[1])
    else:
        s[gap].compute_inline()
    x, y = rng.integers(0, 64, (9, terms), "uint8"), rng.integers(128, 256, (9, terms), "uint8")
    expected = (y - x).view(np.int8).astype(dtype).sum(1, dtype)
    assert_array_equal(tedsl.build(s, [a, b, total])(x, y), expected)
