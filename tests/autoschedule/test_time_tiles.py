"""Stencils in time, which the scheduler cuts into skewed tiles."""

import numpy as np
from numpy.testing import assert_array_equal

import tedsl
from tedsl import ops, te


def test_every_tile_has_rows_without_border_tests(rng):
    x = te.placeholder((1500, 2000))

    def cell(u, t, i, j):
        inside = te.all(t > 0, i > 0, i < 1499, j > 0, j < 1999)
        return te.if_then_else(
            inside, (u[t - 1, i - 1, j + 1] + u[t - 1, i + 1, j - 1]) / 2, x[i, j]
        )

    u = te.recurrence((31, *x.shape), cell, name="u")
    last = te.compute(x.shape, lambda i, j: u[30, i, j])
    program = tedsl.lower(ops.schedule(last), [x, last])
    _, *versions = str(program).split("for i.skewed.inner")
    assert versions
    for each in versions:
        stores = [line for line in each.splitlines() if "u[ramp(" in line and "2.0" in line]
        assert any("select(" not in line for line in stores)
    given = rng.random((1500, 2000), "float32")
    expected = given.copy()
    for _ in range(30):
        expected[1:-1, 1:-1] = (expected[:-2, 2:] + expected[2:, :-2]) / np.float32(2)
    assert_array_equal(tedsl.build(program)(given), expected)


def test_a_right_looking_factorisation_keeps_few_of_its_steps():
    n = 2800
    a = te.placeholder((n, n), "float64")

    def cell(steps, k, i, j):
        old = lambda row, column: steps[k - 1, row, column]
        new = old(i, j) - old(i, k - 1) * old(k - 1, j) / old(k - 1, k - 1)
        return te.if_then_else(
            k == 0, a[i, j], te.if_then_else(te.all(i >= k, j >= k), new, old(i, j))
        )

    steps = te.recurrence((n, n, n), cell, "float64")
    last = te.compute((n, n), lambda i, j: steps[n - 1, i, j])
    assert tedsl.lower(ops.schedule(last), [a, last]).memory.workspace_bytes <= 2.1 * n * n * 8
