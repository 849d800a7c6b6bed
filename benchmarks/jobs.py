"""The operators that are measured. Every side takes NCHW and gives NCHW, with constant weights."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.peers import (
    Run,
    fma_limit,
    onnx_model,
    with_onnxruntime,
    with_openvino,
    with_pytorch,
    with_tedsl,
)

# Each input with its array, and the output.
Declared = tuple[dict[Any, np.ndarray], Any]

# The distinct convolutions of ResNet-18: (size, in channels, out channels, kernel, stride).
RESNET18_LAYERS = (
    (224, 3, 64, 7, 2),
    (56, 64, 64, 3, 1),
    (56, 64, 128, 3, 2),
    (56, 64, 128, 1, 2),
    (28, 128, 128, 3, 1),
    (28, 128, 256, 3, 2),
    (28, 128, 256, 1, 2),
    (14, 256, 256, 3, 1),
    (14, 256, 512, 3, 2),
    (14, 256, 512, 1, 2),
    (7, 512, 512, 3, 1),
)
PRODUCTS = ((256, 256, 256), (1024, 1024, 1024), (128, 768, 3072))


def _assert_close(result: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


class OnnxPeers:
    """The sides that run a job's ONNX model."""

    @abstractmethod
    def in_onnx(self) -> tuple[bytes | str, dict[str, np.ndarray]]:
        """The model, and its inputs."""

    def onnxruntime(self, threads: int) -> Run:
        return with_onnxruntime(threads, *self.in_onnx())

    def openvino(self, threads: int) -> Run:
        return with_openvino(threads, *self.in_onnx())


class Operator(OnnxPeers):
    @abstractmethod
    def declared(self) -> Declared: ...

    def tedsl(self, threads: int) -> Run:
        return with_tedsl(threads, *self.declared())


