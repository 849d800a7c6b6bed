"""Random programs of several outputs that mostly work by rows, under `ops.schedule`."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tedsl
from tedsl import ops, te
from tests.fuzz.automatic import with_small_caches


def at(x, element):
    """An array or a tensor like `x`, from a function of its indices."""
    if isinstance(x, np.ndarray):
        return element(*np.indices(x.shape))
    return te.compute(x.shape, element)


def product(m, x, y):
    """With a function inside its terms."""
    if m is np:
        return np.tanh(x) @ y[: x.shape[1]] / 8
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape, lambda i, j: te.sum(te.tanh(x[i, k]) * y[k, j], k)) / 8


# Each takes NumPy or `te`, and two matrices. Those of the second list look across rows.
BY_ROWS = [
    lambda m, x, y: x.sum(1, keepdims=True) / 8,
    lambda m, x, y: (x * y).max(1, keepdims=True),
    lambda m, x, y: m.tanh(x) - y,
    lambda m, x, y: x + y / 2,
    lambda m, x, y: at(x, lambda i, j: x[i, x.shape[1] - 1 - j]),
]
ACROSS_ROWS = [
    lambda m, x, y: y - x.sum(0, keepdims=True) / 64,
    lambda m, x, y: at(x, lambda i, j: x[x.shape[0] - 1 - i, j]),
    lambda m, x, y: at(x, lambda i, j: x[m.minimum(i + 1, x.shape[0] - 1), j] - x[0, j]),
    lambda m, x, y: y + x.max(),
]


class Declaring:
    tanh, minimum = staticmethod(te.tanh), staticmethod(te.min)


@pytest.mark.parametrize("seed", range(6))
def test_outputs_are_right_whichever_share_their_bands(seed):
    choices, rows = random.Random(seed), random.Random(seed).choice([40, 64, 77])
    shape, is_free = (rows, choices.choice([5, 32, 37])), choices.random() < 0.3
    arrays = [np.random.default_rng([seed, n]).standard_normal(shape, "float32") for n in (0, 1)]
    height = te.var("m") if is_free else rows
    tensors = [te.placeholder((height, shape[1])) for _ in arrays]
    for _ in range(choices.randint(3, 8)):
        step = choices.choice(ACROSS_ROWS if choices.random() < 0.2 else BY_ROWS)
        a, b = (choices.randrange(len(arrays)) for _ in "ab")
        if not is_free and arrays[a].shape == arrays[b].shape and choices.random() < 0.1:
            step = lambda m, x, y: product(np if m is np else te, x, y)
        arrays.append(step(np, arrays[a], arrays[b]))
        tensors.append(step(Declaring, tensors[a], tensors[b]))
    kept = [n for n in range(2, len(arrays) - 1) if choices.random() < 0.6] + [-1]
    outputs = [tensors[n] for n in kept]
    with with_small_caches(2):
        kernel = tedsl.build(ops.schedule(outputs), [*tensors[:2], *outputs])
    results = kernel(*arrays[:2])
    for got, n in zip(results if kept[1:] else [results], kept, strict=True):
        assert_allclose(got, arrays[n], rtol=1e-3, atol=1e-4 * (1 + abs(arrays[n]).max()))
