"""The files beside a model that hold its weights."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from tedsl.errors import ModelError
from tedsl.support.spill import Stretch


def external_stretches(
    model: onnx.ModelProto, path: Path
) -> Iterator[tuple[onnx.TensorProto, Stretch]]:
    """Where each tensor's bytes are, for the model at `path`. The tensor then no longer says so.

    A file must really be under the model's folder or, if the model is a link, under the folder that
    it is really in. That is how Hugging Face's cache is laid out. Anywhere else, a model from a
    stranger could put any of the user's files into a library.
    """
    homes = path.parent.resolve(), path.resolve().parent
    for tensor in filter(onnx.external_data_helper.uses_external_data, tensors_in(model)):
        entries = {each.key: each.value for each in tensor.external_data}
        location = entries.get("location", "")
        try:
            real = Path(os.path.realpath(path.parent / location, strict=True))
            if not any(map(real.is_relative_to, homes)):
                raise ValueError(f"it is really `{real}`, which is outside the model's folder")
            stretch = _stretch(real, int(entries.get("offset") or 0), entries.get("length"))
        except (OSError, ValueError) as error:
            raise ModelError(
                f"cannot read the external data of `{path}`",
                f"`{tensor.name}` is in `{location}`: {getattr(error, 'strerror', None) or error}",
                "copy the whole data file into the model's folder, under that name",
            ) from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
        yield tensor, stretch


def _stretch(path: Path, offset: int, length: str | None) -> Stretch:
    if not path.is_file():
        raise ValueError("that is not a file")
    size = path.stat().st_size
    count = int(length) if length else size - offset
    if min(offset, count) < 0 or offset + count > size:
        raise ValueError(f"it has {size:,} bytes, and the tensor has {count:,} from {offset:,}")
    with path.open("rb"):
        return Stretch(path, offset, count)


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initialisers and attributes, in subgraphs and functions too."""
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.NodeProto) and not message.attribute:
            continue
        if isinstance(message, onnx.TensorProto):
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending += [value] if isinstance(value, Message) else value
