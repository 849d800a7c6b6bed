"""From an ONNX graph to one graph of tensor expressions, and to a model that can be run."""
