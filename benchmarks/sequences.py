"""Pretrained models of text and speech, each built once for any length, beside onnxruntime."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from benchmarks import families, models
from benchmarks.jobs import OnnxPeers
from benchmarks.peers import Run, with_onnxruntime

SMOL, _LAYERS, _HEADS, _DEPTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 3, 64
PAST = [f"past.{at}" for at in range(2 * _LAYERS)]

Source = tuple[Path, dict[str, np.ndarray]]


class _Forward(torch.nn.Module):
    def __init__(self, network: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.network, *inputs)


def _exported(name: str, make: Callable[[], Any], feed: Any, free: Any) -> Path:
    def write(path: Path) -> None:
        example = tuple(map(torch.from_numpy, feed.values()))
        options = {"input_names": [*feed], "dynamic_axes": free, "opset_version": 17}
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(make().eval(), example, path, dynamo=False, **options)

    return models.cached(f"{name}.onnx", write)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def smol(count: int, cached: int) -> Source:
    """The logits after `count` tokens, and the keys and values of those and the `cached` ones."""
    import transformers

    def step(network: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache()
        for at in range(_LAYERS):
            cache.update(*past[2 * at : 2 * at + 2], at)
        found = network(ids, mask, positions, cache, use_cache=True, logits_to_keep=1)
        return found.logits, *(x for each in cache.layers for x in (each.keys, each.values))

    def feed(new: int, old: int) -> dict[str, np.ndarray]:
        ids, mask = np.arange(old, old + new)[None], np.ones((1, old + new), "int64")
        past = dict(zip(PAST, _normal(len(PAST), 1, _HEADS, old, _DEPTH), strict=True))
        return {"ids": ids + 100, "mask": mask, "positions": ids, **past}

    load = lambda: transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    free = {"ids": {1: "new"}, "mask": {1: "all"}, "positions": {1: "new"}}
    free |= {name: {2: "old"} for name in PAST}
    return _exported("smollm2", lambda: _Forward(load(), step), feed(4, 5), free), feed(
        count, cached
    )


def whisper(count: int) -> Source:
    import transformers

    def decode(network: Any, ids: Any, heard: Any) -> Any:
        found = network.model.decoder(ids, torch.ones_like(ids), heard, use_cache=False)
        return network.proj_out(found[0])

    load = lambda: transformers.WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny"
    )
    feed = lambda size: {"ids": np.arange(100, 100 + size)[None], "heard": _normal(1, 1500, 384)}
    make = lambda: _Forward(load(), decode)
    return _exported("whisper-decoder", make, feed(5), {"ids": {1: "length"}}), feed(count)


def minilm_at_opset_21(count: int) -> Source:
    """The converter wraps each softmax in a flatten and a reshape."""
    source, feed = families.FAMILIES["MiniLM"]()
    write = lambda path: onnx.save(
        onnx.version_converter.convert_version(onnx.load(source), 21), path
    )
    longer = {name: np.resize(each, (1, count)) for name, each in feed.items()}
    return models.cached("minilm-21.onnx", write), longer


SOURCES: dict[str, Callable[[], Source]] = {
    "SmolLM2-135M, a prompt of 512": lambda: smol(512, 0),
    "SmolLM2-135M, a token after 512": lambda: smol(1, 512),
    "Whisper-tiny's decoder, 64 tokens": lambda: whisper(64),
    "MiniLM at opset 21, 512 tokens": lambda: minilm_at_opset_21(512),
}


@dataclass(frozen=True)
class Sequence(OnnxPeers):
    title: str
    sides = ("tedsl", "onnxruntime")

    def __str__(self) -> str:
        return self.title

    def in_onnx(self) -> tuple[str, dict[str, np.ndarray]]:
        path, feed = SOURCES[self.title]()
        return str(path), feed

    def check(self, side: str, result: np.ndarray) -> None:
        if side == "tedsl":
            expected = with_onnxruntime(1, *self.in_onnx())()
            # A random cache amplifies rounding: onnxruntime is 3e-5 of the range from float64.
            np.testing.assert_allclose(result, expected, rtol=0, atol=5e-4 * np.ptp(expected))

    def tedsl(self, threads: int) -> Run:
        import tedsl

        path, feed = self.in_onnx()
        model = tedsl.compile_onnx(path)
        tedsl.set_num_threads(threads)
        return lambda: next(iter(model.run(feed).values()))
