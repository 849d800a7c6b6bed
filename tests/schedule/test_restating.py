"""The calls that give a stage another definition: each keeps the answer, and can be replayed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ScheduleError, te

RANDOM = np.random.default_rng(0)


def integers(*shape):
    return RANDOM.integers(-9, 10, shape).astype("float32")


def built(s, args):
    """The kernel, once the script has been seen to give the same loops."""
    names = {}
    exec(s.script(), names)
    again = names["schedule"](*(each.output(0) for each in s.outputs))
    assert str(tedsl.lower(again, args)) == str(tedsl.lower(s, args))
    assert tedsl.visualize_ir(s, args).steps
    return tedsl.build(s, args)


def test_a_variant_runs_only_at_its_sizes_and_writes_straight_into_the_result():
    m, n = te.var("m"), te.var("n")
    a = te.placeholder((m, n), name="a")
    doubled = te.compute((m, n), lambda i, j: a[i, j] * 2, "doubled")
    y = te.compute((m, n), lambda i, j: doubled[i, j] + 1, "y")
    s = te.create_schedule(y.op)
    first, column, _ = s.specialize([doubled, y], n.equal(1))
    s[first].compute_inline()
    s[column].vectorize(column.op.axis[0])
    f = built(s, [a, y])
    for shape in [(37, 1), (5, 3), (0, 1), (4, 0)]:
        assert_array_equal(f(given := integers(*shape)), given * 2 + 1)
    program = tedsl.lower(s, [a, y])
    assert [each.name for each in program.nests if "y" in each.name] == ["y.special", "y.general"]
    assert "a[ramp(i*8, 1, 8)]" in str(
        tedsl.lower(s, [a, y], target="llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")
    )


def test_a_condition_on_axes_gives_each_piece_its_own_loops():
    a = te.placeholder((9, 9), name="a")
    y = te.compute((9, 9), lambda i, j: a[i, j] + a[j, i], "y")
    s = te.create_schedule(y.op)
    below, _ = s.specialize(y, y.op.axis[1] < y.op.axis[0])
    s[below].reorder(*below.op.axis[::-1])
    assert_array_equal(built(s, [a, y])(given := integers(9, 9)), given + given.T)


def test_a_flat_stage_and_a_flat_operand_get_axes_and_no_checks():
    m, n = te.var("m"), te.var("n")
    a, flat = te.placeholder((m, n), name="a"), te.placeholder((n * m,), name="flat")
    y = te.compute((m * n,), lambda x: a[x // n, x % n] - flat[x % n * m + x // n], "y")
    s = te.create_schedule(y.op)
    s.reshape_read(flat, (n, m), [s.reshape(y, (m, n))])
    f, text = built(s, [a, flat, y]), str(tedsl.lower(s, [a, flat, y]))
    assert not any(each in text for each in ("checked", "//", "%", "allocate"))
    for shape in [(5, 7), (1, 4), (0, 3), (3, 0)]:
        first, second = integers(*shape), integers(*shape[::-1])
        assert_array_equal(f(first, second.ravel()), (first - second.T).ravel())


def test_a_flat_read_that_may_stray_is_still_checked():
    m, n = te.var("m"), te.var("n")
    flat = te.placeholder((m * n,), name="flat")
    y = te.compute((m, n), lambda i, j: flat[i * n + j + 1], "y")
    s = te.create_schedule(y.op)
    with pytest.raises(ScheduleError, match="not plainly inside"):
        s.reshape_read(flat, (m, n), [y])
    with pytest.raises(tedsl.BoundsError):
        tedsl.build(s, [flat, m, n, y])(integers(6), 2, 3)


def test_merged_reductions_keep_their_own_reducers_and_wait_for_all_operands():
    a, k, r = te.placeholder((6, 40), name="a"), te.reduce_axis((0, 40)), te.reduce_axis((0, 40))
    total = te.compute((6,), lambda i: te.sum(a[i, k], k, init=a[i, 0]), "total")
    halves = te.compute((6,), lambda i: total[i] / 2, "halves")
    late = te.compute(a.shape, lambda i, j: a[i, j] + 1, "late")
    peak = te.compute((6,), lambda i: te.max(late[i, r] * a[i, r], r), "peak")
    s = te.create_schedule([halves.op, peak.op])
    both, _ = s.merge([total, peak])
    s[both].vectorize(s[both].op.reduce_axis[0])
    got = built(s, [a, halves, peak])(given := integers(6, 40))
    assert_array_equal(got, [(given.sum(1) + given[:, 0]) / 2, ((given + 1) * given).max(1)])


def transposed_convolution(spelling, length, stride, taps):
    x, w = te.placeholder((3, length), name="x"), te.placeholder((2, 3, taps), name="w")
    c, r, last = te.reduce_axis((0, 3), "c"), te.reduce_axis((0, taps), "r"), (length - 1) * stride
    hits = lambda at: te.all(at >= 0, at <= last, at % stride == 0)
    value = lambda c, at: te.if_then_else(hits(at), x[c, at // stride], 0.0)
    spread = te.compute((3, last + 2 * taps - 1), lambda c, t: value(c, t - taps + 1), "spread")
    element = {
        "where": lambda o, t: te.sum(
            x[c, (t - r) // stride] * w[o, c, r], [c, r], where=hits(t - r)
        ),
        "choice": lambda o, t: te.sum(value(c, t - r) * w[o, c, r], [c, r]),
        "stage": lambda o, t: te.sum(spread[c, t + taps - 1 - r] * w[o, c, r], [c, r]),
    }[spelling]
    return x, w, te.compute((2, last + taps), element, "y")


@pytest.mark.parametrize("spelling", ["where", "choice", "stage"])
@pytest.mark.parametrize(("length", "stride", "taps"), [(9, 2, 3), (te.var("n"), 4, 8), (5, 3, 2)])
def test_phases_give_a_transposed_convolution(spelling, length, stride, taps):
    x, w, y = transposed_convolution(spelling, length, stride, taps)
    s = te.create_schedule(y.op)
    assert len(s.split_phases(y)) == stride
    for stage in (each for each in s.stages if each.op.axis):
        stage.parallel(stage.op.axis[0])
    f, count = built(s, [x, w, y]), length if isinstance(length, int) else 11
    data, weight = integers(3, count), integers(2, 3, taps)
    spread = np.zeros((3, (count - 1) * stride + 1), "float32")
    spread[:, ::stride] = data
    wanted = [sum(map(np.convolve, spread, each)) for each in weight]
    assert_array_equal(f(data, weight), wanted)
    if spelling != "where":
        # A zero that meets an infinite weight gives NaN, as it was declared to.
        weight[1, 2, 0] = np.inf
        padded = np.pad(spread, [(0, 0), (taps - 1, taps - 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps, 1)[..., ::-1]
        with np.errstate(invalid="ignore"):
            wanted = (windows[None] * weight[:, :, None]).sum((1, 3))
        assert np.isnan(wanted[1]).any() and np.isinf(wanted[1]).any()
        assert_array_equal(f(data, weight), wanted)


def test_hoisting_computes_each_row_once_and_leaves_a_guarded_read_alone():
    a = te.placeholder((6, 5), name="a")
    row = lambda at, j: te.exp(a[te.min(at, 5), j])
    guarded = lambda i, j: te.if_then_else(i < 6, a[i, j] * 2, 0.0)
    y = te.compute((12, 5), lambda i, j: row(i // 2, j) + row(i // 2 + 1, j) + guarded(i, j), "y")
    s = te.create_schedule(y.op)
    [rows] = s.hoist(y, y.op.axis[0])
    assert rows.shape == (6, 5)
    given, at = integers(6, 5) / 9, np.arange(12) // 2
    wanted = np.exp(given[at]) + np.exp(given[np.minimum(at + 1, 5)])
    assert_allclose(built(s, [a, y])(given), wanted + np.pad(given * 2, [(0, 6), (0, 0)]), 1e-5)


def test_hoisting_from_a_sum_gives_a_window_one_axis_and_keeps_a_fused_product():
    a, w = te.placeholder((3, 9), name="a"), te.placeholder((4, 3, 2), name="w")
    c, r = te.reduce_axis((1, 3), "c"), te.reduce_axis((0, 2), "r")
    term = lambda o, t: te.abs(a[c, t + r]) * w[o, c, r] + a[c, t] * a[c, t]
    y = te.compute((4, 8), lambda o, t: te.sum(term(o, t), [c, r]), "y")
    s = te.create_schedule(y.op)
    assert [each.shape for each in s.hoist(y, y.op.axis[0])] == [(2, 9)]
    x, weights = integers(3, 9), integers(4, 3, 2)
    wanted = sum(weights[:, 1:, at] @ abs(x[1:, at : at + 8]) for at in range(2))
    assert_array_equal(built(s, [a, w, y])(x, weights), wanted + 2 * (x[1:, :8] ** 2).sum(0))


def test_hoisting_writes_out_a_window_that_wraps():
    a, b, k = te.placeholder((6,), name="a"), te.placeholder((7,), name="b"), te.reduce_axis((2, 6))
    y = te.compute((5,), lambda i: te.sum(a[k] * b[(i - k) % 7], k), "y")
    s = te.create_schedule(y.op)
    assert [each.shape for each in s.hoist(y, y.op.axis[0])] == [(8,)]
    x, z = integers(6), integers(7)
    wanted = z[(np.arange(5)[:, None] - np.arange(2, 6)) % 7] @ x[2:]
    assert_array_equal(built(s, [a, b, y])(x, z), wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, a, b, c: s.specialize(b, a[0, 0] > 0), "not an affine condition"),
        (lambda s, a, b, c: s.specialize([c, b], c.op.axis[0] < 2), "not an affine|not in order"),
        (lambda s, a, b, c: s.specialize(a, True), "it is an input"),
        (lambda s, a, b, c: s.reshape(b, (5,)), "as many elements"),
        (lambda s, a, b, c: s.reshape_read(a, (32,), []), "no reader"),
        (lambda s, a, b, c: s.merge([b]), "not another reduction"),
        (lambda s, a, b, c: s.merge([b, c]), "needs the result of another"),
        (lambda s, a, b, c: s.split_phases(b), "no test such as"),
        (lambda s, a, b, c: s.hoist(b, b.op.axis[0]), "no part of it"),
        (
            lambda s, a, b, c: (s[b].unroll(b.op.axis[0]), s.reshape(b, (2, 2))),
            "make this call first",
        ),
    ],
)
def test_a_refusal_says_why(call, message):
    a, k = te.placeholder((4, 8), name="a"), te.reduce_axis((0, 8), "k")
    b = te.compute((4,), lambda i: te.sum(a[i, k], k), "b")
    c = te.compute((4,), lambda i: te.sum(a[i, k] - b[i], k), "c")
    with pytest.raises(ScheduleError, match=message):
        call(te.create_schedule(c.op), a, b, c)


@pytest.mark.parametrize("tile", [[1, 3], [4, 1], [5, 8]])
def test_splitting_terms_keeps_the_first_of_equal_maxima(tile):
    a = te.placeholder((19,), name="a")

    def best(i, j):
        k = te.reduce_axis((i, j + 1), "k")
        return FIRST_GREATEST((k.astype("int32"), a[k]), axis=k)

    at, value = te.compute((19, 19), best, "best")
    s = te.create_schedule(at.op)
    s.split_terms(at, tile)
    given = integers(19) // 4
    wanted = [
        [i + given[i : j + 1].argmax() if j >= i else -1 for j in range(19)] for i in range(19)
    ]
    assert_array_equal(built(s, [a, at, value])(given)[0], wanted)


FIRST_GREATEST = te.comm_reducer(
    lambda x, y: tuple(te.if_then_else(x[1] >= y[1], a, b) for a, b in zip(x, y, strict=True)),
    lambda index, value: (te.const(-1, index), te.min_value(value)),
)


def test_a_block_that_would_read_its_own_tile_is_refused_with_a_witness():
    def cell(x, i):
        k = te.reduce_axis((0, i), "k")
        return te.sum(x[k], axis=k) + 1

    x = te.recurrence((32,), cell, name="x")
    s = te.create_schedule(x.op)
    block = s.split_terms(x.op.reductions[0], [4])
    with pytest.raises(ScheduleError, match=r"x.sum.block\[4\] reads x\[0\]"):
        s[block].compute_at(s[x], s[x].split(x.op.axis[0], 8)[0])


@pytest.mark.parametrize(
    ("term", "is_symmetric"),
    [
        (lambda a, b, i, j: a[i] * a[j], True),
        (lambda a, b, i, j: a[i] * b[j] + b[i] * a[j], True),
        (lambda a, b, i, j: a[i] * b[j], False),
        (lambda a, b, i, j: a[i] - a[j], False),
        (lambda a, b, i, j: a[i] * a[j] + b[i], False),
    ],
)
def test_only_what_is_symmetric_is_mirrored(term, is_symmetric):
    a, b = te.placeholder((6, 7), name="a"), te.placeholder((6, 7), name="b")
    k = te.reduce_axis((0, 7), "k")
    y = te.compute((6, 6), lambda i, j: te.sum(term(a, b, (i, k), (j, k)), axis=k), "y")
    s = te.create_schedule(y.op)
    if not is_symmetric:
        with pytest.raises(ScheduleError, match="does not give the same definition"):
            s.mirror(y, *y.op.axis)
        return
    s.mirror(y, *y.op.axis)
    given = integers(6, 7), integers(6, 7)
    wanted = term(*given, (slice(None), None), (None, slice(None))).sum(-1)
    assert_array_equal(built(s, [a, b, y])(*given), wanted)


def test_a_read_that_is_outside_in_one_variant_refuses_only_calls_of_that_size():
    x = te.placeholder((4, te.var("n")), name="x")
    double = x * 2
    y = te.compute(x.shape, lambda i, j: double[i, j] - double[i, 1])
    s = te.create_schedule(y.op)
    s.specialize([double, y], x.shape[1] == 1)
    f, given = tedsl.build(s, [x, y]), np.arange(12, dtype="float32").reshape(4, 3)
    np.testing.assert_array_equal(f(given), 2 * (given - given[:, 1:2]))
    with pytest.raises(tedsl.CallError, match="outside the shape"):
        f(given[:, :1].copy())
