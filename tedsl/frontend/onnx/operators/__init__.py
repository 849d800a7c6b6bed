"""What each ONNX operator declares. `table.py` lists them."""
