"""An index that wraps around or bends is read in contiguous runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import ops, te
from tests.support import ARMV7, AVX512, fenced, runnable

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


BENT = {
    "edge": lambda j, n: te.min(te.max(j - 200, 0), n - 1),
    "mirror": lambda j, n: te.min(te.abs(j - 150), n - 1),
    "choice": lambda j, n: te.if_then_else(
        j < 100, 0, te.if_then_else(j - 100 < n, j - 100, n - 1)
    ),
    "two rolls": lambda j, n: ((j + 100) % n + 250) % n,
    "quotient": lambda j, n: j // (400 // n + 1) % n,
}
MEANT = {
    "edge": lambda j, n: np.clip(j - 200, 0, n - 1),
    "mirror": lambda j, n: np.minimum(abs(j - 150), n - 1),
    "choice": lambda j, n: np.clip(j - 100, 0, n - 1),
    "two rolls": lambda j, n: (j + 350) % n,
    "quotient": lambda j, n: j // (400 // n + 1) % n,
}


@pytest.mark.parametrize("name", BENT)
@pytest.mark.parametrize("length", [600, N], ids=str)
def test_long_borders_and_quotients_are_right(length, name):
    x = te.placeholder((3, length))
    y = te.compute((3, length + 400), lambda i, j: x[i, BENT[name](j, length)])
    kernel = tedsl.build(ops.schedule(y), [x, y])
    for size in [1, 7, 600, 9000] if length is N else [length]:
        given, result = called(kernel, size, size + 400)
        assert_array_equal(result, given[:, MEANT[name](np.arange(size + 400), size)])


def test_a_long_clamped_border_has_no_scalar_loop():
    x = te.placeholder((3, N))
    y = te.compute((3, N + 400), lambda i, j: x[i, BENT["edge"](j, N)])
    text = str(tedsl.lower(ops.schedule(y, AVX512), [x, y], target=AVX512))
    assert all("ramp" in line for line in text.splitlines() if " = placeholder[" in line)


def test_a_checked_run_is_right_with_32_bit_pointers():
    x, shift = te.placeholder((3, 298)), te.var("shift")
    y = te.compute((3, 200), lambda i, j: x[i, (j + shift) % N + 1])
    kernel = runnable(tedsl.lower(ops.schedule(y, ARMV7), [x, shift, N, y], target=ARMV7))
    given = np.arange(3 * 298, dtype="float32").reshape(3, 298)
    assert_array_equal(kernel(given, 77, 90), given[:, (np.arange(200) + 77) % 90 + 1])
