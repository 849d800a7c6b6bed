import numpy as np
import pytest

import tedsl
from tedsl import te, tir
from tests.support import build_default

N = 40


@pytest.mark.parametrize(
    ("declared", "reference", "arena"),
    [
        (lambda x, i: x[i] + 1.0, lambda x: x + 1, 0),
        (lambda x, i: x[i], lambda x: x, 0),
        (lambda x, i: x[N - 1 - i], lambda x: x[::-1], 4 * N),
        (lambda x, i: x[i] - x[0], lambda x: x - x[0], 4 * N),
    ],
)
def test_an_update_goes_through_the_arena_only_if_it_must(rng, declared, reference, arena):
    x = te.placeholder((N,), name="x")
    y = te.compute((N,), lambda i: declared(x, i), name="y")
    f = build_default(x, y, donate={y: x})
    array = rng.random(N, "float32")
    expected = reference(array.copy())
    f(array, array)
    np.testing.assert_array_equal(array, expected)
    assert (f.memory.argument_bytes, f.memory.workspace_bytes) == (4 * N, arena)


def test_two_updates_that_read_each_others_inputs_see_the_old_values(rng):
    a = te.placeholder((te.var("n"),), name="a")
    b = te.placeholder(a.shape, name="b")
    total = te.compute(a.shape, lambda i: a[i] + b[i], name="total")
    gap = te.compute(a.shape, lambda i: a[i] - b[i], name="gap")
    f = build_default(a, b, total, gap, donate={total: a, gap: b})
    x, y = rng.random((2, N), "float32")
    expected = x + y, x - y
    f(x, y)
    np.testing.assert_array_equal((x, y), expected)


def test_a_reader_of_both_the_old_and_the_new_value_gets_both(rng):
    x = te.placeholder((N,), name="x")
    y = te.compute((N,), lambda i: x[i] * 3.0, name="y")
    change = te.compute((N,), lambda i: y[i] - x[i], name="change")
    array = rng.integers(0, 99, N).astype("float32")
    expected = array * 3, array * 2
    np.testing.assert_array_equal(build_default(x, y, change, donate={y: x})(array), expected)


def test_a_donated_pair_is_one_array_and_another_input_may_be_that_array_too(rng):
    x, other = te.placeholder((N,), name="x"), te.placeholder((N,), name="other")
    y = te.compute((N,), lambda i: x[i] + other[N - 1 - i], name="y")
    f = build_default(x, other, y, donate={y: x})
    array, out = rng.random(N, "float32"), np.zeros(N, "float32")
    with pytest.raises(tedsl.CallError, match="`x` is donated to `y`"):
        f(array, array, out)
    assert not out.any()
    for view in (array, array.repeat(2)[::2]):
        expected = view + view[::-1]
        f(view, view, view)
        np.testing.assert_array_equal(view, expected)


def test_what_an_extern_does_not_write_keeps_the_donated_values(rng):
    x, row = te.placeholder((5, 4)), te.placeholder((4,))
    twice = te.compute((4,), lambda j: row[j] * 2)

    def write_one_row(ins, outs):
        body = tir.ir_builder.create()
        with body.for_range(0, 4) as j:
            body.buffer_ptr(outs[0])[2, j] = ins[0][1, j] + ins[0][2, 3 - j] + ins[1][j]
        return body.get()

    y = te.extern((5, 4), [x, twice], write_one_row, dtype="float32")
    data, new = rng.random((5, 4), "float32"), rng.random(4, "float32")
    expected = data.copy()
    expected[2] = data[1] + data[2, ::-1] + new * 2
    tedsl.build(te.create_schedule(y.op), [x, row, y], donate={y: x})(data, new)
    np.testing.assert_array_equal(data, expected)
