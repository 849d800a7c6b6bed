"""An index that wraps around is read in contiguous runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import ops, te
from tests.support import fenced

N, M = te.var("n"), te.var("m")


def scheduled(length, count, place, *others):
    x = te.placeholder((3, length))
    y = te.compute((3, count), lambda i, j: x[i, place(j) % length])
    return ops.schedule(y), [x, *others, y]


def called(kernel, length, count, *others):
    x = np.arange(3 * length, dtype="float32").reshape(3, length)
    y = fenced(np.zeros((3, count), "float32"))
    kernel(fenced(x), *others, y)
    return x, y


@pytest.mark.parametrize(("length", "count", "shift"), [(500, 500, 123), (70, 300, -33)])
def test_a_fixed_roll_is_all_vectors(length, count, shift):
    program = tedsl.lower(*scheduled(length, count, lambda j: j + shift))
    x, y = called(tedsl.build(program), length, count)
    assert_array_equal(y, x[:, (np.arange(count) + shift) % length])
    assert "for period" in str(program)


def test_a_free_roll_takes_any_lengths_and_shift():
    shift = te.var("shift")
    kernel = tedsl.build(*scheduled(N, M, lambda j: j + shift, shift))
    for length, count, by in [(1, 40, 0), (3, 100, -7), (300, 300, 299), (5000, 9000, -12_345)]:
        x, y = called(kernel, length, count, by)
        assert_array_equal(y, x[:, (np.arange(count) + by) % length])
    with pytest.raises(tedsl.BoundsError):
        called(kernel, 0, 5, 1)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("length", [333, N], ids=str)
def test_a_ring_buffer_wraps_as_its_integers_do(length, dtype):
    at = te.placeholder((1,), dtype)
    program = tedsl.lower(*scheduled(length, 400, lambda j: j + at[0], at))
    kernel, limits = tedsl.build(program), np.iinfo(dtype)
    for start in (0, 200, limits.min, limits.max - 100):
        starts = np.array([start], dtype)
        x, y = called(kernel, 333, 400, starts)
        assert_array_equal(y, x[:, (np.arange(400, dtype="int32") + starts) % 333])
    assert "for period" in str(program)
