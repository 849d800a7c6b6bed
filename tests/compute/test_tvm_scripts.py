"""The ways in which TVM's users write scripts work once the import is changed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl as tvm
from tedsl import te, tir
from tedsl.contrib import cc, clang, utils
from tests.intrinsics import gemv
from tests.support import build_default


def test_whole_tensors_take_arithmetic_and_broadcast(rng):
    A, B = te.placeholder((te.var("n"), 1), name="A"), te.placeholder((3,), "int32", "B")
    gain = te.placeholder((), name="gain")
    C = -(2 * A + B.astype("float32")) / gain - 1
    a, b = rng.random((4, 1), "float32"), np.arange(3, dtype="int32")
    assert_allclose(build_default(A, B, gain, C)(a, b, np.float32(4)), -(2 * a + b) / 4 - 1, 1e-6)
    with pytest.raises(tvm.TVMError, match="cannot broadcast"):
        B + te.placeholder((4,))


def test_a_tag_scope_is_a_block_or_a_decorator():
    declare = lambda: te.compute((1,), lambda i: 0)
    with te.tag_scope("outer"):
        inside = declare()
    tagged = te.tag_scope(tag="function")(declare)
    assert [each.op.tag for each in (inside, tagged(), tagged(), declare())] == [
        "outer", "function", "function", "",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("helper", "stored"), [("Injective", ["sums"]), ("ElemWise", ["sums", "flip"])]
)
def test_the_helpers_inline_what_tvms_do(helper, stored):
    A, k = te.placeholder((4, 4), name="A"), te.reduce_axis((0, 4))
    flip = te.compute((4, 4), lambda i, j: A[j, i] + 1, "flip")
    twice = te.compute((4, 4), lambda i, j: flip[i, j] * 2, "twice")
    sums = te.compute((4,), lambda i: te.sum(twice[i, k], k), "sums")
    out = te.compute((4,), lambda i: sums[3 - i] + 1, "out")
    s = te.create_schedule(out.op)
    getattr(te.schedule, f"AutoInline{helper}")(s)
    assert sorted(each.name for each in tvm.lower(s, [A, out]).memory.buffers) == sorted(stored)
    assert isinstance(out.op, te.tensor.ComputeOp) and isinstance(s[out], te.schedule.Stage)


@pytest.mark.parametrize(
    "call", ["compute_at", "host", "inline", "cache_write", "cache_read", "rfactor"]
)
def test_a_tuple_is_scheduled_through_its_second_output(call):
    A, k = te.placeholder((4, 6), "int32", "A"), te.reduce_axis((0, 6), "k")
    P = te.compute((4, 6), lambda i, j: A[i, j] + 1, "P")
    both = te.comm_reducer(lambda x, y: (x[0] + y[0], x[1] + y[1]), lambda a, b: (0, 0))
    pair = lambda i: (P[i, 0], P[i, 1]) if call == "inline" else both((P[i, k], 2 * P[i, k]), k)
    _, second = te.compute((4,), pair, "pair")
    C = te.compute((4,), lambda i: second[i] + 1, "C")
    s = te.create_schedule(C.op)
    if call == "host":
        s[P].compute_at(s[second], second.op.axis[0])
    elif call == "inline":
        s[second].compute_inline()
    else:
        made = second
        if call == "cache_write":
            made = s.cache_write(second, "local")
        elif call == "cache_read":
            made = s.cache_read(second, "local", [C])
        elif call == "rfactor":
            made = s.rfactor(second, s[second].split(k, 2)[1])[1]
        s[second].compute_at(s[C], C.op.axis[0])
        s[made].compute_at(s[C], C.op.axis[0])
    a = np.arange(24, dtype="int32").reshape(4, 6)
    expected = a[:, 1] + 2 if call == "inline" else 2 * (a + 1).sum(1) + 1
    assert_array_equal(tvm.build(s, [A, C])(a), expected)


def test_a_scan_has_states_of_different_symbolic_widths_and_a_split_time_axis():
    steps, wide, narrow = te.var("steps"), te.var("wide"), te.var("narrow")
    X = te.placeholder((steps, wide), name="X")
    a, b = te.placeholder((steps, wide)), te.placeholder((steps, narrow))
    inits = [te.compute((1, wide), lambda _, i: X[0, i]), te.compute((1, narrow), lambda _, i: 0.0)]
    updates = [
        te.compute(a.shape, lambda t, i: a[t - 1, i] + X[t, i]),
        te.compute(b.shape, lambda t, i: b[t - 1, i] + a[t - 1, 0]),
    ]
    sums, seconds = te.scan(inits, updates, [a, b], inputs=[X])
    s = te.create_schedule(sums.op)
    s[sums].split(sums.op.scan_axis, factor=4)
    s[inits[0]].vectorize(s[inits[0]].split(inits[0].op.axis[1], factor=4)[1])
    x, outputs = np.ones((6, 5), "float32"), [np.empty((6, n), "float32") for n in (5, 2)]
    tvm.build(s, [X, sums, seconds])(x, *outputs)
    assert_array_equal(outputs[0], x.cumsum(0))
    assert outputs[1][:, 1].tolist() == [0, 1, 3, 6, 10, 15]


def test_an_expression_calls_a_pure_imported_function():
    A = te.placeholder((9,), name="A")
    B = te.compute(A.shape, lambda i: tir.call_pure_extern("float32", "twice", A[i]), name="B")
    s = te.create_schedule(B.op)
    text = "define float @twice(float %x) {\n  %y = fadd float %x, %x\n  ret float %y\n}"
    s[B].pragma(B.op.axis[0], "import_llvm", text)
    assert_array_equal(tvm.build(s, [A, B])(np.ones(9, "float32")), 2)


@pytest.mark.slow
@pytest.mark.needs("clang")
def test_an_intrinsic_may_be_written_in_c(rng):
    source = """
    extern "C" void gemv_reset(float *c, int rows) { while (rows--) c[rows] = 0; }
    extern "C" int gemv_update(float *c, float *a, float *b, int rows, int depth, int pitch) {
        for (int t = 0; t < rows * depth; t++)
            c[t / depth] += a[t % depth] * b[t / depth * pitch + t % depth];
        return 0;
    }"""
    folder = utils.tempdir()
    text = clang.create_llvm(source, output=folder.relpath("gemv.ll"))
    assert folder.listdir() == ["gemv.ll"]
    a, b, k = te.placeholder((8,)), te.placeholder((4, 8)), te.reduce_axis((0, 8))
    c = te.compute((4,), lambda i: te.sum(a[k] * b[i, k], k))
    s = te.create_schedule(c.op)
    s[c].tensorize(c.op.axis[0], gemv(4, 8))
    s[c].pragma(c.op.axis[0], "import_llvm", text)
    x, y = rng.random(8, "float32"), rng.random((4, 8), "float32")
    assert_allclose(tvm.build(s, [a, b, c])(x, y), y @ x, 1e-5)


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("tvm.autotvm", "autotune"),
        ("tvm.cuda", "CPU code only"),
        ("te.hybrid", "ir_builder"),
        ("tir.call_packed", "call_extern"),
        ("s.create_group", "compute_with"),
        ("s.stages[0].set_scope", "cache_read"),
        ("te.schedule.Whatever", "from-tvm.md"),
    ],
)
def test_a_name_that_is_absent_says_what_to_use(name, instead):
    s = te.create_schedule(te.compute((1,), lambda i: 0))
    with pytest.raises(AttributeError, match=instead):
        eval(name, {"tvm": tvm, "te": te, "tir": tir, "s": s})


def test_tvm_s_classes_answer_isinstance():
    n, three = te.var("n"), tir.IntImm("int32", 3)
    assert [isinstance(x, tir.IntImm) for x in (three, n, te.const(0.5))] == [True, False, False]
    assert isinstance(n, tir.Var) and isinstance(te.const(0.5), tir.FloatImm)
    with pytest.raises(tvm.error.TVMError):
        te.placeholder((-1,))


@pytest.mark.needs("cc")
def test_a_saved_object_links_into_a_library_that_loads(tmp_path):
    a = te.placeholder((4,))
    b = te.compute((4,), lambda i: a[i] + 1)
    tvm.build(te.create_schedule(b.op), [a, b], name="more").save(tmp_path / "more.o")
    cc.create_shared(tmp_path / "more.so", [tmp_path / "more.o"])
    assert tvm.runtime.load_module(tmp_path / "more.so")(np.zeros(4, "float32")).tolist() == [1] * 4
