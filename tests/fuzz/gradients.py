"""`python -m tests.fuzz.gradients --programs N` checks `te.gradient` on random float64 programs.

Each gradient is compared with central differences along random directions. Some programs are
themselves gradients, some have free sizes, and some get `ops.schedule`.
"""

import argparse
import random
import sys

import numpy as np

import tedsl
from tedsl import ops, te
from tests.fuzz.seeds import check_seeds

# A steep program needs the shorter step, and any other would lose digits by it.
STEPS, TOLERANCE = (1e-6, 1e-9), 2e-6
FUNCTIONS = [
    te.tanh, te.sin, te.cos, te.sigmoid, te.erf, te.atan, abs,
    lambda x: te.exp(-x * x), lambda x: te.sqrt(x * x + 1), lambda x: te.log(x * x + 1),
    lambda x: te.rsqrt(x * x + 1), lambda x: te.max(x, 0.1), lambda x: te.min(x, 0.3 * x + 0.1),
    lambda x: te.if_then_else(x > 0.2, te.sqrt(x), x * 0.5), lambda x: (x * x + 1) ** 0.7,
    lambda x: te.log1p(x * x), lambda x: te.exp2(te.sin(x)), lambda x: te.tan(te.sin(x)),
]  # fmt: skip
PAIRS = [
    lambda a, b: a + b, lambda a, b: a * b, lambda a, b: a - b, lambda a, b: a / (b * b + 1),
    lambda a, b: te.max(a, b + 0.01), lambda a, b: te.atan2(a, b * b + 0.5),
    lambda a, b: (te.sin(a) + 2) ** te.cos(b), lambda a, b: te.if_then_else(a < b - 0.01, a * b, b),
]  # fmt: skip
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), "product")
GREATEST_WITH = te.comm_reducer(
    lambda a, b: tuple(te.if_then_else(a[0] >= b[0], x, y) for x, y in zip(a, b, strict=True)),
    lambda first, second: (te.min_value(first), te.const(0, second)),
    "greatest_with",
)


def when(tests, value):
    return te.if_then_else(te.all(*tests), value, 0)


