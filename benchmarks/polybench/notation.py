"""What the kernels are written with. Their floats are of the type in `PRECISION`."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from tedsl import te

ALPHA, BETA = 1.5, 1.2
_DECAY = math.exp(-0.25)
_GAIN = (1 - _DECAY) ** 2 / (1 + 0.5 * _DECAY - _DECAY**2)
# The coefficients of Deriche's filter.
FILTER = {
    "A1": _GAIN,
    "A2": -0.75 * _GAIN * _DECAY,
    "A3": 1.25 * _GAIN * _DECAY,
    "A4": -_GAIN * _DECAY**2,
    "B1": 2 * _DECAY,
    "B2": -(_DECAY**2),
}
PRECISION = ContextVar("precision", default="float64")
_RANDOM = np.random.default_rng(0)


class Kernel(NamedTuple):
    """`arrays` takes the sizes, and gives the inputs and the outputs by their names in the loops.

    The declaration, and the `library` form if there is one, take the inputs and then the sizes.
    """

    sizes: dict[str, int]
    arrays: Callable[..., tuple[dict[str, np.ndarray], dict[str, np.ndarray]]]
    library: Callable[..., Any] | None
    declare: Callable[..., Any]


KERNELS: dict[str, Kernel] = {}


def kernel(name, sizes, arrays, library=None):
    return lambda declare: KERNELS.setdefault(name, Kernel(sizes, arrays, library, declare)).declare


def random(*shape):
    return _RANDOM.random(shape, PRECISION.get())


def dominant(n):
    """LAPACK exchanges no rows of a matrix whose diagonal dominates."""
    return random(n, n) + n * np.eye(n, dtype=PRECISION.get())


def reals(*shape):
    return np.full(shape, np.nan, PRECISION.get())


def integers(*shape):
    return np.full(shape, -1, "int32")


def routine(name):
    """One of BLAS or LAPACK."""
    name = {"float32": "s", "float64": "d"}[PRECISION.get()] + name
    return getattr(linalg.blas, name, None) or getattr(linalg.lapack, name)


when = te.if_then_else


def recur(shape, cell, name, dtype=None):
    return te.recurrence(shape, cell, dtype or PRECISION.get(), name)


def state(*shape):
    return te.placeholder(shape, PRECISION.get(), "state")


def zero():
    return te.const(0, PRECISION.get())


def inner(n, *axes):
    return te.all(*(test for axis in axes for test in (axis > 0, axis < n - 1)))


def over(start, stop, term, reducer=te.sum):
    k = te.reduce_axis((start, stop), "k")
    return reducer(term(k), axis=k)


def product(a, b, name):
    element = lambda i, j: over(0, a.shape[1], lambda k: a[i, k] * b[k, j])
    return te.compute((a.shape[0], b.shape[1]), element, name)


def last(steps, name):
    return te.compute(steps.shape[1:], lambda *at: steps[(steps.shape[0] - 1, *at)], name)
