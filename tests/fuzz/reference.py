"""A stand-in for `te` that evaluates declarations with NumPy, sharing no code with tedsl.

Every axis is an array along a dimension of its own, so that a stage's function evaluates all its
instances at once. Reads are clipped, since both branches of a condition are evaluated.
"""

import functools
import itertools

import ml_dtypes
import numpy as np

SPATIAL, REDUCE = 4, 2


def _along(dimension, start, stop):
    shape = [1] * (SPATIAL + REDUCE)
    shape[dimension] = -1
    values = np.arange(start, stop, dtype="int32")
    return values.reshape([values.size if each < 0 else each for each in shape])


def table(shape, dtype, seed=0):
    """Small whole numbers, on which floating-point sums are exact in any order."""
    dtype = np.dtype(dtype)
    low, high = {"b": (0, 2), "u": (0, 4)}.get(dtype.kind, (-3, 4))
    return np.asarray(np.random.default_rng(seed).integers(low, high, shape)).astype(dtype)


class Tensor:
    def __init__(self, array, is_input=False):
        self.array, self.is_input = array, is_input

    def __getitem__(self, indices):
        indices = indices if isinstance(indices, tuple) else (indices,)
        if self.array.size == 0:
            return np.zeros((), self.array.dtype)
        pairs = zip(indices, self.array.shape, strict=True)
        return self.array[tuple(np.clip(np.int64(at), 0, extent - 1) for at, extent in pairs)]


class ReduceAxis(np.ndarray):
    """Every value that the axis ever takes. `inside` says for which instances it takes each."""

    def __array_ufunc__(self, function, method, *operands, **options):
        plain = (np.asarray(each) if isinstance(each, ReduceAxis) else each for each in operands)
        return getattr(function, method)(*plain, **options)


def _several(value):
    return list(value) if isinstance(value, tuple | list) else [value]


def _reducer(combine, identity):
    def reduce(expr, axis, where=True, init=None):
        if not isinstance(axis, list):
            return combine(expr, axis)
        values = [np.asarray(each) for each in _several(expr)]
        mask = functools.reduce(np.logical_and, [each.inside for each in axis], where)
        start = identity(*(each.dtype for each in values)) if init is None else init
        totals = [np.asarray(each) for each in _several(start)]
        mask, *values = np.broadcast_arrays(mask, *values)
        for point in np.ndindex(mask.shape[SPATIAL:]):
            at = (..., *(slice(each, each + 1) for each in point))
            terms = [each[at] for each in values]
            merged = combine(totals, terms) if len(values) > 1 else [combine(*totals, *terms)]
            totals = [np.where(mask[at], *pair) for pair in zip(merged, totals, strict=True)]
        return tuple(totals) if len(totals) > 1 else totals[0]

    return reduce


def _extreme(end, dtype):
    dtype = np.dtype(dtype)
    return dtype.type(end * np.inf if "float" in dtype.name else _finite(end, dtype))


def _finite(end, dtype):
    limits = (ml_dtypes.finfo if "float" in np.dtype(dtype).name else np.iinfo)(dtype)
    return np.dtype(dtype).type(limits.max if end > 0 else limits.min)


class Evaluator:
    """The names of `te` that the random programs use, for given values of the size variables."""

    if_then_else = staticmethod(np.where)
    comm_reducer = staticmethod(_reducer)
    sum = staticmethod(_reducer(np.add, lambda dtype: dtype.type(0)))
    max = staticmethod(_reducer(np.maximum, functools.partial(_extreme, -1)))
    min = staticmethod(_reducer(np.minimum, functools.partial(_extreme, 1)))
    min_value = staticmethod(functools.partial(_finite, -1))

    def __init__(self, sizes):
        self._sizes = sizes
        self._seeds = itertools.count()
        self._reduce_dimensions = itertools.cycle(range(SPATIAL, SPATIAL + REDUCE))

    def var(self, name):
        return self._sizes[name]

    def const(self, value, dtype):
        return np.dtype(dtype).type(value)

    def all(self, *conditions):
        return functools.reduce(np.logical_and, conditions)

    def any(self, *conditions):
        return functools.reduce(np.logical_or, conditions)

    def placeholder(self, shape, dtype, name):
        return Tensor(table(shape, dtype, next(self._seeds)), is_input=True)

    def constant(self, array, name):
        return Tensor(array)

    def reduce_axis(self, dom, name):
        start, stop = (np.asarray(each, "int64") for each in dom)
        values = _along(next(self._reduce_dimensions), start.min(initial=0), stop.max(initial=0))
        axis = values.view(ReduceAxis)
        axis.inside = (start <= values) & (values < stop)
        return axis

    def compute(self, shape, function, name):
        returned = function(*(_along(at, 0, extent) for at, extent in enumerate(shape)))
        padded = (*shape, *[1] * (SPATIAL + REDUCE - len(shape)))
        tensors = [
            Tensor(np.broadcast_to(each, padded).reshape(shape)) for each in _several(returned)
        ]
        return tensors if len(tensors) > 1 else tensors[0]
