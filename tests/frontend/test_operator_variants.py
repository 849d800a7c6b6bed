"""Operators across the attributes and sizes that ONNX's node tests leave out, against onnxruntime.

Each test declares its variants in one model.
"""

import itertools

import numpy as np
import pytest

import tedsl
from tests.frontend.graphs import Graph, check

F, I = np.float32, np.int64  # noqa: E741
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "weight", "attributes"),
    [
        ((1, 4, 3, 4), (4, 3, 3, 2), {"strides": [2, 2], "pads": [1, 0, 0, 1], "group": 2}),
        ((2, 2, 9), (2, 3, 5), {"strides": [4], "dilations": [6], "output_padding": [3]}),
        slow((1, 2, 7), (2, 1, 2), {"strides": [5]}),
        slow((1, 2, 4, 4), (2, 2, 4, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        slow((1, 2, 4, 4), (2, 2, 3, 3), {"strides": [2, 1], "output_shape": [8, 5]}),
        slow((1, 2, 2, 3, 2), (2, 2, 2, 3, 2), {"strides": [2, 2, 1], "dilations": [1, 3, 2]}),
    ],
    ids=str,
)
def test_conv_transpose_also_keeps_a_nan_in_its_window(shape, weight, attributes, rng):
    g = Graph()
    bias = g.weight(weight[1] * attributes.get("group", 1))
    y = g.ConvTranspose(g.input("x", shape), g.weight(*weight), bias, **attributes)
    x = rng.standard_normal(shape, F)
    x.flat[5] = np.nan
    check(g, y, {"x": x})


COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
)
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"


@pytest.mark.parametrize("coordinates", [COORDINATES[0], *map(slow, COORDINATES[1:])])
def test_resize(coordinates, rng):
    g = Graph(19)
    x = g.input("x", [1, 1, 6, 10])
    modes = [{"nearest_mode": each} for each in ROUNDINGS] + [{"mode": "linear"}, {"mode": "cubic"}]
    targets = [[F([1, 1, 2, 3])], [F([1, 1, 1.3, 0.7])], ["", [1, 1, 14, 1]]]
    outputs = [
        g.Resize(x, "", *target, coordinate_transformation_mode=coordinates, **mode)
        for mode, target in itertools.product(modes, targets)
    ]
    check(g, outputs, {"x": rng.standard_normal((1, 1, 6, 10), F)})


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_the_first_versions_of_resize(opset, rng):
    g, scales = Graph(opset), [1, 1, 1.5, 0.6 if opset == 10 else 2]
    x, operator = g.input("x", [1, 1, 4, 5]), g.Resize if opset == 10 else g.Upsample
    given = {"scales": list(map(float, scales))} if opset == 7 else {}
    outputs = [
        operator(x, *([] if given else [F(scales)]), mode=m, **given) for m in ("nearest", "linear")
    ]
    check(g, outputs, {"x": rng.standard_normal((1, 1, 4, 5), F)})


@pytest.mark.parametrize(("size", "count"), [(5003, 7), slow(5003, 100), slow("n", 5)])
def test_top_k_of_a_long_axis_gives_ties_to_the_first(size, count, rng):
    g = Graph()
    x = g.input("x", [size, 2])
    outputs = [
        name
        for largest in (0, 1)
        for name in g.TopK(x, [count], axis=0, largest=largest, outputs=2)
    ]
    data = rng.integers(-300, 300, (5003, 2)).astype(F)
    data[[3, -1]] = [[np.inf], [-np.inf]]
    check(g, outputs, {"x": data}, {"x": np.zeros_like(data)})


def test_scatters_take_negative_and_repeated_indices_and_refuse_wild_ones(rng):
    g = Graph(18)
    x, rows, updates = g.input("x", [5, 3]), g.input("rows", [4, 1], "int64"), g.weight(4, 3)
    outputs = [g.ScatterND(x, rows, updates, reduction=each) for each in ("none", "add", "max")]
    outputs.append(g.ScatterElements(x, rows, updates[:, :1], reduction="mul"))
    inputs = {"x": rng.standard_normal((5, 3), F), "rows": I([[1], [-1], [1], [0]])}
    model = check(g, outputs, inputs)
    with pytest.raises(tedsl.BoundsError):
        model.run(inputs | {"rows": I([[1], [5], [1], [0]])})


