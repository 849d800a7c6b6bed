"""What free dimensions cost a transformer, and how large an exported library is."""

import tempfile
from pathlib import Path

import onnx

import tedsl
from benchmarks.harness import in_turns
from benchmarks.networks import Family, Network
from benchmarks.report import table


def _fixed(path, feed):
    return tedsl.compile_onnx(path, input_shapes={k: v.shape for k, v in feed.items()})


def _free_against_fixed(job: Family) -> list[object]:
    path, feed = job.in_onnx()
    free, fixed, inputs = tedsl.compile_onnx(path).kernel, _fixed(path, feed).kernel, feed.values()
    result = fixed(*inputs)
    job.check("tedsl", free(*inputs))
    times = in_turns(*(lambda f=each: f(*inputs, result) for each in (free, fixed)), rounds=3)
    sizes = dict(zip(("batch", "length"), next(iter(inputs)).shape, strict=True))
    arenas = int(free.memory.workspace_bytes.subs(sizes)), fixed.memory.workspace_bytes
    workspaces = [each.workspace_size(*inputs) for each in (free, fixed)]
    return [job, *(f"{a / b:.2f}" for a, b in (times, arenas, workspaces))]


def _sizes(job: Family | Network) -> list[object]:
    path, feed = job.in_onnx()
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    weights = sum(each.nbytes for each in arrays)
    with tempfile.TemporaryDirectory() as folder:
        _fixed(path, feed).export_library(library := Path(folder) / "model.so")
        size = library.stat().st_size
    return [job, f"{weights / 1e6:.1f}", f"{size / 1e6:.1f}", f"{size / weights:.2f}"]


def measure() -> str:
    tedsl.set_num_threads(1)
    free = map(_free_against_fixed, map(Family, ("DistilBERT", "DistilGPT2")))
    sized = Network("resnet18"), *map(Family, ("TinyYOLOv2", "MobileNetV2", "MiniLM"))
    tables = (
        table(["free over fixed", "time", "arena", "arena and one thread's scratch"], free),
        table(["", "weights, MB", "library, MB", "ratio"], map(_sizes, sized)),
    )
    return "\n\n".join(tables)
