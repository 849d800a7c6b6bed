"""An illegal schedule is refused with the user's line and a remedy."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import tedsl
from tedsl import ScheduleError, te


@pytest.fixture
def p():
    A = te.placeholder((8, 6), name="A")
    B = te.compute((8, 6), lambda i, j: A[i, j] + 1, name="B")
    k = te.reduce_axis((0, 6), "k")
    C = te.compute((8,), lambda i: te.sum(B[i, k], axis=k), name="C")
    D = te.compute((8, 6), lambda x, y: B[x, y] / C[x], name="D")
    (i, j), (x, y) = B.op.axis, D.op.axis
    return SimpleNamespace(s=te.create_schedule(D.op), A=A, B=B, C=C, D=D, i=i, j=j, k=k, x=x, y=y)


AT_THE_CALL = [
    (lambda p: p.s[p.C].parallel(p.k), r"k=0 and k=1 both update C\[0\].*s\.rfactor\(C, k\)"),
    (lambda p: p.s[p.C].compute_inline(), "compute_at.*compute_root"),
    (lambda p: p.s[p.B].split(p.i, factor=0), "positive integer"),
    (lambda p: p.s[p.B].split(p.i, factor=2.5), "positive integer"),
    (lambda p: p.s[p.B].split(p.i, factor=2, nparts=2), "either `factor`"),
    (lambda p: p.s[p.B].split(p.x, factor=2), "not an axis of this stage.*`i`, `j`"),
    (lambda p: p.s[p.B].tile(p.i, p.j, 2, -1), "positive integer"),
    (lambda p: p.s[p.B].reorder(p.i, p.i), "listed twice"),
    (lambda p: p.s[p.C].fuse(p.C.op.axis[0], p.k), "mixes reduce and spatial"),
    (lambda p: p.s[p.A].vectorize(p.i), "it is an input.*cache_read"),
    (lambda p: p.s[p.D].compute_at(p.s[p.B], p.i), "does not read it"),
    (lambda p: p.s[p.B].transform_layout(lambda i, j: [i + j]), "stored in the same place"),
    (lambda p: p.s[p.B].transform_layout(lambda i, j: [i * j, j]), "not an affine function"),
    (lambda p: p.s[p.B].storage_align(p.x, 4, 1), "not a dimension"),
    (lambda p: p.s[p.B].prefetch(p.A, p.i, -1), "iterations to look ahead"),
    (lambda p: p.s[p.B].pragma(p.i, "unrol"), "did you mean `unroll`"),
    (lambda p: p.s[p.B].tensorize(p.i, "dot"), "decl_tensor_intrin"),
    (lambda p: p.s[p.B].bind(p.i, "blockIdx.x"), "CPU code only"),
    (lambda p: te.thread_axis("blockIdx.x"), "CPU code only"),
    (lambda p: p.s.rfactor(p.C, p.C.op.axis[0]), "not a reduce loop"),
    (lambda p: p.s.rfactor(p.C, p.k, 5), "factor_axis is 5"),
    (lambda p: p.s.cache_read(p.A, "local", [p.C]), "`C` does not read it.*readers are `B`"),
    (lambda p: p.s.cache_write(p.A, "local"), "it is an input"),
    (lambda p: p.s[te.placeholder((1,))], "not in this schedule"),
]


@pytest.mark.parametrize(("call", "message"), AT_THE_CALL)
def test_a_refused_call_says_why_and_changes_nothing(p, call, message):
    before = str(tedsl.lower(p.s, [p.A, p.D]))
    with pytest.raises(ScheduleError, match=f"(?s){message}") as refusal:
        call(p)
    assert f"(test_refusals.py:{call.__code__.co_firstlineno})" in str(refusal.value)
    assert str(tedsl.lower(p.s, [p.A, p.D])) == before


AT_LOWERING = [
    (lambda p: p.s[p.D].compute_inline(), "it is an argument.*compute_root"),
    (lambda p: p.s[p.B].compute_at(p.s[p.C], p.k), "`D` reads it outside the loop `k` of `C`"),
    (lambda p: p.s[p.C].rolling_buffer(), "computed at the root.*compute_at"),
    (
        lambda p: (
            p.s[p.C].compute_at(p.s[p.D], p.x),
            p.s[p.C].rolling_buffer(),
            p.s[p.D].parallel(p.x),
        ),
        "`x` of `D` is parallel",
    ),
]


@pytest.mark.parametrize(("call", "message"), AT_LOWERING)
def test_what_a_later_call_could_repair_is_refused_at_lowering(p, call, message):
    call(p)
    with pytest.raises(ScheduleError, match=f"(?s){message}") as refusal:
        tedsl.lower(p.s, [p.A, p.D])
    line = int(re.search(r"test_refusals.py:(\d+)", str(refusal.value))[1])
    assert 0 <= line - call.__code__.co_firstlineno <= 3


def test_a_later_call_repairs_an_attachment(p):
    p.s[p.B].compute_at(p.s[p.D], p.x)
    with pytest.raises(ScheduleError, match="`C` reads it outside"):
        tedsl.lower(p.s, [p.A, p.D])
    p.s[p.C].compute_at(p.s[p.D], p.x)
    result = tedsl.build(p.s, [p.A, p.D])(np.ones((8, 6), "float32"))
    np.testing.assert_allclose(result, np.full((8, 6), 1 / 6), rtol=1e-6)


def test_an_argument_cannot_be_attached(p):
    p.s[p.C].compute_at(p.s[p.D], p.x)
    with pytest.raises(ScheduleError, match="all of it must be written"):
        tedsl.lower(p.s, [p.A, p.C, p.D])


def test_a_replaced_axis_names_its_heirs(p):
    p.s[p.B].split(p.i, factor=2)
    with pytest.raises(ScheduleError, match=r"replaced by `i\.outer`, `i\.inner`"):
        p.s[p.B].vectorize(p.i)


def test_loops_that_are_not_adjacent_cannot_be_fused(p):
    outer, _ = p.s[p.B].split(p.i, factor=2)
    with pytest.raises(ScheduleError, match="reorder first"):
        p.s[p.B].fuse(outer, p.j)


def test_a_range_that_depends_on_data_stays_inside_its_element():
    A, ends = te.placeholder((9,), name="A"), te.placeholder((4,), "int32", "ends")

    def element(i):
        k = te.reduce_axis((0, ends[i]), "k")
        return te.sum(A[k], axis=k)

    B = te.compute((4,), element, name="B")
    s = te.create_schedule(B.op)
    with pytest.raises(ScheduleError, match="depends on data"):
        s.rfactor(B, B.op.reduce_axis[0])
    s[B].reorder(*reversed(s[B].leaf_iter_vars))
    with pytest.raises(ScheduleError, match="known only at run time"):
        tedsl.lower(s, [A, ends, B])
