"""Sums over triangles, symmetric sums and passes over rows, under `ops.schedule`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te
from tests.fuzz.automatic import with_small_caches

when = te.if_then_else


def over(start, stop, term, reducer=te.sum):
    k = te.reduce_axis((start, stop), "k")
    return reducer(term(k), axis=k)


def run(declare, *arrays, is_free=False, uses="split_terms"):
    sizes = {n: te.var() if is_free else n for each in arrays for n in each.shape}
    inputs = [te.placeholder([sizes[n] for n in x.shape], str(x.dtype)) for x in arrays]
    s = ops.schedule(output := declare(*inputs))
    assert uses in s.script()
    return tedsl.build(s, [*inputs, output])(*arrays)


def dominant(rng, n, dtype="float64"):
    return (rng.random((n, n)) + n * np.eye(n)).astype(dtype)


def lu(a):
    def cell(u, i, j):
        rest = a[i, j] - over(0, te.min(i, j), lambda k: u[i, k] * u[k, j])
        return when(j < i, rest / u[j, j], rest)

    return te.recurrence(a.shape, cell, a.dtype)


def cholesky(a):
    def cell(low, i, j):
        rest = a[i, j] - over(0, j, lambda k: low[i, k] * low[j, k])
        return when(j < i, rest / low[j, j], when(j.equal(i), te.sqrt(rest), 0))

    return te.recurrence(a.shape, cell, a.dtype)


CASES = [(31, "float32", False), (263, "float64", False), (197, "float64", True)]


@pytest.mark.parametrize(("n", "dtype", "is_free"), CASES)
def test_lu(rng, n, dtype, is_free):
    both = run(lu, a := dominant(rng, n, dtype), is_free=is_free)
    product = (np.tril(both, -1) + np.eye(n)) @ np.triu(both)
    assert_allclose(product, a, rtol=0, atol=50 * n * np.finfo(dtype).eps)


@pytest.mark.parametrize(("n", "dtype", "is_free"), CASES)
def test_cholesky(rng, n, dtype, is_free):
    a = (a := dominant(rng, n, dtype)) + a.T
    result = run(cholesky, a, is_free=is_free)
    assert_allclose(result, np.linalg.cholesky(a), rtol=0, atol=20 * n * np.finfo(dtype).eps)


@pytest.mark.parametrize("is_upper", [False, True])
@pytest.mark.parametrize("columns", [(), (45,), (301,)])
def test_solving_a_triangular_system(rng, is_upper, columns):
    def solve(a, b):
        def cell(x, i, *j):
            ends = (i + 1, a.shape[0]) if is_upper else (0, i)
            return (b[(i, *j)] - over(*ends, lambda k: a[i, k] * x[(k, *j)])) / a[i, i]

        return te.recurrence(b.shape, cell, "float64")

    a, b = (np.triu if is_upper else np.tril)(dominant(rng, 203)), rng.random((203, *columns))
    assert_allclose(run(solve, a, b), np.linalg.solve(a, b), atol=1e-14)


@pytest.mark.slow
def test_the_cheapest_order_of_a_chain_of_products(rng):
    def declare(w):
        def cell(c, i, j):
            cut = over(i + 1, j, lambda k: c[i, k] + c[k, j] + w[i] * w[k] * w[j], te.min)
            return when(j > i + 1, cut, 0)

        return te.recurrence((w.shape[0],) * 2, cell, "int32")

    w = rng.integers(1, 30, n := 205, "int32")
    cost = np.zeros((n, n), "int32")
    for i in reversed(range(n)):
        for j in range(i + 2, n):
            k = slice(i + 1, j)
            cost[i, j] = (cost[i, k] + cost[k, j] + w[i] * w[k] * w[j]).min()
    assert_array_equal(run(declare, w), cost)


@pytest.mark.parametrize("is_upper", [False, True])
def test_a_triangular_product_reads_nothing_outside_its_triangle(rng, is_upper):
    def declare(a, b):
        ends = lambda i: (i, a.shape[0]) if is_upper else (0, i + 1)
        return te.compute(b.shape, lambda i, j: over(*ends(i), lambda k: a[i, k] * b[k, j]))

    inside = (np.triu if is_upper else np.tril)(np.ones((190, 190), bool))
    a, b = rng.integers(-9, 9, (190, 190)).astype("float32"), np.ones((190, 77), "float32")
    assert_array_equal(run(declare, np.where(inside, a, np.nan), b), (a * inside) @ b)


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.slow
def test_a_gram_matrix_is_computed_for_one_triangle(rng, is_free):
    gram = lambda x: te.compute(
        (x.shape[1],) * 2, lambda i, j: over(0, x.shape[0], lambda k: x[k, i] * x[k, j])
    )
    x = rng.integers(-9, 9, (90, 131)).astype("float32")
    assert_array_equal(run(gram, x, is_free=is_free, uses="mirror"), x.T @ x)


def test_a_gradient_of_logistic_regression_takes_one_pass_over_its_data(rng):
    def gradient(x, w, y):
        rows, columns = x.shape
        score = te.compute((rows,), lambda i: over(0, columns, lambda k: x[i, k] * w[k]))
        error = te.compute((rows,), lambda i: te.sigmoid(score[i]) - y[i])
        return te.compute((columns,), lambda j: over(0, rows, lambda k: error[k] * x[k, j]))

    columns = 2048 // 8 + 3
    rows = 8 * tedsl.Target("llvm").cache_bytes(2) // (8 * columns) + 13
    x, w, y = (rng.standard_normal(shape) for shape in ((rows, columns), columns, rows))
    result = run(gradient, x, w, y, uses="it reads the rows that are summed next")
    assert_allclose(result, (1 / (1 + np.exp(-x @ w)) - y) @ x, atol=1e-9)


def last(u):
    return te.compute(u.shape[1:], lambda *i: u[(u.shape[0] - 1, *i)])


@pytest.mark.parametrize("is_free", [False, True])
def test_a_scan_of_two_states_is_tiled_in_time(rng, is_free):
    def wave(start):
        shape, (n, m) = (21, *start.shape), start.shape
        u, v = (te.placeholder(shape, "int32") for _ in "uv")
        firsts = [te.compute((1, n, m), lambda t, i, j: start[i, j] * x) for x in (1, 2)]
        pull = lambda t, i, j: when(i > 0, u[t - 1, i - 1, j], 0) - u[t - 1, i, j]
        v1 = te.compute(shape, lambda t, i, j: v[t - 1, i, j] + pull(t, i, j))
        push = lambda t, i, j: when(te.all(i < n - 1, j > 0), v1[t, i + 1, j - 1], 0)
        u1 = te.compute(shape, lambda t, i, j: u[t - 1, i, j] + push(t, i, j))
        return last(te.scan(firsts, [u1, v1], [u, v])[0])

    start = rng.integers(-99, 99, (150, 131), "int32")
    u, v = start.copy(), 2 * start
    for _ in range(20):
        v += np.pad(u[:-1], [(1, 0), (0, 0)]) - u
        u[:-1, 1:] += v[1:, :-1]
    with with_small_caches(2):
        assert_array_equal(run(wave, start, is_free=is_free, uses="steps at a time"), u)


@pytest.mark.parametrize(("shift", "steps_stored"), [(0, 1), (1, 2)])
def test_a_state_is_updated_in_place_unless_a_neighbour_needs_its_old_value(
    rng, shift, steps_stored
):
    a, u = te.placeholder((n := 300,), "int64"), te.placeholder((n, n), "int64")
    total = te.compute((n,), lambda t: over(0, n, lambda k: u[t - 1, k]))
    changed = lambda t, i: (u[t - 1, i - shift] * 3 + total[t]) % 1009
    update = te.compute((n, n), lambda t, i: when(i >= t, changed(t, i), u[t - 1, i]))
    y = last(te.scan(te.compute((1, n), lambda t, i: a[i]), update, u))
    s = te.create_schedule(y.op)
    s[update].vectorize(update.op.axis[1])
    assert f"scan = allocate(int64[{steps_stored * n}])" in str(tedsl.lower(s, [a, y]))
    wanted = (given := rng.integers(0, 99, n)).copy()
    for t in range(1, n):
        wanted[t:] = (wanted[t - shift : n - shift] * 3 + wanted.sum()) % 1009
    assert_array_equal(tedsl.build(s, [a, y])(given), wanted)


def test_recurrences_in_a_scans_cell_get_lanes_and_threads(rng):
    def sweeps(a):
        u = te.placeholder((5, *a.shape), "int32")
        above = lambda d, t, i, j: when(i > 0, d[t, i - 1, j], 0) + u[t - 1, i, j]
        down = te.recurrence(u.shape, above, "int32", "down")
        beside = lambda d, t, i, j: when(j < a.shape[1] - 1, d[t, i, j + 1], 0) + down[t, i, j]
        left = te.recurrence(u.shape, beside, "int32", "left")
        first = te.compute((1, *a.shape), lambda t, i, j: a[i, j])
        return last(te.scan(first, te.compute(u.shape, lambda *i: left[i]), u))

    wanted = a = rng.integers(-9, 9, (203, 301), "int32")
    for _ in range(4):
        wanted = wanted.cumsum(0, "int32")[:, ::-1].cumsum(1, "int32")[:, ::-1]
    assert_array_equal(run(sweeps, a, uses="s[down].vectorize"), wanted)
