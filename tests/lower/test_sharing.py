"""Nests with the same loops are lowered once, and each still computes its own result."""

import numpy as np
import pytest

import tedsl
from tedsl import ops, te


def lowered(args, lanes=None):
    s = te.create_schedule([each.op for each in args if isinstance(each.op, te.ComputeOp)])
    for stage in s.stages if lanes else ():
        if isinstance(stage.op, te.ComputeOp):
            stage.vectorize(stage.split(stage.op.axis[-1], lanes)[1])
    return tedsl.lower(s, args)


def shared(program):
    return [each.name for each in program.nests if each.renaming]


def test_repeated_layers_share_loops_and_keep_their_own_names(rng):
    x = y = te.placeholder((8, 8), name="x")
    for name in "abcd":
        y = te.compute((8, 8), lambda i, j: y[j, i] * 2 + y[i, j], name=name)
    program = lowered([x, y], lanes=4)
    assert shared(program) == ["b", "c", "d"]
    assert "c[ramp(i*8 + j.outer*4, 1, 4)] = " in str(program)
    gathers = {each.stage: each.message.split("`")[1] for each in program.remarks}
    assert gathers == {"a": "x", "b": "a", "c": "b", "d": "c"}
    expected = data = rng.standard_normal((8, 8), "float32")
    for _ in range(4):
        expected = expected.T * 2 + expected
    np.testing.assert_allclose(tedsl.build(program)(data), expected, rtol=1e-6)


def test_layers_that_write_into_one_concatenation_share_loops(rng):
    inputs = [te.placeholder((4, 16)) for _ in range(3)]
    parts = [te.compute((4, 16), lambda i, j: x[i, j] + 1, name="part") for x in inputs]
    program = lowered([*inputs, ops.concatenate(parts, 1)])
    assert shared(program) == ["part", "part"]
    arrays = rng.standard_normal((3, 4, 16), "float32")
    np.testing.assert_array_equal(tedsl.build(program)(*arrays), np.hstack(arrays + 1))


@pytest.mark.parametrize("numbers", [(1.0, 2.0), (0.0, -0.0)])
def test_nests_that_differ_in_a_constant_do_not_share(numbers):
    x = te.placeholder((4,))
    outputs = [te.compute((4,), lambda i: x[i] * number) for number in numbers]
    results = tedsl.build(lowered([x, *outputs]))(np.ones(4, "float32"))
    assert [each.tobytes() for each in results] == [np.full(4, n, "f").tobytes() for n in numbers]


def test_nests_whose_operands_have_other_ranges_do_not_share(rng):
    small, large = te.placeholder((64,), "uint8"), te.placeholder((64,), "int32")
    stored = [te.compute((64,), lambda i: x[i].astype("int32") + 1) for x in (small, large)]
    outputs = [te.compute((64,), lambda i: (x[i] + x[63 - i]) // 3) for x in stored]
    arrays = rng.integers(0, 256, 64, "uint8"), rng.integers(0, 10**9, 64, "int32")
    results = tedsl.build(lowered([small, large, *outputs], lanes=16))(*arrays)
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result, (array.astype("int64") + array[::-1] + 2) // 3)


def test_each_nest_reports_its_own_bad_index():
    x, first, second = te.placeholder((4,)), *(te.placeholder((4,), "int32") for _ in range(2))
    a, b = (
        te.compute((4,), lambda i: x[at[i]], name) for at, name in ((first, "a"), (second, "b"))
    )
    kernel = tedsl.build(lowered([x, first, second, a, b]))
    with pytest.raises(tedsl.BoundsError, match="`b` reads"):
        kernel(np.ones(4, "float32"), np.zeros(4, "int32"), np.full(4, 9, "int32"))
