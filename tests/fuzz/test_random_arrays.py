"""Random chains in NumPy's notation under `ops.schedule`, on short, odd, empty and free shapes."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tedsl
from tedsl import ops, te
from tests.support import fenced

_SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 12, 16, 21]
_SLICES = [np.s_[1:], np.s_[::2], np.s_[1::3], np.s_[::-1], np.s_[::-2], np.s_[2::7]]


def random_step(choices, rank):
    """A function that takes a tensor or an array, and the module whose functions suit it."""
    axis, order = choices.randrange(rank), choices.sample(range(rank), rank)
    lead, part = choices.randrange(max(1, rank - 2)), choices.choice(_SLICES)
    return choices.choice(
        [
            lambda x, _: x.sum(lead) if rank > 1 else -x,
            lambda x, _: x - x.sum(lead, keepdims=True),
            lambda x, _: x * x.sum(axis, keepdims=True),
            lambda x, _: x * x + 1,
            lambda x, _: x[(np.s_[:],) * axis + (part,)],
            lambda x, _: (x + x).sum(0)[..., part] if rank > 1 else x[part],
            lambda x, _: x.transpose(*order),
            lambda x, module: module.concatenate([x, -x], axis),
        ]
    )


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 150))]
)
def test_a_random_chain(seed):
    choices = random.Random(seed)
    shape = choices.choices(_SIZES + [0] * (seed % 5 == 0), k=choices.randint(2, 5))
    given = wanted = np.random.default_rng(seed).integers(-2, 3, shape).astype("float64")
    x = y = te.placeholder(
        [te.size_var() if choices.random() < 0.25 else n for n in shape], "float64"
    )
    for _ in range(choices.randint(1, 3)):
        step = random_step(choices, wanted.ndim)
        y, wanted = step(y, ops), step(wanted, np)
    y = y * 2
    assert_allclose(tedsl.build(ops.schedule(y), [x, y])(fenced(given)), wanted * 2, rtol=1e-12)
