"""A random graph under construction, with its meaning in NumPy.

Floats are computed in float64 and rounded to their type after each node, but to float16 only by a
Cast and at an output. To learn how far a right answer may stray, the graph is also evaluated with
each rounding error made several times larger.
"""

from dataclasses import dataclass

import numpy as np

from tests.frontend.graphs import Graph

# How many roundings' worth of noise a node may add.
NOISE = 6
LONG = (1000, 4099, 70_001)


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    dtype: np.dtype

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.dtype.kind == "f"


def widened(array):
    return array.astype("float64") if array.dtype.kind == "f" else array


class Program:
    def __init__(self, seed):
        self.rng, self.graph = np.random.default_rng(seed), Graph(21)
        self.inputs, self.values, self.steps, self.arrays = [], [], [], {}
        self.is_free = self.rng.random() < 0.25
        # What to feed the inputs that steer the graph, in one sample after another.
        self.scripts = {}
        # Whether the last value's shape depends on the data, so that no move can follow.
        self.is_closed = False

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def ordinary(self, shape, dtype):
        if dtype.kind == "f":
            return np.asarray(self.rng.standard_normal(shape)).astype(dtype)
        return np.asarray(self.rng.integers(0 if dtype.kind in "ub" else -9, 10, shape)).astype(
            dtype
        )

    def extreme(self, shape, dtype):
        """Constant rows, data far from zero, or ordinary data with a few extreme values."""
        array, rng = self.ordinary(shape, dtype), self.rng
        if dtype.kind == "b" or not array.size:
            return array
        if dtype.kind == "f":
            limits = np.finfo(dtype)
            large = float(limits.max) ** 0.4
            special = [
                np.nan,
                np.inf,
                -np.inf,
                limits.max,
                limits.min,
                limits.tiny,
                -0.0,
                large,
                1 / large,
            ]
            special += [limits.smallest_subnormal, 100, -100, 1, -1]
        else:
            limits = np.iinfo(dtype)
            large, special = (
                limits.max // 3,
                [limits.min, limits.max, limits.max - 1, limits.max // 2 + 1],
            )
        match self.pick("constant", "rows", "offset", "few", "few", "many"):
            case "constant":
                return np.full(shape, self.pick(0.7, 1.1, large, 3)).astype(dtype)
            case "rows" if shape:
                return np.broadcast_to(array[..., :1], shape).copy()
            case "offset":
                return np.asarray(array + dtype.type(100))
            case "many":
                return np.asarray(rng.choice(np.array(special, dtype), shape))
        array.flat[rng.integers(0, array.size, 2)] = rng.choice(np.array(special, dtype), 2)
        return array

    def input(self, shape, dtype):
        value = Value(f"x{len(self.inputs)}", tuple(shape), np.dtype(dtype))
        is_free = lambda size: self.is_free and size > 1 and self.rng.random() < 0.6
        self.graph.input(value.name, [f"n{x}" if is_free(x) else x for x in shape], dtype)
        self.inputs.append(value)
        self.values.append(value)
        self.arrays[value.name] = self.ordinary(value.shape, value.dtype)
        return value

    def steering(self, *arrays):
        """An input that holds each of these in turn."""
        value = self.input(arrays[0].shape, arrays[0].dtype)
        self.values.remove(value)
        self.arrays[value.name], self.scripts[value.name] = arrays[0], arrays
        return value

    def constant(self, array):
        array = np.asarray(array)
        name = self.graph._operand(array)
        self.arrays[name] = array
        return Value(name, array.shape, array.dtype)

    def operand(self, shape, dtype):
        """An earlier value of this shape, a new input or a constant."""
        alike = [each for each in self.values if (each.shape, each.dtype) == (tuple(shape), dtype)]
        kind = self.pick("earlier", "input", "constant")
        if kind == "earlier" and alike:
            return self.pick(*alike)
        return (
            self.input(shape, dtype)
            if kind == "input"
            else self.constant(self.ordinary(shape, dtype))
        )

    def add(
        self, kind, operands, meaning, terms=None, settings=(), dtype=None, reads=(), **attributes
    ):
        """Adds a node. `settings` are further inputs, which `meaning` is not given. `reads` are
        values that its subgraphs use, which it is.

        `terms` gives the size of what is rounded: None if nothing is, and True for the result's.
        """
        name = getattr(self.graph, kind)(*(each.name for each in operands), *settings, **attributes)
        dtype = np.dtype(dtype or operands[0].dtype)
        names = [each.name for each in (*operands, *reads)]
        self.steps.append((name, names, meaning, terms, dtype, kind == "Cast"))
        self._step(self.arrays, self.steps[-1], None)
        self.values.append(Value(name, self.arrays[name].shape, dtype))
        return self.values[-1]

    def samples(self, count):
        draws = [self.ordinary, *[self.extreme] * (count - 1)]
        return [
            {x.name: draw(x.shape, x.dtype) for x in self.inputs}
            | {name: arrays[at % len(arrays)] for name, arrays in self.scripts.items()}
            for at, draw in enumerate(draws)
        ]

    def evaluate(self, inputs, noise=None):
        """Every value. `noise(shape)` is -1 or 1. What may overflow is made unlike itself."""
        arrays = self.arrays | inputs
        for step in self.steps:
            self._step(arrays, step, noise)
        halves = (each.name for each in self.values if each.dtype == "float16")
        return arrays | {name: _as_half(arrays[name], noise) for name in halves}

    def _step(self, arrays, step, noise):
        name, operands, meaning, terms, dtype, is_cast = step
        given = [widened(arrays[each]) for each in operands]
        with np.errstate(all="ignore"):
            result = np.asarray(meaning(*given))
            if noise and terms and dtype.kind == "f":
                size = np.abs(result if terms is True else terms(*given))
                inner = np.finfo(np.promote_types(dtype, "float32"))
                error = NOISE * (size * float(inner.eps) + float(inner.tiny))
                error = error + np.abs(result) * float(inner.eps) / 2
                noisy = np.where(np.isfinite(error), result + error * noise(result.shape), result)
                finite = [np.where(np.isfinite(each), each, 0) for each in given]
                may_overflow = terms is not True and ~(terms(*finite) <= inner.max)
                result = np.where(may_overflow, np.where(np.isnan(result), np.inf, np.nan), noisy)
            if dtype == "float16":
                result = _as_half(result, noise) if is_cast else result.astype("float32")
            arrays[name] = result if dtype == "float16" else result.astype(dtype)


def _as_half(array, noise):
    limits, array = np.finfo("float16"), np.asarray(array, "float64")
    with np.errstate(all="ignore"):
        if noise:
            step = np.abs(array) * float(limits.eps) + float(limits.smallest_subnormal)
            array = np.where(np.isfinite(array), array + step * noise(array.shape), array)
        return np.asarray(array).astype("float16")
