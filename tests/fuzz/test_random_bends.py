"""Long rows that are read at random wrapped, clamped and divided indices, against NumPy."""

import random

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tests.support import fenced

IN_TEDSL = {"low": te.min, "high": te.max, "where": te.if_then_else, "abs": te.abs}
IN_NUMPY = {"low": np.minimum, "high": np.maximum, "where": np.where, "abs": np.abs}
BENDS = [
    "({0} + {1}) % n",
    "({0} - {1}) % {2}",
    "({0} + {1}) // {2}",
    "low({0}, {1})",
    "high({0} - {1}, 0)",
    "abs({0} - {1})",
    "where(j < {1}, {0}, {1} - j)",
]
INSIDE = ["({}) % n", "low(high({}, 0), n - 1)"]


def random_index(choices, has_window):
    text = choices.choice(["j + k", "j - k"] if has_window else ["j", "j", "-j", "j + i"])
    for _ in range(choices.randrange(3)):
        shift = choices.choice(["1", "37", "200", "n // 2", "i", "m // 3"])
        text = choices.choice(BENDS).format(f"({text})", shift, choices.choice(["n", "m", "70"]))
    return choices.choice(INSIDE).format(text)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(x, marks=pytest.mark.slow) for x in range(8, 80))]
)
def test_a_bent_index_reads_what_numpy_does(seed, rng):
    choices = random.Random(seed)
    taps, is_free = choices.choice([1, 1, 70]), choices.random() < 0.6
    texts = [random_index(choices, taps > 1) for _ in range(choices.choice([1, 1, 2]))]
    sizes = [(choices.choice([1, 5, 90, 333]), choices.choice([1, 100, 500, 4500])) for _ in "abc"]
    n, m = (te.var("n"), te.var("m")) if is_free else sizes[0]
    x, k = te.placeholder((3, n), "int32"), te.reduce_axis((0, taps), "k")

    def element(i, j):
        names = {**IN_TEDSL, "i": i, "j": j, "k": k, "n": n, "m": m}
        term = sum(x[i, eval(each, names)] for each in texts)
        return te.sum(term, k) if taps > 1 else term

    y = te.compute((3, m), element)
    kernel = tedsl.build(ops.schedule(y), [x, y])
    for n, m in sizes if is_free else sizes[:1]:
        given, result = rng.integers(0, 1000, (3, n), "int32"), fenced(np.zeros((3, m), "int32"))
        i, j, k = np.indices((3, m, taps))
        names = {**IN_NUMPY, "i": i, "j": j, "k": k, "n": n, "m": m}
        kernel(fenced(given), result)
        wanted = sum(given[i, eval(each, names)] for each in texts).sum(2)
        np.testing.assert_array_equal(result, wanted, str(texts))
