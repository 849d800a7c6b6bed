"""NumPy's notation on whole tensors, against NumPy."""

import operator
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import DeclarationError, te
from tests.support import build_default


def evaluated(function, *arrays, is_free=False):
    sizes = {n: te.var() if is_free and n > 1 else n for each in arrays for n in each.shape}
    inputs = [te.placeholder([sizes[n] for n in each.shape], each.dtype) for each in arrays]
    output = function(te, *inputs) + 0
    return build_default(*inputs, output)(*arrays)


def random_key(rng, shape):
    end = lambda: rng.choice([None, None, rng.randint(-6, 6)])
    pick = lambda n: rng.choice(
        [slice(end(), end(), rng.choice([None, 2, -1, -2])), slice(None), rng.randrange(-n, n)]
    )
    key = [pick(n) if n else slice(None) for n in shape[: rng.randint(0, len(shape))]]
    key.insert(rng.randint(0, len(key)), None)
    return (*key, ...)


def random_step(rng, shape):
    """A function of a module, `te` or NumPy, and of a tensor or an array."""
    rank, order = len(shape), rng.sample(range(len(shape)), len(shape))
    axis = rng.choice([None, tuple(order[:2]), *range(-rank, rank)])
    keeps, key = rng.random() < 0.5, random_key(rng, shape)
    name = rng.choice(["sum", "mean", "max", "min"] if all(shape) else ["sum"])
    op = rng.choice([operator.add, operator.mul, operator.sub, operator.lt, operator.eq])
    steps = [
        lambda m, x: x.T,
        lambda m, x: x.transpose(*order),
        lambda m, x: x[key],
        lambda m, x: x[key],
        lambda m, x: x.reshape(*x.shape[::-1], 1),
        lambda m, x: getattr(x, name)(axis, keepdims=keeps),
        lambda m, x: (
            op(x[None].sum(0, keepdims=True), x[..., None]).astype("float64")[..., :2]
            if len(set(shape)) < 2
            else op(x, x.sum(-1, keepdims=True) * 0.25).astype("float64")
        ),
        lambda m, x: m.sin(x) / (2 + abs(-x) ** 2),
        lambda m, x: x[..., None] @ x[..., None, :] if rank in (1, 2) else m.einsum("...->...", x),
        lambda m, x: x @ x.reshape(-1, x.shape[-1]).T if rank and all(shape) else 1 - x,
    ]
    return rng.choice(steps)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_expression_agrees_with_numpy(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 3))]
    given = expected = np.random.default_rng(seed).standard_normal(shape)
    steps = []
    for _ in range(4):
        steps.append(random_step(rng, expected.shape))
        expected = np.asarray(steps[-1](np, expected))

    def function(m, x):
        for step in steps:
            x = step(m, x)
        return x

    result = evaluated(function, given)
    assert result.shape == expected.shape
    assert_allclose(result, expected, atol=1e-9)


FREE = [
    lambda m, x, y: (x @ y.T).mean(0) - x[:, -1].max(),
    lambda m, x, y: x[1:, ::-2] * x[:-1, None, 0] + y[-2:][0, 1],
    lambda m, x, y: m.einsum("ij,kj->ki", x, y).reshape(-1)[3::2],
    lambda m, x, y: x[0] @ y.T @ y[:, 0] + m.exp(x)[5:1:-1, 2:100].min(axis=0),
    lambda m, x, y: x[[2, -1], :, None][:, np.array([[0], [3]])] * np.arange(2.0),
    lambda m, x, y: x[None][[0, 0], :, [1, 2]] + y[(y[[0, 1], 0] > 0).astype("int32") - 1, 0, None],
    lambda m, x, y: m.sum(x, axis=1) + m.max(y, axis=(0, 1)),
]


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("function", FREE)
def test_slices_products_and_tables_at_any_size(rng, function, is_free):
    x, y = rng.standard_normal((7, 4)), rng.standard_normal((3, 4))
    assert_allclose(evaluated(function, x, y, is_free=is_free), function(np, x, y))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32"])
def test_a_sum_of_narrow_integers_widens(dtype):
    x = np.full((300, 2), 127).astype(dtype)
    given = te.placeholder(x.shape, dtype)
    for function in (lambda x: x.sum(0), lambda x: x.mean(), lambda x: x / 2):
        assert_array_equal(build_default(given, function(given))(x), function(x), strict=True)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x.T,
        lambda x: x @ x,
        lambda x: x @ 2,
        lambda x: x.reshape(4, -1),
        lambda x: x.transpose(0, 0),
        lambda x: x.sum(2),
        lambda x: x[:, :, :],
        lambda x: x[2, :],
        lambda x: x[::0],
        lambda x: x[..., ...],
        lambda x: x[:0].max(0),
        lambda x: x[:, 1.5],
    ],
)
def test_what_numpy_refuses_is_refused(mistake):
    with pytest.raises((ValueError, IndexError)):
        mistake(np.ones((2, 3)))
    with pytest.raises(DeclarationError):
        mistake(te.placeholder((2, 3)))


def test_tensors_compare_by_element_and_are_still_found_in_lists():
    a, b = te.placeholder((3,), "int32"), te.placeholder((3,), "int32")
    assert [a, b].index(b) == 1
    assert a not in [b]
    kernel = build_default(a, b, te.if_then_else(a == b, 10, a != 2))
    assert kernel(np.array([1, 2, 3], "int32"), np.array([1, 0, 0], "int32")).tolist() == [10, 0, 1]


def test_reductions_may_stand_inside_an_expression(rng):
    n = te.var("n")
    x = te.placeholder((4, n), "float64")
    j, k = te.reduce_axis((0, n), "j"), te.reduce_axis((0, n), "k")
    spread = lambda i: te.sum((x[i, k] - te.sum(x[i, j], j) / n) ** 2, k) / n
    y = te.compute(x.shape, lambda i, c: x[i, c] / te.sqrt(spread(i)))
    given = rng.standard_normal((4, 9))
    result = tedsl.build(tedsl.ops.schedule(y), [x, y])(given)
    assert_allclose(result, given / given.std(1, keepdims=True))
    assert [each.ndim for each in y.op.reductions] == [1, 1]
