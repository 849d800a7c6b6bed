"""The lanes of a tile's dot products are added up together, in the order that each had alone."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tests.support import AARCH64, runnable


def row_sums(reducer, dtype, rows, lanes):
    x, k = te.placeholder((2 * rows, 2 * lanes), dtype), te.reduce_axis((0, 2 * lanes))
    y = te.compute((2 * rows,), lambda i: reducer(x[i, k], k))
    s = te.create_schedule(y.op)
    (tile, row), (step, lane) = s[y].split(y.op.axis[0], rows), s[y].split(k, lanes)
    s[y].reorder(tile, step, row, lane)
    s[y].unroll(row)
    s[y].vectorize(lane)
    return s, [x, y]


@pytest.mark.parametrize("target", ["llvm", AARCH64], ids=["host", "aarch64"])
@pytest.mark.parametrize(("rows", "lanes"), [(2, 2), (3, 4), (5, 16), (8, 8), (7, 64), (19, 16)])
def test_each_sum_rounds_as_it_would_alone(rng, target, rows, lanes):
    s, args = row_sums(te.sum, "float32", rows, lanes)
    given = wanted = rng.standard_normal(args[0].shape, "float32")
    while wanted.shape[1] > 1:
        wanted = np.add(*np.split(wanted, 2, axis=1))
    assert_array_equal(runnable(tedsl.lower(s, args, target=target))(given), wanted[:, 0])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float64"])
def test_maxima_of_any_width_are_joined(rng, dtype):
    s, args = row_sums(te.max, dtype, 6, 16)
    given = rng.integers(0, 100, args[0].shape).astype(dtype)
    assert "shuffle" in str(tedsl.lower(s, args))
    assert_array_equal(tedsl.build(s, args)(given), given.max(1))
