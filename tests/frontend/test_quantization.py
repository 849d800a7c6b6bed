"""The three forms that onnxruntime's quantisers write, and `quantize_onnx`."""

import numpy as np
import pytest
from onnx.numpy_helper import to_array
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import tedsl
from tedsl.frontend.model.quantize import agreement, quantize_onnx
from tedsl.frontend.onnx.network import Known, declare_network
from tests.frontend.graphs import Graph, check, reference
from tests.support import AARCH64

F = np.float32


def convolutional(batch=1):
    """A depthwise block with a gate and a residual sum."""
    g = Graph()
    conv = lambda x, *shape, **more: g.Conv(x, g.weight(*shape), g.weight(shape[0]), **more)
    x = g.Relu(g.norm(conv(g.input("x", [batch, 3, 8, 8]), 8, 3, 1, 1), 8))
    y = g.LeakyRelu(conv(x, 8, 1, 3, 3, group=8, pads=[1] * 4))
    y = g.Add(x, g.Mul(y, g.Sigmoid(g.GlobalAveragePool(y))))
    y = g.AveragePool(g.Concat(x, y, axis=1), kernel_shape=[4, 4], strides=[4, 4])
    return g.model(g.Gemm(g.Flatten(y), g.weight(10, 64), g.weight(10), transB=1, output="y"))


def attention(length=6):
    g = Graph()
    x = g.input("x", [2, length, 16])
    q, k = (g.Add(g.MatMul(x, g.weight(16, 16)), g.weight(16)) for _ in range(2))
    scores = g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), F(0.1)))
    return g.model(g.MatMul(g.MatMul(scores, x), g.weight(16, 8), output="y"))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.remaining = iter([inputs])

    def get_next(self):
        return next(self.remaining, None)


def float_products(model):
    """The stages that multiply and add floats in a reduction."""
    ops = tedsl.te.create_schedule(declare_network(model._source, Known()).outputs).stages
    sums = (each.op for each in ops if each.op.reduce_axis and each.op.outputs[0].dtype.is_float)
    return [op.name for op in sums if len(op.input_tensors) > 1]


def assert_within_steps(model, path, inputs, steps):
    """A sum that lands between two levels may round either way, and later layers pass that on."""
    expected = reference(path, inputs)["y"]
    assert np.abs(model.run(inputs)["y"] - expected).max() <= steps * np.ptp(expected) / 250


@pytest.mark.parametrize(
    ("network", "shape", "form", "weights"),
    [
        (convolutional, (1, 3, 8, 8), QuantFormat.QOperator, QuantType.QInt8),
        (attention, (2, 6, 16), QuantFormat.QOperator, QuantType.QUInt8),
        pytest.param(
            convolutional, (1, 3, 8, 8), QuantFormat.QDQ, QuantType.QUInt8, marks=pytest.mark.slow
        ),
        pytest.param(
            attention, (2, 6, 16), QuantFormat.QDQ, QuantType.QInt8, marks=pytest.mark.slow
        ),
    ],
)
def test_static_forms_stay_in_integers(network, shape, form, weights, tmp_path, rng):
    inputs, path = {"x": rng.standard_normal(shape, F)}, tmp_path / "m.onnx"
    # Seven bits, since onnxruntime's own products may saturate with eight.
    options = {"weight_type": weights, "activation_type": QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(
        network(), path, Samples(inputs), form, per_channel=True, **options
    )
    model = tedsl.compile_onnx(path)
    assert_within_steps(model, path, inputs, 2)
    assert float_products(model) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "shape", "floats"),
    [(lambda: attention("length"), (2, 9, 16), 2), (convolutional, (1, 3, 8, 8), 0)],
)
def test_the_dynamic_form_stays_in_integers(network, shape, floats, tmp_path, rng):
    inputs, path = {"x": rng.standard_normal(shape, F)}, tmp_path / "m.onnx"
    quantization.quantize_dynamic(network(), path, weight_type=QuantType.QUInt8)
    model = tedsl.compile_onnx(path)
    assert_within_steps(model, path, inputs, 1)
    # The quantiser leaves products of two activations in floats.
    assert len(float_products(model)) == floats


