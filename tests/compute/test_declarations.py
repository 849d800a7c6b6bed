"""What can be declared, and what it computes."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tedsl
from tedsl import te
from tests.fuzz.reference import table
from tests.support import ARMV7, build_default


def test_tensors_describe_themselves_as_in_tvm():
    A = te.placeholder((1024 / 32, 3), "int8", name="A")
    k = te.reduce_axis((0, 3), name="k")
    B = te.compute(
        (32,), lambda row: te.sum(A[row][k], axis=k), name="B", tag="sum", attrs={"a": 1}
    )
    assert (A.shape, A.shape[0].value, A.dtype, B.name) == ((32, 3), 32, "int8", "B")
    assert [each.name for each in B.op.axis] == ["row"]
    assert k in B.op.reduce_axis
    assert k not in B.op.axis
    assert B.op.input_tensors[0] is A
    assert B.op.output(0) is B
    assert (B.op.tag, B.op.attrs) == ("sum", {"a": 1})
    assert np.zeros(A.shape).shape == (32, 3)


def test_three_ways_to_index():
    A = te.placeholder((3, 4), name="A")
    B = te.compute((3, 4), lambda i, j: A[i, j] + A[i][j] * A(i, j), name="B")
    a = table((3, 4), "float32")
    assert_array_equal(build_default(A, B)(a), a + a * a)


def test_a_stage_with_two_results():
    A = te.placeholder((5,), name="A")
    B, C = te.compute((5,), lambda i: (A[i] + 1, A[i] > 0), name="B")
    a = table(5, "float32")
    b, c = build_default(A, B, C)(a)
    assert_array_equal(b, a + 1)
    assert_array_equal(c, a > 0, strict=True)
    assert_array_equal(build_default(A, C)(a), a > 0)


def test_a_constant_is_copied_when_declared():
    weights = np.arange(5, dtype="float32")
    A, W = te.placeholder((5,), name="A"), te.constant(weights, "W")
    packed = te.compute((5,), lambda i: W[4 - i] * 2, name="packed")
    B = te.compute((5,), lambda i: A[i] + packed[i], name="B")
    weights[:] = 0
    assert "once_at_build" in str(tedsl.lower(te.create_schedule(B.op), [A, B]))
    assert_array_equal(build_default(A, B)(np.ones(5, "float32")), [9, 7, 5, 3, 1])


def test_where_and_init():
    A, bias = te.placeholder((4, 6), name="A"), te.placeholder((4,), name="bias")
    k = te.reduce_axis((1, 6), "k")
    B = te.compute((4,), lambda i: te.sum(A[i, k], k, where=A[i, k] > 0, init=bias[i]), name="B")
    a, b = table((4, 6), "float32"), table(4, "float32", seed=1)
    assert_array_equal(build_default(A, bias, B)(a, b), b + a[:, 1:].clip(0).sum(axis=1))


def test_a_range_that_depends_on_an_outer_axis_gives_a_running_sum():
    n = te.var("n")
    A = te.placeholder((n,), "int32", "A")

    def element(i):
        k = te.reduce_axis((0, i + 1), "k")
        return te.sum(A[k], axis=k)

    kernel = build_default(A, te.compute((n,), element, name="B"))
    for length in (0, 1, 12):
        assert_array_equal(kernel(table(length, "int32")), table(length, "int32").cumsum())


def test_a_range_that_depends_on_data_sums_the_rows_of_a_sparse_matrix():
    values, starts = te.placeholder((7,), name="values"), te.placeholder((4,), "int32", "starts")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]), "k")
        return te.sum(values[k], axis=k)

    kernel = build_default(values, starts, te.compute((3,), row, name="B"))
    result = kernel(np.arange(7, dtype="float32"), np.array([0, 3, 3, 7], "int32"))
    assert_array_equal(result, [3, 0, 18])


def test_a_custom_reducer():
    product = te.comm_reducer(lambda x, y: x * y, lambda t: te.const(1, t), name="product")
    A, k = te.placeholder((6,), "int64", "A"), te.reduce_axis((0, 6), "k")
    B = te.compute((), lambda: product(A[k], axis=k), name="B")
    assert build_default(A, B)(np.arange(1, 7)) == 720


@pytest.mark.parametrize("vectorized", [False, True])
def test_max_propagates_nan_and_starts_from_infinity(vectorized):
    A, k = te.placeholder((3, 13), name="A"), te.reduce_axis((0, 13), "k")
    B = te.compute((3,), lambda i: te.max(A[i, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    if vectorized:
        s[B].vectorize(k)
    a = np.full((3, 13), -np.inf, "float32")
    a[0, 3], a[0, 9], a[2, 12] = np.nan, 5, -4
    assert_array_equal(tedsl.build(s, [A, B])(a), [np.nan, -np.inf, -4])


@pytest.mark.parametrize(("reducer", "value"), [(te.max, False), (te.min, True)])
def test_max_and_min_of_bools_are_any_and_all(reducer, value):
    A, k = te.placeholder((2, 3), "bool", "A"), te.reduce_axis((0, 3), "k")
    B = te.compute((2,), lambda i: reducer(A[i, k], axis=k), name="B")
    a = np.array([[value] * 3, [value, not value, value]])
    assert_array_equal(build_default(A, B)(a), [value, not value])


def test_an_empty_reduction_gives_its_identity():
    A = te.placeholder((2, te.var("m")), name="A")
    k = te.reduce_axis((0, A.shape[1]), "k")
    B = te.compute((2,), lambda i: te.min(A[i, k], axis=k), name="B")
    assert_array_equal(build_default(A, B)(np.zeros((2, 0), "float32")), [np.inf, np.inf])


def test_a_uint8_blur_does_not_wrap():
    A = te.placeholder((6,), "uint8", "A")
    B = te.compute((4,), lambda i: (A[i] + 2 * A[i + 1] + A[i + 2]) // 4, name="B")
    assert_array_equal(build_default(A, B)(np.full(6, 200, "uint8")), [200] * 4)


def test_bools_are_one_byte_each_as_masks_and_as_results():
    mask, A = te.placeholder((19,), "bool", "mask"), te.placeholder((19,), name="A")
    B = te.compute((19,), lambda i: te.if_then_else(mask[i], A[i], 1.0) > 0, name="B")
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    m, a = table(19, "bool"), table(19, "float32", seed=1)
    result = tedsl.build(s, [mask, A, B])(m, a)
    assert result.tobytes() == (np.where(m, a, 1) > 0).tobytes()


@pytest.mark.parametrize("target", ["llvm", ARMV7], ids=["host", "armv7"])
def test_int64_values_keep_all_their_bits(target):
    x = te.var("x", "int64")
    B = te.compute((3,), lambda i: x + i.astype("int64") * 2**33, name="B")
    assert_array_equal(build_default(x, B, target=target)(2**40), 2**40 + np.arange(3) * 2**33)


@pytest.mark.parametrize("symbolic", [False, True])
def test_arithmetic_on_an_axis_wraps_as_int32_whatever_the_shape(symbolic):
    n, length = te.var("n"), 600_000
    B = te.compute((n if symbolic else length,), lambda i: (i * 4001 + 7) % 1000, name="B")
    assert_array_equal(
        build_default(n, B)(length), (np.arange(length, dtype="int32") * 4001 + 7) % 1000
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda p, q, _: p + q > 0,
        lambda p, q, _: abs(p) < 0,
        lambda p, q, _: p * 1000 // 1000 == p,
        lambda p, q, _: p // q > 0,
        lambda p, q, choose: choose(~(p - q < 0) & (q > -5), p + 1 > p, q < 0),
    ],
)
def test_sums_of_scalar_arguments_wrap_before_they_are_compared(function):
    p, q = te.var("p"), te.var("q")
    A = te.placeholder((2,), "int32", "A")
    B = te.compute((2,), lambda i: te.if_then_else(function(p, q, te.if_then_else), A[i], 0))
    kernel = build_default(A, p, q, B)
    for x, y in itertools.product([-(2**31), -1, 2**30, 2**31 - 1], repeat=2):
        with np.errstate(all="ignore"):
            holds = function(np.int32(x), np.int32(y), np.where)
        assert_array_equal(kernel(np.ones(2, "int32"), x, y), [holds, holds], f"{x}, {y}")


def test_a_comparison_of_an_axis_never_wraps():
    n, shift, length = te.var("n"), te.var("shift"), 600_000
    A = te.placeholder((n,), "int8", "A")
    wraps = te.compute((n,), lambda i: i * 4000 < 0)
    moved = te.compute(
        (n,), lambda i: te.if_then_else(te.all(i + shift >= 0, i + shift < n), A[i + shift], -1)
    )
    assert "checked" not in str(tedsl.lower(te.create_schedule(moved.op), [A, shift, moved]))
    signs, values = build_default(A, shift, wraps, moved)(np.ones(length, "int8"), 2**31 - 1)
    assert_array_equal(signs, False)
    assert_array_equal(values, -1)


def test_an_axis_is_int64_if_its_range_is():
    ends, start = te.placeholder((2,), "int64", "ends"), te.var("start", "int64")
    ranges = [(ends[0], ends[1]), (start, start + 2), (-(2**40), 2 - 2**40)]
    axes = [te.reduce_axis(each) for each in ranges]
    totals = [te.compute((), lambda k=k: te.sum(k, axis=k)) for k in axes]
    results = build_default(ends, start, *totals)(np.array([2**40, 2**40 + 2]), 2**50)
    assert_array_equal(results, [2**41 + 1, 2**51 + 1, 1 - 2**41])


def test_a_scalar_too_large_for_a_32_bit_index_is_refused():
    shift, A = te.size_var("shift", "int64"), te.placeholder((5,), name="A")
    B = te.compute((5,), lambda i: te.if_then_else(i + shift < 5, A[i + shift], -1.0))
    kernel, a = build_default(A, shift, B, target=ARMV7), np.arange(5, dtype="float32")
    assert_array_equal(kernel(a, 3), [3, 4, -1, -1, -1])
    with pytest.raises(tedsl.CallError, match="`shift` is 4294967297"):
        kernel(a, 2**32 + 1)


def test_the_largest_int32_can_stand_for_no_limit_on_a_32_bit_target():
    limit, A = te.var("limit"), te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: te.if_then_else(i < limit, A[i], -1.0))
    kernel, a = build_default(A, limit, B, target=ARMV7), np.arange(5, dtype="float32")
    assert_array_equal(kernel(a, 2**31 - 1), a)
    assert_array_equal(kernel(a, -5), -1)
    with pytest.raises(tedsl.CallError, match="`limit` is -2147483648"):
        kernel(a, -(2**31))


def test_an_int64_used_as_a_value_can_later_be_a_size():
    n = te.var("n", "int64")
    first = te.compute((1,), lambda i: n * 2, name="first")
    A = te.placeholder((n,), "int64", "A")
    B = te.compute((n,), lambda i: A[i] + first[0], name="B")
    assert_array_equal(build_default(A, B)(np.arange(3)), [6, 7, 8])


@pytest.mark.parametrize("name", ["mod", "i.outer", "a b]{", 'é"\n%', ""])
def test_names_are_only_text(name):
    n = te.var(name)
    A, k = te.placeholder((n, 3), name=name), te.reduce_axis((0, 3), name)
    B = te.compute((n,), lambda floor: te.sum(A[floor, k], axis=k), name=name)
    s = te.create_schedule(B.op)
    s[B].parallel(s[B].split(B.op.axis[0], factor=2)[0])
    assert_array_equal(tedsl.build(s, [A, B])(np.ones((5, 3), "float32")), [3] * 5)


def test_an_expression_learns_that_its_variable_has_become_a_size():
    n = te.var("n")
    k = te.reduce_axis((0, 2 * n))
    # Holding this keeps the node for `2 * n`, and what was known of it, alive.
    before = k.dom.extent
    te.placeholder((2 * n + 1,))
    assert "max" in str(before) and "max" not in str(k.dom.extent)


def test_the_greater_of_a_value_and_a_reduce_axis_is_no_reduction(rng):
    a, k = te.placeholder((6, 6)), te.reduce_axis((0, 6))
    y = te.compute((6,), lambda i: te.sum(a[te.max(i, k), te.min(i, k)], k))
    given = rng.integers(0, 9, (6, 6)).astype("float32")
    symmetric = np.tril(given) + np.tril(given, -1).T
    kernel = tedsl.build(te.create_schedule(y.op), [a, y])
    np.testing.assert_array_equal(kernel(given), symmetric.sum(1))
