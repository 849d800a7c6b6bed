"""The partial tiles of a transposition."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tests.support import fenced, runnable

AVX512 = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"


def in_squares(x, element, side, target):
    y = te.compute(x.shape[::-1], element, name="y")
    s = te.create_schedule(y.op)
    *_, columns, lanes = s[y].tile(*y.op.axis, side, side)
    s[y].unroll(columns)
    s[y].vectorize(lanes)
    return tedsl.lower(s, [x, y], target=target)


def free_matrix(dtype):
    return te.placeholder((te.var("m"), te.var("n")), dtype, "x")


def test_edges_are_shuffled_like_full_tiles():
    x = free_matrix("float32")
    program = in_squares(x, lambda j, i: x[i, j], 16, AVX512)
    assert str(program).count("allocate(float32[256])") == 2 * 3
    assert "dropped" not in str(program.remarks)


@pytest.mark.parametrize(("dtype", "side"), [("float32", 8), ("int32", 16), ("uint8", 16)])
def test_every_shape_of_edge_is_right_and_touches_nothing_outside(dtype, side, rng):
    x = free_matrix(dtype)
    f = runnable(in_squares(x, lambda j, i: (100 // (x[i, j] + 1)).astype(dtype), side, "llvm"))
    for m, n in itertools.product([*range(side + 2), 2 * side + 5], repeat=2):
        given = rng.integers(0, 99, (m, n)).astype(dtype)
        result = fenced(np.zeros((n, m), dtype), m % 2)
        f(fenced(given, n % 2), result)
        assert_array_equal(result, 100 // (given.T + 1))
