"""Finds the files beside a model that hold its weights, so that no output is written over them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message


def external_files(path: Path) -> set[Path]:
    """There are none for a file that is no model: reading it properly says what is wrong."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception:
        return set()
    entries = (entry for tensor in _tensors(model) for entry in tensor.external_data)
    return {path.parent / each.value for each in entries if each.key == "location"}


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initialisers and attributes, in subgraphs and functions too."""
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending += [value] if isinstance(value, Message) else value
