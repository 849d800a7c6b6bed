"""One build with free sizes against a build for each size, on one thread."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

import tedsl
from benchmarks import families, models
from benchmarks.harness import in_turns
from benchmarks.report import table

# A model, the dimensions of its inputs that are free, and three values for those.
CASES = [
    ("ResNet-18", "batch", (0,), [1, 3, 8]),
    ("MobileNetV2", "batch", (0,), [1, 3, 8]),
    ("MobileNetV2", "image", (2, 3), [96, 224, 330]),
    ("SqueezeNet", "image", (2, 3), [100, 224, 400]),
    ("ResNet-18", "image", (2, 3), [100, 224, 330]),
    ("Super-resolution", "image", (2, 3), [50, 224, 300]),
    ("LSTM", "batch", (1,), [1, 5, 32]),
    ("MiniLM", "length", (1,), [9, 128, 400]),
    ("DistilBERT", "length", (1,), [9, 128, 400]),
]


def _source(name: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    if name == "ResNet-18":
        return onnx.load(models.resnet_onnx("resnet18")), {"image": models.photograph("chelsea")}
    path, feed = families.FAMILIES[name]()
    return onnx.load(path), feed


def _freed(model: onnx.ModelProto, dimensions: tuple[int, ...]) -> onnx.ModelProto:
    del model.graph.value_info[:]
    for each in model.graph.output:
        each.type.tensor_type.ClearField("shape")
    for each in model.graph.input:
        for at in dimensions:
            each.type.tensor_type.shape.dim[at].dim_param = f"size{at}"
    return model


def _built(model: onnx.ModelProto, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return tedsl.compile_onnx(model, **options), time.perf_counter() - start


def ratios(name: str, dimensions: tuple[int, ...], sizes: list[int]) -> Iterator[float]:
    """Free over fixed: the time of a call at each size, and then that of the build."""
    model, feed = _source(name)
    free, seconds = _built(_freed(model, dimensions))
    builds = []
    for size in sizes:
        shape = lambda x, size=size: [
            size if at in dimensions else n for at, n in enumerate(x.shape)
        ]
        given = {key: np.resize(each, shape(each)) for key, each in feed.items()}
        fixed, took = _built(model, input_shapes={key: x.shape for key, x in given.items()})
        builds.append(took)
        tedsl.set_num_threads(1)
        for ours, theirs in zip(*(x.run(given).values() for x in (free, fixed)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-3 * np.ptp(theirs))
        loose, tight = in_turns(*(lambda x=x, y=given: x.run(y) for x in (free, fixed)))
        yield loose / tight
    yield seconds / np.median(builds)


def measure() -> str:
    rows = []
    for name, what, dimensions, sizes in CASES:
        *calls, build = ratios(name, dimensions, sizes)
        cells = (f"{ratio:.2f} at {size}" for ratio, size in zip(calls, sizes, strict=True))
        rows.append([f"{name}, {what}", *cells, f"{build:.1f}"])
    return table(["free over fixed", "small", "usual", "large", "build"], rows)
