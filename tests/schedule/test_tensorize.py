"""`tensorize` with intrinsics written as TVM's users write them."""

import numpy as np
import pytest

import tedsl
from tedsl import te, tir
from tests.intrinsics import GEMV_LLVM, elementwise, gemv, llvm_call, strided
from tests.support import AARCH64, ARMV7, fenced

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def matmul(shape, intrinsic, tile=(4, 8), transposed=True, imports=GEMV_LLVM, **options):
    """`A @ B.T`, or `A @ B`, with a tile of columns by terms given to the intrinsic."""
    rows, columns, depth = shape
    a = te.placeholder((rows, depth), name="A")
    b = te.placeholder((columns, depth) if transposed else (depth, columns), name="B")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute(
        (rows, columns),
        lambda i, j: te.sum((b[j, k] if transposed else b[k, j]) * a[i, k], axis=k, **options),
        "C",
    )
    s = te.create_schedule(c.op)
    outer, inner = s[c].split(c.op.axis[1], tile[0])
    if tile[1]:
        s[c].reorder(outer, s[c].split(k, tile[1])[0], inner)
    s[c].tensorize(inner, intrinsic)
    s[c].pragma(outer, "import_llvm", imports)
    return s, [a, b, c]


def check_matmul(rng, kernel, shape, start=0):
    a, b = (fenced(rng.integers(-9, 9, (n, shape[2])).astype("float32")) for n in shape[:2])
    out = fenced(np.full(shape[:2], np.nan, "float32"))
    kernel(a, b, out)
    np.testing.assert_array_equal(out, a @ b.T + start)


@pytest.mark.parametrize("target", ["llvm", ARMV7])
@pytest.mark.parametrize("shape", [(3, 8, 16), (2, 11, 21)])
def test_imported_llvm_does_the_full_tiles_and_the_declaration_the_rest(rng, shape, target):
    s, args = matmul(shape, gemv(4, 8))
    text = str(tedsl.lower(s, args, target=target))
    assert "gemv_reset(" in text
    assert "gemv_update(" in text
    check_matmul(rng, tedsl.build(s, args, target), shape)


def test_a_loop_shorter_than_the_tile_runs_the_declaration(rng):
    check_matmul(rng, tedsl.build(*matmul((2, 3, 5), gemv(4, 8))), (2, 3, 5))


def test_symbolic_shapes_give_symbolic_strides(rng):
    kernel = tedsl.build(*matmul([te.var(name) for name in "nmk"], gemv(4, 8)))
    for shape in [(1, 4, 8), (3, 9, 27), (2, 1, 0)]:
        check_matmul(rng, kernel, shape)


def test_an_intrinsic_may_have_a_symbolic_extent(rng):
    s, args = matmul((2, 8, 13), gemv(4, te.var("depth")), tile=(4, None))
    assert "gemv_update(" in str(tedsl.lower(s, args))
    check_matmul(rng, tedsl.build(s, args), (2, 8, 13))


def test_a_stage_with_its_own_init_uses_only_update(rng):
    s, args = matmul((2, 8, 16), gemv(4, 8), init=te.const(5, "float32"))
    assert "gemv_reset(" not in str(tedsl.lower(s, args))
    check_matmul(rng, tedsl.build(s, args), (2, 8, 16), start=5)


def test_a_body_alone_covers_a_whole_reduction_and_no_less(rng):
    check_matmul(rng, tedsl.build(*matmul((2, 8, 8), gemv(4, 8, body_only=True))), (2, 8, 8))
    with pytest.raises(
        tedsl.IntrinsicError, match=r"(?s)`k.outer` is outside.*body, reset, update"
    ):
        tedsl.lower(*matmul((2, 8, 16), gemv(4, 8, body_only=True)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transposed": False}, r"`B` has the stride 12, and the intrinsic's `b` the stride 1"),
        ({"tile": (6, 8)}, r"spatial extents differ: \[6\] in the loops, \[4\]"),
        ({"tile": (4, 2)}, r"reduce extents differ"),
    ],
)
def test_a_mismatch_shows_both_sides(options, message):
    with pytest.raises(tedsl.IntrinsicError, match=message) as caught:
        tedsl.lower(*matmul((2, 12, 16), gemv(4, 8), **options))
    assert all(each in str(caught.value) for each in ("the loops:", "the intrinsic:", ".py:"))


