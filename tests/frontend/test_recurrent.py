"""RNN, GRU and LSTM against onnxruntime."""

import numpy as np
import pytest
from onnxruntime import quantization

import tedsl
from tedsl.testing import inner_loops
from tests.frontend.graphs import Graph, assert_same, check, reference

F = np.float32
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEPTH, WIDTH = 3, 5


def layer(g, kind, *more, **attributes):
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * WIDTH
    weights = (
        g.weight(count, rows, DEPTH) * 4,
        g.weight(count, rows, WIDTH) * 4,
        g.weight(count, 2 * rows),
    )
    x, outputs = g.input("x", ["steps", "batch", DEPTH]), 3 if kind == "LSTM" else 2
    return getattr(g, kind)(x, *weights, *more, hidden_size=WIDTH, outputs=outputs, **attributes)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"linear_before_reset": 1}),
        pytest.param("GRU", {"direction": "bidirectional", "clip": 0.5}, marks=pytest.mark.slow),
        pytest.param("LSTM", {"input_forget": 1, "clip": 0.5}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_kernel_serves_every_length(kind, attributes, rng):
    g = Graph()
    samples = [{"x": rng.standard_normal((*each, DEPTH), F)} for each in [(1, 1), (9, 3)]]
    kernel = check(g, layer(g, kind, **attributes), *samples).kernel
    assert [len(kernel(each["x"])[0]) for each in samples] == [1, 9]


def test_a_wide_layer_s_weights_are_packed_for_its_steps(rng):
    g, width = Graph(), 150
    weights = g.weight(1, 4 * width, DEPTH), g.weight(1, 4 * width, width) * 10
    y = g.LSTM(g.input("x", [6, 1, DEPTH]), *weights, hidden_size=width)
    model = check(g, y, {"x": rng.standard_normal((6, 1, DEPTH), F)})
    assert any(each.name.endswith(".packed") for each in model.memory.constants)


@pytest.mark.slow
def test_sequences_end_at_their_own_lengths_in_both_directions(rng):
    g = Graph()
    states = [g.input(name, [2, "batch", WIDTH]) for name in ("h", "c")]
    lengths, peepholes = g.input("lengths", ["batch"], "int32"), g.weight(2, 3 * WIDTH)
    outputs = layer(g, "LSTM", lengths, *states, peepholes, direction="bidirectional")
    inputs = {name: rng.standard_normal((2, 3, WIDTH), F) for name in states}
    inputs |= {"x": rng.standard_normal((6, 3, DEPTH), F), "lengths": np.int32([6, 1, 4])}
    check(g, outputs, inputs)


@pytest.mark.slow
def test_a_dynamically_quantised_lstm(tmp_path, rng):
    g, path = Graph(), tmp_path / "m.onnx"
    model = g.model(*layer(g, "LSTM"))
    quantization.quantize_dynamic(model, path, per_channel=True, reduce_range=True)
    inputs = {"x": rng.standard_normal((7, 2, DEPTH), F)}
    assert_same(tedsl.compile_onnx(path).run(inputs), reference(path, inputs), 5e-3)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_a_lower_precision_reaches_the_product_in_each_step(kind, rng):
    g, width = Graph(), 128
    weights = g.weight(1, GATES[kind] * width, 1), g.weight(1, GATES[kind] * width, width) * 10
    model = g.model(getattr(g, kind)(g.input("x", [6, 2, 1]), *weights, hidden_size=width))
    target, inputs = "llvm -mcpu=znver4 -mtriple=x86_64-linux-gnu", {"x": rng.random((6, 2, 1), F)}
    kernel = tedsl.compile_onnx(model, target, precision="bfloat16").kernel
    assert "vdpbf16ps" in inner_loops(kernel)[0].counts
    (found,) = tedsl.compile_onnx(model, precision="bfloat16").run(inputs).values()
    np.testing.assert_allclose(found, *reference(model, inputs).values(), atol=0.02)
