import pytest

import tedsl
from tedsl import te
from tests.visualize import programs
from tests.visualize.programs import HASWELL


def loops_of(program, *arguments, **options):
    return tedsl.visualize_ir(*program, target=HASWELL).loops(*arguments, **options)


def test_loops_go_outward_with_the_bytes_that_each_touches():
    loops = loops_of(programs.register_tile(4, 8))
    assert [(each.text, each.trips) for each in loops] == [
        ("for k in range(100):", 100),
        ("for j.outer in range(4):", 4),
        ("for i.outer in range(4):", 4),
    ]
    assert [each.bytes for each in loops] == [
        {"C.local": 128, "A": 1600, "B": 3200},
        {"C.local": 128, "A": 1600, "B": 12800, "C": 512},
        {"C.local": 128, "A": 6400, "B": 12800, "C": 2048},
    ]
    assert str(loops).splitlines()[1].split()[4:6] == ["100", "128"]


def test_tails_and_masked_lanes_are_not_counted():
    outermost = loops_of(programs.matmul())[-1]
    assert outermost.bytes == {"A": 21 * 40 * 4, "B": 40 * 29 * 4, "C": 21 * 29 * 4}


@pytest.mark.parametrize("vectorize", [False, True])
def test_padding_and_elements_stepped_over_are_not_counted(vectorize):
    A = te.placeholder((10, 30), name="A")
    B = te.compute(
        (6, 32),
        lambda i, j: te.if_then_else(te.all(i < 5, j >= 1, j < 31), A[2 * i, j - 1], 0.0),
        name="B",
    )
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[1], factor=8)
    s[B].parallel(s[B].fuse(B.op.axis[0], outer))
    if vectorize:
        s[B].vectorize(inner)
    assert loops_of((s, [A, B]))[-1].bytes == {"A": 5 * 30 * 4, "B": 6 * 32 * 4}


def test_a_triangle_is_counted_exactly():
    A = te.placeholder((10, 10), name="A")
    B = te.compute(
        (10,), lambda i: te.sum(A[i, k := te.reduce_axis((0, i + 1), "k")], axis=k), name="B"
    )
    inner, outer = loops_of((te.create_schedule(B.op), [A, B]))
    assert (inner.trips, inner.bytes["A"], outer.bytes["A"]) == (6, 6 * 4, 55 * 4)


def test_an_index_read_from_data_may_touch_the_whole_table():
    table, where = te.placeholder((50,), name="table"), te.placeholder((7,), "int32", name="where")
    B = te.compute((7,), lambda i: table[where[i]], name="B")
    (loop,) = loops_of((te.create_schedule(B.op), [table, where, B]))
    assert loop.bytes == {"table": 200, "where": 28, "B": 28}


def test_symbolic_sizes_are_given_or_assumed():
    trace = tedsl.visualize_ir(*programs.row_sums(), target=HASWELL)
    assert trace.loops()[-1].bytes["A"] == 101 * 256
    assert str(trace.loops()).endswith("with n = 101")
    assert trace.loops(sizes={"n": 20})[-1].trips == 3
    with pytest.raises(tedsl.CallError, match="any of: n"):
        trace.loops(sizes={"m": 20})


def test_a_stage_can_be_asked_for():
    assert set(loops_of(programs.layers(), "grown")[-1].bytes) == {"x", "grown"}
    with pytest.raises(tedsl.CallError, match="did you mean `grown`"):
        loops_of(programs.layers(), "grwn")
