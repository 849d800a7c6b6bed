"""`tedsl.jit` on NumPy's arrays."""

import math
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import te


def test_a_dimension_with_several_sizes_becomes_free(rng):
    @tedsl.jit
    def rms_norm(x, g):
        return x * te.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * g

    kernels = []
    for rows in (3, 3, 5, 1, 0, 40):
        x, g = rng.standard_normal((rows, 8), "float32"), rng.standard_normal(8, "float32")
        for _ in range(3):
            expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * g
            assert_allclose(rms_norm(x, g), expected, 1e-5, strict=True)
        kernels.append(rms_norm.kernel(x, g))
    assert [*map(kernels.index, kernels)] == [0, 0, 2, 2, 2, 2]
    assert "x: float32[n0, 8]" in str(rms_norm.visualize_ir(x, g))
    assert rms_norm.explain(x, g).stages


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y.sum() if x.shape[0] == y.shape[0] else x - y.sum(),
        lambda x, y: x / math.sqrt(x.shape[0]) + y[0],
        lambda x, y: x * (1.0 / x.shape[0]) * y.shape[0] ** -0.5,
        lambda x, y: sum(x[at] for at in range(x.shape[0])) + y,
        lambda x, y: x[:1] + y if x.shape[0] > 2 else y * 2,
    ],
)
def test_a_function_may_use_its_sizes_as_numbers(rng, function):
    compiled = tedsl.jit(function)
    for sizes in [(2, 3), (3, 5), (4, 4), (1, 2)]:
        x, y = map(rng.standard_normal, sizes)
        assert_allclose(compiled(x, y), function(x, y), 1e-13, strict=True)


def test_a_size_of_one_broadcasts_after_others_have_been_seen():
    add = tedsl.jit(lambda x, y: te.einsum("i,i->i", x, y))
    for n, m in [(2, 2), (3, 3), (1, 3), (4, 1), (5, 5)]:
        assert_array_equal(add(np.arange(n) + 1, np.arange(m)), (np.arange(n) + 1) * np.arange(m))
    with pytest.raises(tedsl.DeclarationError, match="do not broadcast"):
        add(np.arange(2), np.arange(3))


def test_other_arguments_are_constants_and_results_keep_their_places():
    @tedsl.jit
    def scaled(pair, factor, *, names=("a", "b")):
        return {names[0]: factor / pair[0], names[1]: [pair[1], pair[1], "text"]}

    x, y = np.ones(2, "float32"), np.arange(3)
    assert scaled((x, y), 2, names=["p", "q"])["p"].tolist() == [2, 2]
    result = scaled([x, y], factor=3)["b"]
    assert [result[0].tolist(), result[1].tolist(), result[2]] == [[0, 1, 2], [0, 1, 2], "text"]
    assert not np.shares_memory(result[0], y)
    times = tedsl.jit(lambda x, factor: x * factor)
    for factor in (1, 1.0, 0.0, -0.0, 2) * 2:
        assert str(times(y, factor)) == str(y * factor)
    with pytest.raises(tedsl.CallError, match="hashable"):
        times(x, {1})


def test_functions_call_each_other_and_take_gradients():
    square = tedsl.jit(lambda x: x * x)
    slope = tedsl.jit(lambda x: te.gradient(square(x).sum() / 2, [x])[0])
    assert_array_equal(slope(np.arange(3.0)), np.arange(3.0))


def test_a_schedule_and_a_target_may_be_given():
    def in_fours(y):
        s = te.create_schedule(y)
        s[y].vectorize(s[y].split(y.op.axis[0], 4)[1])
        return s

    double = tedsl.jit(schedule=in_fours, target="llvm -mtriple=aarch64-linux-gnu")(lambda x: x + x)
    x = np.arange(8, dtype="float32")
    assert_array_equal(double(x), x + x)
    assert ".4s" in double.kernel(x).get_source("asm")


def test_a_view_is_read_where_it_lies(rng):
    total = tedsl.jit(lambda cache, q: (cache * 2).max(1) + (cache @ q).sum(1, keepdims=True))
    cache, q = rng.standard_normal((4, 4096, 64), "float32"), np.ones(64, "float32")
    for n in (2000, 3000, 3001, 3002):
        view = cache[:, :n]
        expected = (view * 2).max(1) + (view @ q).sum(1, keepdims=True)
        tracemalloc.start() if n == 3002 else None
        assert_allclose(total(view, q), expected, atol=0.01)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < view.nbytes / 4


def test_threads_share_a_function():
    shifted = tedsl.jit(lambda x: x + 1)
    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(shifted, map(np.arange, range(40)))):
            assert_array_equal(result, np.arange(n) + 1)


def test_torch_is_not_imported():
    code = (
        "import sys, numpy, tedsl; tedsl.jit(abs)(numpy.ones(2)); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
