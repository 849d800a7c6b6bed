"""Operators in forms that ONNX's own node tests leave out, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tedsl
from tests.frontend.graphs import Graph, assert_same, reference

F = np.float32
# Each case's opset, the shape of `x`, and its graph.
CASES = {
    "conv in one dimension": (
        11,
        (2, 4, 9),
        lambda g: g.Conv("x", g.weight(6, 2, 3), g.weight(6), group=2, pads=[2, 0], dilations=[2]),
    ),
    "conv in three dimensions": (
        11,
        (1, 4, 4, 5, 6),
        lambda g: g.Conv(
            "x",
            g.weight(6, 2, 2, 3, 3),
            g.weight(6),
            group=2,
            auto_pad="SAME_LOWER",
            strides=[1, 2, 2],
        ),
    ),
    "pool overhanging its padding": (
        19,
        (1, 2, 6, 6),
        lambda g: g.AveragePool(
            "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
        ),
    ),
    "old softmax flattens": (9, (2, 3, 4), lambda g: g.Softmax("x")),
    "old clip": (7, (20,), lambda g: g.Clip("x", min=-0.5)),
    "old slice": (9, (4, 5), lambda g: g.Slice("x", starts=[1], ends=[2**62], axes=[1])),
    "old pad": (7, (2, 3), lambda g: g.Pad("x", pads=[0, 1, 2, -1], value=1.5)),
    "old axes": (
        11,
        (2, 1, 3),
        lambda g: g.ReduceMean(g.Unsqueeze(g.Squeeze("x"), axes=[-1, 0]), axes=[2], keepdims=0),
    ),
    "old norm for each position": (
        7,
        (2, 3, 4),
        lambda g: g.BatchNormalization("x", *g.rng.uniform(1, 2, (4, 3, 4)).astype(F), spatial=0),
    ),
    "slice backwards from before the start": (
        13,
        (5,),
        lambda g: g.Slice("x", [-9], [-(2**63)], [0], [-2]),
    ),
    "gather with negative indices": (
        13,
        (3, 5),
        lambda g: g.Gather("x", [[-1, 0], [2, -5]], axis=1),
    ),
    "vector times batch": (13, (4,), lambda g: g.MatMul("x", g.weight(2, 4, 3))),
    "mean as a global pool": (18, (2, 3, 5, 5), lambda g: g.ReduceMean("x", [-1, -2])),
    "computed shape": (
        13,
        (2, 3, 4),
        lambda g: g.Reshape(
            "x", g.Concat(g.Unsqueeze(g.Mul(g.Gather(g.Shape("x"), 1), 2), [0]), [-1], axis=0)
        ),
    ),
    "float16 sums": (
        13,
        (2, 4096),
        lambda g: g.Cast(g.MatMul(g.Cast(g.Abs("x"), to=10), np.ones((4096, 3), "float16")), to=10),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_operator_matches_onnxruntime(case, rng):
    opset, shape, declare = CASES[case]
    g = Graph(opset)
    inputs = {g.input("x", shape): rng.standard_normal(shape, F)}
    model = g.model(declare(g))
    tolerance = 1e-3 if "float16" in case else 1e-5
    assert_same(tedsl.compile_onnx(model).run(inputs), reference(model, inputs), tolerance)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"])
def test_narrow_floats_round_every_float16_to_nearest(name):
    x = np.arange(2**16, dtype="uint16").view("float16")
    g = Graph(21)
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, name)))
    model = g.model(g.Cast(g.input("x", x.shape, x.dtype), to=code, saturate=0, output="y"))
    result = tedsl.compile_onnx(model).run({"x": x})["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result.astype(F), x.astype(F).astype(name).astype(F))


def test_gather_out_of_range_is_an_error_not_a_crash():
    g = Graph()
    model = tedsl.compile_onnx(g.model(g.Gather(g.weight(5, 3), g.input("ids", [2], "int64"))))
    with pytest.raises(tedsl.BoundsError):
        model.run({"ids": np.array([1, 5])})
