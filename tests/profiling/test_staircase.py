import pytest

import tedsl
from tedsl import te
from tests.profiling.test_explain import plain, product
from tests.support import ARMV7
from tests.visualize import programs


def tiled():
    s, args = plain(*product(128, 128, 128))
    C = args[-1]
    i, j = C.op.axis
    j_outer, j_inner = s[C].split(j, 32)
    s[C].reorder(i, j_outer, *C.op.reduce_axis, j_inner)
    s[C].vectorize(j_inner)
    return s, args


def test_each_call_gets_a_time_and_the_text_shows_them():
    trace = tedsl.visualize_ir(*tiled())
    assert all(step.seconds is None for step in trace) and "after each call" not in str(trace)
    assert trace.measure() is trace
    assert [step.name for step in trace if step.seconds] == [
        "declare", "split", "reorder", "vectorize",
    ]  # fmt: skip
    rows = trace.staircase().splitlines()
    assert rows[4].startswith("s[C].vectorize(j.inner)") and "limit" in rows[5]
    assert trace.staircase() in str(trace)


def test_a_foreign_target_gets_modelled_times():
    trace = tedsl.visualize_ir(*tiled(), ARMV7).measure()
    assert trace[3].seconds < trace[0].seconds / 4
    assert "modelled" in trace.staircase()


def test_a_step_that_cannot_be_built_has_no_time():
    trace = tedsl.visualize_ir(*programs.refused()).measure()
    assert trace[0].seconds > 0 and trace["compute_at"].seconds is None
    assert "compute_at" in trace.staircase()


def test_a_step_that_would_take_too_long_is_not_run():
    trace = tedsl.visualize_ir(*plain(*product(*[te.size_var("n")] * 3)))
    assert trace.measure(sizes={"n": 20_000})[0].seconds is None
    assert trace.measure(sizes={"n": 20})[0].seconds > 0
    with pytest.raises(tedsl.CallError, match="positive"):
        trace.measure(budget=0)
