"""Pretrained ResNets as PyTorch modules and as ONNX files, and photographs to show them."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs
import skimage.data
import skimage.transform
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

# The colour photographs that come inside scikit-image's own package.
PHOTOGRAPHS = ("chelsea", "coffee", "astronaut", "rocket")

_CACHE = platformdirs.user_cache_path("tedsl") / "models"
# The blocks in each of the four stages, and the kernel sizes in one block.
_ARCHITECTURES = {"resnet18": ((2, 2, 2, 2), (3, 3)), "resnet50": ((3, 4, 6, 3), (1, 3, 1))}
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    """A residual block. Its parts have the names under which the weights are published."""

    def __init__(self, widths: list[int], kernels: tuple[int, ...], stride: int) -> None:
        super().__init__()
        self.layers = []
        for at, kernel in enumerate(kernels):
            step = stride if at == kernels.index(3) else 1
            conv, norm = _convolution(widths[at], widths[at + 1], kernel, step)
            self.add_module(f"conv{at + 1}", conv)
            self.add_module(f"bn{at + 1}", norm)
            self.layers.append((conv, norm))
        is_same = stride == 1 and widths[0] == widths[-1]
        shortcut = [] if is_same else _convolution(widths[0], widths[-1], 1, stride)
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for at, (conv, norm) in enumerate(self.layers):
            y = norm(conv(y.relu() if at else y))
        return (y + self.downsample(x)).relu()


def resnet(name: str) -> nn.Module:
    """`resnet18` or `resnet50` with its ImageNet weights, ready for inference."""
    depths, kernels = _ARCHITECTURES[name]
    network = nn.Sequential()
    stem = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for part, module in zip(("conv1", "bn1", "relu", "maxpool"), stem, strict=True):
        network.add_module(part, module)
    channels = 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        widths = [width, width] if len(kernels) == 2 else [width, width, 4 * width]
        blocks = []
        for at in range(depth):
            blocks.append(_Block([channels, *widths], kernels, 2 if stage and not at else 1))
            channels = widths[-1]
        network.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
    network.add_module("avgpool", nn.AdaptiveAvgPool2d(1))
    network.add_module("flatten", nn.Flatten())
    network.add_module("fc", nn.Linear(channels, 1000))
    network.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    return network.eval()


def cached(file_name: str, write: Callable[[Path], None]) -> Path:
    path = _CACHE / file_name
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            write(Path(folder) / file_name)
            (Path(folder) / file_name).replace(path)
    return path


def resnet_onnx(name: str) -> Path:
    """The network as PyTorch exports it, from `image` (1, 3, 224, 224) to `logits` (1, 1000)."""

    def write(path: Path) -> None:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            torch.onnx.export(
                resnet(name),
                (torch.zeros(1, 3, 224, 224),),
                path,
                input_names=["image"],
                output_names=["logits"],
                opset_version=17,
                dynamo=False,
            )

    return cached(f"{name}.onnx", write)


def resnet18_qdq() -> Path:
    """ResNet-18 from onnxruntime's static quantiser: uint8 data, and int8 weights per channel.

    The weights keep to seven bits, as onnxruntime advises, since its sums saturate on a CPU
    without VNNI.
    """
    from onnxruntime import quantization

    class Photographs(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._feeds = ({"image": photograph(name)} for name in PHOTOGRAPHS)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self._feeds, None)

    def write(path: Path) -> None:
        quantization.quantize_static(
            resnet_onnx("resnet18"),
            path,
            Photographs(),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )

    return cached("resnet18-qdq.onnx", write)


def photograph(name: str) -> np.ndarray:
    """The centre square of a photograph in `skimage.data`, as an ImageNet network's input."""
    pixels = getattr(skimage.data, name)()
    side = min(pixels.shape[:2])
    top, left = ((size - side) // 2 for size in pixels.shape[:2])
    square = skimage.transform.resize(pixels[top : top + side, left : left + side], (224, 224))
    normalised = (square - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], "float32")
