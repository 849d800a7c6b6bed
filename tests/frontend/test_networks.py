"""Whole networks against onnxruntime, and what is folded, fused and kept in integers."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import tedsl
from tests.frontend.graphs import Graph, assert_same, check, mnist, mobilenet_v2, reference
from tests.qemu import programs, run_under_qemu
from tests.support import AARCH64, ARMV7

MOBILENET_V2 = [
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
    (6, 320, 1, 1),
]  # fmt: skip


def random_inputs(model, rng):
    return {
        each.name: rng.standard_normal([d.dim_value for d in each.type.tensor_type.shape.dim], "f")
        for each in model.graph.input
    }


def compile_and_check(model, rng, target=None):
    compiled, inputs = tedsl.compile_onnx(model, target), random_inputs(model, rng)
    assert_same(compiled.run(inputs), reference(model, inputs))
    return compiled


@pytest.mark.parametrize(
    "target", ["llvm", *(pytest.param(each, marks=pytest.mark.slow) for each in (ARMV7, AARCH64))]
)
def test_mnist(target, rng):
    compile_and_check(mnist(), rng, target)


@pytest.mark.slow
@pytest.mark.needs(*programs(AARCH64))
def test_a_c_program_runs_a_cross_compiled_model_with_awkward_names(rng):
    g = Graph()
    model = g.model(g.Relu(g.MatMul(g.input("in*/put:0", [2, 8]), g.weight(8, 3)), output="int"))
    inputs = random_inputs(model, rng)
    result = run_under_qemu(tedsl.compile_onnx(model, AARCH64).kernel, *inputs.values())
    assert_same({"int": result}, reference(model, inputs))


def test_norms_clips_and_residual_sums_disappear_into_convolutions(rng):
    model = mobilenet_v2(16, [(1, 32, 1, 1)])
    layers = compile_and_check(model, rng).profile(random_inputs(model, rng), repeat=1)
    kinds = [name.strip("/").partition("_")[0] for name in layers]
    # Whether the depthwise layer also joins its neighbour depends on the size of the cache.
    assert kinds in (["Conv"] * count + ["GlobalAveragePool", "Gemm"] for count in (3, 4))


def test_a_norm_is_not_folded_into_a_convolution_that_others_read(rng):
    g = Graph()
    conv = g.Conv(g.input("x", [1, 3, 5, 5]), g.weight(4, 3, 1, 1))
    compile_and_check(g.model(g.Add(g.norm(conv, 4), conv)), rng)


def test_mish_as_exporters_write_it_needs_no_logarithm():
    g = Graph()
    x = g.input("x", [9])
    data = np.float32([-np.inf, -100, -20, -1, 0, 1, 20, 100, np.nan])
    model = check(g, g.Mul(x, g.Tanh(g.Softplus(x))), {"x": data}, tolerance=1e-6)
    assert "log" not in model.visualize_ir()["declare"].text


def test_attention_block(rng):
    g = Graph(20)
    x = g.input("x", [2, 5, 16])
    normed = g.LayerNormalization(x, g.weight(16), g.weight(16))
    heads = [g.Reshape(g.MatMul(normed, g.weight(16, 16)), [0, 0, 2, 8]) for _ in range(3)]
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (g.Transpose(head, perm=order) for head, order in zip(heads, orders, strict=True))
    mixed = g.MatMul(g.Softmax(g.Div(g.MatMul(q, k), np.float32(8**0.5))), v)
    merged = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), g.Shape(x))
    compile_and_check(g.model(g.Add(x, g.Gelu(merged))), rng)


def residual_network():
    g = Graph()
    conv = lambda x, *shape: g.Conv(x, g.weight(*shape), g.weight(shape[0]), pads=[1] * 4)
    x = g.Relu(conv(g.input("x", [1, 3, 12, 12]), 16, 3, 3, 3))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Flatten(g.GlobalAveragePool(g.Relu(g.Add(x, conv(x, 16, 16, 3, 3)))))
    return g.model(g.Gemm(x, g.weight(10, 16), g.weight(10), transB=1, output="y"))


@pytest.mark.parametrize(
    "options",
    [
        {"activation_type": quantization.QuantType.QUInt8, "per_channel": True},
        {"activation_type": quantization.QuantType.QInt8},
        pytest.param({"extra_options": {"AddQDQPairToWeight": True}}, marks=pytest.mark.slow),
        pytest.param({"extra_options": {"ActivationSymmetric": True}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_quantised_network_stays_in_integers_between_layers(options, tmp_path, rng):
    inputs = random_inputs(residual_network(), rng)

    class Samples(quantization.CalibrationDataReader):
        remaining = iter([inputs])

        def get_next(self):
            return next(self.remaining, None)

    path = tmp_path / "qdq.onnx"
    quantization.quantize_static(residual_network(), path, Samples(), **options)
    model = tedsl.compile_onnx(path)
    # A sum that lands between two levels may round either way.
    step = next(x for x in onnx.load(path).graph.initializer if x.name == "y_scale")
    error = model.run(inputs)["y"] - reference(path, inputs)["y"]
    assert np.abs(error).max() <= 1.01 * onnx.numpy_helper.to_array(step)
    program = model.visualize_ir()["plan_memory"].text
    assert "allocate(" in program
    assert "allocate(float32" not in program


@pytest.mark.slow
def test_mobilenet_v2(rng):
    compile_and_check(mobilenet_v2(96, MOBILENET_V2), rng)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_pretrained_resnet_knows_the_cat_and_the_coffee(name):
    from benchmarks import models

    path = models.resnet_onnx(name)
    model = tedsl.compile_onnx(path)
    for photograph, label in {"chelsea": 285, "coffee": 967}.items():
        inputs = {"image": models.photograph(photograph)}
        logits = model.run(inputs)["logits"]
        assert np.abs(logits - reference(path, inputs)["logits"]).max() < 1e-3
        assert logits.argmax() == label
    assert model.memory.workspace_bytes <= 1.1 * model.memory.lower_bound_bytes


@pytest.mark.slow
def test_quantised_resnet18_matches_onnxruntime_s_integer_kernels():
    import onnxruntime

    from benchmarks import models

    path = models.resnet18_qdq()
    model, session = tedsl.compile_onnx(path), onnxruntime.InferenceSession(path)
    for photograph, label in {"chelsea": 285, "coffee": 967}.items():
        inputs = {"image": models.photograph(photograph)}
        logits, (expected,) = model.run(inputs)["logits"], session.run(None, inputs)
        step = np.diff(np.unique(expected)).min()
        assert np.abs(logits - expected).max() <= 3.01 * step
        assert logits.argmax() == label
