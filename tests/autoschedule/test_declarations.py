"""Plain declarations get the right answer, and the loops that an expert would write."""

import numpy as np
import pytest

import tedsl
from benchmarks import declarations as plain
from tedsl import ops, te
from tedsl.testing import inner_loops
from tests.fuzz.automatic import automatic_case, check_automatic, with_small_caches
from tests.ops.reference import assert_close
from tests.support import AARCH64, ARMV7, AVX512, fenced

AVX2 = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def windows(x, shape):
    return np.lib.stride_tricks.sliding_window_view(x, shape, range(len(shape)))


PROGRAMS = {
    "product": (plain.product, [(70, 130), (130, 91)], np.matmul),
    "scores": (plain.scores, [(3, 50, 24), (3, 41, 24)], lambda q, k: q @ k.mT),
    "convolution": (
        plain.convolution,
        [(1, 12, 19, 16), (3, 3, 16, 40)],
        lambda x, w: np.einsum("hwcrs,rsco->hwo", windows(x[0], (3, 3)), w).clip(0)[None],
    ),
    "distances": (
        plain.distances,
        [(60, 40), (50, 40)],
        lambda x, c: ((x[:, None] - c) ** 2).sum(-1),
    ),
    "blur": (plain.blur, [(47, 133)], lambda x: windows(x, (3, 3)).mean((2, 3))),
    "harris": (plain.harris, [(45, 150)], lambda x: plain.torch_harris(None, x)),
    "softmax": (plain.softmax, [(37, 300)], softmax),
    "short rows": (plain.softmax, [(300, 7)], softmax),
    "attention": (plain.attention, [(2, 70, 16)] * 3, lambda q, k, v: softmax(q @ k.mT) @ v),
    "covariance": (plain.covariance, [(90, 37)], lambda x: np.cov(x.T)),
    "min-plus": (
        plain.shortest_paths,
        [(33, 50), (50, 45)],
        lambda a, b: (a[..., None] + b).min(1),
    ),
    "filter": (
        plain.filtered,
        [(30, 70), (5, 7)],
        lambda x, w: (windows(x, w.shape) * w).sum((2, 3)),
    ),
}


def declared(declare, shapes):
    inputs = [te.placeholder(shape) for shape in shapes]
    return [*inputs, declare(*inputs)]


def lowered(declare, shapes, target=AVX2):
    args = declared(declare, shapes)
    return tedsl.lower(ops.schedule(args[-1], target), args, target=target)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", ["llvm", pytest.param(ARMV7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_declaration_matches_numpy(name, target, rng):
    declare, shapes, reference = PROGRAMS[name]
    args, arrays = declared(declare, shapes), [rng.standard_normal(x, "float32") for x in shapes]
    kernel = tedsl.build(ops.schedule(args[-1], target), args, target)
    assert_close(kernel(*map(fenced, arrays)), reference(*(x.astype(float) for x in arrays)), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["product", "blur", "attention"])
def test_one_schedule_serves_every_size(name, rng):
    declare, shapes, reference = PROGRAMS[name]
    sizes = {extent: te.var() for shape in shapes for extent in shape}
    args = declared(declare, [[sizes[extent] for extent in shape] for shape in shapes])
    kernel = tedsl.build(ops.schedule(args[-1]), args)
    for scaled in (lambda n: n, lambda n: n % 4 + 3, lambda n: 3 * n + 1):
        arrays = [rng.standard_normal(tuple(map(scaled, x)), "float32") for x in shapes]
        assert_close(kernel(*map(fenced, arrays)), reference(*arrays), 3e-5)


@pytest.mark.parametrize("target", [AVX2, AVX512, AARCH64, ARMV7])
@pytest.mark.parametrize(
    ("declare", "shapes"),
    [(plain.product, [(96, 256), (256, 192)]), (plain.scores, [(4, 96, 64)] * 2)],
)
def test_a_contraction_keeps_a_tile_in_registers(declare, shapes, target):
    loops = inner_loops(tedsl.build(lowered(declare, shapes, target)))
    hot = max(loops, key=lambda loop: loop.multiply_adds)
    assert hot.multiply_adds >= 24
    assert hot.spills == 0, hot.text


