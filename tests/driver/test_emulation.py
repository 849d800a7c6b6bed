import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tedsl
from tedsl import te, tir
from tedsl.testing import count_instructions
from tests.support import AARCH64, APPLE, ARMV7, build_default

I8MM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n2"
FOREIGN = {"armv7": ARMV7, "aarch64": AARCH64}
if not tedsl.Target(AARCH64).is_foreign:
    FOREIGN["aarch64"] = APPLE
arm = pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)


def weighted_sums(target):
    """Has a size, a scalar, a constant, a workspace, a parallel loop and a vector one."""
    n, scale, k = te.var("n"), te.var("scale", "float32"), te.reduce_axis((0, 8), name="k")
    A, W = te.placeholder((n, 8), name="A"), te.constant(np.arange(8, dtype="float32"), "W")
    B = te.compute((n,), lambda i: te.sum(A[i, k] * W[k], axis=k), name="B")
    C = te.compute((n,), lambda i: te.max(B[i], B[n - 1 - i]) * scale, name="C")
    s = te.create_schedule(C.op)
    outer, inner = s[B].split(B.op.axis[0], factor=4)
    s[B].parallel(outer)
    s[B].vectorize(inner)
    return tedsl.build(s, [A, scale, C], target=target)


def expected_sums(a, scale):
    sums = a @ np.arange(8)
    return np.maximum(sums, sums[::-1]) * scale


def with_body(target, body, dtype="int32", llvm=None):
    """A kernel that declares B = A on four elements, and does what `body(a, b)` says instead."""

    def declare():
        A = te.placeholder((4,), dtype, name="A")
        return A, te.compute((4,), lambda i: A[i], name="B")

    intrinsic = te.decl_tensor_intrin(declare()[1].op, lambda ins, outs: body(ins[0], outs[0]))
    A, B = declare()
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[0], factor=4)
    s[B].tensorize(inner, intrinsic)
    if llvm:
        s[B].pragma(outer, "import_llvm", llvm)
    return tedsl.build(s, [A, B], target=target)


def with_function(target, instructions, dtype="int32"):
    """Likewise, with a body of LLVM instructions on the pointers %a and %b."""
    text = f"define i32 @body(ptr %a, ptr %b) noinline {{\n{instructions}\nret i32 0\n}}"
    call = lambda a, b: tir.call_extern("int32", "body", a.access_ptr("r"), b.access_ptr("w"))
    return with_body(target, call, dtype, text)


@arm
def test_arm_kernel_gives_numpys_values_at_every_size(target, rng):
    f = weighted_sums(target)
    assert f.emulated
    for rows in (0, 1, 7, 1031):
        a = rng.integers(-9, 9, (rows, 8)).astype("float32")
        np.testing.assert_array_equal(f(a, -2.5), expected_sums(a, -2.5))


@arm
def test_concurrent_first_calls_each_get_their_own_result(target, rng):
    f = weighted_sums(target)
    inputs = [rng.integers(-9, 9, (2000 + at, 8)).astype("float32") for at in range(24)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda a: f(a, 1.0), inputs))
    for a, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, expected_sums(a, 1))


@arm
def test_donated_pair_is_one_array(target):
    A, G = te.placeholder((9,), name="A"), te.placeholder((9,), name="G")
    B = te.compute((9,), lambda i: A[8 - i] - G[i], name="B")
    f = build_default(A, G, B, target=target, donate={B: A})
    a = np.arange(9, dtype="float32")
    f(a, np.ones(9, "float32"), a)
    np.testing.assert_array_equal(a, np.arange(9)[::-1] - 1)


@arm
def test_index_out_of_range_is_reported_with_its_value(target):
    T, J = te.placeholder((5,), name="T"), te.placeholder((3,), "int32", name="J")
    f = build_default(T, J, te.compute((3,), lambda i: T[J[i]], name="B"), target=target)
    with pytest.raises(tedsl.BoundsError, match="the index was -7"):
        f(np.ones(5, "float32"), np.array([0, -7, 1], "int32"))


@arm
@pytest.mark.parametrize(
    ("access", "pointer", "offset", "message"),
    [
        ("load volatile i8,", "a", 16, "read byte 16 of `A`, which has 16 bytes"),
        ("load volatile i8,", "a", -100_000, "read byte -100,000 of `A`"),
        ("store i8 1,", "b", 16, "wrote byte 16 of `B`"),
        ("store i8 1,", "b", -1, "wrote byte -1 of `B`"),
        ("store i8 1,", "a", 3, "wrote byte 3 of `A`, which is read-only"),
    ],
)
def test_wild_access_names_the_nearest_argument(target, access, pointer, offset, message):
    wild = f"%p = getelementptr i8, ptr %{pointer}, i32 {offset}\n{access} ptr %p"
    f = with_function(target, f"store i32 5, ptr %b\n{wild}")
    a, b = np.zeros(4, "int32"), np.zeros(4, "int32")
    with pytest.raises(tedsl.IntrinsicError, match=message):
        f(a, b)
    assert not a.any() and not b.any()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_imported_division_runs_on_a_core_with_no_divider(dtype):
    info = np.iinfo(dtype)
    kind, sign = f"i{info.bits}", "s" if info.min else "u"
    f = with_function(
        ARMV7,
        f"""%both = load [2 x {kind}], ptr %a
        %x = extractvalue [2 x {kind}] %both, 0
        %y = extractvalue [2 x {kind}] %both, 1
        %quotient = {sign}div {kind} %x, %y
        %rest = {sign}rem {kind} %y, %x
        store {kind} %quotient, ptr %b
        %second = getelementptr {kind}, ptr %b, i32 1
        store {kind} %rest, ptr %second""",
        dtype,
    )
    assert "__aeabi_" in f.get_source("asm")
    values = [1, 7, 1000, info.max, *([-7, -1000, info.min] if info.min else [])]
    divide = lambda x, y: abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)
    for x, y in ((x, y) for x in values for y in values):
        result = f(np.array([x, y, 0, 0], dtype))
        assert result[:2].tolist() == [divide(x, y), y - divide(y, x) * x]


