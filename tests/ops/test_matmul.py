import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tests.ops.reference import assert_close
from tests.support import AARCH64, ARMV7, fenced


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)),
        ((1, 70), (70, 100)),
        ((21, 35), (35, 1)),
        ((37, 13), (13, 45)),
        ((5, 0), (0, 3)),
        ((3, 1, 7, 9), (2, 9, 20)),
        ((9, 6), (4, 6, 5)),
        ((130, 2050), (2050, 33)),
    ],
)
def test_matmul_matches_numpy(left, right, rng):
    a, b = (rng.standard_normal(shape, "float32") for shape in (left, right))
    x, y = te.placeholder(left), te.placeholder(right)
    z = ops.matmul(x, y)
    assert_close(
        tedsl.build(ops.schedule(z), [x, y, z])(fenced(a), fenced(b)), a.astype("float64") @ b
    )


@pytest.mark.slow
def test_matmul_on_symbolic_shapes(rng):
    m, k, n = map(te.var, "mkn")
    x, y = te.placeholder((m, k)), te.placeholder((k, n))
    z = ops.matmul(x, y)
    kernel = tedsl.build(ops.schedule(z), [x, y, z])
    for rows, depth, columns in [(0, 3, 2), (1, 1, 1), (70, 9, 35)]:
        a, b = rng.random((rows, depth), "float32"), rng.random((depth, columns), "float32")
        assert_close(kernel(fenced(a), fenced(b)), a @ b)


def test_matmul_of_bytes_is_exact_int32(rng):
    a, b = rng.integers(0, 256, (9, 300), "uint8"), rng.integers(-128, 128, (300, 11), "int8")
    x = te.placeholder(a.shape, "uint8")
    z = ops.matmul(x, te.constant(b))
    np.testing.assert_array_equal(
        tedsl.build(ops.schedule(z), [x, z])(a), a.astype("int32") @ b, strict=True
    )


@pytest.mark.parametrize(("rows", "columns"), [(1, 43), (3, 10), (19, 2), (30, 37)])
def test_dense_with_weights_given_at_each_call(rows, columns, rng):
    a, w = rng.random((2, rows, 45), "float32"), rng.random((columns, 45), "float32")
    x, weight = te.placeholder(a.shape), te.placeholder(w.shape)
    y = ops.dense(x, weight)
    assert_close(tedsl.build(ops.schedule(y), [x, weight, y])(fenced(a), fenced(w)), a @ w.T)


@pytest.mark.parametrize("target", ["llvm", ARMV7, AARCH64])
def test_dense_fuses_its_bias_and_activation(target, rng):
    a, w, b = (rng.standard_normal(shape, "float32") for shape in ((10, 33), (27, 33), (27,)))
    with tedsl.Target(target):
        x = te.placeholder(a.shape)
        y = ops.relu(ops.dense(x, te.constant(w), te.constant(b)))
        kernel = tedsl.build(ops.schedule(y), [x, y])
    assert_close(kernel(a), np.maximum(a @ w.T + b, 0))
    assert kernel.memory.workspace_bytes == 0


@pytest.mark.parametrize(
    ("left", "right"), [((3, 4), (5, 6)), ((4,), (4, 2)), ((2, 3, 4), (3, 4, 5))]
)
def test_shapes_that_do_not_multiply_are_refused(left, right):
    with pytest.raises(tedsl.DeclarationError, match="matmul"):
        ops.matmul(te.placeholder(left), te.placeholder(right))