@pytest.mark.parametrize("is_constant", [True, False])
def test_integer_products_are_exact_for_any_zero_points(is_constant, rng):
    g = Graph()
    x = g.input("x", [1, 4, 5, 5], "uint8")
    zero = np.uint8(201) if is_constant else g.input("zero", [], "uint8")
    filters, matrix = (
        rng.integers(0, 256, (6, 2, 3, 3), "uint8"),
        rng.integers(0, 256, (5, 7), "uint8"),
    )
    outputs = [
        g.ConvInteger(x, filters, zero, np.uint8(3), group=2, pads=[1, 0, 2, 1]),
        g.MatMulInteger(x, matrix, zero, rng.integers(0, 256, 7, "uint8")),
        g.MatMulInteger(x, x, zero, np.uint8(77)),
    ]
    inputs = {"x": rng.integers(0, 256, (1, 4, 5, 5), "uint8")}
    check(
        g, outputs, inputs | ({} if is_constant else {"zero": np.array(201, "uint8")}), tolerance=0
    )


def test_quantize_onnx_agrees_with_the_float_model_and_says_how_well(rng):
    original, samples = convolutional("batch"), {"x": rng.standard_normal((16, 3, 8, 8))}
    before = original.SerializeToString()
    quantized = quantize_onnx(original, samples)
    assert original.SerializeToString() == before
    inputs = {"x": samples["x"].astype(F)}
    model = tedsl.compile_onnx(quantized, input_shapes={"x": [16, 3, 8, 8]})
    assert float_products(model) == []
    result, exact = model.run(inputs)["y"], reference(original, inputs)["y"]
    decibels = 10 * np.log10(np.sum(exact**2) / np.sum((result - exact) ** 2))
    (report,) = agreement(original, quantized, samples)
    assert decibels > 30
    assert report.decibels == pytest.approx(decibels, abs=0.5)
    assert 0.999 < report.least_cosine < 1
    assert str(report).endswith(f"{report.decibels:.1f} dB, top-1 agreement 100.0%")


@pytest.mark.parametrize(
    ("target", "activations", "largest"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", "uint8", 64),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake", "uint8", 127),
        (AARCH64, "int8", 127),
    ],
)
def test_the_settings_suit_the_target(target, activations, largest, rng):
    quantized = quantize_onnx(attention(), {"x": rng.standard_normal((3, 6, 16), F)}, target)
    arrays = {each.name: to_array(each) for each in quantized.graph.initializer}
    assert arrays["x_zero_point"].dtype == activations
    assert np.abs(arrays["constant0_quantized"].astype(int)).max() == largest


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({"image": np.ones((2, 3, 8, 8), F)}, "no input `image`"),
        ({"x": np.ones((2, 8, 8, 3), F)}, r"first axis of \[1, 3, 8, 8\]"),
        ({"x": np.ones((0, 3, 8, 8), F)}, "one or more"),
        ({"x": np.ones((2, 3, 8, 8), "uint8")}, "are uint8"),
        ({"x": np.full((2, 3, 8, 8), np.nan, F)}, "NaN"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    with pytest.raises(tedsl.CallError, match=message):
        quantize_onnx(convolutional(), samples)


def test_a_model_with_nothing_to_quantise_is_refused():
    g, samples = Graph(), {"x": np.ones((1, 3, 8, 8), F)}
    with pytest.raises(tedsl.ModelError, match="no Conv, Gemm or MatMul"):
        quantize_onnx(g.model(g.Relu(g.input("x", [1, 3, 8, 8]))), samples)
    with pytest.raises(tedsl.ModelError, match="quantised already"):
        quantize_onnx(quantize_onnx(convolutional(), samples), samples)
