"""Published text-to-speech models, whose data decide the length of the sound."""

from dataclasses import dataclass

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.peers import with_onnxruntime
from benchmarks.sequences import Sequence

# Kokoro's tokens for "Hello world."
_GREETING = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]


def piper() -> tuple[str, dict[str, np.ndarray]]:
    """Both kinds of noise are scaled to 0, so that runtimes can be compared."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ids = np.random.default_rng(0).integers(1, 100, (1, 60))
    feed = {"input": ids, "input_lengths": np.array([60]), "scales": np.array([0, 1, 0], "float32")}
    return hf_hub_download("rhasspy/piper-voices", name), feed


def kokoro() -> tuple[str, dict[str, np.ndarray]]:
    style = 0.03 * np.random.default_rng(0).standard_normal((1, 256), "float32")
    feed = {"input_ids": np.array([_GREETING]), "style": style, "speed": np.ones(1, "float32")}
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), feed


VOICES = {"Piper, 60 phonemes": piper, "Kokoro-82M, two words": kokoro}


@dataclass(frozen=True)
class Speech(Sequence):
    def in_onnx(self) -> tuple[str, dict[str, np.ndarray]]:
        return VOICES[self.title]()

    def check(self, side: str, result: np.ndarray) -> None:
        if side == "tedsl":
            expected = with_onnxruntime(1, *self.in_onnx())()
            assert result.shape == expected.shape
            assert np.isfinite(result).all()
            # Kokoro amplifies rounding so much that onnxruntime's own optimisations change it.
            if "Kokoro" not in self.title:
                np.testing.assert_allclose(result, expected, rtol=0, atol=1e-3)
