"""Small ONNX models for the tests, and onnxruntime's answers for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tedsl


class Graph:
    """`g.Relu(x)` adds a node and returns its output's name. Arrays become initialisers."""

    def __init__(self, opset=17, prefix=""):
        self.prefix = prefix
        self.opset, self.nodes, self.inputs, self.initialisers = opset, [], [], []
        self.rng = np.random.default_rng(0)

    def input(self, name, shape, dtype="float32"):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def weight(self, *shape):
        return self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("float32")

    def _operand(self, value):
        if isinstance(value, str):
            return value
        name = f"constant{self.prefix}{len(self.initialisers)}"
        self.initialisers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def __getattr__(self, kind):
        def add(*operands, output=None, outputs=None, **attributes):
            """With `outputs`, a count, it returns that many names."""
            name = f"/{kind}_{self.prefix}{len(self.nodes)}"
            names = [output] if output else [f"{name}:{at}" for at in range(outputs or 1)]
            inputs = [self._operand(each) for each in operands]
            self.nodes.append(helper.make_node(kind, inputs, names, name, **attributes))
            return names if outputs else names[0]

        return add

    def norm(self, x, channels):
        return self.BatchNormalization(x, *self.rng.uniform(0.5, 1.5, (4, channels)).astype("f"))

    def graph(self, *outputs):
        described = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, described, self.initialisers)

    def model(self, *outputs, infer=True):
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(x, 1) for x in {node.domain for node in self.nodes} if x]
        model = helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10)
        return onnx.shape_inference.infer_shapes(model) if infer else model


def reference(model, inputs):
    """Each node is run as the specification defines it, with none fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(actual, expected, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, strict=True)


def check(g, outputs, *samples, tolerance=1e-4):
    """Compiles a graph once, and compares it with onnxruntime on each dict of inputs."""
    model = g.model(*([outputs] if isinstance(outputs, str) else outputs))
    compiled = tedsl.compile_onnx(model)
    for inputs in samples:
        assert_same(compiled.run(inputs), reference(model, inputs), tolerance)
    return compiled


def mnist():
    g = Graph()
    x = g.input("digit", [1, 1, 28, 28])
    for shape in [(10, 1, 5, 5), (20, 10, 5, 5)]:
        x = g.Conv(x, g.weight(*shape), g.weight(shape[0]))
        x = g.Relu(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    x = g.Relu(g.Gemm(g.Reshape(x, [-1, 320]), g.weight(50, 320), g.weight(50), transB=1))
    x = g.Add(g.MatMul(x, g.weight(10, 50).T), g.weight(10))
    return g.model(g.Softmax(x, output="probabilities"))


def mobilenet_v2(size, rows):
    """`rows` has each stage's expansion, channels, blocks and stride."""
    g = Graph()

    def layer(x, inputs, outputs, kernel, stride=1, groups=1, clipped=True):
        weight = g.weight(outputs, inputs // groups, kernel, kernel)
        x = g.Conv(x, weight, strides=[stride] * 2, pads=[kernel // 2] * 4, group=groups)
        x = g.norm(x, outputs)
        return g.Clip(x, np.float32(0), np.float32(6)) if clipped else x

    x, channels = layer(g.input("image", [1, 3, size, size]), 3, 32, 3, 2), 32
    for expansion, outputs, blocks, stride in rows:
        for step in [stride] + [1] * (blocks - 1):
            wide = channels * expansion
            y = layer(x, channels, wide, 1) if expansion > 1 else x
            y = layer(layer(y, wide, wide, 3, step, wide), wide, outputs, 1, clipped=False)
            x, channels = g.Add(x, y) if step == 1 and channels == outputs else y, outputs
    x = g.Flatten(g.GlobalAveragePool(layer(x, channels, 4 * channels, 1)))
    return g.model(g.Gemm(x, g.weight(10, 4 * channels), g.weight(10), transB=1))
