"""DFT and STFT."""

from tedsl import ops
from tedsl.frontend.graph.values import Value
from tedsl.frontend.onnx.node import Node
from tedsl.ops.declaring.requirements import fixed
from tedsl.ops.moving.movement import reshaped


def dft(node: Node) -> Value:
    get = node.attributes.get
    axis = node.attributes["axis"] if "axis" in node.attributes else (node.integers(2) or [-2])[0]
    length = next(iter(node.integers(1) or ()), None)
    return ops.dft(node.tensor(0), length, axis, bool(get("inverse")), bool(get("onesided")))


def stft(node: Node) -> Value:
    x, window, (step,) = node.tensor(0), node.optional_tensor(2), node.integers(1) or [0]
    x = x if x.ndim == 3 else reshaped(x, (*x.shape, 1))
    whole = x.shape[1] if window is None else window.shape[0]
    (length,) = node.integers(3) or [fixed(whole, "a frame")]
    return ops.stft(x, length, step, window, bool(node.attributes["onesided"]))
