import numpy as np
import pytest

import tedsl
from tedsl import te, tir
from tests.support import build_default


@pytest.fixture
def array(rng):
    return rng.integers(0, 100, (6, 8)).astype("float32")


def scaled(x, factor, name):
    return te.compute(x.shape, lambda *i: x(*i) * factor, name=name)


def beside(a, b):
    (rows, columns), more = a.shape, b.shape[1]
    pick = lambda i, j: te.if_then_else(j < columns, a[i, j], b[i, j - columns])
    return te.compute((rows, columns + more), pick, name="joined")


def test_a_copy_a_slice_and_a_reshape_of_an_input_run_no_loops(array):
    x = te.placeholder((6, 8), name="x")
    copy = te.compute((6, 8), lambda i, j: x[i, j], name="copy")
    rows = te.compute((3, 8), lambda i, j: copy[i + 2, j], name="rows")
    flat = te.compute((24,), lambda i: rows[i // 8, i % 8], name="flat")
    f = build_default(x, te.compute((24,), lambda i: flat[23 - i] + 1.0, name="out"))
    np.testing.assert_array_equal(f(array), array[2:5].ravel()[::-1] + 1)
    assert f.memory.buffers == ()
    assert f.memory.stage_names == ("out",)


def test_a_view_keeps_its_source_alive(array):
    x = te.placeholder((6, 8), name="x")
    t = scaled(x, 2.0, "t")
    tail = te.compute((5, 8), lambda i, j: t[i + 1, j], name="tail")
    u = scaled(t, 3.0, "u")
    f = build_default(x, te.compute((5, 8), lambda i, j: tail[4 - i, j] + u[i, j], name="out"))
    np.testing.assert_array_equal(f(array), array[:0:-1] * 2 + array[:5] * 6)


@pytest.mark.parametrize("rows", [6, te.var("n")])
def test_producers_write_straight_into_nested_concatenations(array, rows):
    x = te.placeholder((rows, 8), name="x")
    a, b, c = (scaled(x, at + 2.0, name) for at, name in enumerate("abc"))
    f = build_default(x, beside(beside(a, b), c))
    np.testing.assert_array_equal(f(array), np.hstack([array * 2, array * 3, array * 4]))
    assert f.memory.stage_names == ("a", "b", "c")
    assert f.memory.buffers == ()


def test_a_part_that_appears_twice_or_is_an_input_is_still_copied(array):
    x = te.placeholder((6, 8), name="x")
    a = scaled(x, 2.0, "a")
    f = build_default(x, beside(beside(a, x), a))
    np.testing.assert_array_equal(f(array), np.hstack([array * 2, array, array * 2]))
    assert f.memory.workspace_bytes == 0


def test_a_producer_that_is_needed_beyond_the_copied_part_keeps_its_own_buffer(array):
    x = te.placeholder((6, 8), name="x")
    a = scaled(x, 2.0, "a")
    left = te.compute((6, 4), lambda i, j: a[i, j], name="left")
    f = build_default(x, left, scaled(a, 3.0, "whole"))
    for actual, expected in zip(f(array), (array[:, :4] * 2, array * 6), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_a_scrambling_copy_is_neither_a_view_nor_slow_to_rule_out(rng):
    x = te.placeholder((997,), name="x")
    t, at = scaled(x, 2.0, "t"), lambda i, j: ((17 * i + 13 * j) % 997 * 19 + 13 * j) % 994
    f = build_default(x, te.compute((1000, 1000), lambda i, j: t[at(i, j)]))
    array = rng.random(997, "float32")
    np.testing.assert_array_equal(f(array), array[at(*np.indices((1000, 1000)))] * 2)


def test_an_intrinsic_keeps_the_compact_operand_that_it_asked_for(array):
    tile = te.placeholder((2, 8), name="tile")
    doubled = scaled(tile, 2.0, "doubled")

    def body(ins, outs):
        code = tir.ir_builder.create()
        value = ins[0].vload([0, 0], "float32x16")
        code.emit(outs[0].vstore([0, 0], value + value))
        return code.get()

    x = te.placeholder((6, 8), name="x")
    a = scaled(x, 2.0, "a")
    out = beside(x, a)
    s = te.create_schedule(out.op)
    s[a].tensorize(s[a].split(a.op.axis[0], 2)[1], te.decl_tensor_intrin(doubled.op, body))
    np.testing.assert_array_equal(tedsl.build(s, [x, out])(array), np.hstack([array, array * 2]))


def test_dead_stages_and_unused_results_take_no_memory(array):
    x = te.placeholder((6, 8), name="x")
    used, _ = te.compute((6, 8), lambda i, j: (x[i, j] + 1.0, te.exp(x[i, j])), name="pair")
    out, dead = scaled(used, 2.0, "out"), scaled(x, 5.0, "dead")
    s = te.create_schedule([out.op, dead.op])
    program = tedsl.lower(s, [x, out])
    assert "exp" not in str(program)
    assert [each.name for each in program.memory.buffers] == [used.name]
    np.testing.assert_array_equal(tedsl.build(program)(array), (array + 1) * 2)


def test_a_reshape_keeps_the_gaps_between_its_sources_rows(rng):
    x = te.placeholder((6, 8), name="x")
    strided = tir.decl_buffer(x.shape, strides=[te.var("pitch"), 1])
    split = te.compute((2, 3, 8), lambda a, b, j: x[3 * a + b, j], name="split")
    out = te.compute(split.shape, lambda a, b, j: split[1 - a, b, j] + 1.0, name="out")
    f = build_default(x, out, binds={x: strided})
    given = rng.random((6, 11), "float32")[:, :8]
    np.testing.assert_array_equal(f(given), given.reshape(2, 3, 8)[::-1] + 1)
    assert f.memory.stage_names == ("out",)