def vector_kernel(intrinsic, function, dtype="int32", length=11, target="llvm"):
    a, b = (te.placeholder((length + 1,), dtype, name) for name in "AB")
    c = te.compute((length,), lambda i: function(a, b, i), "C")
    s = te.create_schedule(c.op)
    s[c].tensorize(s[c].split(c.op.axis[0], intrinsic.op.shape[0])[1], intrinsic)
    return tedsl.build(s, [a, b, c], target)


def test_commutative_operands_match_in_either_order():
    intrinsic = elementwise(lambda a, b: a * 3 + b)
    kernel = vector_kernel(intrinsic, lambda a, b, i: a[i] + 3 * b[i + 1])
    a, b = np.arange(12, dtype="int32"), np.arange(12, dtype="int32") ** 2
    np.testing.assert_array_equal(kernel(a, b), a[:11] + 3 * b[1:])


def test_a_different_expression_names_the_first_difference():
    with pytest.raises(tedsl.IntrinsicError, match=r"first difference: `4` \(int32\) against `3`"):
        vector_kernel(elementwise(lambda a, b: a * 3 + b), lambda a, b, i: a[i] * 4 + b[i])


def test_an_offset_factor_is_enforced():
    intrinsic = elementwise(lambda a, b: a + b, default_buffer_params={"offset_factor": 4})
    with pytest.raises(tedsl.IntrinsicError, match="multiple of the offset_factor 4"):
        vector_kernel(intrinsic, lambda a, b, i: a[i + 1] + b[i])


def test_a_free_stride_may_be_negative_or_zero():
    a, b = (te.placeholder((4,), "int32", name) for name in "ab")
    c = te.compute((4,), lambda i: a[i] - b[i], "c")

    def body(ins, outs):
        code = tir.ir_builder.create()
        with code.for_range(0, 4) as i:
            code.emit(outs[0].vstore([i], ins[0].vload([i]) - ins[1].vload([i])))
        return code.get()

    intrinsic = te.decl_tensor_intrin(c.op, body, binds=strided(a, b))
    kernel = vector_kernel(intrinsic, lambda a, b, i: a[11 - i] - b[2])
    x, y = np.arange(12, dtype="int32") ** 2, np.arange(12, dtype="int32")
    np.testing.assert_array_equal(kernel(x, y), x[:0:-1] - 2)


def test_a_scalar_parameter_takes_its_value_from_the_stage():
    a, scale = te.placeholder((4,), "int32", "a"), te.var("scale")
    c = te.compute((4,), lambda i: a[i] * scale, "c")
    intrinsic = te.decl_tensor_intrin(
        c.op,
        lambda ins, outs, scalars: outs[0].vstore([0], ins[0].vload([0], "int32x4") * scalars[0]),
        scalar_params=[scale],
    )
    intrinsic.verify()
    data = te.placeholder((5, 4), "int32", "data")
    out = te.compute((5, 4), lambda i, j: data[i, j] * (i + 2), "out")
    s = te.create_schedule(out.op)
    s[out].tensorize(out.op.axis[1], intrinsic(out.op.axis[0] + 2))
    x = np.arange(20, dtype="int32").reshape(5, 4)
    np.testing.assert_array_equal(tedsl.build(s, [data, out])(x), x * np.arange(2, 7)[:, None])


