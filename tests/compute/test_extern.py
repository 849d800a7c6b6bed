"""Stages whose body is written as statements."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te, tir
from tests.intrinsics import GEMV_LLVM


def reverse_and_total(source):
    (n,) = source.shape

    def body(ins, outs):
        code = tir.ir_builder.create()
        backward, total = map(code.buffer_ptr, outs)
        with code.for_range(0, n, kind="parallel") as i:
            backward[i] = ins[0][n - 1 - i]
        total[0] = 0
        with code.for_range(0, n) as i:
            total[0] += ins[0][i]
        return code.get()

    return te.extern([(n,), (1,)], [source], body, name="both")


@pytest.mark.parametrize("is_attached", [False, True])
def test_an_extern_has_outputs_of_several_shapes_between_other_stages(is_attached):
    A = te.placeholder((te.var("n"),), "int32", "A")
    B = te.compute(A.shape, lambda i: A[i] * 2, "B")
    backward, total = reverse_and_total(B)
    C = te.compute(A.shape, lambda i: backward[i] - total[0], "C")
    s = te.create_schedule(C.op)
    if is_attached:
        s[C].parallel(C.op.axis[0])
        s[total].compute_at(s[C], C.op.axis[0])
    kernel = tedsl.build(s, [A, C])
    for given in (np.arange(9, dtype="int32"), np.arange(0, dtype="int32")):
        assert_array_equal(kernel(given), given[::-1] * 2 - given.sum() * 2)
    assert "extern(B)" in tedsl.visualize_ir(s, [A, C]).html()


def test_an_extern_calls_an_imported_function():
    a, b = te.placeholder((5,), name="a"), te.placeholder((3, 5), name="b")

    def body(ins, outs):
        code = tir.ir_builder.create()
        code.emit(tir.call_extern("int32", "gemv_reset", outs[0].data, 3))
        pointers = (each.data for each in (*outs, *ins))
        code.emit(tir.call_extern("int32", "gemv_update", *pointers, 3, 5, 5))
        return code.get()

    c = te.extern((3,), [a, b], body)
    s = te.create_schedule(c.op)
    s[c].pragma(None, "import_llvm", GEMV_LLVM)
    x, y = np.arange(5, dtype="float32"), np.arange(15, dtype="float32").reshape(3, 5)
    assert_array_equal(tedsl.build(s, [a, b, c])(x, y), y @ x)


def test_an_input_of_an_extern_is_stored_whole_and_compact():
    A = te.placeholder((8,), "int32", "A")
    B = te.compute(A.shape, lambda i: A[i] * 2, "B")
    _, total = reverse_and_total(B)
    s = te.create_schedule(total.op)
    s[B].compute_inline()
    with pytest.warns(tedsl.ScheduleWarning, match="an extern reads"):
        assert tedsl.build(s, [A, total])(np.ones(8, "int32")) == 16
    s[B].compute_root()
    s[B].transform_layout(lambda i: [i % 2, i // 2])
    with pytest.raises(tedsl.ScheduleError, match="needs `B` compact"):
        tedsl.lower(s, [A, total])
    with pytest.raises(tedsl.DeclarationError, match="writes its input"):
        te.extern((8,), [A], lambda ins, outs: ins[0].vstore(0, 1))
