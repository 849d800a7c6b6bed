"""llama.cpp in Q4_0, on a network of SmolLM2-135M's shape. Its weights do not affect its speed."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks import models

_WIDTH, _KEYS, _HIDDEN, _LAYERS, _WORDS = 576, 192, 1536, 30, 49152
_LAYER = {
    **dict.fromkeys(("attn_norm", "ffn_norm"), (_WIDTH,)),
    **dict.fromkeys(("attn_q", "attn_output"), (_WIDTH, _WIDTH)),
    **dict.fromkeys(("attn_k", "attn_v"), (_KEYS, _WIDTH)),
    **dict.fromkeys(("ffn_gate", "ffn_up"), (_HIDDEN, _WIDTH)),
    "ffn_down": (_WIDTH, _HIDDEN),
}
_SETTINGS = {
    "context_length": 8192,
    "embedding_length": _WIDTH,
    "feed_forward_length": _HIDDEN,
    "block_count": _LAYERS,
    "head_count": 9,
    "head_count_kv": 3,
    "layer_norm_rms_eps": 1e-5,
    "vocab_size": _WORDS,
    "tokenizer_model": "none",
}
_SILENT = llama_cpp.llama_log_callback(lambda *_: None)


def _write(path: Path) -> None:
    writer, rng, kind = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), "Q4_0"
    for name, value in _SETTINGS.items():
        getattr(writer, f"add_{name}")(value)
    shapes = {f"blk.{at}.{name}": x for at in range(_LAYERS) for name, x in _LAYER.items()}
    for name, shape in {"token_embd": (_WORDS, _WIDTH), "output_norm": (_WIDTH,), **shapes}.items():
        form = gguf.GGMLQuantizationType[kind if shape[1:] else "F32"]
        values = gguf.quantize(rng.normal(0, 0.03, shape).astype("float32"), form)
        writer.add_tensor(f"{name}.weight", values, raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """It has what the benchmark uses of a session."""

    def __init__(self, threads: int, capacity: int) -> None:
        llama_cpp.llama_log_set(_SILENT, ctypes.c_void_p())
        path = bytes(models.cached("smollm2-shaped.gguf", _write))
        model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = capacity, threads, threads
        self._context = llama_cpp.llama_init_from_model(model, options)

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)

    def read(self, ids: list[int]) -> None:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp returned {status}")
        llama_cpp.llama_synchronize(self._context)
