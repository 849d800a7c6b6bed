# needs: network
"""Embeds sentences of different lengths with one compiled MiniLM, and finds those that are alike.

It downloads the model, and needs `pip install ".[onnx]" huggingface_hub "tokenizers<1"`.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tedsl

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()

# The file names its batch and its length, so this one kernel takes any of either.
model = tedsl.compile_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
print("inputs:", model.input_shapes)


def embed(sentences):
    """A unit vector for each sentence: the mean over its tokens."""
    encoded = tokenizer.encode_batch(sentences)
    ids = np.array([each.ids for each in encoded], "int64")
    mask = np.array([each.attention_mask for each in encoded], "int64")
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sums = (model.run(inputs)["last_hidden_state"] * mask[:, :, None]).sum(1)
    print(f"embedded {len(ids)} x {ids.shape[1]} tokens")
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


passages = [
    "The cat sleeps on the windowsill.",
    "Splitting a loop into tiles keeps a matrix product's operands in the cache.",
    "Knead the dough for ten minutes, then leave it somewhere warm until it has doubled in size.",
]
vectors = embed(passages)

for question, answer in {
    "Where is the kitten?": 0,
    "How do I go about baking my own bread?": 2,
}.items():
    similarities = vectors @ embed([question])[0]
    print(f"{question} -> {passages[similarities.argmax()]} ({similarities.max():.2f})")
    assert similarities.argmax() == answer

# Padding in a batch does not change a sentence's vector.
assert np.allclose(embed(passages[:1])[0], vectors[0], atol=1e-5)
