"""Pools, norms, elementwise operators and those that move elements, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te
from tests.support import fenced


def build(declare, *inputs):
    result = declare(*inputs)
    return tedsl.build(ops.schedule(result), [*inputs, result])


def run(declare, *arrays):
    inputs = [te.placeholder(each.shape, each.dtype, f"x{at}") for at, each in enumerate(arrays)]
    return build(declare, *inputs)(*map(fenced, arrays))


def windows(x, kernel, stride, padding, fill):
    padded = np.pad(x, [(0, 0), (0, 0), padding, padding], constant_values=fill)
    return sliding_window_view(padded, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
def test_max_pool_ignores_its_padding(dtype, rng):
    x = rng.integers(-128, 0, (2, 3, 9, 37)).astype(dtype)
    expected = windows(x, 3, 2, (1, 1), x.min()).max((4, 5))
    assert_array_equal(run(lambda a: ops.max_pool2d(a, 3, 2, 1), x), expected)


@pytest.mark.parametrize(("size", "padding", "count"), [(6, 0, 3), (7, 0, 4), (5, 1, 3)])
def test_ceil_mode_adds_a_window_only_if_it_starts_in_the_data(size, padding, count, rng):
    x = rng.random((1, 1, size, size), "float32")
    expected = windows(x, 2, 2, (padding, 2), -1).max((4, 5))[:, :, :count, :count]
    assert_array_equal(run(lambda a: ops.max_pool2d(a, 2, None, padding, 1, True), x), expected)


@pytest.mark.parametrize("counted", [True, False])
def test_avg_pool_counts_padding_only_if_asked(counted, rng):
    x = rng.random((1, 2, 7, 8), "float32")
    expected = np.nanmean(windows(x, 3, 2, (1, 1), 0 if counted else np.nan), (4, 5))
    result = run(lambda a: ops.avg_pool2d(a, 3, 2, 1, count_include_pad=counted), x)
    assert_allclose(result, expected, rtol=1e-6)


def test_avg_pool_of_bytes_rounds_and_does_not_wrap(rng):
    x = rng.integers(200, 256, (1, 5, 4, 4), "uint8")
    expected = np.floor(x.mean((2, 3), keepdims=True) + 0.5)
    assert_array_equal(run(lambda a: ops.avg_pool2d(a, 4), x), expected)


@pytest.mark.parametrize(
    ("kernel", "padding", "again"), [(3, 1, True), (3, 1, False), (19, 0, False)]
)
def test_pools_follow_the_blocked_layout_of_a_convolution(kernel, padding, again, rng):
    x = rng.standard_normal((1, 20, 19, 19), "float32")
    identity = te.constant(np.eye(20, dtype="float32")[:, :, None, None])

    def declare(a):
        pooled = ops.relu(ops.max_pool2d(ops.conv2d(a, identity), kernel, 2, padding))
        return ops.conv2d(pooled, identity) if again else pooled

    assert_array_equal(
        run(declare, x), windows(x, kernel, 2, (padding,) * 2, 0).max((4, 5)).clip(0)
    )


def test_one_pool_serves_every_image_size(rng):
    image = te.placeholder((te.var("n"), 2, te.var("h"), te.var("w")))
    kernel = build(lambda a: ops.max_pool2d(a, 3, 2, 1), image)
    for shape in [(1, 2, 5, 40), (3, 2, 8, 3)]:
        x = rng.random(shape, "float32")
        assert_array_equal(kernel(fenced(x)), windows(x, 3, 2, (1, 1), -1).max((4, 5)))


@pytest.mark.parametrize("axis", [-1, 0, (1, 2)])
def test_softmax_survives_large_values(axis, rng):
    x = rng.standard_normal((3, 4, 21), "float32") + 1000
    powers = np.exp(x.astype("float64") - 1000)
    expected = powers / powers.sum(axis, keepdims=True)
    assert_allclose(run(lambda a: ops.softmax(a, axis), x), expected, rtol=1e-5)


def test_layer_norm_of_symbolic_rows_keeps_its_precision_far_from_zero(rng):
    n, m = te.var("n"), te.var("m")
    kernel = build(
        ops.layer_norm, te.placeholder((n, m)), te.placeholder((m,)), te.placeholder((m,))
    )
    x = rng.standard_normal((5, 45), "float32") + 1000
    gamma, beta = rng.random((2, 45), "float32")
    exact = x.astype("float64")
    expected = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    assert_allclose(kernel(x, gamma, beta), expected * gamma + beta, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_layer_norm_of_a_constant_row_is_zero_at_any_length_and_magnitude(dtype):
    rows = te.placeholder((4, te.var("m")), dtype)
    kernel = build(lambda a: ops.layer_norm(a, epsilon=1e-12), rows)
    values = np.array([1.1, -1e-3, 12345.678, np.finfo(dtype).max], dtype)
    for length in (1, 7, 768, 300_001):
        assert not kernel(np.repeat(values[:, None], length, 1)).any()


def test_wide_levels_are_exact():
    levels = np.int32([2**31 - 1, -(2**31)])
    assert run(lambda a: ops.dequantize(a, 1.0, -5), levels)[0] == np.float32(2**31 + 4)
    steps = np.float32([2**24, -(2**24)])
    assert run(lambda a: ops.quantize(a, 1.0, 3, "int32"), steps).tolist() == [2**24 + 3, 3 - 2**24]


def test_batch_norm_uses_each_channel_s_statistics(rng):
    x = rng.standard_normal((2, 5, 3, 9), "float32")
    parameters = rng.random((4, 5), "float32")
    gamma, beta, mean, variance = parameters[:, :, None, None]
    expected = (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta
    assert_allclose(run(ops.batch_norm, x, *parameters), expected, atol=1e-5)


def test_quantize_rounds_to_even_and_saturates():
    x = np.float32([-1e9, -1.5, -0.25, 0.25, 0.75, 1.25, 126, 1e9])
    assert run(lambda a: ops.quantize(a, 0.5, 3), x).tolist() == [0, 0, 3, 3, 5, 5, 255, 255]


def test_dequantize_takes_a_scale_and_a_zero_point_per_channel(rng):
    x, zero = rng.integers(0, 256, (2, 3, 5), "uint8"), np.uint8([0, 128, 255])
    scale = np.float32([0.5, 2, 3])
    expected = (x.astype("float32") - zero[:, None]) * scale[:, None]
    assert_array_equal(run(ops.dequantize, x, scale, zero), expected)


@pytest.mark.parametrize("shape", [(-1,), (4, 6), (1, 2, 1, 12, 1), (3, -1, 2)])
def test_reshape_keeps_row_major_order(shape):
    x = np.arange(24, dtype="int32").reshape(2, 1, 3, 4)
    assert_array_equal(run(lambda a: ops.reshape(a, shape), x), x.reshape(shape))


def test_movement_takes_a_symbolic_batch(rng):
    n = te.var("n")

    def declare(a):
        joined = ops.concatenate([ops.reshape(a, (n, -1)), ops.reshape(a, (-1, 6))])
        return ops.transpose(ops.pad(joined, [(1, 0), (0, 2)], constant_values=7))

    x = rng.random((5, 2, 3), "float32")
    expected = np.pad(np.tile(x.reshape(5, 6), (2, 1)), [(1, 0), (0, 2)], constant_values=7).T
    assert_array_equal(build(declare, te.placeholder((n, 2, 3)))(x), expected)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_may_be_wider_than_the_data(mode, rng):
    x = rng.random((1, 3, 4), "float32")
    assert_array_equal(run(lambda a: ops.pad(a, (2, 7), mode), x), np.pad(x, (2, 7), mode))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda a: ops.max_pool2d(a, 5), "larger than the data"),
        (lambda a: ops.avg_pool2d(a, 2, stride=0), "stride is 0"),
        (lambda a: ops.softmax(a, 4), "from -4 to 3"),
        (lambda a: ops.layer_norm(a, a), "gamma has the shape"),
        (lambda a: ops.quantize(a, 0.0), "positive"),
        (lambda a: ops.reshape(a, (5, -1)), "cannot reshape"),
        (lambda a: ops.transpose(a, (0, 1, 1, 2)), "no dimension twice"),
        (lambda a: ops.pad(a, 1, "reflct"), "did you mean `reflect`"),
        (lambda a: ops.concatenate([a, ops.transpose(a)]), "cannot join"),
        (lambda a: ops.relu(np.ones(3)), "te.constant"),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(declare, message):
    with pytest.raises(tedsl.DeclarationError, match=message):
        declare(te.placeholder((1, 2, 4, 4)))
