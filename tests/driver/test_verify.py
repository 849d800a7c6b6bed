"""`verify` passes right intrinsics, and finds an input on which a wrong one fails."""

import pytest

import tedsl
from tedsl import te, tir
from tests.intrinsics import GEMV_LLVM, elementwise, gemv, llvm_call, strided
from tests.support import ARMV7


@pytest.mark.parametrize("shape", [(4, 8), (te.var("rows"), te.var("depth"))], ids=str)
def test_a_right_intrinsic_passes(shape):
    assert gemv(*shape).verify(imports=GEMV_LLVM) is None


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("mul i32 %i, %stride", "mul i32 %i, %depth", r"(?s)c\[1\] is .* should be .*pitch = "),
        # Its bytes are equal. Others would need `memset_pattern16`, which a simulated Mac lacks.
        ("store float 0.0", "store float 0x3FE7E7E7E0000000", "declaration in `body`"),
        ("fadd float %sum", "fsub float %sum", "should be"),
        ("slt i32 %next, %rows", "sle i32 %next, %rows", "element 4 of `c`, which is outside"),
        ("  ret i32 0", "  store float 9.0, ptr %a\n  ret i32 0", "of `a`, which is an input"),
    ],
)
def test_a_fault_in_imported_code_is_found(right, wrong, message):
    with pytest.raises(tedsl.IntrinsicError, match=message):
        gemv(4, 8).verify(imports=GEMV_LLVM.replace(right, wrong))


def test_saturation_is_found_under_emulation():
    saturating = llvm_call("llvm.uadd.sat", "uint8x8")
    with pytest.raises(tedsl.IntrinsicError, match=r"(?s)is 255, and should be.*a = \[.*b = \["):
        elementwise(lambda a, b: a + b, saturating, "uint8", 8).verify(ARMV7)


def test_a_fault_at_one_extreme_value_is_found():
    def wrong(a, b):
        return tir.Select(a.equal(tir.const(-(2**31), "int32x4")), b, a + b)

    with pytest.raises(tedsl.IntrinsicError, match="-2147483648"):
        elementwise(lambda a, b: a + b, wrong).verify()


def test_a_maximum_that_drops_nan_is_found():
    elementwise(te.max, dtype="float32").verify()
    with pytest.raises(tedsl.IntrinsicError, match="should be nan"):
        elementwise(te.max, lambda a, b: tir.Select(a > b, a, b), "float32").verify()


def row_sum(statements, binds=lambda *_: None):
    a, k = te.placeholder((2,), "int32", "a"), te.reduce_axis((0, 2), "k")
    c = te.compute((1,), lambda i: te.sum(a[k], axis=k), "c")
    return te.decl_tensor_intrin(c.op, lambda ins, outs: statements(*ins, *outs), binds=binds(a))


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (lambda a, c: c.vstore([0], c[0] + a[0] + a[1]), "declaration in `body`"),
        (lambda a, c: (None, c.vstore([0], 1), c.vstore([0], c[0] + a[0] + a[1])), "`reset`"),
        (lambda a, c: (None, c.vstore([0], 0), c.vstore([0], a[0] + a[1])), "`update`"),
        (
            lambda a, c: c.vstore([0], a[0] + tir.Shuffle([a.vload([0], "int32x4")], [1])),
            "reads outside `a`",
        ),
    ],
    ids=["unzeroed", "wrong identity", "forgets the sum so far", "loads too much"],
)
def test_each_statement_is_held_to_its_own_meaning(statements, message):
    with pytest.raises(tedsl.IntrinsicError, match=message):
        row_sum(statements).verify()


def test_a_vector_load_follows_a_free_stride():
    def halves(a, c):
        pair = a.vload([0], "int32x2")
        return c.vstore([0], tir.Shuffle([pair], [0]) + tir.Shuffle([pair], [1]))

    assert row_sum(halves, strided).verify() is None
