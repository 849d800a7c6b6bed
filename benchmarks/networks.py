"""Whole networks, untuned: pretrained ResNets on a photograph, and the other families."""

from dataclasses import dataclass

import numpy as np

from benchmarks import families, models
from benchmarks.jobs import OnnxPeers
from benchmarks.peers import Run, with_onnxruntime, with_pytorch

_CAT = 285


@dataclass(frozen=True)
class Network(OnnxPeers):
    name: str
    sides = ("tedsl", "onnxruntime", "openvino", "ncnn", "pytorch")

    def __str__(self) -> str:
        return self.name.replace("resnet", "ResNet-")

    def in_onnx(self) -> tuple[str, dict[str, np.ndarray]]:
        return str(models.resnet_onnx(self.name)), {"image": models.photograph("chelsea")}

    def check(self, side: str, result: np.ndarray) -> None:
        np.testing.assert_allclose(
            result, with_onnxruntime(1, *self.in_onnx())(), rtol=0, atol=1e-3
        )
        assert result.argmax() == _CAT

    def tedsl(self, threads: int) -> Run:
        return compiled(threads, *self.in_onnx())

    def ncnn(self, threads: int) -> Run:
        from benchmarks.to_ncnn import with_ncnn

        return with_ncnn(threads, self.in_onnx()[0], models.photograph("chelsea"))

    def pytorch(self, threads: int) -> Run:
        return with_pytorch(threads, models.resnet(self.name), models.photograph("chelsea"))


@dataclass(frozen=True)
class Family(OnnxPeers):
    """A model of `families.py`, built for the shapes of its inputs."""

    name: str
    quantised: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def sides(self) -> list[str]:
        return ["tedsl", "onnxruntime", "openvino", *["tedsl_float32"] * self.quantised]

    def in_onnx(self) -> tuple[str, dict[str, np.ndarray]]:
        path, feed = (families.INT8 if self.quantised else families.FAMILIES)[self.name]()
        return str(path), feed

    def check(self, side: str, result: np.ndarray) -> None:
        if side != "tedsl_float32":
            expected = with_onnxruntime(1, *self.in_onnx())()
            tolerance = (0.15 if self.quantised else 2e-3) * np.ptp(expected)
            np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)

    def tedsl(self, threads: int) -> Run:
        return compiled(threads, *self.in_onnx())

    def tedsl_float32(self, threads: int) -> Run:
        is_family = self.name in families.FAMILIES
        return (Family(self.name) if is_family else Network("resnet18")).tedsl(threads)


def compiled(threads: int, path: str, feed: dict[str, np.ndarray], **options: str) -> Run:
    """For the shapes of these inputs, with the output given, as onnxruntime's is."""
    import tedsl

    shapes = {name: each.shape for name, each in feed.items()}
    model = tedsl.compile_onnx(path, input_shapes=shapes, **options)
    tedsl.set_num_threads(threads)
    if len(results := list(model.run(feed).values())) > 1:
        return lambda: next(iter(model.run(feed).values()))
    arguments = [*(feed[name] for name in model.input_shapes), *results]
    return lambda: (model.kernel(*arguments), results[0])[1]
