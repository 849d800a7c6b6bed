"""A stage reads a temporary that dies there. With no arena, it ran in place in its own output."""

import numpy as np
import pytest

import tedsl
from tedsl import te
from tests.lower.memory.test_random_graphs import build_with_parallel_loops_reversed

N = 24
READS = {
    "same": (lambda t, i, j: t[i, j], lambda t: t),
    "reversed": (lambda t, i, j: t[i, N - 1 - j], lambda t: t[:, ::-1]),
    "transposed": (lambda t, i, j: t[j, i], lambda t: t.T),
    "right": (
        lambda t, i, j: te.if_then_else(j < N - 1, t[i, j + 1], 0.0),
        lambda t: np.pad(t[:, 1:], [(0, 0), (0, 1)]),
    ),
    "left": (
        lambda t, i, j: te.if_then_else(j > 0, t[i, j - 1], 0.0),
        lambda t: np.pad(t[:, :-1], [(0, 0), (1, 0)]),
    ),
    "below": (
        lambda t, i, j: te.if_then_else(i < N - 1, t[i + 1, j], 0.0),
        lambda t: np.pad(t[1:], [(0, 1), (0, 0)]),
    ),
    "below left": (
        lambda t, i, j: te.if_then_else(te.all(i < N - 1, j > 0), t[i + 1, j - 1], 0.0),
        lambda t: np.pad(t[1:, :-1], [(0, 1), (1, 0)]),
    ),
}


def fused_lanes(stage, i, j):
    stage.vectorize(stage.split(stage.fuse(i, j), 7)[1])


def vectors_outside(stage, i, j):
    stage.vectorize(stage.split(i, 4)[1])


# Each schedule, with the reads besides "same" that it lets run in place.
SCHEDULES = {
    "serial": (lambda stage, i, j: None, {"right", "below", "below left"}),
    "columns first": (lambda stage, i, j: stage.reorder(j, i), {"right", "below"}),
    "parallel rows": (lambda stage, i, j: stage.parallel(i), {"right"}),
    "parallel columns": (lambda stage, i, j: stage.parallel(j), {"below", "below left"}),
    "vector": (lambda stage, i, j: stage.vectorize(j), {"right", "below", "below left"}),
    "unrolled": (lambda stage, i, j: stage.unroll(j), {"right", "below", "below left"}),
    "fused parallel": (lambda stage, i, j: stage.parallel(stage.fuse(i, j)), set()),
    "fused vector": (fused_lanes, {"below", "below left"}),
    "outer vector": (vectors_outside, {"right"}),
}


def run(x, out, s, array):
    f = build_with_parallel_loops_reversed(s, [x, out])
    return f(array), f.memory


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("read", READS)
def test_a_stage_runs_in_place_exactly_when_its_schedule_allows(rng, read, schedule):
    (declared, reference), (rewrite, allowed) = READS[read], SCHEDULES[schedule]
    x = te.placeholder((N, N), name="x")
    t = te.compute((N, N), lambda i, j: x[i, j] * 2.0, name="t")
    out = te.compute((N, N), lambda i, j: t[i, j] - declared(t, i, j) * 4.0, name="out")
    s = te.create_schedule(out.op)
    rewrite(s[out], *out.op.axis)
    array = rng.integers(0, 1000, (N, N)).astype("float32")
    result, plan = run(x, out, s, array)
    np.testing.assert_array_equal(result, array * 2 - reference(array * 2) * 4)
    assert (plan.workspace_bytes == 0) == (read in {"same", *allowed})


@pytest.mark.parametrize(("depth", "in_place"), [(0, True), (1, False)])
def test_a_reversed_row_runs_in_place_once_an_attached_stage_has_saved_it(rng, depth, in_place):
    x = te.placeholder((N, N), name="x")
    t = te.compute((N, N), lambda i, j: x[i, j] * 2.0, name="t")
    row = te.compute((N, N), lambda i, j: t[i, N - 1 - j] + 1.0, name="row")
    out = te.compute((N, N), lambda i, j: row[i, j] * 4.0, name="out")
    s = te.create_schedule(out.op)
    s[row].compute_at(s[out], out.op.axis[depth])
    s[out].parallel(out.op.axis[0])
    array = rng.random((N, N), "float32")
    result, plan = run(x, out, s, array)
    np.testing.assert_array_equal(result, (array[:, ::-1] * 2 + 1) * 4)
    assert (plan.workspace_bytes == 0) == in_place


def test_a_reduction_does_not_clear_the_element_that_it_is_about_to_read(rng):
    x, k = te.placeholder((N,), "int32", name="x"), te.reduce_axis((0, 3), name="k")
    t = te.compute((N,), lambda i: x[i] * 2, name="t")
    out = te.compute((N,), lambda i: te.sum(t[i] * k, axis=k), name="out")
    array = rng.integers(0, 1000, N, "int32")
    np.testing.assert_array_equal(run(x, out, te.create_schedule(out.op), array)[0], array * 6)


@pytest.mark.parametrize(("dtype", "arena"), [("int8", 1024), ("float64", 3072)])
def test_narrowing_runs_in_place_and_widening_does_not(rng, dtype, arena):
    x = te.placeholder((256,), name="x")
    t = te.compute((256,), lambda i: x[i] * 2.0, name="t")
    cast = te.compute((256,), lambda i: t[i].astype(dtype), name="cast")
    out = te.compute((2,), lambda i: cast[i] + cast[255 - i], name="out")
    s = te.create_schedule(out.op)
    array = rng.integers(0, 30, 256).astype("float32")
    result, plan = run(x, out, s, array)
    np.testing.assert_array_equal(result, 2 * (array[:2] + array[:-3:-1]))
    assert plan.workspace_bytes == arena


def test_a_gather_does_not_run_in_place(rng):
    x, order = te.placeholder((N,), name="x"), te.placeholder((N,), "int32", name="order")
    t = te.compute((N,), lambda i: x[i] * 2.0, name="t")
    out = te.compute((N,), lambda i: t[order[i]], name="out")
    f = tedsl.build(te.create_schedule(out.op), [x, order, out])
    array, indices = rng.random(N, "float32"), rng.permutation(N).astype("int32")
    np.testing.assert_array_equal(f(array, indices), array[indices] * 2)
