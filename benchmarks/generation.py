"""SmolLM2-135M in 4 bits: its speed beside llama.cpp's, and its perplexity."""

import codecs
import contextlib
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import scipy.special
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tokenizers import Tokenizer

import tedsl
from benchmarks import models, sequences
from benchmarks.llama import Llama
from benchmarks.report import table
from tedsl.target.host import usable_cpus

_CAPACITY, _STEPS, _ROUNDS = 1024, 20, 3


class _Ours:
    def __init__(self, path: Path) -> None:
        outputs = [each.name for each in onnx.load(path).graph.output]
        carry = dict(zip(outputs[1:], sequences.PAST, strict=True))
        self._session = tedsl.compile_onnx(path).session(_CAPACITY, carry)
        self.reset = self._session.reset

    def read(self, ids: list[int]) -> np.ndarray:
        return next(iter(self._session.run(_feed(ids, self._session.length)).values()))


def _feed(ids: list[int], start: int) -> dict[str, np.ndarray]:
    places = np.arange(start, start + len(ids))[None]
    return {
        "ids": np.int64([ids]),
        "mask": np.ones((1, start + len(ids)), "int64"),
        "positions": places,
    }


def _in_onnxruntime(path: Path) -> Callable[[list[int]], np.ndarray]:
    session, empty = onnxruntime.InferenceSession(path), sequences.smol(1, 0)[1]
    past = {name: empty[name] for name in sequences.PAST}

    def read(ids: list[int]) -> np.ndarray:
        logits, *present = session.run(None, _feed(ids, past[sequences.PAST[0]].shape[2]) | past)
        past.update(zip(sequences.PAST, present, strict=True))
        return logits

    return read


def _by_onnxruntime(source: Path, path: Path) -> None:
    settings = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(onnx.load(source), **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _text() -> list[int]:
    """The Zen of Python, and the start of Python's licence."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this

    licence = Path(io.__file__).with_name("LICENSE.txt").read_text()
    tokenizer = Tokenizer.from_file(hf_hub_download(sequences.SMOL, "tokenizer.json"))
    return tokenizer.encode(codecs.decode(this.s, "rot13") + "\n\n" + licence).ids[:_CAPACITY]


def _perplexity(read: Callable[[list[int]], np.ndarray], ids: list[int]) -> float:
    scores = (scipy.special.log_softmax(read([each]).ravel()) for each in ids[:-1])
    return float(np.exp(-np.mean([x[at] for x, at in zip(scores, ids[1:], strict=True)])))


def _rates(side: Any) -> list[float]:
    """Tokens a second: decoding after 16 and after 512, and reading those 512."""

    def seconds(count: int) -> float:
        ids, start = [*range(100, 100 + count)], time.perf_counter()
        side.read(ids)
        return time.perf_counter() - start

    found = []
    for length in (16, 512):
        side.reset()
        prompt = length / seconds(length)
        found.append(1 / np.median([seconds(1) for _ in range(_STEPS)]))
    return [*found, prompt]


def measure() -> str:
    source = sequences.smol(1, 1)[0]
    write = lambda path: onnx.save(tedsl.quantize_onnx(source, bits=4), path)
    ours, rows = _Ours(models.cached("smollm2-4.onnx", write)), []
    for threads in sorted({1, usable_cpus()}):
        tedsl.set_num_threads(threads)
        sides = ours, Llama(threads, _CAPACITY)
        own, peer = np.max([[*map(_rates, sides)] for _ in range(_ROUNDS)], axis=0)
        cells = (
            f"{a:.0f} against {b:.0f}: **{a / b:.2f}x**" for a, b in zip(own, peer, strict=True)
        )
        rows.append([threads, *cells])
    theirs = models.cached("smollm2-4-onnxruntime.onnx", lambda x: _by_onnxruntime(source, x))
    ours.reset()
    readers = _in_onnxruntime(source), ours.read, _in_onnxruntime(theirs)
    exact, own, peer = (_perplexity(each, _text()) for each in readers)
    return (
        table(["threads", "decoding at 16", "decoding at 512", "a prompt of 512"], rows)
        + f"\n\nIts perplexity is {own:.2f}, beside {exact:.2f} in float32 and {peer:.2f} with"
        + " onnxruntime's 4-bit quantiser."
    )
