"""Every read is proved in bounds, or checked when the kernel is called or runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import BoundsError, CallError, te
from tests.support import build_default, fenced


def test_an_unguarded_read_names_the_offending_index():
    A = te.placeholder((10,), name="A")
    B = te.compute((10,), lambda i: A[i + 1], name="B")
    with pytest.raises(
        BoundsError, match=r"(?s)test_bounds.py.*at i=9 it reads A\[10\].*if_then_else"
    ):
        build_default(A, B)


def test_a_guard_that_is_one_too_wide_is_refused():
    n = te.var("n")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: te.if_then_else(i + 1 <= n, A[i + 1], 0.0), name="B")
    with pytest.raises(BoundsError, match=r"n=1, i=0|i=0, n=1"):
        build_default(A, B)


def test_only_what_is_demanded_must_be_in_bounds():
    A = te.placeholder((10,), name="A")
    B = te.compute((16,), lambda i: A[i] * 2, name="B")
    C = te.compute((10,), lambda i: B[i] + 1, name="C")
    a = np.arange(10, dtype="float32")
    assert_array_equal(build_default(A, C)(fenced(a)), 2 * a + 1)


def test_a_read_that_is_safe_for_some_sizes_becomes_a_precondition():
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute((4,), lambda i: A[i] + 1, name="B")
    kernel, out = build_default(A, B), np.full(4, 7, "float32")
    with pytest.raises(CallError, match="n >= 4"):
        kernel(np.zeros(3, "float32"), out)
    assert_array_equal(out, 7)
    assert_array_equal(kernel(np.zeros(9, "float32")), np.ones(4))


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("wild", [5, -1, 2**31 - 1, -(2**31)])
def test_a_data_dependent_index_is_checked_as_the_kernel_runs(wild, vectorized):
    table, index = te.placeholder((5,), name="table"), te.placeholder((8,), "int32", "index")
    B = te.compute((8,), lambda i: table[index[i]], name="B")
    s = te.create_schedule(B.op)
    (s[B].vectorize if vectorized else s[B].parallel)(B.op.axis[0])
    kernel = tedsl.build(s, [table, index, B])
    values, positions = fenced(np.arange(5, dtype="float32")), np.arange(8, dtype="int32") % 5
    assert_array_equal(kernel(values, positions), positions)
    positions[6] = wild
    with pytest.raises(BoundsError, match="table"):
        kernel(values, positions)


def test_a_guard_on_data_keeps_a_wild_index_from_being_read():
    table, index = te.placeholder((5,), name="table"), te.placeholder((8,), "int32", "index")
    B = te.compute((8,), lambda i: te.if_then_else(index[i] >= 0, table[index[i]], -1.0), name="B")
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    positions = np.array([0, -9, 4, 2, -1, 1, 3, -(2**30)], "int32")
    result = tedsl.build(s, [table, index, B])(fenced(np.arange(5, dtype="float32")), positions)
    assert_array_equal(result, np.maximum(positions, -1))


def test_a_product_of_sizes_indexes_a_flat_array():
    n, m = te.var("n"), te.var("m")
    A = te.placeholder((n, m), name="A")
    flat = te.compute((n * m,), lambda i: A[i // m, i % m] + 1, name="flat")
    B = te.compute((m, n), lambda j, i: flat[i * m + j], name="B")
    kernel = build_default(A, B)
    for shape in [(3, 5), (0, 2), (2, 0)]:
        a = np.arange(np.prod(shape), dtype="float32").reshape(shape)
        assert_array_equal(kernel(fenced(a)), a.T + 1)


def test_addresses_past_2_to_the_31_elements():
    """The input is untouched zero pages, but for the few elements that are read."""
    rows, columns = 2**16 + 1, 2**15
    A = te.placeholder((rows, columns), "uint8", "A")
    B = te.compute((3, 4), lambda i, j: A[i * 2**15, columns - 4 + j] + A[0, 0], name="B")
    a = np.zeros((rows, columns), "uint8")
    a[:: 2**15, -4:] = np.arange(12).reshape(3, 4)
    assert_array_equal(build_default(A, B)(a), np.arange(12).reshape(3, 4))
