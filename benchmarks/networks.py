"""Whole networks, untuned: pretrained ResNets on a photograph, and the other families."""

import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import families, models
from benchmarks.jobs import OnnxPeers
from benchmarks.peers import Run, with_onnxruntime, with_pytorch

_CAT = 285


@dataclass(frozen=True)
class Network(OnnxPeers):
    name: str
    quantised: bool = False

    def __str__(self) -> str:
        return f"{self.name}, {'int8' if self.quantised else 'float32'}"

    @property
    def sides(self) -> tuple[str, ...]:
        return (
            "tedsl",
            "onnxruntime",
            "openvino",
            *(() if self.quantised else ("ncnn", "pytorch")),
        )

    @property
    def path(self) -> Path:
        return models.resnet18_qdq() if self.quantised else models.resnet_onnx(self.name)

    def feed(self) -> dict[str, np.ndarray]:
        import onnx

        return {onnx.load(self.path).graph.input[0].name: models.photograph("chelsea")}

    def check(self, side: str, result: np.ndarray) -> None:
        expected = with_onnxruntime(1, str(self.path), self.feed())()
        # One requantisation that rounds the other way moves the scores by a step or two.
        tolerance = 0.05 * np.ptp(expected) if self.quantised else 1e-3
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)
        assert self.quantised or result.argmax() == _CAT

    def tedsl(self, threads: int) -> Run:
        import tedsl

        model, feed = tedsl.compile_onnx(self.path), self.feed()
        tedsl.set_num_threads(threads)
        return lambda: next(iter(model.run(feed).values()))

    def in_onnx(self) -> tuple[str, dict[str, np.ndarray]]:
        return str(self.path), self.feed()

    def ncnn(self, threads: int) -> Run:
        from benchmarks.to_ncnn import with_ncnn

        return with_ncnn(threads, str(self.path), models.photograph("chelsea"))

    def pytorch(self, threads: int) -> Run:
        return with_pytorch(threads, models.resnet(self.name), models.photograph("chelsea"))


@dataclass(frozen=True)
class Family(OnnxPeers):
    """A model of `families.py`, built for the shapes of its inputs."""

    name: str
    quantised: bool = False
    sides = ("tedsl", "onnxruntime", "openvino")

    def __str__(self) -> str:
        return self.name

    def in_onnx(self) -> tuple[str, dict[str, np.ndarray]]:
        path, feed = (families.INT8 if self.quantised else families.FAMILIES)[self.name]()
        return str(path), feed

    def check(self, side: str, result: np.ndarray) -> None:
        expected = with_onnxruntime(1, *self.in_onnx())()
        tolerance = (0.15 if self.quantised else 2e-3) * np.ptp(expected)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)

    def tedsl(self, threads: int) -> Run:
        import tedsl

        path, feed = self.in_onnx()
        model = tedsl.compile_onnx(path, input_shapes={k: v.shape for k, v in feed.items()})
        tedsl.set_num_threads(threads)
        return lambda: next(iter(model.run(feed).values()))


@dataclass(frozen=True)
class Compilation:
    seconds: float
    peak_bytes: int
    arena_bytes: int
    lower_bound_bytes: int


def _compile(path: Path) -> Compilation:
    os.environ["TEDSL_CACHE"] = "off"
    start = time.perf_counter()
    import tedsl

    memory = tedsl.compile_onnx(path).memory
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Compilation(seconds, peak, memory.workspace_bytes, memory.lower_bound_bytes)


def compilation(network: Network) -> Compilation:
    """What compiling costs a fresh process, imports included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_compile, network.path).result()
