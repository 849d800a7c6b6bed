"""Stages that read themselves: what they compute, what they store, and what they refuse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import te
from tests.support import build_default


def edit_distance(m, n):
    a, b = te.placeholder((m,), "uint8", "a"), te.placeholder((n,), "uint8", "b")

    def cell(d, i, j):
        changed = d[i - 1, j - 1] + (a[i - 1] != b[j - 1]).astype("int32")
        best = te.min(te.min(d[i - 1, j], d[i, j - 1]) + 1, changed)
        return te.if_then_else(te.any(i.equal(0), j.equal(0)), i + j, best)

    return a, b, te.recurrence((m + 1, n + 1), cell, "int32", "d")


def letters(*words):
    return [np.frombuffer(each, "uint8") for each in words]


def jacobi(steps, n):
    x = te.placeholder((n,), name="x")

    def cell(u, t, i):
        inner = te.if_then_else(
            te.all(i > 0, i < n - 1), (u[t - 1, i - 1] + u[t - 1, i + 1]) / 2, 0
        )
        return te.if_then_else(t.equal(0), x[i], inner)

    u = te.recurrence((steps, n), cell, name="u")
    return x, u, te.compute((n,), lambda i: u[steps - 1, i], "last")


def test_a_wavefront_is_refused_until_it_is_skewed_for_any_size():
    a, b, d = edit_distance(te.var("m"), te.var("n"))
    s = te.create_schedule(d.op)
    i, j = d.op.axis
    with pytest.raises(tedsl.ScheduleError) as refused:
        s[d].parallel(i)
    for part in ("d[1, 1] reads d[0, 1]", "(i=1, j=1)", "(i=0, j=1)", "s[d].skew(i, j, 1)"):
        assert part in str(refused.value)
    wave = s[d].skew(i, j)
    s[d].reorder(wave, i)
    s[d].parallel(i)
    kernel = tedsl.build(s, [a, b, d])
    assert kernel(*letters(b"kitten", b"sitting"))[-1, -1] == 3
    assert kernel(*letters(b"", b"ab")).tolist() == [[0, 1, 2]]


def test_a_refused_order_names_the_skew_that_allows_it():
    _, u, last = jacobi(10, 20)
    s = te.create_schedule(last.op)
    with pytest.raises(tedsl.ScheduleError, match=r"(?s)order `t`, `i` is legal.*skew\(t, i, 1\)"):
        s[u].tile(*u.op.axis, 2, 4)
    s[u].tile(u.op.axis[0], s[u].skew(*u.op.axis), 2, 4)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_a_stencil_whose_last_step_alone_is_read_keeps_two_planes(is_tiled, rng):
    x, u, last = jacobi(50, 64)
    s = te.create_schedule(last.op)
    if is_tiled:
        s[u].vectorize(s[u].tile(u.op.axis[0], s[u].skew(*u.op.axis), 8, 16)[-1])
    kernel = tedsl.build(s, [x, last])
    assert kernel.memory.workspace_bytes == 2 * 64 * 4
    expected = given = rng.random(64, "float32")
    for _ in range(49):
        expected = np.pad((expected[:-2] + expected[2:]) / 2, 1)
    assert_array_equal(kernel(given), expected)


def test_an_axis_runs_downward_if_its_reads_need_that():
    x = te.placeholder((3, n := te.var("n")), "int32", "x")
    y = te.recurrence(
        x.shape, lambda y, i, j: x[i, j] + te.if_then_else(j < n - 1, y[i, j + 1], 0), "int32"
    )
    s = te.create_schedule(y.op)
    outer, inner = s[y].split(y.op.axis[1], 4)
    s[y].reorder(outer, y.op.axis[0], inner)
    s[y].unroll(inner)
    given = np.arange(30, dtype="int32").reshape(3, 10)
    assert_array_equal(tedsl.build(s, [x, y])(given), given[:, ::-1].cumsum(1)[:, ::-1])


def test_reductions_may_stand_anywhere_and_take_calls(rng):
    A, axes = te.placeholder((n := te.var("n"), n), "float64", "A"), []

    def cholesky(L, i, j):
        axes.append(k := te.reduce_axis((0, j), "k"))
        rest = A[i, j] - te.sum(L[i, k] * L[j, k], axis=k)
        return te.if_then_else(j < i, rest / L[j, j], te.if_then_else(j.equal(i), te.sqrt(rest), 0))

    L = te.recurrence(A.shape, cholesky, "float64", "L")
    s = te.create_schedule(L.op)
    s[L].vectorize(s[L].split(axes[0], 4)[1])
    root = rng.random((13, 13))
    given = root @ root.T + np.eye(13)
    assert_allclose(tedsl.build(s, [A, L])(given), np.linalg.cholesky(given), atol=1e-12)


def test_a_reduction_may_stand_inside_another():
    def count(c, i):
        k = te.reduce_axis((0, i), "k")
        r = te.reduce_axis((0, k + 1), "r")
        return te.max(te.sum(c[r], axis=r) + k, axis=k, init=1)

    expected = []
    for i in range(8):
        expected.append(max([1, *(sum(expected[: k + 1]) + k for k in range(i))]))
    assert build_default(te.recurrence((8,), count, "int32"))().tolist() == expected


def test_an_index_from_data_may_be_clamped_to_the_past():
    parent = te.placeholder((5,), "int32", "parent")
    depth = lambda read: te.recurrence(
        (5,), lambda d, i: te.if_then_else(i > 0, d[read(i)] + 1, 0), "int32"
    )
    with pytest.raises(tedsl.DeclarationError, match=r"te\.min"):
        depth(lambda i: parent[i])
    kernel = build_default(parent, depth(lambda i: te.min(parent[i], i - 1)))
    assert kernel(np.array([0, 0, 1, 0, 2], "int32")).tolist() == [0, 1, 2, 1, 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda d, i: d[i] + 1, r"d\[0\] reads d\[0\], which is a cycle"),
        (lambda d, i: d[7 - i], r"d\[4\] reads d\[3\].*d\[0\] reads d\[7\].*cycle"),
        (lambda i: 0, "must take the tensor and 1 indices"),
    ],
)
def test_a_recurrence_that_has_no_order_is_refused(function, message):
    with pytest.raises(tedsl.DeclarationError, match=message):
        te.recurrence((8,), function, name="d")


def lstm_like(steps):
    x, w = te.placeholder((steps, 6), name="x"), te.placeholder((6, 6), name="w")
    h, c = (te.placeholder((steps, 6), name=each) for each in "hc")
    zero, k = te.compute((1, 6), lambda _, i: 0.0, "zero"), te.reduce_axis((0, 6), "k")
    gate = te.compute(x.shape, lambda t, i: te.sum(h[t - 1, k] * w[k, i], axis=k), "gate")
    new_c = te.compute(x.shape, lambda t, i: c[t - 1, i] / 2 + gate[t, i] + x[t, i], "new_c")
    new_h = te.compute(x.shape, lambda t, i: te.tanh(new_c[t, i]), "new_h")
    return x, w, gate, new_c, te.scan([zero, zero], [new_h, new_c], [h, c], inputs=[x])


def test_a_scan_has_several_states_and_a_cell_that_can_be_scheduled(rng):
    x, w, gate, new_c, (hs, _) = lstm_like(te.var("steps"))
    s = te.create_schedule(hs.op)
    outer, inner = s[new_c].split(new_c.op.axis[1], 4)
    s[new_c].vectorize(inner)
    s[new_c].parallel(outer)
    s[gate].compute_at(s[new_c], outer)
    with pytest.raises(tedsl.ScheduleError, match="same time"):
        s[hs].parallel(hs.op.scan_axis)
    given, weights = rng.random((9, 6), "float32"), rng.random((6, 6), "float32") - 0.5
    expected, cell = np.zeros_like(given), 0
    for t in range(1, 9):
        cell = cell / 2 + expected[t - 1] @ weights + given[t]
        expected[t] = np.tanh(cell)
    kernel = tedsl.build(s, [x, w, hs])
    assert_allclose(kernel(given, weights), expected, atol=1e-5)
    # Each update writes straight into its state, and of `c` two steps are kept.
    stored = {each.name: each.bytes for each in kernel.memory.buffers}
    assert stored == {"zero": 24, "scan.v1": 48, "gate": 16}
    namespace = {}
    exec(s.script(), namespace)
    *fresh, _, _, (again, _) = lstm_like(te.var("steps"))
    replayed = tedsl.lower(namespace["schedule"](again), [*fresh, again])
    assert str(replayed) == str(tedsl.lower(s, [x, w, hs]))


def test_a_scan_refuses_to_read_the_present_or_to_show_its_cell():
    state, init = te.placeholder((4, 3), name="state"), te.compute((1, 3), lambda t, i: 1.0)
    with pytest.raises(tedsl.DeclarationError, match="not yet done"):
        te.scan(init, te.compute((4, 3), lambda t, i: state[t, i]), state)
    with pytest.raises(tedsl.DeclarationError, match="does not fit"):
        te.scan(init, te.compute((4, 2), lambda t, i: state[t - 1, i]), state)
    x, w, gate, _, (hs, _) = lstm_like(5)
    with pytest.raises(tedsl.DeclarationError, match="has no values outside its loops"):
        tedsl.lower(te.create_schedule(hs.op), [x, w, gate, hs])


def test_siblings_share_loops_over_different_extents_and_reductions(rng):
    A, k = te.placeholder((9, 20), "int32", "A"), te.reduce_axis((0, 20), "k")
    total = te.compute((9,), lambda i: te.sum(A[i, k], axis=k), "total")
    peak = te.compute((7,), lambda i: te.max(A[i, k], axis=k), "peak")
    s = te.create_schedule([total.op, peak.op])
    s[total].compute_with(s[peak], k)
    s[total].parallel(total.op.axis[0])
    program = tedsl.lower(s, [A, total, peak])
    assert str(program).count("parallel") == 1 and len(program.nests) == 1
    given = rng.integers(-9, 9, (9, 20), "int32")
    sums, peaks = tedsl.build(program)(given)
    assert_array_equal(sums, given.sum(1))
    assert_array_equal(peaks, given.max(1)[:7])


def test_a_stage_of_a_cell_that_shares_later_loops_still_runs_before_its_reader():
    states, k = [te.placeholder((5, 4), "int32") for _ in range(2)], te.reduce_axis((0, 4))
    inits = [te.compute((1, 4), lambda t, i: i + 1) for _ in states]
    total = te.compute((5, 4), lambda t, i: te.sum(states[1][t - 1, k], k))
    added = te.compute((5, 4), lambda t, i: states[0][t - 1, i] + total[t, i])
    doubled = te.compute((5, 4), lambda t, i: states[1][t - 1, i] * 2)
    outputs = te.scan(inits, [added, doubled], states)
    s = te.create_schedule([each.op for each in outputs])
    s[total].compute_with(s[doubled], doubled.op.axis[1])
    assert tedsl.build(s, list(outputs))()[0][:, 0].tolist() == [1, 11, 31, 71, 151]


def test_a_consumer_may_share_loops_only_where_it_reads_the_past():
    A = te.placeholder((8, 8), name="A")
    B = te.compute((8, 8), lambda i, j: A[i, j] + 1, "B")
    C = te.compute((8, 8), lambda i, j: B[i, 7 - j], "C")
    s = te.create_schedule(C.op)
    with pytest.raises(tedsl.ScheduleError, match=r"C\[0, 0\] reads B\[0, 7\]"):
        s[C].compute_with(s[B], B.op.axis[1])
    s[C].compute_with(s[B], B.op.axis[0])
    given = np.arange(64, dtype="float32").reshape(8, 8)
    assert_array_equal(tedsl.build(s, [A, B, C])(given)[1], given[:, ::-1] + 1)


def test_a_reduction_of_a_recurrence_cannot_run_before_it():
    def cell(d, i):
        k = te.reduce_axis((0, i), "k")
        return 1 + te.sum(d[k], axis=k)

    d = te.recurrence((8,), cell, "int32", "d")
    out = te.compute((8,), lambda i: d[i] + 1, "out")
    s = te.create_schedule(out.op)
    for each in (d, *d.op.reductions):
        s[each].compute_at(s[out], out.op.axis[0])
    with pytest.raises(tedsl.ScheduleError, match="must run inside its loops"):
        tedsl.lower(s, [out])
    s[d.op.reductions[0]].compute_root()
    assert tedsl.build(s, [out])().tolist() == [2**i + 1 for i in range(8)]


def test_a_recurrence_cannot_be_attached_inside_itself():
    def cell(d, i, j):
        k = te.reduce_axis((0, i), "k")
        return 1 + te.sum(d[k, j], axis=k)

    d = te.recurrence((8, 4), cell, "int32", "d")
    twice = te.compute(d.shape, lambda i, j: 2 * d[i, j], "twice")
    s = te.create_schedule(twice.op)
    s[twice].compute_with(s[d], d.op.axis[0])
    with pytest.raises(tedsl.ScheduleError, match="is computed inside it"):
        s[d].compute_at(s[d], d.op.axis[0])
