"""Reducers of several values, computed indices, short axes and ragged rows get vector lanes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te, tir
from tests.autoschedule.test_cliffs import RANDOM, X86, normal, operations
from tests.support import AARCH64, fenced


def reasons(outputs):
    return ops.schedule(outputs, X86).script()


@pytest.mark.parametrize("length", [5, 64, 1003, 70001, te.var("n")], ids=str)
@pytest.mark.parametrize(("is_last", "nowhere"), [(False, -1), (True, -1), (True, 2**31 - 1)])
def test_an_argmax_in_lanes_breaks_ties_as_its_order_does(length, is_last, nowhere):
    def better(x, y):
        keeps = x[1] > y[1] if is_last else x[1] >= y[1]
        return tir.Select(keeps, x[0], y[0]), tir.Select(keeps, x[1], y[1])

    best = te.comm_reducer(better, lambda *types: (te.const(nowhere), te.const(-np.inf)))
    x, k = te.placeholder((3, length)), te.reduce_axis((0, length), "k")
    at, value = te.compute((3,), lambda i: best((k, x[i, k]), k))
    count = length if isinstance(length, int) else 77
    assert count < 64 or "lanes along k" in reasons(at)
    given = RANDOM.integers(0, 4, (3, count)).astype("float32")
    given[2] = -np.inf if is_last else 1
    wanted = count - 1 - given[:, ::-1].argmax(1) if is_last else given.argmax(1)
    got = tedsl.build(ops.schedule(at), [x, at, value])(given)
    assert_array_equal(got, [wanted, given.max(1)])


@pytest.mark.parametrize("length", [2048, 4001, 70001])
@pytest.mark.parametrize("is_last", [False, True])
def test_the_position_in_a_long_row_is_that_of_the_first_or_last_extreme(length, is_last):
    x = te.placeholder((6, length))
    outputs = [ops.argmax(x, last=is_last), ops.argmin(x, last=is_last)]
    given = RANDOM.integers(0, 900, x.shape).astype("float32")
    given[0, -1], given[1, 0], given[2], given[3, [300, length - 9]] = 999, 999, -np.inf, np.nan
    seen = given[:, ::-1] if is_last else given
    wanted = np.array([seen.argmax(1), seen.argmin(1)])
    got = tedsl.build(ops.schedule(outputs), [x, *outputs])(fenced(given))
    assert_array_equal(got, length - 1 - wanted if is_last else wanted)


def sparse_product(rows, terms, kind="int32"):
    values, x = te.placeholder((terms,)), te.placeholder((50,))
    columns, starts = te.placeholder((terms,), kind), te.placeholder((rows + 1,), "int32")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]), "k")
        return te.sum(values[k] * x[columns[k]], k)

    return values, columns, starts, x, te.compute((rows,), row)


@pytest.mark.parametrize("kind", ["int32", "int64", "uint8", "int8"])
def test_long_ragged_rows_get_lanes_and_keep_every_check(kind):
    *inputs, y = sparse_product(10, 600, kind)
    assert "lanes along k" in reasons(y)
    f = tedsl.build(ops.schedule(y), [*inputs, y])
    starts = np.array([0, 0, 3, 70, 78, 200, 300, 301, 400, 555, 600], "int32")
    values, columns, x = fenced(normal(600)), RANDOM.integers(0, 50, 600).astype(kind), normal(50)
    terms = np.split(values * x[columns], starts[1:-1])
    assert_allclose(f(values, columns, starts, x), [*map(np.sum, terms)], atol=1e-4)
    for bad in (50, np.iinfo(kind).min or 255):
        with pytest.raises(tedsl.BoundsError, match=str(bad)):
            f(values, np.where(np.arange(600) == 85, bad, columns).astype(kind), starts, x)
    for at, bad in [(600, 619), (600, 601), (0, -1)]:
        with pytest.raises(tedsl.BoundsError):
            f(values, columns, np.where(starts == at, bad, starts).astype("int32"), x)
    # The lanes past a row's end are not checked, nor loaded.
    short, last = np.minimum(starts, 599), np.where(np.arange(600) == 599, 99, columns)
    assert_allclose(f(values, last.astype(kind), short, x)[-1], terms[-1][:-1].sum(), atol=1e-4)


def test_positions_that_only_an_int64_holds_are_not_narrowed():
    table, at = te.placeholder((3000,)), te.placeholder((64,), "int64")
    first = te.const(2**40, "int64")
    y = te.compute((64,), lambda i: table[te.min(te.max(at[i], first), first + 2999) - first])
    given, places = normal(3000), RANDOM.integers(-500, 3500, 64)
    got = tedsl.build(ops.schedule(y), [table, at, y])(given, places + 2**40)
    assert_array_equal(got, given[places.clip(0, 2999)])


def test_a_resize_blends_each_row_once():
    x = te.placeholder((20, 30, 3), "uint8")

    def blended(at, side, read):
        place = at.astype("float32") * 0.5
        low = te.floor(place)
        near = [read(te.min(low.astype("int32") + each, side - 1)) for each in (0, 1)]
        return near[0] + (near[1] - near[0]) * (place - low)

    row = lambda r, j, c: blended(j, 30, lambda at: x[r, at, c].astype("float32"))
    y = te.compute((40, 60, 3), lambda i, j, c: blended(i, 20, lambda r: row(r, j, c)))
    assert "s.hoist" in reasons(y)
    wanted = given = RANDOM.integers(0, 256, x.shape, "uint8")
    for axis in (0, 1):
        at, wide = np.arange(2 * given.shape[axis]), wanted.astype("float32")
        ends = (np.minimum(each, given.shape[axis] - 1) for each in (at // 2, (at + 1) // 2))
        wanted = sum(wide.take(each, axis) for each in ends) / 2
    assert_array_equal(tedsl.build(ops.schedule(y), [x, y])(given), wanted)


def test_what_a_short_axis_shares_is_computed_once_for_all_of_it():
    p, j = te.placeholder((64, 3)), te.reduce_axis((0, 64))
    pull = lambda i: te.exp(-sum((p[j, c] - p[i, c]) ** 2 for c in range(3)))
    y = te.compute((64, 3), lambda i, c: te.sum((p[j, c] - p[i, c]) * pull(i), j))
    assert operations(y, [p, y]) <= 64 * 64 * (11 + 3 * 3)
    given = normal(64, 3)
    gaps = given[None] - given[:, None]
    wanted = (gaps * np.exp(-(gaps**2).sum(2, keepdims=True))).sum(1)
    assert_allclose(tedsl.build(ops.schedule(y), [p, y])(given), wanted, atol=1e-4)


def test_two_sums_that_share_a_function_call_it_once():
    x, k = te.placeholder((30, 200)), te.reduce_axis((0, 200))
    top = te.compute((30,), lambda i: te.sum(te.exp(x[i, k]) * x[i, k], k))
    y = top / te.compute((30,), lambda i: te.sum(te.exp(x[i, k]), k))
    assert operations(y, [x, y]) < 4.5 * 30 * 200
    given = normal(30, 200)
    wanted = (np.exp(given) * given).sum(1) / np.exp(given).sum(1)
    assert_allclose(tedsl.build(ops.schedule(y), [x, y])(given), wanted, rtol=1e-5)


@pytest.mark.parametrize("span", [1, 2, 4, 8])
def test_a_butterfly_stores_whole_vectors(span):
    x, w = te.placeholder((4, 256)), te.placeholder((2 * span,))
    source = lambda o: o // (2 * span) * span + o % span
    y = te.compute(
        x.shape, lambda b, o: x[b, source(o)] + w[o % (2 * span)] * x[b, source(o) + 128]
    )
    assert tedsl.lower(ops.schedule(y, X86), [x, w, y], target=X86).remarks == ()
    a, b, o = normal(4, 256), normal(2 * span), np.arange(256)
    wanted = a[:, source(o)] + b[o % (2 * span)] * a[:, source(o) + 128]
    assert_allclose(tedsl.build(ops.schedule(y), [x, w, y])(a, b), wanted, atol=1e-5)


def test_a_transposition_with_free_sizes_is_made_in_registers():
    x = te.placeholder((te.var("m"), te.var("n")))
    y = ops.transpose(x)
    assert "shuffle(shuffle(" in str(tedsl.lower(ops.schedule(y, X86), [x, y], target=X86))
    f = tedsl.build(ops.schedule(y), [x, y])
    for shape in [(8, 8), (19, 35), (1, 40), (64, 3)]:
        assert_array_equal(f(given := fenced(normal(*shape))), given.T)


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_the_tail_of_a_strided_row_reads_nothing_past_its_last_element(stride):
    x = te.placeholder((n := te.var("n"),))
    y = te.compute(((n + stride - 1) // stride,), lambda i: x[stride * i] * 2)
    assert tedsl.lower(ops.schedule(y, X86), [x, y], target=X86).remarks == ()
    f = tedsl.build(ops.schedule(y), [x, y])
    for length in range(1, 70):
        assert_array_equal(f(given := fenced(normal(length))), given[::stride] * 2)


def test_gathered_rows_are_prefetched_without_reading_past_their_positions():
    table, rows = te.placeholder((20000, 32)), te.placeholder((te.var("n"),), "int64")
    starts = te.placeholder((4,), "int64")

    def bag(b, d):
        k = te.reduce_axis((starts[b], starts[b + 1]), "k")
        return te.sum(table[rows[k], d], k)

    y = te.compute((3, 32), bag)
    program = tedsl.lower(ops.schedule(y), [table, rows, starts, y])
    assert "prefetch" in str(program)
    f, given, picks = tedsl.build(program), np.round(normal(20000, 32)), RANDOM.integers(0, 9, 50)
    # A position that no bag takes may be anything.
    picks[45:] = 2**62
    wanted = [given[each].sum(0) for each in np.split(picks[:45], [0, 30])]
    assert_array_equal(f(given, fenced(picks), np.array([0, 0, 30, 45])), wanted)
    with pytest.raises(tedsl.BoundsError):
        f(given, fenced(picks[:0]), np.array([0, 0, 30, 45]))


@pytest.mark.parametrize("size", [80, te.var("n")], ids=str)
@pytest.mark.parametrize(
    "formula",
    [
        lambda i, j: abs(i - j),
        lambda i, j: (i - j) * (j + 3) // 7,
        lambda i, j: (j - 2 * i) % 11 * 2**33,
        lambda i, j: (i * j + j) // 14 % 5 == 1,
    ],
)
def test_arithmetic_on_the_axis_of_the_lanes_is_done_in_vectors(formula, size):
    x = te.placeholder((size, size))
    y = te.compute(x.shape, lambda i, j: x[i, j] + formula(i, j.astype("int64")).astype("float32"))
    kernel, given = tedsl.build(ops.schedule(y), [x, y]), normal(80, 80)
    assert_array_equal(kernel(given), given + formula(*np.indices((80, 80))).astype("float32"))
    assert not kernel.remarks


def test_a_table_of_counts_by_two_labels_is_a_scatter():
    a, b, k = *(te.placeholder((5000,), "int32") for _ in "ab"), te.reduce_axis((0, 5000))
    y = te.compute((9, 11), lambda i, j: te.sum(te.all(a[k] == i, b[k] == j).astype("int32"), k))
    given = RANDOM.integers(-1, 12, (2, 5000), "int32")
    wanted = np.histogram2d(*given, [np.arange(10) - 0.5, np.arange(12) - 0.5])[0]
    assert "in registers" not in reasons(y)
    assert_array_equal(tedsl.build(ops.schedule(y), [a, b, y])(*given), wanted)


def test_a_chain_of_short_sums_is_not_taken_for_blocks_of_weights():
    table, a, b = te.constant(normal(4, 4, 4)), te.placeholder((900, 4)), te.placeholder((900, 4))
    assert "each block's sums" not in reasons(ops.einsum("ijk,nj,nk->ni", table, a, b))


@pytest.mark.parametrize("kind", ["int32", "int64"])
@pytest.mark.parametrize("width", [2, 70, te.var("n")], ids=str)
def test_a_window_at_an_offset_from_data_is_loaded_whole_and_checked(kind, width):
    x, starts, gain = te.placeholder((500,)), te.placeholder((40,), kind), te.placeholder((width,))
    y = te.compute((40, width), lambda i, j: x[starts[i] + j - 3] * gain[j])
    kernel, count = (
        tedsl.build(ops.schedule(y), [x, starts, gain, y]),
        width if isinstance(width, int) else 70,
    )
    given, at, gains = normal(500), RANDOM.integers(3, 504 - count, 40, kind), normal(count)
    at[[5, 6]] = 3, 503 - count
    wanted = given[at[:, None] + np.arange(count) - 3] * gains
    assert_array_equal(kernel(fenced(given), at, gains), wanted)
    assert count == 2 or not kernel.remarks
    for outside in (2, 504 - count, np.iinfo(kind).max, np.iinfo(kind).min):
        at[17] = outside
        with pytest.raises(tedsl.BoundsError):
            kernel(fenced(given), at, gains)


@pytest.mark.parametrize("shape", [(9, 31, 64, 7), (40, 12, 4), (5, 9, 10, 6, 2)])
def test_short_rows_are_joined_across_a_test_of_an_outer_axis(shape):
    a, b, given = te.placeholder(shape), te.placeholder(shape), (normal(*shape), normal(*shape))
    y = ops.concatenate([a, b], 0)
    kernel = tedsl.build(ops.schedule(y), [a, b, y])
    assert ".fuse(" in reasons(y) and not kernel.remarks
    assert_array_equal(kernel(*given), np.concatenate(given))


def test_einsum_multiplies_the_cheapest_pair_first():
    given = [normal(31, 512), normal(128), normal(31, 128)]
    inputs = [te.placeholder(each.shape) for each in given]
    y = ops.einsum("ac,b,ab->c", *inputs)
    assert sorted(each.shape for each in y.op.input_tensors) == [(31,), (31, 512)]
    got = tedsl.build(ops.schedule(y), [*inputs, y])(*given)
    assert_allclose(got, np.einsum("ac,b,ab->c", *given), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("target", ["llvm", AARCH64])
def test_a_guarded_run_from_data_is_one_masked_load_with_its_own_lanes_checked(target):
    x, starts = te.placeholder((90,)), te.placeholder((7,), "int32")
    is_inside = lambda i, j: te.all(j >= 2, j - 2 < starts[i + 1] - starts[i])
    y = te.compute(
        (6, 48), lambda i, j: te.if_then_else(is_inside(i, j), x[starts[i] + j - 2], 0.0)
    )
    kernel, given = tedsl.build(ops.schedule(y, target), [x, starts, y], target), normal(90)
    at, wanted = np.array([0, 5, 5, 45, 62, 89, 90], "int32"), np.zeros(y.shape, "float32")
    for row, start, stop in zip(wanted, at, at[1:], strict=False):
        row[2 : 2 + stop - start] = given[start:stop]
    for side in (0, 1):
        assert_array_equal(kernel(fenced(given, side), at), wanted)
    assert not kernel.remarks
    for place, outside in ((0, -1), (6, 91)):
        with pytest.raises(tedsl.BoundsError, match=f"the index was {min(outside, 90)}"):
            kernel(given, np.where(np.arange(7) == place, outside, at).astype("int32"))


def test_the_mean_of_ragged_rows_has_its_lanes_along_the_features():
    x, starts = te.placeholder((900, 48)), te.placeholder((101,), "int32")

    def mean(i, c):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(x[k, c], k) / (starts[i + 1] - starts[i]).astype("float32")

    y, given, at = te.compute((100, 48), mean), normal(900, 48), np.arange(101, dtype="int32") * 9
    assert "lanes along c" in reasons(y)
    got = tedsl.build(ops.schedule(y), [x, starts, y])(given, at)
    assert_allclose(got, given.reshape(100, 9, 48).mean(1), atol=1e-6)


@pytest.mark.parametrize("rows", [64, 50, te.var("m")], ids=str)
@pytest.mark.parametrize("picked", [np.s_[::2, ::2], np.s_[1::3, 2::5], np.s_[::-4]], ids=str)
def test_a_product_that_is_read_with_strides_computes_only_those_sums(rows, picked):
    a, b = te.placeholder((rows, 90)), te.placeholder((90, 160))
    y = ops.relu(a @ b)[picked]
    given = normal(rows if isinstance(rows, int) else 47, 90), normal(90, 160)
    kernel = tedsl.build(ops.schedule(y), [a, b, y])
    assert_allclose(
        kernel(*map(fenced, given)), np.maximum(given[0] @ given[1], 0)[picked], atol=1e-4
    )
    assert "skips elements" in reasons(y)


def test_a_sum_that_picks_one_term_visits_only_that():
    a, k = te.placeholder((300, 300)), te.reduce_axis((0, 300))
    y = te.compute((300,), lambda i: te.sum(te.if_then_else(k == i + 1, a[i, k] * 2, 0.0), k))
    given = normal(300, 300)
    assert_array_equal(tedsl.build(ops.schedule(y), [a, y])(given), [*2 * given.diagonal(1), 0])
    assert operations(y, [a, y]) < 300 * 300 / 8


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_free_number_of_small_matrices_is_one_run_with_one_tail(dtype):
    x = te.placeholder((te.var("m"), te.var("n"), 8, 5), dtype)
    y, given = x[:, 1:] * x[:, 1:], RANDOM.integers(0, 9, (3, 141, 8, 5)).astype(dtype)
    kernel = tedsl.build(ops.schedule(y), [x, y])
    assert not kernel.remarks
    assert_array_equal(kernel(fenced(given)), given[:, 1:] ** 2)
