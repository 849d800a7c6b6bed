"""Random operators: their distributions, and what their numbers do and do not depend on."""

import math

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.ops.random import threefry
from tests.frontend.graphs import Graph

COUNT = 40_000


def distance(samples, cdf):
    """Kolmogorov's statistic, scaled. It passes 1.95 once in a thousand times."""
    ordered = np.sort(samples.ravel().astype("float64"))
    return np.abs(cdf(ordered) - np.linspace(0, 1, ordered.size)).max() * ordered.size**0.5


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_its_authors_known_answers(key, counter, expected):
    words = te.placeholder((4,), "uint32")
    results = te.compute((1,), lambda _: threefry((words[0], words[1]), (words[2], words[3])))
    kernel = tedsl.build(te.create_schedule(results[0].op), [words, *results])
    assert tuple(np.concatenate(kernel(np.array([*key, *counter], "uint32")))) == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions_at_any_size_and_seed(dtype):
    n, seed = te.size_var("n"), te.var("seed", "int64")
    outputs = (
        ops.random_uniform([n, 4], seed, -1, 3, dtype),
        ops.random_normal([n], seed, 5, 2, dtype),
    )
    kernel = tedsl.build(ops.schedule(outputs), [n, seed, *outputs])
    uniform, normal = kernel(COUNT, 7)
    assert distance(uniform, lambda x: (x + 1) / 4) < 1.95
    assert distance(normal, lambda x: (1 + np.vectorize(math.erf)((x - 5) / 8**0.5)) / 2) < 1.95
    np.testing.assert_array_equal(kernel(9, 7)[1], normal[:9])
    assert abs(np.corrcoef(normal, kernel(COUNT, 7 + 2**32)[1])[0, 1]) < 0.02


def test_nodes_differ_unless_their_seeds_agree_and_the_models_seed_changes_all():
    g = Graph()
    x = g.input("x", ["n"])
    names = [g.RandomNormalLike(x, **seed) for seed in ({}, {}, {"seed": 1.0}, {"seed": 1.0})]
    model, inputs = tedsl.compile_onnx(g.model(*names)), {"x": np.zeros(COUNT, "float32")}
    first, other = ([*model.run(inputs | x).values()] for x in ({}, {"seed": 5}))
    same = np.abs(np.corrcoef([*first, *other])) > 0.03
    np.testing.assert_array_equal(np.argwhere(np.triu(same, 1)), [[2, 3], [6, 7]])
    np.testing.assert_array_equal([*model.run(inputs | {"seed": 0}).values()], first)
    assert list(model.input_shapes) == ["x"]


def test_bernoulli_and_multinomial_have_the_given_chances():
    g, chances = Graph(), np.array([[0.1, 0, 0.6, 0.3], [0, 0.5, 0.5, 0]], "float32")
    p = g.input("p", [2, 4])
    coins = g.Bernoulli(g.Expand(p, [COUNT, 2, 4]))
    dice = g.Multinomial(g.Log(p), sample_size=COUNT)
    found = tedsl.compile_onnx(g.model(coins, dice)).run({"p": chances})
    counts = np.array([np.bincount(row, minlength=4) for row in found[dice]]) / COUNT
    for shares in (found[coins].mean(0), counts):
        np.testing.assert_allclose(shares, chances, atol=0.01)
        assert not shares[chances == 0].any()


def test_each_step_of_a_loop_draws_anew():
    body, g = Graph(prefix="b"), Graph()
    body.input("step", [], "int64")
    going = body.Identity(body.input("going", [], "bool"))
    graph = body.graph(going, body.RandomUniform(shape=[100], seed=3.0))
    rows = g.Loop(g.input("count", [], "int64"), "", body=graph)
    found = tedsl.compile_onnx(g.model(rows, infer=False)).run({"count": np.array(200)})[rows]
    assert len(np.unique(found, axis=0)) == 200 and distance(found, lambda x: x) < 1.95
