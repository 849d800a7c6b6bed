# needs: network
"""Compiles a pretrained ResNet-18, and asks it what is in a photograph.

Run it with the `bench` extra installed. The first run downloads the weights from Hugging Face.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

import tedsl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from benchmarks.models import photograph, resnet_onnx

EGYPTIAN_CAT = 285  # among ImageNet's thousand classes

# PyTorch exports the network, and tedsl makes one kernel of it, with the weights inside.
path = resnet_onnx("resnet18")
model = tedsl.compile_onnx(path)
memory = model.memory
print(f"activations: {memory.workspace_bytes:,} bytes, down from {memory.unplanned_bytes:,}")

# Chelsea is the cat who comes with scikit-image.
inputs = {"image": photograph("chelsea")}
logits = model.run(inputs)["logits"][0]
chances = np.exp(logits) / np.exp(logits).sum()
for label in np.argsort(-chances)[:3]:
    print(f"class {label}: {chances[label]:.1%}")

print("the slowest layers:")
for layer, seconds in sorted(model.profile(inputs).items(), key=lambda pair: -pair[1])[:3]:
    print(f"{seconds * 1e3:8.2f} ms  {layer}")

(expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
assert np.abs(logits - expected[0]).max() < 1e-3
assert logits.argmax() == EGYPTIAN_CAT
print("It is an Egyptian cat, and onnxruntime agrees.")
