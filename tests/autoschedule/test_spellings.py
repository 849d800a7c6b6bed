"""Spellings that once cost several times the plain one's, by counts and not by times."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te, tir
from tedsl.profiling.explaining import study_of
from tests.autoschedule.test_cliffs import X86, normal, operations
from tests.fuzz import cliffs, pipelines, spellings

N = 96
when = te.if_then_else


def seconds(outputs, args, sizes=None):
    program = tedsl.lower(ops.schedule(outputs, X86), args, target=X86)
    return study_of(program, {x.lowered: n for x, n in (sizes or {}).items()}).seconds


def summed(shape, term, length=N):
    k = te.reduce_axis((0, length))
    return te.compute(shape, lambda *at: te.sum(term(*at, k), k))


def check_like_a_product(declare, reference, products=1):
    a, b = te.placeholder((N, N)), te.placeholder((N, N))
    plain, y = summed((N, N), lambda i, j, k: a[i, k] * b[k, j]), declare(a, b)
    assert seconds(y, [a, b, y]) < 1.6 * products * seconds(plain, [a, b, plain])
    given = normal(N, N), normal(N, N)
    assert_allclose(tedsl.build(ops.schedule(y), [a, b, y])(*given), reference(*given), atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "reader"),
    [
        ((N, N), lambda p, i, j: p[i, j // 2 + j % 2 * (N // 2)]),
        ((N, N), lambda p, i, j: p[i // 2 * 2 + j % 2, j // 2 * 2 + i % 2]),
        ((N, N // 2), lambda p, i, j: p[i, 2 * j] - p[i, 2 * j + 1]),
        ((N, N), lambda p, i, j: p[i, j] + p[i, i] + p[j, j]),
    ],
    ids=["interleaved", "shuffled", "pairs", "diagonal"],
)
def test_a_scrambled_reader_leaves_a_product_its_tile(shape, reader):
    def declare(a, b):
        p = summed((N, N), lambda i, j, k: a[i, k] * b[k, j])
        return te.compute(shape, lambda i, j: reader(p, i, j))

    check_like_a_product(declare, lambda a, b: reader(a @ b, *np.indices(shape)))


def test_a_product_over_a_flat_axis_has_rows_and_columns():
    flat = lambda a, b: summed((N * N,), lambda x, k: a[x // N, k] * b[k, x % N])
    check_like_a_product(flat, lambda a, b: (a @ b).ravel())


def test_a_function_inside_a_product_is_computed_once():
    powers = lambda a, b: summed((N, N), lambda i, j, k: te.exp(a[i, k]) * te.abs(b[k, j]))
    check_like_a_product(powers, lambda a, b: np.exp(a) @ abs(b))


def test_a_complex_product_with_its_parts_in_an_axis_is_tiled():
    def declare(a, b):
        parts = lambda i, j, c, k: when(c == 0, a[i, k] * b[k, j], a[i, k] * b[N - 1 - k, j])
        return summed((N, N, 2), parts)

    check_like_a_product(declare, lambda a, b: np.stack([a @ b, a @ b[::-1]], 2), products=2)


@pytest.mark.parametrize(
    ("layers", "spelling", "sizes", "free"),
    [
        pytest.param(
            "dense blur dense", "MergedStages", (150, 64, 150), "", marks=pytest.mark.slow
        ),
        ("dense", "Checkerboard", (150, 200, 150), ""),
        ("distances", "ReshapedOperands", (65, 150, 48), ""),
        pytest.param("norm product centred", "Plain", (260, 128, 96), "m", marks=pytest.mark.slow),
        ("dense dense", "Plain", (1, 256, 256), "m"),
        ("gated", "Plain", (65, 100, 1), "m"),
        ("causal_convolution", "Plain", (4, 260, 800), "m"),
        pytest.param(
            "causal_convolution norm", "Plain", (100, 96, 96), "mkn", marks=pytest.mark.slow
        ),
        pytest.param("product", "Plain", (20000, 3, 1), "mkn", marks=pytest.mark.slow),
        pytest.param("product", "Plain", (20000, 3, 3), "mkn", marks=pytest.mark.slow),
    ],
)
def test_a_pair_that_the_finder_listed_is_level(layers, spelling, sizes, free):
    chain = [getattr(pipelines, each) for each in layers.split()]
    pair = cliffs.Pair(
        chain, getattr(spellings, spelling), dict(zip("mkn", sizes, strict=True)), free
    )
    own, plain = (each.counted() for each in pair.programs(X86))
    assert own < 1.5 * plain
    cliffs.check_results(pair)


@pytest.mark.parametrize("channels", [2, 3, 4, 5])
def test_the_sums_of_a_few_columns_cost_little_more_than_one_sum(channels):
    x, flat = te.placeholder((60000, channels)), te.placeholder((60000 * channels,))
    columns, whole = x.sum(0), flat.sum()
    assert seconds(columns, [x, columns]) < 4 * seconds(whole, [flat, whole])
    given = np.round(normal(*x.shape))
    assert_array_equal(tedsl.build(ops.schedule(columns), [x, columns])(given), given.sum(0))


def test_the_border_of_a_free_image_is_filled_without_a_walk_over_its_interior():
    def layers(h, w):
        x, weight = te.placeholder((1, 16, h, w)), lambda *shape: te.constant(normal(*shape))
        wide = ops.relu(ops.conv2d(x, weight(96, 16, 1, 1)))
        y = ops.conv2d(wide, weight(96, 1, 3, 3), stride=2, padding=1, groups=96)
        return y, [x, y]

    h, w = te.var("h"), te.var("w")
    assert seconds(*layers(h, w), {h: 96, w: 96}) < 1.25 * seconds(*layers(96, 96))


@pytest.mark.parametrize("rows", [515, te.var("m")], ids=str)
def test_outputs_that_work_on_the_same_rows_share_one_nest(rows):
    x = te.placeholder((rows, 768))
    total = summed((rows,), lambda i, k: x[i, k], 768)
    squares = summed((rows,), lambda i, k: (x[i, k] - total[i] / 768) ** 2, 768)
    y = te.compute(x.shape, lambda i, j: (x[i, j] - total[i] / 768) * te.rsqrt(squares[i]))
    outputs = [total, squares, y]
    assert len(tedsl.lower(ops.schedule(outputs, X86), [x, *outputs], target=X86).nests) == 1
    given = normal(515, 768)
    centred = given - given.mean(1, keepdims=True)
    spread = (centred**2).sum(1)
    wanted = given.sum(1), spread, centred / np.sqrt(spread)[:, None]
    results = tedsl.build(ops.schedule(outputs), [x, *outputs])(given)
    for got, want in zip(results, wanted, strict=True):
        assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_an_output_that_needs_all_the_rows_of_another_waits_for_them():
    x = te.placeholder((512, 768))
    total = summed((512,), lambda i, k: x[i, k], 768)
    whole = total.sum()
    y = te.compute(x.shape, lambda i, j: x[i, j] + total[i] + whole[()] + total[511 - i])
    assert operations([total, y], [x, total, y]) < 5 * 512 * 768
    given = np.round(normal(512, 768))
    sums = given.sum(1, keepdims=True)
    got = tedsl.build(ops.schedule([total, y]), [x, total, y])(given)[1]
    assert_array_equal(got, given + sums + sums.sum() + sums[::-1])


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((1, 64, 1000), (64, 64, 3), {"padding": 64, "dilation": 64}),
        ((1, 1, 16000), (96, 1, 400), {"stride": 160}),
        ((1, 32, 4000), (1, 32, 7), {"padding": 3}),
    ],
    ids=["dilated", "long window", "one filter"],
)
def test_a_signal_of_a_free_length_is_convolved_like_a_fixed_one(shape, weight, options):
    def convolved(batch, length):
        x = te.placeholder((batch, shape[1], length))
        y = ops.conv(x, te.constant(normal(*weight)), **options)
        return y, [x, y]

    b, t = te.var("b"), te.var("t")
    fixed = seconds(*convolved(1, shape[2]))
    assert seconds(*convolved(b, t), {b: 1, t: shape[2]}) < 1.5 * fixed


def test_a_wide_group_of_channels_costs_what_a_convolution_of_its_own_does():
    def convolved(groups):
        x = te.placeholder((1, 40 * groups, 28, 28))
        y = ops.conv2d(x, te.constant(normal(40 * groups, 40, 1, 1)), groups=groups)
        return y, [x, y]

    assert seconds(*convolved(3)) < 1.5 * 3 * seconds(*convolved(1))


@pytest.mark.parametrize("image", [(7, 7), (5, 3), (te.var("h"), te.var("w"))], ids=str)
def test_last_axes_that_go_together_are_one_row(image):
    x, w, gain = te.placeholder((2, 24, *image)), te.placeholder((24, 24)), te.placeholder(image)
    y = ops.softmax(ops.einsum("nchw,oc->nohw", x, w) * gain, 1)
    s, sides = ops.schedule(y), image if isinstance(image[0], int) else (9, 4)
    assert "one long row" in s.script()
    given = [
        np.random.default_rng(0).random(x, "float32") for x in ((2, 24, *sides), (24, 24), sides)
    ]
    powers = np.exp(np.einsum("nchw,oc->nohw", *given[:2]) * given[2])
    got = tedsl.build(s, [x, w, gain, y])(*given)
    np.testing.assert_allclose(got, powers / powers.sum(1, keepdims=True), rtol=1e-4)


def test_last_axes_stay_apart_if_one_has_a_use_of_its_own():
    x, column = te.placeholder((24, 7, 7)), te.placeholder((7,))
    by_position = te.compute(x.shape, lambda c, h, w: x[c, h, w] * h.astype("float32"))
    for each in (x * column, x.transpose(0, 2, 1) + x, by_position, ops.softmax(x, 2)):
        assert "one long row" not in ops.schedule(each.sum(0)).script()


def test_joined_axes_take_a_donor_and_strides():
    x = te.placeholder((6, te.var("h"), te.var("w")))
    y, given = x / x.sum(0), np.random.default_rng(0).random((6, 5, 9), "float32")
    strided = tir.decl_buffer(x.shape, x.dtype, strides=[te.var("a"), te.var("b"), 1])
    view = given[:, :, :4]
    got = tedsl.build(ops.schedule(y), [x, y], binds={x: strided})(view)
    np.testing.assert_allclose(got, view / view.sum(0), rtol=1e-6)
    wanted = given / given.sum(0)
    tedsl.build(ops.schedule(y), [x, y], donate={y: x})(given, given)
    np.testing.assert_allclose(given, wanted, rtol=1e-6)


def test_a_free_number_of_sums_that_share_an_operand_is_no_cliff():
    layers = [pipelines.blur, pipelines.causal_convolution]
    pair = cliffs.Pair(layers, spellings.Plain, {"m": 48, "k": 1, "n": 128}, "n")
    assert cliffs.slowdown(pair, X86) < cliffs.CLIFF
    cliffs.check_results(pair)