@dataclass(frozen=True)
class Layer(Operator):
    size: int
    channels: int
    filters: int
    kernel: int
    stride: int

    def __str__(self) -> str:
        kernel = f"{self.kernel}x{self.kernel}/{self.stride}"
        return f"{self.size}x{self.size}, {self.channels} to {self.filters}, {kernel}"

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (1, self.channels, self.size, self.size), (
            self.filters,
            self.channels,
            self.kernel,
            self.kernel,
        )

    @property
    def onnx_attributes(self) -> dict[str, Any]:
        return {"strides": [self.stride] * 2, "pads": [self.kernel // 2] * 4}

    def convolve(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        sides = (self.kernel // 2,) * 2
        padded = np.pad(data.astype("float64"), [(0, 0), (0, 0), sides, sides])
        windows = sliding_window_view(padded, (self.kernel,) * 2, (2, 3))
        return np.einsum(
            "nchwij,ocij->nohw",
            windows[:, :, :: self.stride, :: self.stride],
            weight.astype("float64"),
            optimize=True,
        )


@dataclass(frozen=True)
class Convolution(Layer):
    algorithm: str = "auto"
    sides = ("tedsl", "onnxruntime", "openvino", "ncnn", "pytorch", "limit")

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, "float32") for shape in self.shapes]

    def check(self, side: str, result: np.ndarray) -> None:
        if side != "limit":
            _assert_close(result, self.convolve(*self.arrays()))

    def declared(self) -> Declared:
        from tedsl import ops, te

        x = te.placeholder(self.shapes[0], name="x")
        weight = te.constant(self.arrays()[1])
        return {x: self.arrays()[0]}, ops.conv2d(
            x, weight, stride=self.stride, padding=self.kernel // 2, algorithm=self.algorithm
        )

    def in_onnx(self) -> tuple[bytes, dict[str, np.ndarray]]:
        from onnx import helper

        data, weight = self.arrays()
        node = helper.make_node("Conv", ["x", "w"], ["y"], **self.onnx_attributes)
        return onnx_model(node, {"x": data}, {"w": weight}, "float32"), {"x": data}

    def ncnn(self, threads: int) -> Run:
        from benchmarks.to_ncnn import with_ncnn

        return with_ncnn(threads, self.in_onnx()[0], self.arrays()[0])

    def pytorch(self, threads: int) -> Run:
        import torch

        data, weight = self.arrays()
        module = torch.nn.Conv2d(
            self.channels, self.filters, self.kernel, self.stride, self.kernel // 2, bias=False
        )
        module.weight.data = torch.from_numpy(weight)
        return with_pytorch(threads, module, data)

    def limit(self, threads: int) -> Run:
        return fma_limit(threads, (self.size // self.stride) ** 2 * int(np.prod(self.shapes[1])))


@dataclass(frozen=True)
class QuantisedConvolution(Layer):
    """uint8 data and weights within +-63, requantised to uint8 around 128."""

    sides = ("tedsl", "onnxruntime", "openvino")

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.float32]:
        rng = np.random.default_rng(0)
        data, weight = (
            rng.integers(0, 256, self.shapes[0], "uint8"),
            rng.integers(-63, 64, self.shapes[1], "int8"),
        )
        return data, weight, np.float32(1 / (160 * np.sqrt(weight[0].size)))

    def check(self, side: str, result: np.ndarray) -> None:
        data, weight, scale = self.arrays()
        expected = np.clip(np.rint(self.convolve(data, weight) * scale) + 128, 0, 255)
        # In float32 a product that is almost a tie may round the other way.
        assert np.abs(result - expected).max() <= 1
        assert (result != expected).mean() < 1e-3

    def declared(self) -> Declared:
        from tedsl import ops, te

        data, weight, scale = self.arrays()
        x = te.placeholder(data.shape, "uint8", "x")
        sums = ops.conv2d(x, te.constant(weight), stride=self.stride, padding=self.kernel // 2)
        y = te.compute(
            sums.shape,
            lambda *at: (te.nearbyint(sums[at].astype("float32") * scale) + 128).astype("uint8"),
        )
        return {x: data}, y

    def in_onnx(self) -> tuple[bytes, dict[str, np.ndarray]]:
        from onnx import helper

        data, weight, scale = self.arrays()
        constants = {"xs": np.float32(1), "xz": np.uint8(0), "w": weight, "ws": scale}
        constants |= {"wz": np.int8(0), "ys": np.float32(1), "yz": np.uint8(128)}
        node = helper.make_node("QLinearConv", ["x", *constants], ["y"], **self.onnx_attributes)
        return onnx_model(node, {"x": data}, constants, "uint8"), {"x": data}


@dataclass(frozen=True)
class BitSerialConvolution(Convolution):
    """One bit by one bit, from unpacked NHWC uint32. The peers do the same sums in float32."""

    sides = ("tedsl", "onnxruntime", "openvino", "ncnn", "pytorch")

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.integers(0, 2, shape).astype("float32") for shape in self.shapes]

    def check(self, side: str, result: np.ndarray) -> None:
        super().check(side, result.transpose(0, 3, 1, 2) if side == "tedsl" else result)

    def declared(self) -> Declared:
        from tedsl import ops, te

        data, weight = (each.astype("uint32") for each in self.arrays())
        data = np.ascontiguousarray(data.transpose(0, 2, 3, 1))
        x, w = te.placeholder(data.shape, "uint32", "x"), te.constant(weight.transpose(2, 3, 1, 0))
        padding = self.kernel // 2
        return {x: data}, ops.bitserial_conv2d(x, w, self.stride, padding, 1, 1, unipolar=False)


@dataclass(frozen=True)
class Product(Operator):
    """If the right operand `is_constant`, every side but NumPy packs it beforehand."""

    rows: int
    depth: int
    columns: int
    is_constant: bool = True
    sides = ("tedsl", "onnxruntime", "openvino", "pytorch", "numpy", "limit")

    def __str__(self) -> str:
        return f"{self.rows} x {self.depth} x {self.columns}"

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [
            rng.standard_normal(shape, "float32")
            for shape in ((self.rows, self.depth), (self.depth, self.columns))
        ]

    def check(self, side: str, result: np.ndarray) -> None:
        if side != "limit":
            _assert_close(result, np.matmul(*self.arrays(), dtype="float64"))

    def declared(self) -> Declared:
        from tedsl import ops, te

        a, b = self.arrays()
        x, w = (
            te.placeholder(a.shape),
            te.constant(b) if self.is_constant else te.placeholder(b.shape),
        )
        return {x: a} if self.is_constant else {x: a, w: b}, ops.matmul(x, w)

    def in_onnx(self) -> tuple[bytes, dict[str, np.ndarray]]:
        from onnx import helper

        a, b = self.arrays()
        inputs, constants = ({"x": a}, {"w": b}) if self.is_constant else ({"x": a, "w": b}, {})
        node = helper.make_node("MatMul", ["x", "w"], ["y"])
        return onnx_model(node, inputs, constants, "float32"), inputs

    def pytorch(self, threads: int) -> Run:
        import torch

        a, b = self.arrays()
        if not self.is_constant:
            torch.set_num_threads(threads)
            left, right, result = map(torch.from_numpy, (a, b, a @ b))
            return lambda: torch.mm(left, right, out=result)
        module = torch.nn.Linear(self.depth, self.columns, bias=False)
        module.weight.data = torch.from_numpy(b.T.copy())
        return with_pytorch(threads, module, a)

    def numpy(self, threads: int) -> Run:
        a, b = self.arrays()
        result = a @ b
        return lambda: np.matmul(a, b, out=result)

    def limit(self, threads: int) -> Run:
        return fma_limit(threads, self.rows * self.depth * self.columns)