@arm
def test_imported_memory_functions_are_supplied(target):
    f = with_function(
        target,
        """%count = load i32, ptr %a
        %next = getelementptr i8, ptr %b, i32 4
        call void @llvm.memcpy(ptr %b, ptr %a, i32 %count, i1 false)
        %most = sub i32 %count, 4
        call void @llvm.memmove(ptr %next, ptr %b, i32 %most, i1 false)
        %few = sub i32 %count, 14
        call void @llvm.memset(ptr %b, i8 1, i32 %few, i1 false)""",
    )
    assert f(np.array([16, 2, 3, 4], "int32")).tolist() == [257, 16, 2, 3]


def test_function_that_nothing_defines_is_named():
    text = "declare void @absent(ptr)\ndefine i32 @body(ptr %b) {\ncall void @absent(ptr %b)\n"
    call = lambda a, b: tir.call_extern("int32", "body", b.access_ptr("w"))
    f = with_body(FOREIGN["aarch64"], call, llvm=text + "ret i32 0\n}")
    with pytest.raises(tedsl.IntrinsicError, match="`absent`, which nothing defines"):
        f(np.zeros(4, "int32"))


def matrix_multiply_kernel():
    def body(a, b):
        rows = tir.call_intrin("int8x16", "tir.reinterpret", a.vload([0], "int32x4"))
        zero, name = tir.const(0, "int32x4"), "llvm.aarch64.neon.smmla"
        return b.vstore([0], tir.call_llvm_pure_intrin("int32x4", name, 3, zero, rows, rows))

    return with_body(I8MM, body)


def test_the_emulator_has_the_matrix_instructions(rng):
    rows = rng.integers(-128, 128, (2, 8), "int8")
    result = matrix_multiply_kernel()(rows.ravel().view("int32"))
    np.testing.assert_array_equal(result, (rows.astype("int32") @ rows.T).ravel())


@arm
def test_trap_is_an_error(target):
    f = with_function(target, "call void @llvm.trap()")
    with pytest.raises(tedsl.TargetError, match="stopped at the instruction 0x"):
        f(np.zeros(4, "int32"))


@pytest.mark.parametrize("module", ["unicorn", "ziglang"])
def test_missing_extra_is_named_and_the_source_needs_none(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    f = weighted_sums(FOREIGN["aarch64"])
    assert "fmul" in f.get_source("asm")
    with pytest.raises(tedsl.TargetError, match=rf"(?s){module[:7]}.*\[arm\]"):
        f(np.ones((1, 8), "float32"), 1.0)


@arm
def test_count_grows_by_the_instructions_in_the_loop(target):
    f = with_function(
        target,
        """entry:
        %trips = load i32, ptr %a
        br label %loop
        loop:
        %left = phi i32 [%trips, %entry], [%next, %loop]
        store volatile i32 %left, ptr %b
        %next = sub i32 %left, 1
        %more = icmp ne i32 %next, 0
        br i1 %more, label %loop, label %done, !llvm.loop !{!{}, !{!"llvm.loop.unroll.disable"}}
        done:""",
    )
    few, many = (count_instructions(f, np.full(4, trips, "int32")) for trips in (1600, 3200))
    # A store, a subtraction and a branch.
    assert many - few == 3 * 1600
    assert 3 * 1600 < few < 3 * 1600 + 100


def test_counting_and_timing_are_refused_where_they_mean_nothing():
    with pytest.raises(tedsl.TargetError, match="ARMv7 or AArch64"):
        count_instructions(weighted_sums("llvm -mtriple=x86_64"), np.ones((1, 8), "float32"), 1.0)
    with pytest.raises(tedsl.TargetError, match="emulator"):
        weighted_sums(ARMV7).time_evaluator()


def test_imported_ir_that_llvm_would_abort_on_is_an_error():
    body = (
        "%p = call <vscale x 4 x i1> @llvm.aarch64.sve.ptrue.nxv4i1(i32 31)\n"
        "%x = call <vscale x 4 x i32> @llvm.aarch64.sve.ld1.nxv4i32(<vscale x 4 x i1> %p, ptr %a)\n"
        "store <vscale x 4 x i32> %x, ptr %b"
    )
    with pytest.warns(UserWarning, match="sve"), pytest.raises(tedsl.TargetError, match="import"):
        with_function("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v2 -mattr=+sve", body)
