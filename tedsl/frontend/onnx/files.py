"""Reads a model's file, and the weights in it and beside it."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tedsl.errors import ModelError
from tedsl.frontend.onnx.external import external_stretches, tensors_in
from tedsl.frontend.onnx.wire import without_weights
from tedsl.ir.dtypes import SCALAR_NAMES
from tedsl.support.spill import Stretch, read_stretches


def load_model(path_or_proto: Any) -> onnx.ModelProto:
    """With all its weights in it."""
    model, weights = load_apart(path_or_proto)
    for each in (x for x in model.graph.initializer if x.name in weights):
        each.raw_data = weights[each.name].tobytes()
    return model


def load_apart(path_or_proto: Any) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model, and by name the contents of those initialisers that it is left without."""
    # What `torch.onnx.export` returns has one.
    path_or_proto = getattr(path_or_proto, "model_proto", path_or_proto)
    if isinstance(path_or_proto, onnx.ModelProto):
        return path_or_proto, {}
    if not isinstance(path_or_proto, str | os.PathLike):
        raise ModelError(
            f"the model is a {type(path_or_proto).__name__}",
            "pass a path, an onnx.ModelProto, or what torch.onnx.export returns",
        )
    path = Path(os.fsdecode(path_or_proto))
    try:
        return _loaded(path)
    except OSError as error:
        raise ModelError(f"cannot read `{path}`: {error.strerror}", "check the path") from None
    except DecodeError:
        raise ModelError(
            f"`{path}` is cut short, or is not an ONNX model", "download or export it again"
        ) from None


def bare_model(path: Path) -> tuple[onnx.ModelProto, dict[int, tuple[int, int]]]:
    """See `without_weights`. A pipe is read whole."""
    with path.open("rb") as file:
        size = path.stat().st_size if path.is_file() else 0
        rest, places = without_weights(file, size) if size else (file.read(), {})
    return onnx.ModelProto.FromString(rest), places


def external_files(path: Path) -> set[Path]:
    """Those that no output may be written over. A file that is no model has none."""
    try:
        model = bare_model(path)[0]
    except (OSError, DecodeError):
        return set()
    entries = (entry for tensor in tensors_in(model) for entry in tensor.external_data)
    return {path.parent / each.value for each in entries if each.key == "location"}


def _loaded(path: Path) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    model, places = bare_model(path)
    tensors = list(model.graph.initializer)
    found = [(tensors[at], Stretch(path, *place)) for at, place in places.items()]
    found += external_stretches(model, path)
    # Of two initialisers with one name, the last counts.
    named, weights = {each.name: each for each in tensors}, {}
    for (tensor, _), data in zip(found, read_stretches([x for _, x in found]), strict=True):
        is_own = id(named.get(tensor.name)) == id(tensor) and min(tensor.dims, default=1) > 0
        dtype = _plain_type(tensor) if is_own else None
        if dtype is not None and math.prod(tensor.dims) * dtype.itemsize == data.size:
            weights[tensor.name] = data.view(dtype).reshape(tensor.dims)
        else:
            tensor.raw_data = data.tobytes()
    return model, weights


def _plain_type(tensor: onnx.TensorProto) -> np.dtype[Any] | None:
    """The element type, if the tensor's bytes are simply an array of it."""
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or tensor.HasField("segment"):
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype if dtype.name in SCALAR_NAMES else None
