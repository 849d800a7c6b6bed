"""Post-training quantisation to int8: onnxruntime's quantiser, with settings that suit a target.

Weights get a scale for each channel, and activations one that covers their range on the samples.
Convolutions, and the sums, pools and moves between them, pass integers to one another. A matrix
product takes integers and gives floats, so a transformer's norms, masks and softmax stay exact.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime
from onnxruntime import quantization
from onnxruntime.capi import onnxruntime_pybind11_state as native
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from tedsl.errors import CallError, ModelError
from tedsl.frontend.model.agreement import Agreement, Arrays, compared
from tedsl.frontend.model.four_bits import with_four_bit_weights
from tedsl.frontend.model.named import check_names
from tedsl.frontend.onnx.element_types import element_type
from tedsl.frontend.onnx.files import load_model
from tedsl.frontend.onnx.functions import opsets_of
from tedsl.frontend.onnx.inputs import Shape, declared_shapes, written
from tedsl.frontend.onnx.source import initialisers
from tedsl.support.interrupts import interruptible
from tedsl.target.target import Target, as_target

_PRODUCTS = ("Gemm", "MatMul")
# These are quantised if all their data comes from a quantised convolution, or from one of them.
_BETWEEN = (
    "Add", "AveragePool", "Clip", "Concat", "Flatten", "GlobalAveragePool", "MaxPool", "Relu",
)  # fmt: skip
# The first opset with a scale for each channel.
_PER_CHANNEL_OPSET = 13
_RUNTIME_ERRORS = (
    native.Fail, native.InvalidArgument, native.InvalidGraph, native.InvalidProtobuf,
    native.NotImplemented, native.RuntimeException, onnx.shape_inference.InferenceError,
    RuntimeError, ValueError,
)  # fmt: skip


@interruptible()
def quantize_onnx(
    model: Any, calibration: Arrays | None = None, target: str | Target | None = None, bits: int = 8
) -> onnx.ModelProto:
    """An int8 version of a float32 model, in QDQ form.

    `calibration` maps each input's name to typical samples, stacked on the batch axis. With
    `bits=4`, only the weights of matrix products are quantised, in blocks, and it needs no samples.
    """
    if bits not in (4, 8) or (bits == 8 and calibration is None):
        raise CallError(
            f"cannot quantise to {bits!r:.60} bits{'' if calibration else ' without samples'}",
            "give samples of each input for 8 bits, or ask for 4",
        )
    machine, original = as_target(target), load_model(model)
    if bits == 4 or calibration is None:
        return with_four_bit_weights(original)
    batches = _batches(original, calibration)
    features = machine.features
    # x86 multiplies unsigned data by signed weights. Without VNNI it adds pairs of products in 16
    # bits, which is exact for weights of 7. ARM multiplies signed by signed.
    is_x86 = "sse2" in features
    may_saturate = is_x86 and features.isdisjoint({"avx512vnni", "avxvnni"})
    with tempfile.TemporaryDirectory() as folder:
        prepared, result = Path(folder, "prepared.onnx"), Path(folder, "quantized.onnx")
        try:
            nodes = _prepare(original, prepared)
            quantization.quantize_static(
                prepared,
                result,
                _Reader(batches),
                op_types_to_quantize=["Conv", *_PRODUCTS, *_BETWEEN],
                nodes_to_quantize=nodes,
                per_channel=True,
                reduce_range=may_saturate,
                activation_type=quantization.QuantType.QUInt8
                if is_x86
                else quantization.QuantType.QInt8,
                calibration_providers=["CPUExecutionProvider"],
                extra_options={"OpTypesToExcludeOutputQuantization": list(_PRODUCTS)},
            )
        except _RUNTIME_ERRORS as error:
            raise _refusal(error) from None
        return onnx.load(result)


def _refusal(error: Exception) -> ModelError:
    return ModelError(
        "onnxruntime cannot run the model on the samples, or cannot quantise it",
        str(error).strip().partition("\n")[0],
        "check that the samples are inputs that the float model accepts",
    )


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: list[Arrays]) -> None:
        self._remaining = iter(batches)

    def get_next(self) -> Arrays | None:
        return next(self._remaining, None)


def _session(model: onnx.ModelProto, simplified: Path | None = None) -> Any:
    """Runs each node as it is defined. With `simplified`, writes there a model with less to do."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level = 4
    options.graph_optimization_level = (
        levels.ORT_ENABLE_BASIC if simplified else levels.ORT_DISABLE_ALL
    )
    options.optimized_model_filepath = str(simplified or "")
    return onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=["MatMulAddFusion"],
    )


