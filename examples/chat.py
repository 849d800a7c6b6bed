# needs: network
"""Chats with SmolLM2-135M in 4 bits. Each argument is one of your turns.

Run it with the `bench` extra installed. The first run downloads the model from Hugging Face.
"""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tedsl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from benchmarks.sequences import PAST, SMOL, smol

CAPACITY, LONGEST_REPLY = 2048, 120

model = tedsl.compile_onnx(tedsl.quantize_onnx(smol(1, 1)[0], bits=4))
# Every output after the logits is a layer's keys or values. The session keeps them in place.
session = model.session(CAPACITY, carry=dict(zip(model.output_names[1:], PAST, strict=True)))
tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
END = tokenizer.token_to_id("<|im_end|>")


def next_token(ids):
    total = session.length + len(ids)
    inputs = {"ids": [ids], "mask": [[1] * total], "positions": [range(session.length, total)]}
    (logits,) = session.run({name: np.int64(each) for name, each in inputs.items()}).values()
    return int(logits.argmax())


def reply(question):
    before = "<|im_end|>\n" if session.length else ""
    prompt = f"{before}<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    tokens = [next_token(tokenizer.encode(prompt).ids)]
    while tokens[-1] != END and len(tokens) < LONGEST_REPLY:
        tokens.append(next_token(tokens[-1:]))
    return tokenizer.decode(tokens)


for question in sys.argv[1:] or ["What is the capital of France?"]:
    print(f"> {question}\n{(answer := reply(question))}")
assert sys.argv[1:] or "Paris" in answer