class Program:
    """Every tensor is a matrix. Each kind of stage is a method."""

    def __init__(self, rng):
        self.rng, self.sizes = rng, {}
        n, m = (self.size(name) for name in "nm")
        self.inputs = [te.placeholder((n, m), "float64", f"x{at}") for at in range(2)]
        self.ids = te.placeholder((n, m), "int32", "ids")
        self.tensors = list(self.inputs)
        for _ in range(rng.randint(1, 4)):
            self.tensors.append(rng.choice(self.KINDS)(self, self.tensors[-1]))

    def size(self, name):
        value = self.rng.randint(2, 9)
        if self.rng.random() < 0.75:
            return value
        self.sizes[size := te.size_var(name)] = value
        return size

    def anywhere(self, i, j):
        """Some element of an earlier tensor, or 0."""
        rng, x = self.rng, self.rng.choice(self.tensors)
        forms = [
            lambda: rng.choice([i, j]), lambda: rng.choice([i, j]) + rng.randint(-2, 2),
            lambda: i + j - 1, lambda: 2 * i - j, lambda: rng.randint(2, 3) * j + 1,
            lambda: i // 2, lambda: (i + j) % 3, lambda: 3 - j, lambda: 0, lambda: i * j,
            lambda: te.min(te.max(j - 1, 0), 2), lambda: te.abs(i - 2), lambda: i // 2 + j % 2,
        ]  # fmt: skip
        at = [rng.choice(forms)() + 0 * i for _ in range(2)]
        return when([t for p, n in zip(at, x.shape, strict=True) for t in (p >= 0, p < n)], x(*at))

    def mapped(self, x):
        function, pair = self.rng.choice(FUNCTIONS), self.rng.choice(PAIRS)
        return te.compute(x.shape, lambda i, j: pair(function(x[i, j]), self.anywhere(i, j)))

    def branched(self, x):
        return te.if_then_else(x > 0.1, te.log(x) * x, x * x)

    def moved(self, x):
        rng = self.rng
        return rng.choice([
            lambda: x.T, lambda: x[::-1], lambda: x[:, ::2], lambda: x.reshape(x.shape[::-1]),
            lambda: ops.concatenate([x, x * x], 1), lambda: ops.pad(x, 1, "edge"),
            lambda: te.update(x, te.sin(x[:1, :1]), (0, x.shape[1] - 1)), lambda: ops.tril(x),
            lambda: te.update(x, x[:1] * 2, (self.ids[0, 0] % x.shape[0], 0)),
        ])()  # fmt: skip

    def windowed(self, x):
        stride, taps, gap = (self.rng.randint(1, 3) for _ in range(3))
        weights, k = self.inputs[1], te.reduce_axis((0, taps), "k")
        padded = ops.pad(x, [(0, 0), (1, (taps - 1) * gap)])
        value = lambda i, j: padded[i, j * stride + k * gap]
        term = self.rng.choice(
            [
                lambda i, j: te.sum(value(i, j) * weights[k % 2, k // 2], k),
                lambda i, j: te.max(value(i, j) + 0.01 * k, k),
                lambda i, j: te.sum(te.sin(value(i, j)), k) / taps,
            ]
        )
        return te.compute((x.shape[0], x.shape[1] // stride + 1), term)

    def reduced(self, x):
        rng, m = self.rng, x.shape[1]

        def element(i, j):
            ends = rng.choice([(0, m), (0, j + 1), (j, m), (te.max(j - 2, 0), j + 1)])
            k = te.reduce_axis(ends, "k")
            term = rng.choice(PAIRS)(x[i, k], self.anywhere(k, j)) + 0.01 * k
            kind = rng.choice([te.sum, te.sum, te.max, te.min, PRODUCT, GREATEST_WITH])
            if kind is GREATEST_WITH:
                first, second = kind((term, x[i, k] * x[i, j]), k)
                return first + second
            where = rng.choice([None, None, (k + i) % 2 == 0, x[i, k] > -0.5])
            return kind(te.sin(term), k, where, init=te.cos(x[i, j] + 0.3))

        return te.compute(x.shape, element)

    def multiplied(self, x):
        return self.rng.choice([lambda: x @ x.T, lambda: ops.softmax(x) * x.mean(0)])()

    def gathered(self, x):
        ids, (n, m), k = self.ids, x.shape, te.reduce_axis((0, self.ids.shape[1]), "k")

        def ragged(i, j):
            step = te.reduce_axis((ids[i, 0] % m // 2, ids[i, 1] % m + 1), "step")
            return te.sum(x[j % n, step] * x[0, ids[i, step % 2] % m], step)

        element = self.rng.choice([
            lambda i, j: x[ids[i, j] % n, j % m] ** 2, ragged,
            lambda i, j: when([ids[i, j] < m], x[i % n, ids[i, j]]),
            lambda i, j: te.sum(te.sin(x[i % n, k % m]), k, where=ids[i, k].equal(j)),
        ])  # fmt: skip
        return te.compute(ids.shape, element)

    def recurrent(self, x):
        rng, (n, m) = self.rng, x.shape

        def summing(d, i, j):
            k = te.reduce_axis((0, j), "k")
            return te.tanh(x[i, j] - te.sum(d[i, k] * x[0, k], k))

        cell = rng.choice([
            lambda d, i, j: x[i, j] + when([j > 0], te.sin(d[i, j - 1] * x[i, j])), summing,
            lambda d, i, j: te.max(when([i > 0], d[i - 1, j]), when([j > 0], d[i, j - 1]) + 0.01)
            + x[i, j],
            lambda d, i, j: te.cos(x[i, j]) * (1 + when([i < n - 1], d[i + 1, m - 1 - j])),
            lambda d, i, j: x[i, j] + when([i > 0], te.sin(d[i - 1, self.ids[0, j % 2] % m])),
        ])  # fmt: skip
        return te.recurrence(x.shape, cell, "float64")

    def scanned(self, x):
        (n, m), k = x.shape, te.reduce_axis((0, x.shape[1]), "k")
        h, c = te.placeholder((n, m), "float64", "h"), te.placeholder((n,), "float64", "c")
        mixed = te.compute((n, m), lambda t, j: te.sum(h[t - 1, k] * self.anywhere(k, j), k))
        new = te.compute((n, m), lambda t, j: te.tanh(mixed[t, j] * c[t - 1] + x[t, j]))
        gain = te.compute((n,), lambda t: te.cos(new[t, 0] + c[t - 1]))
        first = te.compute((1, m), lambda t, j: x[0, j]), te.compute((1,), lambda t: x[0, 0])
        states = te.scan([*first], [new, gain], [h, c])
        return self.rng.choice([lambda: states[0], lambda: states[0] * states[1][:, None]])()

    KINDS = (
        mapped, mapped, branched, moved, moved, windowed, reduced, reduced, multiplied, gathered,
        recurrent, scanned,
    )  # fmt: skip


def check_program(seed, is_scheduled=None):
    rng = random.Random(seed)
    program = Program(rng)
    inputs, arguments = program.inputs, [*program.inputs, program.ids]
    output = program.tensors[-1]
    if rng.random() < 0.2:
        output = te.gradient(te.sin(output).sum(), inputs)[0]
    weights = te.compute(output.shape, lambda i, j: te.cos((3 * i + j).astype("float64")))
    loss = (output * weights).sum()
    found = te.gradient(output, inputs, weights)
    is_scheduled = rng.random() < 0.1 if is_scheduled is None else is_scheduled
    schedule = ops.schedule if is_scheduled else te.create_schedule
    forward = tedsl.build(te.create_schedule(loss), [*arguments, loss])
    backward = tedsl.build(schedule(found), [*arguments, *found])
    numbers = np.random.default_rng(seed)
    shape = [program.sizes.get(each, each) for each in inputs[0].shape]
    x, ids = numbers.standard_normal((2, *shape)), numbers.integers(0, 9, shape, "int32")
    derived = np.stack(backward(*x, ids))
    for direction in numbers.standard_normal((2, *x.shape)):
        slope, size = (derived * direction).sum(), 1 + np.abs(derived).sum()
        ends = ([forward(*(x + sign * at * direction), ids) for sign in (1, -1)] for at in STEPS)
        pairs = zip(ends, STEPS, strict=True)
        gaps = [abs((a - b) / (2 * step) - slope) / (size + abs(a)) for (a, b), step in pairs]
        assert min(gaps) <= TOLERANCE, f"off by {gaps} of its size"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.gradients", description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="how many to check")
    parser.add_argument("--seed", type=int, default=random.randrange(2**30), help="the first seed")
    options = parser.parse_args()
    return check_seeds(options.seed, options.programs, check_program)


if __name__ == "__main__":
    sys.exit(main())