@pytest.mark.parametrize(
    ("declare", "shapes", "largest"),
    [
        (plain.harris, [(1084, 1924)], 1080 * 1920 * 4),
        (plain.softmax, [(2048, 1000)], 2048 * 1000 * 4),
        (plain.attention, [(8, 1024, 64)] * 3, 8 * 1024 * 1024 * 4),
    ],
)
def test_large_intermediates_are_never_stored_whole(declare, shapes, largest):
    assert max(each.bytes for each in lowered(declare, shapes).memory.buffers) <= largest / 8


@pytest.mark.parametrize("name", ["scores", "harris", "attention"])
def test_the_script_gives_reasons_and_the_same_program(name):
    declare, shapes, _ = PROGRAMS[name]
    args, again = declared(declare, shapes), declared(declare, shapes)
    s, names = ops.schedule(args[-1]), {}
    exec(s.script(), names)
    assert "in registers" in s.script()
    assert str(tedsl.lower(names["schedule"](again[-1]), again)) == str(tedsl.lower(s, args))


def test_a_tall_matrix_times_itself_is_summed_in_passes(rng):
    args, data = (
        declared(plain.covariance, [(1400, 300)]),
        rng.standard_normal((1400, 300), "float32"),
    )
    assert_close(tedsl.build(ops.schedule(args[-1]), args)(data), np.cov(data.T), 2e-5)


def test_a_softmax_takes_each_exponential_once():
    args = declared(plain.softmax, [(2048, 1000)])
    assert "compute_inline" not in ops.schedule(args[-1]).script()


def test_a_softmax_down_long_columns(rng):
    x, j, k = te.placeholder((300, 2048)), plain.over(300), plain.over(300)
    peak = te.compute((2048,), lambda c: te.max(x[j, c], j))
    powers = te.compute(x.shape, lambda i, c: te.exp(x[i, c] - peak[c]))
    total = te.compute((2048,), lambda c: te.sum(powers[k, c], k))
    y = te.compute(x.shape, lambda i, c: powers[i, c] / total[c])
    data = rng.standard_normal(x.shape, "float32")
    assert_close(tedsl.build(ops.schedule(y), [x, y])(data), softmax(data.T).T, 2e-5)


def test_a_chain_of_crosses_runs_in_whole_vectors(rng):
    def step(x):
        cross = lambda i, j: x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]
        return te.compute([each - 2 for each in x.shape], lambda i, j: cross(i, j) / 4)

    program = lowered(lambda x: step(step(step(step(x)))), [(408, 808)], "llvm")
    stores = [line for line in str(program).splitlines() if "] = " in line]
    assert [line for line in stores if "ramp(" not in line or "select(" in line] == []
    x = data = rng.standard_normal((408, 808), "float32")
    for _ in range(4):
        x = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
    np.testing.assert_array_equal(tedsl.build(program)(fenced(data)), x)


def test_channels_that_are_treated_alike_are_never_taken_apart(rng):
    blur = lambda x: te.compute((20, 64, 3), lambda y, v, c: x[y, v, c] + x[y + 1, v + 2, c])
    program = lowered(blur, [(21, 66, 3)], "llvm")
    assert "shuffle" not in str(program)
    data = rng.standard_normal((21, 66, 3), "float32")
    np.testing.assert_array_equal(tedsl.build(program)(fenced(data)), data[:-1, :-2] + data[1:, 2:])


def test_names_and_tags_change_nothing():
    def product(name, tag):
        a, b, k = te.placeholder((64, 64)), te.placeholder((64, 64)), te.reduce_axis((0, 64))
        c = te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), name, tag)
        return str(tedsl.lower(ops.schedule(c), [a, b, c])).replace(name, "result")

    assert product("matmul", "dense") == product("softmax", "injective")


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    "seed",
    [*range(20), 1416, *(pytest.param(x, marks=pytest.mark.slow) for x in [*range(20, 120), 3803])],
)
def test_a_random_program_agrees_with_numpy(seed):
    with with_small_caches(seed):
        check_automatic(automatic_case(seed))