def test_einsum(rng):
    g = Graph()
    x = g.input("x", [2, 3, 3])
    outputs = [
        g.Einsum(x, g.weight(3, 4), g.weight(4, 2), equation="bij,jk,kl->lbi"),
        g.Einsum(x, g.weight(1, 3, 5), equation="...ij,...jk"),
        g.Einsum(x, equation="bii"),
    ]
    check(g, outputs, {"x": rng.standard_normal((2, 3, 3), F)})


def test_a_determinant_needs_pivoting(rng):
    g = Graph()
    x = rng.standard_normal((3, 4, 4), F)
    x[0, 0, 0], x[1, :, 1] = 0, 0
    check(g, g.Det(g.input("x", x.shape)), {"x": x})


def test_a_branch_on_data_may_change_the_shape(rng):
    g, then, otherwise = Graph(), Graph(prefix="then"), Graph(prefix="else")
    x = g.input("x", [2, 3])
    y = g.If(
        g.Greater(g.ReduceSum(x, keepdims=0), F(0)),
        then_branch=then.graph(then.Slice(x, [1], [2])),
        else_branch=otherwise.graph(otherwise.Abs(x)),
    )
    data = rng.random((2, 3), F)
    check(g, g.Neg(y), {"x": data}, {"x": -data})


def test_a_loop_stops_on_its_condition_and_collects_its_steps(rng):
    g, body = Graph(), Graph(prefix="body")
    step, _, total = body.input("i", [], "int64"), body.input("c", [], "bool"), body.input("t", [3])
    doubled = body.Add(total, body.Gather(g.input("x", [5, 3]), step))
    steps = body.graph(body.Less(step, I(2)), doubled, body.Neg(doubled))
    outputs = g.Loop(I(5), np.True_, np.ones(3, F), body=steps, outputs=2)
    check(g, outputs, {"x": rng.random((5, 3), F)})


def test_sequences_are_taken_apart_and_put_together(rng):
    g = Graph()
    rows = g.SplitToSequence(g.input("x", [4, 3]), keepdims=0)
    turned = g.SequenceInsert(g.SequenceErase(rows), g.SequenceAt(rows, I(-1)), I(0))
    stacked = g.ConcatFromSequence(turned, axis=1, new_axis=1)
    check(g, [stacked, g.SequenceLength(rows)], {"x": rng.random((4, 3), F)})


def test_float16_attention_weights_are_not_rounded():
    g, ones = Graph(), np.ones((1, 300_000), "float16")
    y = g.MatMul(g.Softmax(g.input("x", ones.shape, "float16")), ones.T, output="y")
    assert tedsl.compile_onnx(g.model(y)).run({"x": ones})["y"].item() == pytest.approx(1, 2e-3)


@pytest.mark.parametrize("limit", [3, slow(2**63 - 1), slow("limit")])
def test_non_max_suppression_keeps_as_many_boxes_as_there_are(limit, rng):
    g = Graph()
    boxes, scores = g.input("boxes", [2, 200, 4]), g.input("scores", [2, 3, 200])
    most = g.input("limit", [1], "int64") if limit == "limit" else I([limit])
    found = g.NonMaxSuppression(boxes, scores, most, F([0.3]), F([0.6]))
    kept = g.Gather(boxes, g.Gather(found, I(2), axis=1), axis=1)
    inputs = {"boxes": rng.random((2, 200, 4), F)} | ({"limit": I([9])} if limit == "limit" else {})
    ties = np.round(rng.random((2, 3, 200), F), 2)
    model = check(g, [found, kept], *(inputs | {"scores": ties * x} for x in (1, 0.62, 0)))
    assert model.kernel.entry_name == "model"
