"""Quantises the weights of a model's matrix products to 4 bits, as onnxruntime's MatMulNBits."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tedsl.errors import ModelError
from tedsl.frontend.onnx.functions import kind_of
from tedsl.frontend.onnx.ordering import names_read

_BLOCK, _DOMAIN = 32, "com.microsoft"
# Levels run from -8 to 7. A block's largest weight is tried at each of these.
_PEAK_LEVELS = (-8, -7.5, -8.5, -7, -9)
# The weights that are worked on at a time.
_CHUNK = 1 << 18


def with_four_bit_weights(original: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    inputs = {each.name for each in graph.input}
    stored = {each.name: each for each in graph.initializer if each.name not in inputs}
    makers = {name: node for node in graph.node for name in node.output}
    taken = {*inputs, *makers, *(each.name for each in graph.initializer)}
    packed: dict[tuple[str, bool], list[str]] = {}
    for node in graph.node:
        if (found := _weight(node, stored, makers)) is None:
            continue
        name, is_by_rows = found
        width, depth = stored[name].dims[:: 1 if is_by_rows else -1]
        if found not in packed:
            weight = numpy_helper.to_array(stored[name])
            if not np.isfinite(weight).all():
                continue
            packed[found] = [_fresh(f"{name}.{each}", taken) for each in ("levels", "scales")]
            arrays = _blocks(weight if is_by_rows else weight.T)
            graph.initializer.extend(map(numpy_helper.from_array, arrays, packed[found]))
        operands = [
            node.input[0],
            *packed[found],
            *(["", "", *node.input[2:]] if node.input[2:] else []),
        ]
        settings = {"K": depth, "N": width, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        node.CopyFrom(
            helper.make_node(
                "MatMulNBits", operands, [*node.output], node.name, domain=_DOMAIN, **settings
            )
        )
    if not packed:
        raise ModelError(
            "the model has no matrix product with float32 weights",
            "pass the float model; for convolutions, quantise to 8 bits",
        )
    if all(each.domain != _DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    _drop_unread(graph, inputs)
    return model


def _fresh(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _weight(
    node: onnx.NodeProto,
    stored: Mapping[str, onnx.TensorProto],
    makers: Mapping[str, onnx.NodeProto],
) -> tuple[str, bool] | None:
    """The initialiser that a product multiplies by, and whether it has a row for each output."""
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get(
        "transA"
    )
    if kind_of(node) not in ("MatMul", "Gemm") or not is_plain:
        return None
    name, is_by_rows = node.input[1], bool(settings.get("transB"))
    is_turned = name in makers and kind_of(makers[name]) == "Transpose"
    if is_turned and all(list(each.ints) == [1, 0] for each in makers[name].attribute):
        name, is_by_rows = makers[name].input[0], not is_by_rows
    if name not in stored or stored[name].data_type != onnx.TensorProto.FLOAT:
        return None
    dims = list(stored[name].dims)
    if len(dims) != 2 or min(dims) < 1:
        return None
    biases = (list(stored[x].dims) if x in stored else None for x in node.input[2:] if x)
    return (name, is_by_rows) if all(x == [dims[not is_by_rows]] for x in biases) else None


def _blocks(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of each block, and the scale that leaves the least squared error.

    Each weight's error counts by its magnitude, since a model leans on its largest ones.
    """
    blocks = np.pad(weight, [(0, 0), (0, -weight.shape[1] % _BLOCK)]).reshape(-1, _BLOCK)
    levels, scales = np.empty(blocks.shape, "uint8"), np.empty(len(blocks), "float32")
    for start in range(0, len(blocks), _CHUNK // _BLOCK):
        own = slice(start, start + _CHUNK // _BLOCK)
        x = blocks[own]
        peaks = np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1)
        unit = x / np.where(peaks, peaks, 1)
        tried = np.rint(unit * np.array(_PEAK_LEVELS, "float32")[:, None, None]).clip(-8, 7)
        counted = tried * np.abs(unit)
        products = np.einsum("tbk,bk->tb", counted, unit)
        steps = products / np.maximum(np.einsum("tbk,tbk->tb", counted, tried), 1)
        best = (steps * products).argmax(0), np.arange(len(x))
        levels[own], scales[own] = tried[best] + 8, steps[best] * peaks[:, 0]
    pairs = levels[:, ::2] | levels[:, 1::2] << 4
    return pairs.reshape(len(weight), -1, _BLOCK // 2), scales


def _drop_unread(graph: onnx.GraphProto, inputs: set[str]) -> None:
    results = {each.name for each in graph.output}
    read = results | {name for node in graph.node for name in names_read(node)}
    for at, node in reversed(list(enumerate(graph.node))):
        if kind_of(node) == "Transpose" and node.output[0] not in read:
            del graph.node[at]
    read = results | {name for node in graph.node for name in names_read(node)}
    for at, each in reversed(list(enumerate(graph.initializer))):
        if each.name not in read and each.name not in inputs:
            del graph.initializer[at]