def _prepare(model: onnx.ModelProto, path: Path) -> list[str]:
    """Saves the model with its constants and batch norms folded. Returns the nodes to quantise."""
    if any("Quantize" in node.op_type for node in model.graph.node):
        raise ModelError("the model is quantised already", "pass the float model")
    if opsets_of(model).get("", _PER_CHANNEL_OPSET) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    _session(model, path)
    model = onnx.load(path)
    weights = {x.name for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT}
    integers: set[str] = set()
    chosen, names = [], set()
    for at, node in enumerate(model.graph.node):
        if not node.name or node.name in names:
            node.name = f"{node.name or node.op_type}:{at}"
        names.add(node.name)
        data = node.input[:1] if node.op_type == "Clip" else node.input
        is_layer = node.op_type in ("Conv", *_PRODUCTS) and node.input[1] in weights
        if is_layer or (node.op_type in _BETWEEN and integers.issuperset(data)):
            chosen.append(node.name)
            if node.op_type not in _PRODUCTS:
                integers.add(node.output[0])
    if not chosen:
        raise ModelError(
            "the model has no Conv, Gemm or MatMul with constant float32 weights",
            "only those gain from quantisation: compile it as it is",
        )
    add_pre_process_metadata(model)
    onnx.save(model, path)
    return chosen


def _batches(model: onnx.ModelProto, calibration: Arrays) -> list[Arrays]:
    """The samples, as inputs of the size that the model takes."""
    stored = initialisers(model.graph)
    inputs = [each for each in model.graph.input if each.name not in stored]
    shapes = declared_shapes(inputs)
    check_names(calibration, shapes)
    parts = {}
    for each in inputs:
        dtype = element_type(each.type.tensor_type.elem_type, f"`{each.name}`")
        samples = np.asarray(calibration[each.name])
        parts[each.name] = list(_split(each.name, samples, dtype, shapes[each.name]))
    counts = {name: len(each) for name, each in parts.items()}
    if len(set(counts.values())) != 1:
        raise CallError(
            f"the inputs have different numbers of batches: {counts}", "give each the same"
        )
    return [dict(zip(parts, arrays, strict=True)) for arrays in zip(*parts.values(), strict=True)]


def _split(name: str, samples: np.ndarray, dtype: str, shape: Shape | None) -> Iterator[np.ndarray]:
    is_float = np.dtype(dtype).kind == "f"
    if samples.dtype.kind not in ("f" if is_float else "biu"):
        raise CallError(
            f"the samples of `{name}` are {samples.dtype}, and the model takes {dtype}",
            "prepare them as for running the model",
        )
    wanted = ("batch", *samples.shape[1:]) if shape is None else shape
    # Whole inputs, each with a batch axis of its own, may be stacked too.
    is_stacked = samples.ndim == len(wanted) + 1
    sizes = zip(samples.shape[1:], wanted if is_stacked else wanted[1:], strict=False)
    is_fit = all(a == b or isinstance(b, str) for a, b in sizes) and samples.ndim >= 1
    if not is_fit or not (is_stacked or samples.ndim == len(wanted)) or not samples.size:
        raise CallError(
            f"the samples of `{name}` have the shape {written(samples.shape)}",
            f"stack one or more on the first axis of {written(wanted)}",
        )
    with np.errstate(over="ignore"):
        samples = samples.astype(dtype, copy=False)
    if is_float and not np.isfinite(samples).all():
        raise CallError(f"the samples of `{name}` hold a NaN or an infinity", "leave those out")
    if is_stacked:
        yield from map(np.asarray, samples)
        return
    batch = wanted[0] if isinstance(wanted[0], int) else 1
    for start in range(0, len(samples), batch):
        yield samples.take(range(start, start + batch), 0, mode="wrap")


def agreement(model: Any, quantized: onnx.ModelProto, samples: Arrays) -> list[Agreement]:
    """Compares each output whose shape does not depend on the quantisation."""
    original = load_model(model)
    names, batches = [each.name for each in original.graph.output], _batches(original, samples)
    try:
        sessions = _session(original), _session(quantized)
        outputs = lambda session, x: dict(zip(names, session.run(names, x), strict=True))
        return compared((outputs(sessions[0], x), outputs(sessions[1], x)) for x in batches)
    except _RUNTIME_ERRORS as error:
        raise _refusal(error) from None
