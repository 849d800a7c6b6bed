"""What the first trip of a reduction's loop saves changes no result."""

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tests.support import AVX512


def product():
    terms = te.var("terms")
    a, b, k = te.placeholder((12, terms)), te.placeholder((terms, 64)), te.reduce_axis((0, terms))
    c = te.compute((12, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k))
    return ops.schedule(c), [a, b, c]


def test_a_free_sum_is_right_with_any_number_of_blocks(rng):
    kernel = tedsl.build(*product())
    for terms in (0, 1, 256, 257, 600, 40_000):
        a, b = (rng.integers(-3, 4, x).astype("float32") for x in ((12, terms), (terms, 64)))
        np.testing.assert_array_equal(kernel(a, b), a @ b)


def test_a_sum_of_one_block_touches_no_second_tile():
    with tedsl.Target(AVX512):
        assert ".earlier[" in str(tedsl.lower(*product()))


def best(columns, is_last=False, lowest=-np.inf):
    def better(x, y):
        is_preferred = x[0] > y[0] if is_last else x[0] < y[0]
        wins = te.any(x[1] > y[1], te.all(x[1] == y[1], is_preferred))
        return te.if_then_else(wins, x[0], y[0]), te.if_then_else(wins, x[1], y[1])

    nowhere = te.min_value if is_last else te.max_value
    reducer = te.comm_reducer(better, lambda p, v: (nowhere(p), te.const(lowest, v)))
    x, k = te.placeholder((3, columns)), te.reduce_axis((0, columns))
    results = te.compute((3,), lambda i: reducer((k, x[i, k]), k))
    return ops.schedule(results), [x, *results]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("columns", [1000, te.var("columns")])
def test_argmax_breaks_ties_as_declared(columns, is_last, rng):
    x = rng.integers(0, 9, (3, 1000)).astype("float32")
    x[1], x[2, :500] = -np.inf, -np.inf
    positions, _ = tedsl.build(*best(columns, is_last))(x)
    np.testing.assert_array_equal(positions, 999 - x[:, ::-1].argmax(1) if is_last else x.argmax(1))


def test_argmax_compares_no_positions_in_its_loop():
    with tedsl.Target(AVX512):
        loop = str(tedsl.lower(*best(1024))).split("range(1, ")[1].splitlines()[1]
    assert " > " in loop
    assert " < " not in loop


def test_a_first_term_that_loses_to_the_initial_value_is_not_taken():
    x = np.full((3, 1000), -9, "float32")
    x[0, 700] = x[1, 3] = x[1, 900] = 0
    positions, _ = tedsl.build(*best(1000, lowest=0))(x)
    np.testing.assert_array_equal(positions, [700, 3, 2**31 - 1])
