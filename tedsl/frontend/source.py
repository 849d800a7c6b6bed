"""Reads an ONNX model, checks it, and fixes the shapes of its inputs."""

import math
import numbers
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from tedsl import te
from tedsl.errors import ModelError, suggestion
from tedsl.frontend.element_types import as_array, element_type
from tedsl.frontend.operators.table import OPERATORS
from tedsl.te import Tensor

_OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
# Shape inference reads the contents of initialisers no larger than this.
_SMALL = 64


@dataclass(frozen=True)
class Source:
    """A checked graph. `inputs` has each one's shape, and `types` every value's element type."""

    nodes: Sequence[onnx.NodeProto]
    opset: int
    inputs: Mapping[str, tuple[int, ...]]
    outputs: Sequence[str]
    constants: Mapping[str, Tensor]
    types: Mapping[str, str]


def read_source(path_or_proto: Any, input_shapes: Mapping[str, Sequence[int]] | None) -> Source:
    model = _load(path_or_proto)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    graph = model.graph
    _refuse_unsupported(graph.node)
    opset = _opset(model)
    outputs = list(dict.fromkeys(each.name for each in graph.output))
    read = {*outputs, *(name for node in graph.node for name in node.input)}
    initialisers = {each.name: each for each in graph.initializer}
    constants = {name: _constant(each) for name, each in initialisers.items() if name in read}
    inputs = [each for each in graph.input if each.name not in initialisers]
    shapes = _fixed_shapes(inputs, input_shapes or {})
    checked = _checked(graph, opset, inputs, shapes)
    types = {
        each.name: element_type(each.type.tensor_type.elem_type, f"`{each.name}`")
        for each in (*checked.input, *checked.value_info)
        if each.name in read or each.name in shapes
    }
    for name in outputs:
        if name not in types:
            raise ModelError(f"no node makes the output `{name}`", suggestion(name, types))
    return Source(checked.node, opset, shapes, outputs, constants, types)


def _load(path_or_proto: Any) -> onnx.ModelProto:
    if isinstance(path_or_proto, onnx.ModelProto):
        return path_or_proto
    if not isinstance(path_or_proto, str | os.PathLike):
        raise ModelError(
            f"the model is a {type(path_or_proto).__name__}", "pass a path or an onnx.ModelProto"
        )
    path = os.fsdecode(path_or_proto)
    try:
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise ModelError(f"cannot read `{path}`: {error.strerror}", "check the path") from None
    except DecodeError:
        raise ModelError(
            f"`{path}` is cut short, or is not an ONNX model", "download or export it again"
        ) from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(
            f"cannot read the external data of `{path}`",
            str(error),
            "keep the whole data file in the model's folder, under the name that it was saved with",
        ) from None


def _refuse_unsupported(nodes: Sequence[onnx.NodeProto]) -> None:
    missing = defaultdict(list)
    for node in nodes:
        kind = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        if kind not in OPERATORS:
            missing[kind].append(node.name or ", ".join(node.output))
    if missing:
        raise ModelError(
            "the model has operators that tedsl does not support",
            *(
                f"{kind}: `{names[0]}`" + (f" and {len(names) - 1} more" if names[1:] else "")
                for kind, names in sorted(missing.items())
            ),
            "export it without them, or cut them off with onnx.utils.extract_model",
        )


def _opset(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS]
    newest = onnx.defs.onnx_opset_version()
    if not versions or not model.graph.output:
        raise ModelError(
            f"the model has no {'outputs' if versions else 'opset'}, so it is empty or cut short",
            "download or export it again",
        )
    if not _OLDEST_OPSET <= versions[0] <= newest:
        raise ModelError(
            f"the model has opset {versions[0]}, and tedsl reads {_OLDEST_OPSET} to {newest}",
            "upgrade onnx" if versions[0] > newest else "convert it with onnx.version_converter",
        )
    return int(versions[0])


def _constant(tensor: onnx.TensorProto) -> Tensor:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(
            f"the data of `{tensor.name}` is in an external file that has not been loaded",
            "pass the model's path instead",
        )
    return te.constant(as_array(tensor), tensor.name)


def _fixed_shapes(
    inputs: Sequence[onnx.ValueInfoProto], given: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    """A named dimension that is given for one input holds for the others too."""
    if not isinstance(given, Mapping):
        raise ModelError(f"input_shapes is {given!r}", 'give a dict, such as {"x": [1, 3, 8, 8]}')
    for each in inputs:
        if not each.type.HasField("tensor_type"):
            raise ModelError(f"the input `{each.name}` is not a tensor", "make it a plain tensor")
    declared = {each.name: each.type.tensor_type for each in inputs}
    named: dict[str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise ModelError(f"the model has no input `{name}`", suggestion(name, declared))
        is_valid = isinstance(shape, tuple | list) and all(
            isinstance(each, numbers.Integral) and int(each) >= 0 for each in shape
        )
        dims = declared[name].shape.dim
        if not is_valid or (declared[name].HasField("shape") and len(shape) != len(dims)):
            raise ModelError(
                f"the shape given for `{name}` is {shape!r}",
                f"give a whole number for each of its dimensions, {_written(dims)}",
            )
        named.update((dim.dim_param, size) for dim, size in zip(dims, shape, strict=False))
    named.pop("", None)
    shapes = {}
    for name, kind in declared.items():
        sizes = [
            dim.dim_value if dim.HasField("dim_value") else named.get(dim.dim_param, -1)
            for dim in kind.shape.dim
        ]
        if name not in given and (not kind.HasField("shape") or min(sizes, default=0) < 0):
            example = [each if each >= 0 else 1 for each in sizes] or [1, 3, 224, 224]
            raise ModelError(
                f"the shape of the input `{name}` is not fixed: {_written(kind.shape.dim)}",
                f"give it, as in input_shapes={{{name!r}: {example}}} "
                f'or --input-shapes "{name}:{example}"',
            )
        shapes[name] = tuple(map(int, given.get(name, sizes)))
    return shapes


def _written(dims: Sequence[Any]) -> str:
    sizes = (dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in dims)
    return f"[{', '.join(map(str, sizes))}]"


def _checked(
    graph: onnx.GraphProto,
    opset: int,
    inputs: Sequence[onnx.ValueInfoProto],
    shapes: Mapping[str, Sequence[int]],
) -> onnx.GraphProto:
    """The graph with every value's type, from a copy without weights, which may pass 2 GB.

    The copy lists no outputs either: their declared shapes need not hold for the shapes given.
    """
    describe = onnx.helper.make_tensor_value_info
    described = [describe(x.name, x.type.tensor_type.elem_type, shapes[x.name]) for x in inputs]
    described += [describe(each.name, each.data_type, each.dims) for each in graph.initializer]
    small = [each for each in graph.initializer if math.prod(each.dims) <= _SMALL]
    skeleton = onnx.helper.make_model(
        onnx.helper.make_graph(graph.node, "model", described, [], small),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    for node in skeleton.graph.node:
        node.domain = ""
    try:
        onnx.checker.check_model(skeleton)
        return onnx.shape_inference.infer_shapes(skeleton, check_type=True, strict_mode=True).graph
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise ModelError(
            "the model is not valid ONNX for these input shapes",
            " ".join(str(error).split("\n\n")[0].splitlines()[:2]),
            "check the input shapes, or export it again",
        ) from None
