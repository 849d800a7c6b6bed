"""Equal work costs the same however it is spelt, by counts and not by times."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te
from tedsl.lower.work import StageWork
from tedsl.profiling.explaining import study_of
from tedsl.testing import inner_loops
from tests.fuzz import cliffs, pipelines, spellings
from tests.schedule.test_restating import transposed_convolution
from tests.support import AARCH64, fenced, runnable

X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=1"
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def operations(outputs, args):
    study = study_of(tedsl.lower(ops.schedule(outputs, X86), args, target=X86), {})
    return StageWork(*map(sum, zip(*study.work.values(), strict=True))).operations


@pytest.mark.parametrize("spelling", spellings.RESPELLINGS, ids=lambda each: each.__name__)
def test_a_respelt_product_costs_no_more(spelling):
    pair = cliffs.Pair([pipelines.product], spelling, {"m": 150, "k": 200, "n": 100}, "")
    own, *fair = (each.counted() for each in pair.programs(X86))
    assert own < cliffs.NEAR * sum(fair)
    cliffs.check_results(pair)


@pytest.mark.parametrize(
    "spelling", [spellings.FlatOperands, spellings.FlatBetween, spellings.ScaledFlatResult]
)
def test_a_reshape_by_a_free_size_costs_nothing(spelling):
    layers, sizes = [pipelines.gated, pipelines.softmax], {"m": 70, "k": 100, "n": 1}
    pair = cliffs.Pair(layers, spelling, sizes, "mk")
    assert cliffs.slowdown(pair, X86) < cliffs.NEAR
    cliffs.check_results(pair)


@pytest.mark.parametrize("seed", [300, 301, 303, 304])
def test_a_random_pair_has_no_cliff(seed):
    assert cliffs.slowdown(cliffs.random_pair(seed), X86) < cliffs.CLIFF


def test_the_finder_sees_a_cliff(monkeypatch):
    monkeypatch.setattr("tedsl.autoschedule.scheduler.add_variants", lambda *_: {})
    pair = cliffs.Pair([pipelines.product], spellings.Plain, {"m": 1, "k": 128, "n": 128}, "m")
    assert cliffs.slowdown(pair, X86) > cliffs.CLIFF


@pytest.mark.parametrize(
    "target", ["llvm", pytest.param(AARCH64, marks=pytest.mark.slow)], ids=["host", "aarch64"]
)
def test_one_build_of_a_product_is_right_at_every_edge_and_reads_nothing_outside(target):
    plain = spellings.Plain(dict.fromkeys("mkn", 0), "mkn")
    (y,) = pipelines.declare([pipelines.product], plain)
    f = runnable(tedsl.lower(ops.schedule(y, target), [*plain.inputs, y], target=target))
    shapes = [(m, 5, n) for m in (0, 1, 2, 7, 17, 20, 23) for n in (1, 2, 5, 9, 16, 27)]
    shapes += [(37, k, n) for k in range(5) for n in (2, 3, 4)]
    for at, (m, k, n) in enumerate(
        [*shapes, (40, 3, 1), (40, 0, 1), (19, 0, 5), (3, 300, 33), (9, 60, 7)]
    ):
        a, b = (RANDOM.integers(-3, 4, each).astype("float32") for each in [(m, k), (k, n)])
        result = fenced(np.ones((m, n), "float32"), at % 2)
        f(fenced(a, at % 2), fenced(b, at % 2), result)
        assert_array_equal(result, a @ b)


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "n"), [(["dense"], 2), (["product", "softmax"], 1)], ids=str)
def test_few_free_columns_cost_little_more_with_a_fixed_sum_or_several_sums(layers, n):
    layers = [getattr(pipelines, each) for each in layers]
    pair = cliffs.Pair(layers, spellings.Plain, {"m": 200, "k": 150, "n": n}, "n")
    assert cliffs.slowdown(pair, X86) < cliffs.CLIFF
    cliffs.check_results(pair)


@pytest.mark.slow
def test_a_thin_product_with_free_sizes_costs_little_more_than_a_fixed_one():
    free = cliffs.Program([pipelines.product], spellings.Plain(dict.fromkeys("mkn", 0), "mkn"), X86)
    for sizes in [
        (1, 1024, 1024),
        (1024, 1024, 1),
        (1, 500000, 1),
        (8, 512, 512),
        (65, 65, 65),
        (500, 500, 8),
    ]:
        free.spelling.sizes = dict(zip("mkn", sizes, strict=True))
        fixed = cliffs.Program([pipelines.product], spellings.Plain(free.spelling.sizes), X86)
        assert free.counted() < cliffs.CLIFF * fixed.counted(), sizes


def test_attention_of_a_free_length_whose_heads_are_merged_does_its_work_once():
    n = te.var("n")
    q, k, v = (te.placeholder(shape) for shape in [(1, 3, n, 64), (1, 3, 64, n), (1, 3, n, 64)])
    mixed = ops.matmul(ops.softmax(ops.matmul(q, k)), v)
    y = ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), (1, n, 192))
    assert operations(y, [q, k, v, y]) < 1.1 * 3 * 256 * 256 * 4 * 64


def test_a_triangle_of_a_product_does_about_half_the_work():
    a, k = te.placeholder((300, 100)), te.reduce_axis((0, 100))
    gram = te.compute((300, 300), lambda i, j: te.sum(a[i, k] * a[j, k], k))
    y = te.compute(gram.shape, lambda i, j: te.if_then_else(i <= j, gram[i, j], gram[j, i]))
    assert operations(y, [a, y]) < 0.6 * 2 * 300 * 300 * 100
    given = normal(300, 100)
    assert_allclose(tedsl.build(ops.schedule(y), [a, y])(given), given @ given.T, atol=1e-3)


@pytest.mark.parametrize("spelling", ["where", "choice", "stage"])
def test_inserted_zeros_are_not_multiplied(spelling):
    x, w, y = transposed_convolution(spelling, 1000, 4, 8)
    assert operations(y, [x, w, y]) < 1.2 * 2 * 2 * 3 * 8 * 1000
    data, weight = normal(3, 1000), normal(2, 3, 8)
    spread = np.zeros((3, 3997), "float32")
    spread[:, ::4] = data
    wanted = [sum(map(np.convolve, spread, each)) for each in weight]
    assert_allclose(tedsl.build(ops.schedule(y), [x, w, y])(data, weight), wanted, atol=1e-4)


def test_a_fusion_that_would_repeat_a_whole_stage_is_undone():
    x, rows = te.placeholder((4096, 512)), te.placeholder((4096,), "int32")
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j]))
    y = te.compute(
        x.shape, lambda i, j: powers[rows[i], j] + powers[rows[i], 511 - j] * te.sin(x[i, j])
    )
    assert operations(y, [x, rows, y]) < 1.1 * 4 * 4096 * 512


def test_outputs_that_stream_the_same_data_share_a_loop_and_stay_in_place():
    n = te.var("n")
    p, m, g = (te.placeholder((n,), name=name) for name in "pmg")
    velocity = te.compute((n,), lambda i: 0.5 * m[i] + g[i] + p[i], "velocity")
    moved = te.compute((n,), lambda i: p[i] - velocity[i], "moved")
    s, args = ops.schedule([moved, velocity]), [p, m, g, moved, velocity]
    program = tedsl.lower(s, args, donate={moved: p, velocity: m})
    assert len(program.nests) == 1 and "aside" not in str(program)
    given = [RANDOM.integers(-9, 9, 5001).astype("float32") for _ in range(3)]
    wanted = 0.5 * given[1] + given[2] + given[0]
    wanted = [given[0] - wanted, wanted]
    tedsl.build(program)(*given, *given[:2])
    assert_array_equal(given[:2], wanted)


def test_shared_loops_do_not_overwrite_what_a_later_stage_reads():
    p, m = (te.placeholder((20000,), name=name) for name in "pm")
    first = te.compute(p.shape, lambda i: m[i] * 2, "first")
    second = te.compute(p.shape, lambda i: p[i] + m[i] + first[i], "second")
    f = tedsl.build(
        ops.schedule([first, second]), [p, m, first, second], donate={first: m, second: p}
    )
    a, b = (RANDOM.integers(-9, 9, 20000).astype("float32") for _ in range(2))
    wanted = [b * 2, a + 3 * b]
    f(a, b, b, a)
    assert_array_equal([b, a], wanted)


def test_a_pixel_shuffle_leaves_winograds_fallback_in_its_tile(rng):
    x, weight = te.placeholder((1, 32, 48, 48)), rng.standard_normal((9, 32, 3, 3), "float32")
    conv = ops.conv2d(x, te.constant(weight), padding=1, algorithm="winograd")
    y = ops.depth_to_space(conv, 3)
    roots = [each.name for each in tedsl.lower(ops.schedule(y), [x, y]).nests]
    assert "direct" not in roots


def seconds(declare, sizes, is_free):
    variables = [te.var() for _ in sizes] if is_free else []
    *inputs, y = declare(*(variables or sizes))
    program = tedsl.lower(ops.schedule(y, X86), [*inputs, y], target=X86)
    return study_of(program, {x.lowered: n for x, n in zip(variables, sizes, strict=False)}).seconds


def test_a_filter_of_a_free_length_costs_little_more_than_a_fixed_one():
    def filtered(n, taps):
        x, w, k = te.placeholder((n,)), te.placeholder((taps,)), te.reduce_axis((0, taps))
        return x, w, te.compute((n - taps + 1,), lambda i: te.sum(x[i + k] * w[k], k))

    free, fixed = (seconds(filtered, (50000, 31), each) for each in (True, False))
    assert free < cliffs.CLIFF * fixed


@pytest.mark.parametrize("is_free", [False, True])
def test_a_running_sum_of_a_few_long_rows_costs_no_more_than_one_of_many(is_free):
    def running(m, n):
        return (x := te.placeholder((m, n))), ops.cumsum(x)

    assert seconds(running, (3, 20000), is_free) < cliffs.CLIFF * seconds(
        running, (600, 100), False
    )


def test_a_product_of_float16_converts_nothing_in_its_hot_loop():
    a, b = (te.placeholder((96, 96), "float16") for _ in range(2))
    k, widened = te.reduce_axis((0, 96)), lambda x: x.astype("float32")
    y = te.compute(a.shape, lambda i, j: te.sum(widened(a[i, k]) * widened(b[k, j]), k))
    hot = inner_loops(tedsl.build(ops.schedule(y, X86), [a, b, y], X86))[0]
    assert "vfmadd" in hot.text and "vcvtph2ps" not in hot.text


def test_a_sparse_row_loads_its_positions_and_extracts_none():
    values, x = te.placeholder((6400,)), te.placeholder((100,))
    columns = te.placeholder((6400,), "int32")
    k = te.reduce_axis((0, 6400))
    y = te.compute((1,), lambda _: te.sum(values[k] * x[columns[k]], k))
    hot = inner_loops(tedsl.build(ops.schedule(y, X86), [values, columns, x, y], X86))[0]
    assert "vinsertps" in hot.text and "vpextrd" not in hot.text


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(("reducer", "numpys"), [(te.sum, np.sum), (te.max, np.max)])
def test_a_large_window_is_reduced_one_axis_at_a_time(reducer, numpys, is_free):
    height, sides = te.var("n") if is_free else 40, (7, 5, 6)
    x = te.placeholder((height, 41, 30), "int32")
    p, q, r = (te.reduce_axis((0, each)) for each in sides)
    y = te.compute(
        (height - 6, 19, 25), lambda i, j, k: reducer(x[i + p, 2 * j + q, k + r], [p, q, r])
    )
    given = RANDOM.integers(-99, 99, (40, 41, 30), "int32")
    wanted = numpys(sliding_window_view(given, sides)[:, ::2], (3, 4, 5))
    assert_array_equal(tedsl.build(ops.schedule(y), [x, y])(given), wanted)
    assert is_free or operations(y, [x, y]) < wanted.size * 7 * 5 * 6 / 4


@pytest.mark.parametrize("spelling", ["test", "choice"])
def test_a_histogram_is_one_pass_however_it_is_spelt(spelling):
    labels, k = te.placeholder((5000,), "int64"), te.reduce_axis((0, 5000))
    term = lambda test: test if spelling == "test" else te.if_then_else(test, labels[k] + 1, 0)
    y = te.compute((300,), lambda i: te.sum(term(labels[k] == i), k))
    given = RANDOM.integers(-5, 320, 5000)
    weights = 1 if spelling == "test" else np.arange(300) + 1
    wanted = (given[:, None] == np.arange(300)).sum(0) * weights
    assert_array_equal(tedsl.build(ops.schedule(y), [labels, y])(given), wanted)
    assert operations(y, [labels, y]) < 10 * 5000


def test_a_long_float_sum_by_label_keeps_its_accuracy():
    labels, k = te.placeholder((10**6,), "uint8"), te.reduce_axis((0, 10**6))
    y = te.compute((40,), lambda i: te.sum(te.if_then_else(labels[k] == i, 0.1, 0.0), k))
    found = tedsl.build(ops.schedule(y), [labels, y])(np.zeros(10**6, "uint8"))
    assert_allclose(found, [1e5, *[0] * 39], rtol=1e-5)


def test_the_gradient_of_picked_elements_clears_its_rows_in_vectors():
    x, labels = te.placeholder((40, 512)), te.placeholder((40,), "int64")
    (slope,) = te.gradient(x[np.arange(40), labels].sum(), x)
    program = tedsl.lower(ops.schedule(slope), [labels, slope])
    assert "(0.0)" in str(program) and "= 0.0" not in str(program)
    picks = RANDOM.integers(0, 512, 40)
    assert_array_equal(tedsl.build(program)(picks), np.eye(512)[picks])


@pytest.mark.slow
def test_a_convolution_with_every_size_free_costs_little_more_than_a_fixed_one():
    def convolved(channels, filters, side, window):
        x = te.placeholder((2, channels, side, side))
        w = te.placeholder((filters, channels, window, window))
        c, p, q = (te.reduce_axis((0, each)) for each in w.shape[1:])
        element = lambda n, f, i, j: te.sum(x[n, c, i + p, j + q] * w[f, c, p, q], [c, p, q])
        return x, w, te.compute((2, filters, *[side - window + 1] * 2), element)

    free, fixed = (seconds(convolved, (32, 48, 52, 5), each) for each in (True, False))
    assert free < cliffs.CLIFF * fixed


@pytest.mark.slow
def test_a_sum_over_several_free_axes_is_accurate_at_any_proportions():
    x = te.placeholder([te.var(each) for each in "bchw"])
    f = tedsl.build(ops.schedule(y := x.sum((0, 2, 3))), [x, y])
    for b, h, w in [(3, 5, 7), (1, 1, 2 * 10**6), (1, 10**5, 20), (10**5, 2, 9), (9, 300, 700)]:
        assert_allclose(f(np.full((b, 2, h, w), 0.1, "float32")), b * h * w / 10, rtol=3e-5)


def test_a_long_chain_before_a_free_product_does_not_cost_it_its_variants():
    m, n = te.var("m"), te.var("n")
    x, w = te.placeholder((m, 64)), te.placeholder((64, n))
    for _ in range(40):
        x = x + 1
    assert "specialize" in ops.schedule(x @ w, X86).script()


@pytest.mark.parametrize(("rows", "least"), [(1, 512), (8, 1024)])
@pytest.mark.slow
def test_a_few_rows_read_a_large_free_matrix_in_long_runs(rows, least):
    k, n = te.var("k"), te.var("n")
    a, b = te.placeholder((rows, k)), te.placeholder((k, n))
    program = tedsl.lower(ops.schedule(y := a @ b, X86), [a, b, y], target=X86)
    panels = re.findall(r"parallel\(\(n \+ \d+\) // (\d+)\)", str(program))
    assert max(map(int, panels)) >= least
    x, w = normal(rows, 70), normal(70, 1100)
    assert_allclose(runnable(program)(x, w), x @ w, atol=1e-4)


@pytest.mark.slow
def test_a_free_cumsum_along_its_first_axis_takes_linear_time():
    length, shape = te.var("length"), (te.var("rows"), te.var("columns"))
    x = te.placeholder((length, *shape))
    y = ops.cumsum(x, 0)
    s = ops.schedule(y, X86)

    def operations(count):
        sizes = {"length": count, "rows": 8, "columns": 64}
        report = tedsl.explain(s, [x, y], X86, sizes=sizes, measure=False)
        return sum(each.operations for each in report.stages)

    assert operations(1024) < 5 * operations(256)
