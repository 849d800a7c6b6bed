"""Rows whose length is free, and turns out to be a few elements."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tedsl
from tedsl import ops, te, tir
from tests.fuzz import cliffs, pipelines, spellings
from tests.support import AARCH64, fenced, runnable

X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=1"


def matrix():
    return te.placeholder((te.var("m"), te.var("n")), name="x")


@pytest.mark.parametrize(
    ("layer", "width"),
    [(pipelines.softmax, 2), (pipelines.norm, 3), (pipelines.centred, 1), (pipelines.blur, 2)],
)
def test_a_few_free_columns_cost_little_more_than_fixed_ones(layer, width):
    pair = cliffs.Pair([layer], spellings.Plain, {"m": 2000, "k": width, "n": 1}, "mk")
    assert cliffs.slowdown(pair, X86) < 1.5


@pytest.mark.parametrize("target", ["llvm", AARCH64], ids=["host", "aarch64"])
def test_every_variant_of_a_softmax_is_right_and_reads_nothing_outside(target, rng):
    x = matrix()
    y = ops.softmax(x)
    f = runnable(tedsl.lower(ops.schedule(y, target), [x, y], target=target))
    for at, width in enumerate([1, 2, 3, 4, 5, 8, 9, 16, 17, 40]):
        given = rng.standard_normal((19, width), "float32")
        result = fenced(np.ones_like(given), at % 2)
        f(fenced(given, at % 2), result)
        assert_allclose(result, np.exp(given) / np.exp(given).sum(1, keepdims=True), rtol=1e-5)


def test_rows_that_lie_end_to_end_cost_little_more_than_long_ones():
    x = matrix()
    y = te.compute(x.shape, lambda i, j: te.exp(x[i, j]))
    s = ops.schedule(y, X86)
    thin, wide = (
        tedsl.explain(s, [x, y], X86, {"m": m, "n": n}, measure=False).seconds
        for m, n in [(4096, 2), (32, 256)]
    )
    assert thin < cliffs.CLIFF * wide


def test_rows_with_gaps_between_them_are_not_joined(rng):
    x = matrix()
    y = x * 2 + 1
    strided = tir.decl_buffer(x.shape, strides=[te.var("pitch"), 1])
    double = tedsl.build(ops.schedule(y), [x, y], binds={x: strided})
    whole = rng.standard_normal((37, 9), "float32")
    for given in (whole, whole[:, :3], whole[::2], whole[:, :0], whole[:0]):
        assert_array_equal(double(given), given * 2 + 1)


def test_a_part_of_each_row_is_not_taken_for_all_of_it(rng):
    x = matrix()
    y = te.compute((x.shape[0], te.var("w")), lambda i, j: x[i, j] + 1)
    f = tedsl.build(ops.schedule(y), [x, y])
    given = rng.standard_normal((21, 5), "float32")
    for width in (0, 1, 4, 5):
        result = fenced(np.zeros((21, width), "float32"))
        f(fenced(given), result)
        assert_array_equal(result, given[:, :width] + 1)
