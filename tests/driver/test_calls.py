import gc
import mmap
import tracemalloc

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tests.support import build_default, fenced


class Foreign:
    """A tensor of some other library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def declare_stencil():
    a = te.placeholder((te.var("m"), te.var("n")), name="a")
    m, n = a.shape
    t = te.compute((m, n), lambda i, j: a[i, j] * 2.0, name="t")
    return a, te.compute((m, n), lambda i, j: t[m - 1 - i, j] + a[i, n - 1 - j], name="b")


def numpy_stencil(a):
    return a[::-1] * 2 + a[:, ::-1]


@pytest.fixture(scope="module")
def compiled_stencil():
    return build_default(*declare_stencil(), name="stencil")


@pytest.fixture(params=["first call", "repeated call", "repeated allocating call"])
def stencil(request, compiled_stencil):
    """Calls that repeat a shape take a shorter way, which must refuse and accept the same."""
    shape = (2, 2) if request.param == "first call" else (6, 6)
    for _ in range(3):
        compiled_stencil(*np.zeros((1 if "allocating" in request.param else 2, *shape), "float32"))
    return compiled_stencil


def unaligned(array):
    result = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


VIEWS = {
    "fenced": lambda a: fenced(a[:6, :6]),
    "offset": lambda a: a.ravel()[1:37].reshape(6, 6),
    "strided": lambda a: a[::2, ::2],
    "transposed": lambda a: a[:6, :6].copy().T,
    "reversed": lambda a: a[:6, :6].copy()[::-1],
    "unaligned": lambda a: unaligned(a[:6, :6]),
    "byte-swapped": lambda a: a[:6, :6].astype(">f4"),
    "empty": lambda a: a[:0],
}
READ_ONLY = {
    "broadcast": lambda a: np.broadcast_to(a[0, :6], (6, 6)),
    "read-only": lambda a: np.frombuffer(a[:6, :6].tobytes(), "float32").reshape(6, 6),
}


@pytest.mark.parametrize("kind", VIEWS | READ_ONLY)
def test_any_view_is_read_as_its_contiguous_copy_would_be(stencil, rng, kind):
    view = (VIEWS | READ_ONLY)[kind](rng.random((12, 12), "float32"))
    out = np.zeros(view.shape, "float32")
    assert stencil(view, out) is None
    np.testing.assert_array_equal(out, numpy_stencil(view))
    np.testing.assert_array_equal(stencil(view), numpy_stencil(view))


@pytest.mark.parametrize("kind", VIEWS)
def test_an_output_view_is_written_and_nothing_around_it(stencil, rng, kind):
    actual, expected = np.zeros((2, 12, 12), "float32")
    out = VIEWS[kind](actual)
    a = rng.random(out.shape, "float32")
    stencil(a, out)
    VIEWS[kind](expected)[...] = numpy_stencil(a)
    np.testing.assert_array_equal(out, numpy_stencil(a))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("shift", [-36, -35, -1, 0, 1, 35, 36])
def test_an_output_that_overlaps_the_input_gets_the_result_for_separate_arrays(stencil, rng, shift):
    memory = rng.random(108, "float32")
    a, out = (memory[start : start + 36].reshape(6, 6) for start in (36, 36 + shift))
    expected = numpy_stencil(a)
    stencil(a, out)
    np.testing.assert_array_equal(out, expected)


def test_dlpack_tensors_are_used_where_they_lie(stencil, rng):
    a, out = rng.random((2, 6, 6), "float32")
    stencil(Foreign(a.T), Foreign(out))
    np.testing.assert_array_equal(out, numpy_stencil(a.T))


@pytest.mark.slow
def test_torch_tensors_are_arguments(stencil):
    torch = pytest.importorskip("torch")
    a, out = torch.rand(6, 6), torch.zeros(6, 6)
    stencil(a.T, out)
    np.testing.assert_array_equal(out.numpy(), numpy_stencil(a.numpy().T))
    negated = torch.complex(a, a).conj().imag
    np.testing.assert_array_equal(stencil(negated), numpy_stencil(-a.numpy()))
    with pytest.raises(tedsl.CallError, match="memory of `b`"):
        stencil(a, negated)
    with pytest.raises(tedsl.CallError, match="memory of `a`"):
        stencil(a.requires_grad_(), out)


def test_each_allocating_call_returns_a_new_array(stencil, rng):
    inputs = rng.random((5, 6, 6), "float32")
    results = [stencil(each) for each in inputs]
    np.testing.assert_array_equal(results, [numpy_stencil(each) for each in inputs])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (lambda a, b: (), "given 0 arguments"),
        (lambda a, b: (a, b, b), "given 3 arguments"),
        (lambda a, b: (a, None), "`b` is a NoneType"),
        (lambda a, b: (a.tolist(), b), "`a` is a list"),
        (lambda a, b: (a.astype("float64"), b), "`a` is float64, but was declared float32"),
        (lambda a, b: (a, b.view("int32")), "`b` is int32"),
        (lambda a, b: (a.ravel(), b), r"`a` has the shape \(36,\)"),
        (lambda a, b: (a, b.reshape(4, 9)), r"(?s)`b` has the shape \(4, 9\).*shape of `a`"),
        (lambda a, b: (np.ma.masked_array(a), b), "`a` is a masked array"),
        (lambda a, b: (a, np.broadcast_to(b, (6, 6))), "`b` is read-only"),
        (lambda a, b: (a, np.lib.stride_tricks.as_strided(b, strides=(0, 4))), "share memory"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(stencil, arguments, complaint):
    a, b = np.ones((6, 6), "float32"), np.zeros((6, 6), "float32")
    with pytest.raises(tedsl.CallError, match=complaint):
        stencil(*arguments(a, b))
    assert not b.any()


def test_outputs_may_interleave_but_not_overlap():
    x = te.placeholder((8,), name="x")
    f = build_default(x, *te.compute((8,), lambda i: (x[i] + 1.0, x[i] + 2.0), name="y"))
    a, memory = np.ones(8, "float32"), np.zeros(16, "float32")
    for _ in range(3):
        f(a, *np.empty((2, 8), "float32"))
    with pytest.raises(tedsl.CallError, match=r"`y\.v0` and `y\.v1` overlap"):
        f(a, memory[:8], memory[7:15])
    assert not memory.any()
    f(a, memory[::2], memory[1::2])
    np.testing.assert_array_equal(memory, [2, 3] * 8)


def test_sizes_are_bound_whatever_the_order_of_the_arguments():
    n = te.var("n")
    a = te.placeholder((n + 2,), name="a")
    b = te.compute((n,), lambda i: a[i] + a[i + 2], name="b")
    f, x = build_default(b, a), np.arange(7, dtype="float32")
    for _ in range(3):
        np.testing.assert_array_equal(f(x), x[:-2] + x[2:])
    with pytest.raises(tedsl.CallError, match=r"(?s)`a` has the shape \(7,\).*`b`"):
        f(np.zeros(4, "float32"), x)
    with pytest.raises(tedsl.CallError, match=r"`a` has the shape \(1,\)"):
        f(x[:1])


def test_scalars_are_python_or_numpy_numbers_in_range():
    scale, offset = te.var("scale", "float32"), te.var("offset", "int8")
    a = te.placeholder((4,), name="a")
    f = build_default(scale, a, offset, te.compute((4,), lambda i: a[i] * scale + offset))
    x = np.arange(4, dtype="float32")
    for factor, shift in [(0.5, -128), (2, np.int64(5)), (np.float64(3), 127), (0.5, 1)]:
        np.testing.assert_array_equal(f(factor, x, shift), x * factor + shift)
    for wrong in [(1.0, x, 128), (1.0, x, 0.5), ("1", x, 0), (10**400, x, 0), (x, x, 0)]:
        with pytest.raises(tedsl.CallError, match=r"`(scale|offset)` is"):
            f(*wrong)


def test_an_index_out_of_range_is_an_error_however_often_the_kernel_has_run():
    table, at = te.placeholder((5,), name="table"), te.placeholder((3,), "int32", name="at")
    f = build_default(table, at, te.compute((3,), lambda i: table[at[i]]))
    values = fenced(np.arange(5, dtype="float32"))
    for _ in range(4):
        np.testing.assert_array_equal(f(values, np.array([4, 0, 2], "int32")), [4, 0, 2])
        with pytest.raises(tedsl.BoundsError, match="the index was 5"):
            f(values, np.array([4, 5, 2], "int32"))


@pytest.mark.parametrize("passes_both", [False, True])
def test_repeated_donating_calls_update_one_array(passes_both):
    x, step = te.placeholder((4,), name="x"), te.placeholder((4,), name="step")
    y = te.compute((4,), lambda i: x[i] + step[3 - i], name="y")
    f, state = build_default(x, step, y, donate={y: x}), np.zeros(4, "float32")
    for _ in range(5):
        f(state, np.arange(4, dtype="float32"), *[state] * passes_both)
    np.testing.assert_array_equal(state, [15, 10, 5, 0])
    f(state, state, *[state] * passes_both)
    np.testing.assert_array_equal(state, [15] * 4)
    with pytest.raises(tedsl.CallError, match="two arrays"):
        f(state, state.copy(), state.copy())


@pytest.mark.parametrize(
    "make", [bytearray, lambda n: mmap.mmap(-1, n), lambda n: Foreign(np.empty(n // 2, "float16"))]
)
def test_a_call_with_a_workspace_allocates_no_arena(compiled_stencil, rng, make):
    a, out = rng.random((2, 500, 500), "float32")
    assert compiled_stencil.workspace_size(a) == a.nbytes
    workspace = make(a.nbytes)
    tracemalloc.start()
    compiled_stencil(a, out, workspace=workspace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 20
    np.testing.assert_array_equal(out, numpy_stencil(a))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (lambda a: (a, bytearray(143)), "has 143 bytes, and this call needs 144"),
        (lambda a: (a, bytes(144)), "read-only"),
        (lambda a: (a, np.empty(145, np.uint8)[1:]), "not aligned"),
        (lambda a: (a, np.empty(288, np.uint8)[::2]), "not one contiguous buffer"),
        (lambda a: (a, np.empty(144, object)), "buffer of numbers"),
        (lambda a: (a, 144), "not one contiguous buffer"),
        (lambda a: (a, a), "`a` overlaps the workspace"),
        (lambda a: (a.T, bytearray(144)), "`a` is not contiguous"),
    ],
)
def test_an_unusable_workspace_is_refused_with_nothing_written(stencil, arguments, complaint):
    (a, workspace), out = arguments(np.ones((6, 6), "float32")), np.zeros((6, 6), "float32")
    with pytest.raises(tedsl.CallError, match=complaint):
        stencil(a, out, workspace=workspace)
    assert not out.any()


@pytest.mark.parametrize("length", [2**17, 2**22])
def test_an_arena_too_large_to_allocate_is_refused_even_if_its_size_overflows(length):
    n = te.var("n")
    x = te.placeholder((n,), name="x")
    cube = te.compute((n, n, n), lambda i, j, k: x[i] * x[j] * x[k], name="cube")
    j, k = te.reduce_axis((0, n)), te.reduce_axis((0, n))
    f = build_default(x, te.compute((n,), lambda i: te.sum(cube[i, j, k], axis=[j, k])))
    out = np.zeros(length, "float32")
    with pytest.raises(tedsl.CallError, match=f"{4 * length**3:,} bytes cannot be allocated"):
        f(np.ones(length, "float32"), out)
    assert not out.any()


@pytest.mark.parametrize("rows", [3, te.var("n")])
def test_addresses_past_two_to_the_31_are_right(rows):
    columns = 2**30 + 1
    x = te.placeholder((rows, columns), "uint8", name="x")
    f = build_default(x, te.compute((rows, 4), lambda i, j: x[i, columns - 4 + j]))
    # Pages that are never touched take no memory.
    array = np.frombuffer(mmap.mmap(-1, 3 * columns), np.uint8).reshape(3, columns)
    array[:, -4:] = expected = np.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(f(array), expected)


def test_a_symbolic_size_may_pass_two_to_the_31():
    x = te.placeholder((te.var("n"),), "uint8", name="x")
    last = lambda i: te.if_then_else(x.shape[0] > i, x[x.shape[0] - 1 - i], te.const(0, "uint8"))
    array = np.frombuffer(mmap.mmap(-1, 2**31 + 5), np.uint8)
    array[-2:] = 7, 9
    np.testing.assert_array_equal(build_default(x, te.compute((2,), last))(array), [9, 7])


def test_a_kernel_and_its_timer_outlive_everything_else(rng):
    kernels = [build_default(*declare_stencil()) for _ in range(3)]
    f, timer = kernels[1], kernels[2].time_evaluator(number=2, repeat=3)
    del kernels
    gc.collect()
    build_default(*declare_stencil())
    a, out = rng.random((2, 9, 9), "float32")
    timings = timer(a, out)
    np.testing.assert_array_equal([f(a), out], [numpy_stencil(a)] * 2)
    assert len(timings.results) == 3
    assert timings.min == min(timings.results)
    assert timings.mean == pytest.approx(np.mean(timings.results))


@pytest.mark.parametrize(
    "options", [{"number": 0}, {"repeat": 1.5}, {"min_repeat_ms": np.nan}, {"func_name": "other"}]
)
def test_a_timer_refuses_meaningless_options(compiled_stencil, options):
    with pytest.raises(tedsl.CallError):
        compiled_stencil.time_evaluator(**options)


def test_a_profile_has_a_time_for_each_stage(compiled_stencil):
    profile = compiled_stencil.profile(np.ones((9, 9), "float32"), repeat=2)
    assert [name for name, _ in profile] == ["t", "b"]


def test_code_for_a_newer_cpu_is_refused_and_not_run():
    newest = tedsl.Target("llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids")
    f = build_default(*declare_stencil(), target=newest)
    assert "vadd" in f.get_source("asm") or "vfmadd" in f.get_source("asm")
    if not newest.is_foreign:
        pytest.skip("this CPU has every feature")
    with pytest.raises(tedsl.TargetError, match="this CPU cannot run"):
        f(np.ones((2, 2), "float32"))


@pytest.mark.slow
def test_autograd_hears_of_every_tensor_that_a_call_writes(stencil):
    torch = pytest.importorskip("torch")
    # The later calls take the fast path.
    for _ in range(3):
        weight, read, written = torch.ones(6, 6, requires_grad=True), *torch.ones(2, 6, 6)
        read, written = read.clone(), written.clone()
        fine, stale = (weight * read).sum(), (weight * written).sum()
        stencil(read, written)
        fine.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


@pytest.mark.slow
def test_a_position_past_int32_is_refused_and_an_argmax_has_room_for_it():
    x = te.placeholder((te.var("a"), te.var("b")), "uint8")
    y = ops.argmax(ops.reshape(x, [-1]))
    # Pages that are only read are never allocated.
    data = np.zeros((2, 2**30 + 2048), "uint8")
    data[1, -5] = 1
    assert tedsl.build(ops.schedule(y), [x, y])(data) == data.size - 5
    k = te.reduce_axis((0, x.shape[0] * x.shape[1]))
    last = te.compute((), lambda: te.max(k, k, x[k // x.shape[1], k % x.shape[1]] > 0))
    for kernel in (build_default(x, last), tedsl.build(ops.schedule(last), [x, last])):
        with pytest.raises(tedsl.CallError, match="int32"):
            kernel(data)


def test_sizes_that_grow_with_every_call_seldom_need_a_new_arena(compiled_stencil):
    given, result = np.ones((600, 500), "float32"), np.empty((600, 500), "float32")
    fresh = 0
    for rows in range(500, 600):
        tracemalloc.start()
        compiled_stencil(given[:rows], result[:rows])
        fresh += tracemalloc.get_traced_memory()[1] > given[:rows].nbytes
        tracemalloc.stop()
    assert fresh <= 3
    assert (result[:599] == 3).all()
