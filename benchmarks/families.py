"""The model families that people deploy, as ONNX files with an input for each.

`FAMILIES[name]()` and `INT8[name]()` give a path and a feed, for a batch of 1. A transformer's
batch and length are free in the file. `dynamo=True` asks for PyTorch's newer exporter, except of
MiniLM and the int8 models.
"""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download

import tedsl
from benchmarks import architectures, models

TOKENS = 128
_MINILM = "Xenova/all-MiniLM-L6-v2"


def _exported(name, make, feed, dynamo, free=None) -> Path:
    def write(path: Path) -> None:
        torch.manual_seed(0)
        network = make().eval()
        arguments = tuple(map(torch.from_numpy, feed.values()))
        options = {"opset_version": 17, "dynamic_axes": free and dict.fromkeys(feed, free)}
        if free:
            # A batch of 1 would be taken for a constant.
            arguments = tuple(torch.cat([each, each]) for each in arguments)
        if dynamo:
            options = {"dynamic_shapes": free and (free,) * len(feed), "external_data": False}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network, arguments, path, input_names=[*feed], dynamo=dynamo, **options
            )

    return models.cached(f"{name}{'-dynamo' if dynamo else ''}.onnx", write)


def _with_statistics(network, sample):
    """Gives the norms a sample's statistics, so that values neither vanish nor overflow."""
    for each in network.modules():
        if isinstance(each, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
            each.train().momentum = 1.0
            torch.nn.init.uniform_(each.weight, 0.5, 1.0)
            torch.nn.init.uniform_(each.bias, -0.1, 0.1)
    with torch.no_grad():
        network(torch.from_numpy(sample))
    return network


def _normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def _defined(make, shape, dynamo=False):
    feed = {"x": _normal(*shape)}
    prepared = lambda: _with_statistics(make().eval(), feed["x"])
    return _exported(make.__name__.lower(), prepared, feed, dynamo), feed


def _tokens():
    ids = np.random.default_rng(0).integers(1000, 20_000, (1, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


class _FirstOutput(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, attention_mask):
        return self.network(input_ids=input_ids, attention_mask=attention_mask)[0]


def _transformer(repository, kind, options, dynamo=False):
    def make():
        import transformers

        return _FirstOutput(getattr(transformers, kind).from_pretrained(repository, **options))

    name, free = repository.partition("/")[2], {0: "batch", 1: "length"}
    return _exported(name, make, _tokens(), dynamo, free), _tokens()


def _minilm(file_name):
    feed = _tokens() | {"token_type_ids": np.zeros((1, TOKENS), "int64")}
    return Path(hf_hub_download(_MINILM, f"onnx/{file_name}")), feed


def _int8_mobilenet_v2():
    source, feed = FAMILIES["MobileNetV2"]()
    # Weights of seven bits, since onnxruntime's sums saturate on a CPU without VNNI.
    target, samples = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", {"x": _normal(4, 3, 224, 224)}
    write = lambda path: onnx.save(tedsl.quantize_onnx(source, samples, target), path)
    return models.cached("mobilenet_v2-qdq.onnx", write), feed


def _image(make, size, channels=3):
    return functools.partial(_defined, make, (1, channels, size, size))


FAMILIES = {
    "DenseNet-121": _image(architectures.densenet121, 224),
    "MobileNetV2": _image(architectures.mobilenet_v2, 224),
    "SqueezeNet": _image(architectures.squeezenet, 224),
    "EfficientNet-B0": _image(architectures.efficientnet_b0, 224),
    "InceptionV3": _image(architectures.inception_v3, 299),
    "TinyYOLOv2": _image(architectures.tiny_yolo_v2, 416),
    "SSD": _image(architectures.Ssd, 300),
    "ResNet18-3D": functools.partial(_defined, architectures.resnet18_3d, (1, 3, 16, 112, 112)),
    "YOLOv4": _image(architectures.YoloV4, 416),
    "ArcFace": _image(architectures.arcface, 112),
    "Super-resolution": _image(architectures.super_resolution, 224, channels=1),
    "LSTM": functools.partial(_defined, architectures.Lstm, (100, 1, 256)),
    "DistilBERT": functools.partial(
        _transformer, "distilbert/distilbert-base-uncased", "AutoModel", {}
    ),
    "DistilGPT2": functools.partial(
        _transformer, "distilbert/distilgpt2", "AutoModelForCausalLM", {"use_cache": False}
    ),
    "MiniLM": functools.partial(_minilm, "model.onnx"),
}

INT8 = {
    "ResNet-18": lambda: (models.resnet18_qdq(), {"image": models.photograph("chelsea")}),
    "MobileNetV2": _int8_mobilenet_v2,
    "MiniLM": functools.partial(_minilm, "model_quantized.onnx"),
}
