"""A reduction whose condition picks its element runs as one pass over its terms."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tests.support import fenced


def histogram(dtype, bins):
    data = te.placeholder((n := te.var("n"),), dtype, "data")
    k = te.reduce_axis((0, n), "k")
    return data, k, te.compute((bins,), lambda v: te.sum(1, k, data[k].equal(v)), "counts")


def is_scatter(program):
    return any(" = data[" in line for line in str(program).splitlines())


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
@pytest.mark.parametrize("schedule", ["plain", "split", "rfactor", "vectorized"])
def test_a_histogram_skips_values_outside_its_bins(dtype, schedule, rng):
    data, k, counts = histogram(dtype, 10)
    s = te.create_schedule(counts.op)
    if schedule == "split":
        s[counts].parallel(s[counts].split(counts.op.axis[0], 4)[0])
    elif schedule == "rfactor":
        parts = s.rfactor(counts, s[counts].split(k, nparts=3)[0])
        s[parts].parallel(parts.op.axis[0])
    elif schedule == "vectorized":
        s[counts].vectorize(counts.op.axis[0])
    program = tedsl.lower(s, [data, counts])
    assert is_scatter(program) == (schedule != "vectorized") == (not program.remarks)
    given = np.append(rng.integers(-3, 14, 100), 2**32 + 1).astype(dtype)
    output = fenced(np.zeros(10, "int32"))
    tedsl.build(program)(fenced(given), output)
    assert_array_equal(output, [(given == v).sum() for v in range(10)])


def test_a_segment_sum_keeps_its_lanes_and_its_initial_values(rng):
    data, rows = te.placeholder((30,), "int32", "data"), te.placeholder((30, 12), name="rows")
    start, k = te.placeholder((te.var("m"), 12), name="start"), te.reduce_axis((0, 30), "k")
    sums = te.compute(
        start.shape, lambda v, j: te.sum(rows[k, j], k, v + 1 == data[k], init=start[v, j])
    )
    s = te.create_schedule(sums.op)
    s[sums].reorder(k, sums.op.axis[1])
    s[sums].vectorize(sums.op.axis[1])
    program = tedsl.lower(s, [data, rows, start, sums])
    assert is_scatter(program) and "ramp" in str(program)
    ids, values = rng.integers(1, 6, 30, "int32"), rng.random((30, 12), "float32")
    expected = np.ones((5, 12), "float32")
    actual = tedsl.build(program)(ids, values, expected)
    np.add.at(expected, ids - 1, values)
    assert_array_equal(actual, expected)


def test_two_conditions_pick_both_axes(rng):
    data, k = te.placeholder((50, 2), "uint8", "data"), te.reduce_axis((0, 50), "k")
    joint = te.compute((3, 4), lambda a, b: te.sum(1, k, te.all(data[k, 0] == a, data[k, 1] == b)))
    program = tedsl.lower(te.create_schedule(joint.op), [data, joint])
    assert str(program).count(" = data[") == 2
    given, expected = rng.integers(0, 5, (50, 2), "uint8"), np.zeros((5, 5), "int32")
    np.add.at(expected, tuple(given.T), 1)
    assert_array_equal(tedsl.build(program)(given), expected[:3, :4])
