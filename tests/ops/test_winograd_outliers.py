"""Under Winograd, a value affects only the outputs whose window holds it."""

import functools
import itertools

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.testing import count_instructions
from tests.ops.reference import convolve
from tests.support import AARCH64

SHAPE, SAME = (2, 24, 13, 18), (1, 1, 1, 1)
WEIGHT = np.random.default_rng(2).standard_normal((20, 24, 3, 3))


@functools.cache
def layer(tile, dtype="float32", target="llvm"):
    with tedsl.Target(target):
        x, weight = te.placeholder(SHAPE, dtype), te.constant(WEIGHT.astype(dtype))
        y = ops.conv2d(x, weight, padding=1, algorithm="winograd", tile=tile)
        return tedsl.build(ops.schedule(y), [x, y])


def assert_local(result, data, weight, spoilt):
    with np.errstate(invalid="ignore"):
        expected = convolve(data, weight, padding=SAME)
    np.testing.assert_allclose(result[spoilt], expected[spoilt], rtol=2e-3)
    assert np.abs(result[~spoilt] - expected[~spoilt]).max() <= 1e-3 * expected[~spoilt].std()


def around(row, column):
    spoilt = np.zeros((2, 20, 13, 18), bool)
    spoilt[1, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True
    return spoilt


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e2, 1e4, 1e6, -1e20, 3e37])
@pytest.mark.parametrize(("tile", "dtype"), [(2, "float32"), (4, "float32"), (4, "float64")])
def test_one_value_reaches_only_its_own_window(tile, dtype, value, rng):
    for row, column in [(5, 6), (3, 4), (0, 0), (12, 17)]:
        data = rng.standard_normal(SHAPE).astype(dtype)
        data[1, 19, row, column] = value
        result = layer(tile, dtype)(data)
        if abs(value) < 1e5:
            np.testing.assert_allclose(result, convolve(data, WEIGHT, padding=SAME), atol=0.015)
        else:
            assert_local(result, data, WEIGHT, around(row, column))


@pytest.mark.parametrize("value", [1.0, 1e30, np.nan])
def test_windows_of_zeros_give_exactly_zero(value):
    data = np.zeros(SHAPE, "float32")
    data[1, 3, 6, 6] = value
    assert not layer(4)(data)[~around(6, 6)].any()


def test_an_outlier_is_judged_by_what_it_adds_to_the_sums(rng):
    """Channel 0 is huge everywhere but has tiny weights, and must not hide another's outlier."""
    weight, data = WEIGHT.astype("float32"), rng.standard_normal(SHAPE, "float32")
    weight[:, 0] *= 1e-6
    data[:, 0] *= 1e6
    data[1, 5, 6, 6] = 1e6
    x = te.placeholder(SHAPE)
    y = ops.conv2d(x, te.constant(weight), padding=1, algorithm="winograd", tile=4)
    assert_local(tedsl.build(ops.schedule(y), [x, y])(data), data, weight, around(6, 6))


def test_an_infinite_weight_gives_infinities_and_not_nan():
    weight = np.ones((16, 8, 3, 3), "float32")
    weight[3, 2, 1, 1] = np.inf
    x = te.placeholder((1, 8, 8, 8))
    y = ops.conv2d(x, te.constant(weight), algorithm="winograd")
    result = tedsl.build(ops.schedule(y), [x, y])(np.ones(x.shape, "float32"))
    assert (result[0, 3] == np.inf).all()
    assert (np.delete(result, 3, 1) == 72).all()


def test_runs_of_zeros_keep_the_fast_path(rng):
    kernel = layer(4, target=AARCH64)
    if not kernel.emulated:
        pytest.skip("instructions are counted in the emulator")
    dense = rng.standard_normal(SHAPE, "float32")
    sparse = np.maximum(dense, 0)
    sparse[:, :, 4:11, :9] = 0
    counts = [count_instructions(kernel, each) for each in (dense, sparse, dense * np.nan)]
    assert counts[1] < 1.01 * counts[0] < counts[2] / 2


@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
def test_loud_channels_hide_no_outlier_from_filters_that_ignore_them(algorithm, rng):
    weight = np.zeros((64, 64, 3, 3), "float32")
    weight[:32, :32], weight[32:, 32:] = rng.standard_normal((2, 32, 32, 3, 3))
    x = te.placeholder((1, 64, 28, 28))
    y = ops.conv2d(x, te.constant(weight), padding=1, algorithm=algorithm)
    data = rng.standard_normal((1, 64, 28, 28), "float32")
    data[:, 32:] *= 1e6
    data[0, 3, 10, 10] = 1e8
    errors = tedsl.build(ops.schedule(y), [x, y])(data) - convolve(data, weight, padding=SAME)
    errors[..., 9:12, 9:12] = 0
    assert np.abs(errors[:, :32]).max() < 0.02


@pytest.mark.parametrize(
    ("kernel", "stride", "tile"),
    [((7, 7), (2, 2), 4), ((3, 3), (2, 2), 2), ((5, 5), (1, 1), 4), ((1, 7), (2, 1), 2)],
)
def test_other_kernels_keep_a_value_to_its_windows_too(kernel, stride, tile, rng):
    x, weight = te.placeholder((1, 4, 20, 27)), rng.standard_normal((16, 4, *kernel), "float32")
    y = ops.conv2d(x, te.constant(weight), stride=stride, algorithm="winograd", tile=tile)
    built, clean = tedsl.build(ops.schedule(y), [x, y]), rng.standard_normal(x.shape, "float32")
    # Every offset within a tile is tried, and the row and column that only zero weights meet.
    for at, value in itertools.product(range(20), [np.nan, 1e12]):
        data, marks = clean.copy(), np.zeros_like(clean)
        data[0, 1, at, 26 - at], marks[0, 1, at, 26 - at] = value, 1
        spoilt = convolve(marks, np.ones_like(weight), stride=stride) > 0
        result, expected = built(data), convolve(data, weight, stride=stride)
        np.testing.assert_allclose(result[spoilt], expected[spoilt], rtol=2e-3)
        np.testing.assert_allclose(result[~spoilt], expected[~spoilt], atol=1e-3)
        assert not built(marks)[~spoilt].any()
