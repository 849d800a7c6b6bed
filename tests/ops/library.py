"""Runs an operator on arrays, with fixed or with free sizes."""

import numpy as np

import tedsl
from tedsl import ops, te


def applied(declare, *arrays, free=False):
    """With `free`, every dimension of 7 is one size variable."""
    n = te.size_var("n")
    shape_of = lambda array: [n if free and size == 7 else size for size in array.shape]
    inputs = [te.placeholder(shape_of(each), each.dtype.name) for each in arrays]
    results = declare(*inputs)
    outputs = list(results) if isinstance(results, tuple | list) else [results]
    return tedsl.build(ops.schedule(outputs), [*inputs, *outputs])(*arrays)


def assert_like(actual, expected, tolerance=1e-5):
    if not isinstance(actual, tuple):
        actual, expected = [actual], [expected]
    for own, wanted in zip(actual, map(np.asarray, expected), strict=True):
        np.testing.assert_allclose(own, wanted, tolerance, tolerance, strict=True)


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")


def whole(low, high, *shape, dtype="int64"):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)
