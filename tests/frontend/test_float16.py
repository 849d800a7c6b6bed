"""float16 models, whose values have float32's range between nodes."""

import numpy as np

import tedsl
from tests.frontend.graphs import Graph

H = np.float16


def run(g, output, **inputs):
    return tedsl.compile_onnx(g.model(output)).run(inputs)[output]


def test_a_layer_norm_that_is_spelt_out_survives_a_large_value():
    g = Graph()
    centred = g.Sub(x := g.input("x", [1, 64], H), g.ReduceMean(x, axes=[1]))
    variance = g.ReduceMean(g.Pow(centred, H(2)), axes=[1])
    row = np.zeros((1, 64), H)
    row[0, 3] = 800
    actual = run(g, g.Div(centred, g.Sqrt(g.Add(variance, H(1e-5)))), x=row)
    wide = row.astype("float64")
    np.testing.assert_allclose(actual, (wide - wide.mean()) / wide.std(), 1e-3)
    assert actual.dtype == H


def test_attention_scores_and_a_mask_at_the_limit_do_not_overflow(rng):
    g = Graph()
    q, mask = g.input("q", [4, 64], H), g.input("mask", [4, 4], H)
    scores = g.Add(g.Mul(g.MatMul(q, g.Transpose(q)), H(-(2**-12))), mask)
    inputs = {"q": H(rng.random((4, 64)) * 100 + 50), "mask": np.full((4, 4), -65504, H)}
    wide = inputs["q"].astype("float64")
    weights = np.exp(wide @ wide.T * -(2**-12))
    expected = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(run(g, g.Softmax(scores), **inputs), expected, 0.01, 1e-4)


def test_a_cast_rounds():
    g = Graph()
    x = g.input("x", [2], H)
    y = g.Div(g.Cast(g.Mul(x, x), to=10), x)
    assert run(g, y, x=H([300, 1.001])).tolist() == [np.inf, H(1.001) * H(1.001) / H(1.001)]


def test_weights_take_two_bytes_each_in_a_library(rng, tmp_path):
    g = Graph()
    table, weight = H(g.weight(2000, 512)), H(g.weight(512, 1024))
    y = g.MatMul(g.Gather(table, g.input("ids", ["n"], "int64")), weight)
    tedsl.compile_onnx(g.model(y)).export_library(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < table.nbytes + weight.nbytes + 200_000
    ids = rng.integers(0, 2000, 7)
    expected = table[ids].astype("float64") @ weight
    np.testing.assert_allclose(tedsl.load_module(tmp_path / "model.so")(ids), expected, 2e-3, 1e-4)
