"""Wherever the scheduler picks the order, a long sum keeps its accuracy."""

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.testing import count_instructions
from tests.support import ARMV7


def run(inputs, output, *arrays):
    return tedsl.build(ops.schedule(output), [*inputs, output])(*arrays)


def summed(x, axes):
    loops = {at: te.reduce_axis((0, x.shape[at])) for at in axes}
    kept = [at for at in range(x.ndim) if at not in axes]

    def total(*indices):
        place = loops | dict(zip(kept, indices, strict=True))
        return te.sum(x(*(place[at] for at in range(x.ndim))), axis=list(loops.values()))

    return te.compute([x.shape[at] for at in kept], total)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((20_000_003,), [0]),
        ((3, 1_000_003), [1]),
        ((1_000_003, 3), [0]),
        ((50_000, 300), [0]),
        ((2, 200_000, 5), [1]),
        ((2, 1024, 1024), [1, 2]),
        ((700, 20, 700), [0, 2]),
    ],
)
def test_a_sum_along_any_axes(shape, axes, is_symbolic):
    extents = [te.var() if is_symbolic and at in axes else n for at, n in enumerate(shape)]
    x, data = te.placeholder(extents), np.full(shape, 0.7, "float32")
    np.testing.assert_allclose(
        run([x], summed(x, axes), data), data.sum(tuple(axes), "float64"), rtol=1e-5
    )


@pytest.mark.parametrize(("shape", "axes"), [((60_000,), [0]), ((9000, 40), [0]), ((4, 9000), [1])])
def test_a_sum_of_halves(shape, axes):
    x, data = te.placeholder(shape, "float16"), np.full(shape, 0.7, "float16")
    np.testing.assert_allclose(
        run([x], summed(x, axes), data), data.sum(tuple(axes), "float64"), rtol=3e-3
    )


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 40), (20, 24)])
@pytest.mark.parametrize(
    ("dtype", "depth", "error"), [("float32", 500_000, 1e-5), ("float16", 9000, 5e-4)]
)
def test_a_deep_product(rows, columns, dtype, depth, error):
    a, b = np.full((rows, depth), 0.7, dtype), np.ones((depth, columns), dtype)
    x, y = te.placeholder(a.shape, dtype), te.placeholder(b.shape, dtype)
    np.testing.assert_allclose(run([x, y], ops.matmul(x, y), a, b), depth * float(a[0, 0]), error)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_short_sum_of_symbolic_length_skips_the_empty_blocks(dtype):
    x = te.placeholder((te.var(), 16), dtype)
    y = summed(x, [0])
    kernel = tedsl.build(ops.schedule(y, ARMV7), [x, y], ARMV7)
    short, long = (count_instructions(kernel, np.ones((n, 16), dtype)) for n in (4, 2000))
    assert short < long / 20


def test_a_sum_of_doubles_is_in_blocks_too():
    x, data = te.placeholder((2, 70_001), "float64"), np.full((2, 70_001), 0.368099)
    np.testing.assert_allclose(run([x], summed(x, [1]), data), 70_001 * 0.368099, rtol=5e-15)


def test_a_pool_and_a_convolution_over_a_whole_image():
    data = np.full((1, 2, 1024, 1024), 0.7, "float32")
    x = te.placeholder(data.shape)
    np.testing.assert_allclose(run([x], ops.avg_pool2d(x, 1024), data), 0.7, rtol=1e-5)
    y = ops.conv2d(x, te.constant(np.ones((3, 2, 1024, 1024), "float32")))
    np.testing.assert_allclose(run([x], y, data), data.sum(dtype="float64"), rtol=1e-5)