def test_an_instruction_outside_the_table_works():
    halving = llvm_call("llvm.arm.neon.vhaddu.v8i8", "uint8x8")
    intrinsic = elementwise(lambda a, b: ((a + 0 + b) // 2).astype("uint8"), halving, "uint8", 8)
    intrinsic.verify(ARMV7)


@pytest.mark.parametrize(
    ("name", "dtype", "count", "target", "error", "message"),
    [
        ("llvm.x86.avx512.vpdpbusd.256", "int32x8", 3, HASWELL, tedsl.TargetError, r"\+avxvnni"),
        ("llvm.aarch64.neon.sdot", "int32x4", 3, AARCH64, tedsl.TargetError, r"\+dotprod"),
        ("llvm.arm.neon.vpadd", "int32x2", 2, HASWELL, tedsl.TargetError, "armv7 instruction"),
        # It exists for 64-bit registers only.
        ("llvm.arm.neon.vpadd", "int32x4", 2, ARMV7, tedsl.TargetError, "cannot generate"),
        ("llvm.x86.aesni.aesenc", "int64x2", 2, HASWELL, tedsl.TargetError, "aesenc"),
        ("llvm.x86.avx2.pmadd.wd", "int32x8", 2, HASWELL, tedsl.IntrinsicError, "pmadd.wd"),
        ("llvm.no.such.thing", "int32x4", 2, "llvm", tedsl.IntrinsicError, "no.such.thing"),
        # LLVM's parser rewrites this old name, and crashes on the missing operand.
        ("llvm.x86.avx2.pmaxs.d", "int32x8", 1, HASWELL, tedsl.TedslError, "pmaxs"),
        ("llvm.ctpop", "int32x4", 2, "llvm", tedsl.IntrinsicError, "ctpop"),
    ],
)
def test_a_misused_instruction_is_refused_and_the_process_lives(
    name, dtype, count, target, error, message
):
    element, lanes = dtype.split("x")
    intrinsic = elementwise(lambda a, b: a + b, llvm_call(name, dtype, count), element, int(lanes))
    with pytest.raises(error, match=message):
        vector_kernel(intrinsic, lambda a, b, i: a[i] + b[i], element, target=target)


@pytest.mark.parametrize(
    ("imports", "message"),
    [
        ("", "import_llvm"),
        ("define nonsense", "not valid LLVM IR"),
        (GEMV_LLVM.replace("i32 %rows) {", "i32 %rows, i64 %more) {"), "`gemv_reset` is called as"),
    ],
    ids=["missing", "malformed", "mistyped"],
)
def test_a_bad_import_is_refused(imports, message):
    with pytest.raises(tedsl.IntrinsicError, match=message):
        tedsl.build(*matmul((2, 8, 16), gemv(4, 8), imports=imports))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda ins, outs: None, "return a statement"),
        (lambda ins, outs: outs[0].vstore([0], tir.const(1, "float32")), "cannot store float32"),
        (lambda ins, outs: outs[0].vstore([te.var("lost")], 1), "uses `lost`"),
        (lambda ins, outs: outs[0].vstore([0, 0], 1), "1 dimensions, not 2"),
        (lambda ins, outs: tir.call_intrin("int32", "tir.vectorlo", 1), "vectorlow"),
        (lambda ins, outs: tir.call_llvm_pure_intrin("int32", "llvm.ctpop", ins[0][0]), "count"),
        (lambda ins, outs: tir.reinterpret("int64", ins[0][0]), "one width"),
        (lambda ins, outs: tir.Shuffle([ins[0].vload([0], "int32x4")], [4]), "below 4"),
    ],
)
def test_a_malformed_body_is_refused_where_it_is_declared(body, message):
    a = te.placeholder((4,), "int32", "a")
    with pytest.raises(tedsl.IntrinsicError, match=message):
        te.decl_tensor_intrin(te.compute((4,), lambda i: a[i] + 1).op, body)


def test_a_body_may_branch_loop_and_keep_values_of_its_own(rng):
    x = te.placeholder((4,), "int32", "x")
    y = te.compute((4,), lambda i: te.abs(x[i]), "y")

    def body(ins, outs):
        code = tir.ir_builder.create()
        kept, out = code.allocate("int32", 4, "kept"), code.buffer_ptr(outs[0])
        with code.for_range(0, 4) as i:
            with code.if_scope(ins[0][i] < 0):
                kept[i] = -ins[0][i]
            with code.else_scope():
                kept[i] = ins[0][i]
        with code.for_range(0, 4, kind="vectorize") as i:
            out[i] = kept[i]
        return code.get()

    A = te.placeholder((10,), "int32", "A")
    B = te.compute((10,), lambda i: te.abs(A[i]), "B")
    s = te.create_schedule(B.op)
    s[B].tensorize(s[B].split(B.op.axis[0], 4)[1], te.decl_tensor_intrin(y.op, body))
    assert "kept" in str(tedsl.lower(s, [A, B]))
    a = fenced(rng.integers(-9, 9, 10, "int32"))
    np.testing.assert_array_equal(tedsl.build(s, [A, B])(a), np.abs(a))


