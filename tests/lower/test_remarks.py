"""What the compiler does otherwise than asked, it says."""

import inspect
import warnings

import pytest

import tedsl
from tedsl import ScheduleWarning, te
from tedsl.lower.passes import peel
from tests.support import AARCH64


def this_line():
    return f"test_remarks.py:{inspect.currentframe().f_back.f_lineno}"


def mapped(function, shape=(64, 64), result=None):
    A = te.placeholder(shape, name="A")
    B = te.compute(result or shape, lambda i, j: function(A, i, j), name="B")
    return te.create_schedule(B.op), A, B


def quiet_remarks(s, args):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return tedsl.lower(s, args, target=AARCH64).remarks


def test_vectorize_over_a_triangular_sum_warns_with_the_line_and_a_remedy():
    A = te.placeholder((64,), name="A")
    B = te.compute((64,), lambda i: te.sum(A[k := te.reduce_axis((0, i + 1))], axis=k), name="B")
    s = te.create_schedule(B.op)
    _, line = s[B].vectorize(B.op.axis[0]), this_line()
    with pytest.warns(ScheduleWarning, match="vectorize has no effect.*`where=`") as caught:
        (remark,) = tedsl.lower(s, [A, B]).remarks
    assert (remark.stage, remark.axis, remark.location) == ("B", "i", line)
    assert [each.filename for each in caught] == [__file__]


def test_unroll_of_a_symbolic_extent_warns():
    s, A, B = mapped(lambda A, i, j: A[i, j] + 1, (4, te.var("n")))
    s[B].unroll(B.op.axis[1])
    with pytest.warns(ScheduleWarning, match="unroll has no effect.*split the loop"):
        tedsl.lower(s, [A, B])


def test_parallel_on_a_loop_of_one_trip_warns():
    s, A, B = mapped(lambda A, i, j: A[i, j] + 1, (1, 64))
    s[B].parallel(B.op.axis[0])
    with pytest.warns(ScheduleWarning, match="at most one trip"):
        tedsl.lower(s, [A, B])


def test_an_annotation_of_an_inlined_stage_warns():
    _, A, B = mapped(lambda A, i, j: A[i, j] + 1)
    C = te.compute(B.shape, lambda i, j: B[i, j] * 2)
    s = te.create_schedule(C.op)
    s[B].vectorize(B.op.axis[1])
    s[B].compute_inline()
    with pytest.warns(ScheduleWarning, match="inlined"):
        tedsl.lower(s, [A, C])


def test_a_scalar_tail_is_a_remark_and_no_warning():
    s, A, B = mapped(lambda A, i, j: A[i, j] + 1, (4, te.var("n")))
    s[B].vectorize(s[B].split(B.op.axis[1], 4)[1])
    (remark,) = quiet_remarks(s, [A, B])
    assert "dropped for some iterations" in remark.message


@pytest.mark.parametrize(
    ("function", "axis", "words"),
    [
        (lambda A, i, j: A[j, i], 1, "loads from `A` a lane at a time"),
        (lambda A, i, j: A[j, i], 0, "stores to `B` a lane at a time"),
        (lambda A, i, j: A[i, A[i, j].astype("int32")], 1, "loads from `A` a lane at a time"),
    ],
)
def test_a_gather_or_a_scatter_is_remarked_on(function, axis, words):
    s, A, B = mapped(function, (128, 128))
    s[B].vectorize(s[B].split(B.op.axis[axis], 4)[1])
    (remark,) = quiet_remarks(s, [A, B])
    assert words in remark.message


@pytest.mark.parametrize(
    "function",
    [lambda A, i, j: A[i, j], lambda A, i, j: A[i, 2 * j], lambda A, i, j: A[i, te.max(j - 1, 0)]],
)
def test_whole_vectors_need_no_remark(function):
    s, A, B = mapped(function, result=(64, 32))
    s[B].parallel(B.op.axis[0])
    s[B].vectorize(s[B].split(B.op.axis[1], 8)[1])
    assert quiet_remarks(s, [A, B]) == ()


def test_a_cap_on_peeling_is_remarked_on(monkeypatch):
    monkeypatch.setattr(peel, "PEELED_NEST_STATEMENTS", 1)
    s, A, B = mapped(lambda A, i, j: te.if_then_else(j > 0, A[i, j - 1], 0))
    (remark,) = quiet_remarks(s, [A, B])
    assert (remark.stage, remark.axis) == ("B", None)
    assert "border tests stay" in remark.message
