"""Arithmetic on axes and sizes does not wrap where it is compared, widened or used as an index."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tests.support import ARMV7

LENGTH = 1003
BIG = 5_000_000
CASES = pytest.mark.parametrize(
    ("target", "symbolic", "lanes"),
    [("llvm", False, 16), ("llvm", True, 1), (ARMV7, False, 1), (ARMV7, True, 4)],
    ids=["host", "host-symbolic", "armv7", "armv7-symbolic"],
)


def run(function, target, symbolic, lanes):
    """The function of an axis, its extent and a tensor that holds its own indices."""
    n = te.var("n") if symbolic else LENGTH
    A = te.placeholder((n,), "int32", "A")
    results = te.compute((n,), lambda i: function(i, n, A, te))
    s = te.create_schedule(results[0].op)
    s[results[0]].vectorize(s[results[0]].split(results[0].op.axis[0], lanes)[1])
    return tedsl.build(s, [A, *results], target)(np.arange(LENGTH, dtype="int32"))


class Exactly:
    """What the functions of `te` mean on int64 arrays."""

    if_then_else, min, max = np.where, np.minimum, np.maximum


class Identity:
    def __getitem__(self, position):
        return position


def check(function, *case):
    expected = function(np.arange(LENGTH), LENGTH, Identity(), Exactly)
    for at, (actual, right) in enumerate(zip(run(function, *case), expected, strict=True)):
        assert_array_equal(actual, right, f"result {at}")


@CASES
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_comparison_never_wraps(target, symbolic, lanes):
    def tests(i, n, A, m):
        return [
            i * BIG < 0,
            i * i * 9000 < n * 100,
            (i * BIG) // 7 > n * 1000,
            (i * BIG ^ i) >= 0,
            A[i] < i * BIG,
            m.if_then_else(i * i * i * 9 < n, A[i], -1),
            m.if_then_else(i * BIG < 3 * BIG, A[i], -1),
            m.min(i * BIG, n),
            m.max(A[i], 5 - i * BIG),
        ]

    check(tests, target, symbolic, lanes)


@CASES
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_conversion_to_a_wider_type_never_wraps(target, symbolic, lanes):
    def values(i, n, A, m):
        return [
            (i * BIG * n).astype("float64"),
            (i * BIG + 1).astype("float32"),
            (i * BIG // 3).astype("uint64"),
            i * BIG + A[i].astype("int64"),
            (i << 31).astype("bool"),
            m.if_then_else(A[i] > 2, i * BIG, 0).astype("int64"),
        ]

    check(values, target, symbolic, lanes)


@CASES
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_an_index_and_its_guard_agree(target, symbolic, lanes):
    def reads(i, n, A, m):
        return [
            m.if_then_else(i * BIG < n, A[i * BIG], -1),
            A[i * BIG % n],
            A[i * BIG // (BIG + 1)],
        ]

    check(reads, target, symbolic, lanes)


def test_a_product_of_sizes_is_exact():
    rows, columns = te.size_var("rows"), te.size_var("columns")
    area = te.compute((), lambda: (rows * columns).astype("float64"))
    kernel = tedsl.build(te.create_schedule(area.op), [rows, columns, area])
    assert kernel(65_536, 32_769) == 65_536 * 32_769


def test_a_guard_with_a_large_factor_is_proved():
    n = te.var("n")
    X = te.placeholder((n,), name="X")
    Y = te.compute((n,), lambda i: te.if_then_else(i * 100_000 < n, X[i * 100_000], 0))
    assert "checked" not in str(tedsl.lower(te.create_schedule(Y.op), [X, Y]))