def test_an_intrinsic_may_be_declared_with_the_stages_own_operation():
    A = te.placeholder((4,), name="A")
    B = te.compute((4,), lambda i: A[i] + 1, "B")
    body = lambda ins, outs: outs[0].vstore([0], ins[0].vload([0], "float32x4") + 1.0)
    s = te.create_schedule(B.op)
    s[B].tensorize(B.op.axis[0], te.decl_tensor_intrin(B.op, body))
    a = np.arange(4, dtype="float32")
    np.testing.assert_array_equal(tedsl.build(s, [A, B])(a), a + 1)


def doubling(shape, row_stride):
    """Doubles a tile by way of a local copy of it."""
    x = te.placeholder(shape, name="x")
    y = te.compute(shape, lambda i, j: x[i, j] * 2, "y")

    def body(ins, outs):
        code = tir.ir_builder.create()
        kept = code.allocate("float32", shape, "kept")
        for source, target, factor in (ins[0], kept, 1), (kept, code.buffer_ptr(outs[0]), 2):
            with code.for_range(0, shape[0]) as i, code.for_range(0, shape[1]) as j:
                target[i, j] = source[i, j] * factor
        return code.get()

    return te.decl_tensor_intrin(y.op, body, default_buffer_params={"strides": [row_stride, 1]})


@pytest.mark.parametrize("shared", ["stride", "extent"])
def test_an_intrinsic_may_use_the_programs_variables_as_its_own(shared, rng):
    n = te.var("n")
    A = te.placeholder((4, n), name="A")
    B = te.compute((4, n), lambda i, j: A[i, j] * 2, "B")
    s = te.create_schedule(B.op)
    intrinsic = doubling((2, 3), n) if shared == "stride" else doubling((2, n), te.var())
    s[B].tensorize(s[B].tile(*B.op.axis, 2, 3)[2], intrinsic)
    a = fenced(rng.random((4, 7), "float32"))
    np.testing.assert_array_equal(tedsl.build(s, [A, B])(a), a * 2)


def test_each_use_of_an_intrinsic_has_its_own_locals(rng):
    stages = [te.placeholder((4, 3000), name="A")]
    for _ in range(4):
        stages.append(te.compute((4, 3000), lambda i, j: stages[-1][i, j] * 2))
    s, intrinsic = te.create_schedule(stages[-1].op), doubling((2, 3000), 3000)
    for at, each in enumerate(stages[1:]):
        outer, inner = s[each].split(each.op.axis[0], 2)
        s[each].tensorize(inner, intrinsic)
        if at == 1:
            s[each].parallel(outer)
    a = rng.random((4, 3000), "float32")
    np.testing.assert_array_equal(tedsl.build(s, [stages[0], stages[-1]])(a), a * 16)


def test_a_tile_may_start_at_an_index_that_depends_on_data(rng):
    W, rows = te.placeholder((10, 6), name="W"), te.placeholder((3,), "int32", "rows")
    B = te.compute((3, 6), lambda i, j: W[rows[i], j] * 2, "B")
    s = te.create_schedule(B.op)
    s[B].tensorize(s[B].tile(*B.op.axis, 1, 3)[2], doubling((1, 3), te.var()))
    kernel, w = tedsl.build(s, [W, rows, B]), fenced(rng.random((10, 6), "float32"))
    np.testing.assert_array_equal(kernel(w, np.array([9, 0, 2], "int32")), w[[9, 0, 2]] * 2)
    with pytest.raises(tedsl.BoundsError):
        kernel(w, np.array([9, 10, 2], "int32"))


def test_a_running_sum_does_not_match_a_whole_one():
    A, k = te.placeholder((4,), name="A"), te.reduce_axis((0, 4), "k")
    running = te.compute((4,), lambda i: te.sum(A[r := te.reduce_axis((0, i), "r")], axis=r))
    intrinsic = te.decl_tensor_intrin(running.op, lambda _, outs: outs[0].vstore([0], 0.0))
    B = te.compute((4,), lambda i: te.sum(A[k], axis=k), "B")
    s = te.create_schedule(B.op)
    s[B].tensorize(B.op.axis[0], intrinsic)
    with pytest.raises(tedsl.IntrinsicError, match="`r` cannot have the extent 4"):
        tedsl.lower(s, [A, B])
