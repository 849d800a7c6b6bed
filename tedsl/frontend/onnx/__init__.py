"""Decodes an ONNX file, and declares its nodes with `tedsl.ops`."""
