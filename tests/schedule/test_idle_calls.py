"""No accepted call or option is ignored in silence."""

import pytest

import tedsl
from tedsl import te, tir
from tedsl.schedule.handles import because


def program():
    A = te.placeholder((16, 16), name="A")
    B = te.compute((16, 16), lambda i, j: A[i, j] * 2, name="B")
    k = te.reduce_axis((0, 16), "k")
    C = te.compute((16, 16), lambda y, x: te.sum(B[y, k] * B[k, x], axis=k), name="C")
    names = dict(zip("ijyx", (*B.op.axis, *C.op.axis), strict=True))
    return {"s": te.create_schedule(C.op), "A": A, "B": B, "C": C, "k": k, **names}


@pytest.mark.parametrize(
    ("calls", "step", "message"),
    [
        ("s[B].parallel(i); s[B].split(i, 4)", 1, "parallel has no effect: a later call"),
        ("s[B].unroll(j); s[B].fuse(i, j)", 1, "unroll has no effect: .* replaced the loop"),
        ("s[B].unroll(j); s[B].vectorize(j)", 1, "made the loop vectorized instead"),
        ("s[C].vectorize(k); s.rfactor(C, k)", 1, "vectorize has no effect"),
        ("s[B].parallel(i); s[B].parallel(j)", 2, "inside another parallel loop"),
        ("s[B].vectorize(i); s[B].vectorize(j)", 1, "`j` gets the lanes"),
        ("s[B].pragma(i, 'auto_unroll_max_step', 16)", 1, "pragma has no effect.*`unroll`"),
        ("s[C].prefetch(A, y, 1)", 1, "prefetch has no effect"),
        ("s[B].storage_align(j, 8, 1)", 1, "always has the stride 1"),
        ("s[C].storage_align(y, 8, 1)", 1, "an argument is never padded"),
        ("s[C].split(y, 2); s[C].transform_layout(lambda a, b: [b, a])", 2, "declared layout"),
    ],
)
def test_a_call_with_no_effect_warns_and_is_remarked_at_its_step(calls, step, message):
    names = program()
    exec(calls, names)
    arguments = names["s"], [names["A"], names["C"]]
    with pytest.warns(tedsl.ScheduleWarning, match=message):
        (remark,) = tedsl.lower(*arguments).remarks
    trace = tedsl.visualize_ir(*arguments)
    assert trace.remarks == trace[step].remarks == [remark]
    assert remark.message in trace.format(width=999)


@pytest.mark.filterwarnings("error")
def test_an_automatic_call_is_remarked_without_a_warning():
    names = program()
    with because(names["s"], "a reason"):
        exec("s[B].parallel(i); s[B].split(i, 4)", names)
    assert len(tedsl.lower(names["s"], [names["A"], names["C"]]).remarks) == 1


@pytest.mark.parametrize(
    "option", [{"data": 1}, {"elem_offset": 4}, {"data_alignment": 64}, {"buffer_type": "auto"}]
)
def test_an_option_of_a_buffer_that_has_no_effect_warns(option):
    with pytest.warns(tedsl.ScheduleWarning, match=f"`{next(iter(option))}` .* has no effect"):
        tir.decl_buffer((4,), **option)
