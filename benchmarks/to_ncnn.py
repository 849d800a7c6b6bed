"""Restates a float32 ONNX graph of a ResNet's operators in ncnn's own format, and runs it."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.peers import Run

# What precedes an array of float32 weights.
_RAW_FLOATS = bytes(4)


def _layer(node: Any, arrays: list[np.ndarray]) -> tuple[str, dict[int, int]]:
    """ncnn's name for an operator, and its parameters by number."""
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    stride, pad = given.get("strides", [1])[0], given.get("pads", [0])[0]
    match node.op_type, arrays:
        case "Conv", [weight, *bias]:
            sizes = {0: len(weight), 1: weight.shape[2], 6: weight.size}
            return "Convolution", sizes | {3: stride, 4: pad, 5: len(bias)}
        case "Gemm", [weight, *bias]:
            return "InnerProduct", {0: len(weight), 1: len(bias), 2: weight.size}
        case "MaxPool", _:
            return "Pooling", {0: 0, 1: given["kernel_shape"][0], 2: stride, 3: pad, 5: 1}
        case "GlobalAveragePool", _:
            return "Pooling", {0: 1, 4: 1}
    return {"Add": "BinaryOp", "Relu": "ReLU", "Flatten": "Flatten"}[node.op_type], {}


def _lines(graph: Any, weights: list[bytes]) -> Iterator[tuple[str, list[str], list[str], Any]]:
    """Each layer. A ReLU joins the convolution before it, and a blob has one reader."""
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    readers = Counter(name for node in graph.node for name in node.input)
    relus = {x.input[0]: x for x in graph.node if x.op_type == "Relu" and readers[x.input[0]] == 1}
    copies: dict[str, list[str]] = {}
    fused = []
    yield "Input", [], [graph.input[0].name], {}
    for node in (each for each in graph.node if each not in fused):
        arrays = [constants[name] for name in node.input if name in constants]
        (kind, options), output = _layer(node, arrays), node.output[0]
        weights += [_RAW_FLOATS] * bool(arrays) + [each.tobytes() for each in arrays]
        if kind == "Convolution" and output in relus:
            fused.append(relus[output])
            options[9], output = 1, relus[output].output[0]
        inputs = [copies.get(name, [name]).pop() for name in node.input if name not in constants]
        yield kind, inputs, [output], options
        if readers[output] > 1:
            copies[output] = [f"{output}.{at}" for at in range(readers[output])]
            yield "Split", [output], copies[output][:], {}


def with_ncnn(threads: int, model: bytes | str, image: np.ndarray) -> Run:
    graph = (onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)).graph
    weights: list[bytes] = []
    layers = list(_lines(graph, weights))
    text = [f"7767517\n{len(layers)} {sum(len(each[2]) for each in layers)}"]
    for at, (kind, inputs, outputs, options) in enumerate(layers):
        words = [kind, f"layer{at}", len(inputs), len(outputs), *inputs, *outputs]
        text.append(" ".join([*map(str, words), *(f"{k}={v}" for k, v in options.items())]))
    net = ncnn.Net()
    net.opt.num_threads = threads
    for name in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage"):
        setattr(net.opt, f"use_{name}", False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "param").write_text("\n".join(text) + "\n")
        Path(folder, "bin").write_bytes(b"".join(weights))
        assert net.load_param(f"{folder}/param") == net.load_model(f"{folder}/bin") == 0
    given = ncnn.Mat(np.ascontiguousarray(image[0])).clone()
    first, last = graph.input[0].name, graph.output[0].name

    def run() -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input(first, given)
            return np.asarray(extractor.extract(last)[1])[None]

    return run
