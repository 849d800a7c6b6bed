"""Reads an ONNX model, and checks what can be checked before its nodes are declared."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from tedsl import te
from tedsl.compute.tensor import ConstantOp
from tedsl.errors import ModelError, suggestion
from tedsl.frontend.graph.caches import Carried
from tedsl.frontend.graph.values import Edge, widened
from tedsl.frontend.onnx.element_types import as_array, dense_array, element_type
from tedsl.frontend.onnx.files import load_apart
from tedsl.frontend.onnx.functions import (
    FunctionKey,
    Opsets,
    function_key,
    kind_of,
    opsets_of,
    schema_of,
)
from tedsl.frontend.onnx.inputs import GivenShapes, Shape, declared_shapes, free_shape, input_shapes
from tedsl.frontend.onnx.operators import random
from tedsl.frontend.onnx.operators.table import BY_DEFINITION, OPERATORS
from tedsl.frontend.onnx.ordering import names_read, needed_nodes, subgraphs
from tedsl.ir.dtypes import as_dtype
from tedsl.ops.declaring.precision import PRECISIONS
from tedsl.support.limits import MODEL_CALL_DEPTH, MODEL_NODES
from tedsl.te import Tensor

_OLDEST_OPSET = 7


@dataclass(frozen=True)
class Constant:
    """An initialiser, and the element type that the model gives it."""

    tensor: Tensor
    element_type: str

    @staticmethod
    def of(array: np.ndarray, name: str, element_type: str) -> "Constant":
        return Constant(te.constant(array, name), element_type)

    @staticmethod
    def holding(array: np.ndarray, name: str) -> "Constant":
        """With no copy, for an array that nothing can change."""
        return Constant(ConstantOp(name, array, as_dtype(array.dtype)).outputs[0], array.dtype.name)

    def edge(self) -> Edge:
        return Edge(widened(self.tensor), self.element_type)

    def __reduce__(self) -> tuple[Any, ...]:
        assert isinstance(self.tensor.op, ConstantOp)
        return Constant.of, (self.tensor.op.array, self.tensor.name, self.element_type)


@dataclass(frozen=True)
class Source:
    """A graph's needed nodes, in order.

    `inputs` has the shapes to compile for, with None for a rank that is unknown. `declared` has
    those in the file, and `types` the element types, also for initialisers that may be overridden.
    """

    nodes: Sequence[onnx.NodeProto]
    opsets: Opsets
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    inputs: Mapping[str, Shape | None]
    declared: Mapping[str, Shape | None]
    types: Mapping[str, str]
    outputs: Sequence[str]
    constants: Mapping[str, Constant]
    # If the model draws random numbers: the initialiser, and input, that is added to seed them.
    seed: str | None
    precision: str = "float32"
    # What a session keeps, if this is a session's model.
    carried: Carried | None = None

    @property
    def shapes(self) -> dict[str, Shape]:
        """`inputs`, which must all be known."""
        for name in (name for name, shape in self.inputs.items() if shape is None):
            raise ModelError(
                f"the model does not say how many dimensions the input `{name}` has",
                f"give its shape, as in input_shapes={{{name!r}: [1, 3, 224, 224]}} "
                f'or --input-shapes "{name}:[1,3,224,224]"',
            )
        return {name: shape or () for name, shape in self.inputs.items()}

    def taking(self, ranks: Mapping[str, int]) -> "Source":
        """With these as inputs, each of this rank if the file does not say."""
        shapes = {name: self.declared[name] or free_shape(name, x) for name, x in ranks.items()}
        kept = {name: each for name, each in self.constants.items() if name not in ranks}
        return replace(self, inputs={**self.inputs, **shapes}, constants=kept)


def read_source(
    path_or_proto: Any, shapes: GivenShapes | None, precision: str = "float32"
) -> Source:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ModelError(
            f"there is no precision {precision!r:.60}", suggestion(precision, PRECISIONS)
        )
    model, weights = load_apart(path_or_proto)
    graph, opsets = model.graph, opsets_of(model)
    if not opsets or not graph.output:
        raise ModelError(
            f"the model has no {'outputs' if opsets else 'opset'}, so it is empty or cut short",
            "download or export it again",
        )
    outputs = list(dict.fromkeys(each.name for each in graph.output))
    stored = initialisers(graph)
    inputs = [x for x in graph.input if x.name not in stored or x.type.HasField("tensor_type")]
    nodes = needed_nodes(graph.node, {*stored, *(each.name for each in inputs)}, outputs)
    functions = {function_key(each): _detached(each) for each in model.functions}
    _check_opset(nodes, opsets)
    _refuse_unsupported(nodes, functions)
    read = {*outputs, *(name for node in nodes for name in names_read(node))}
    seed = None
    if _is_random([*nodes, *(node for each in functions.values() for node in each.node)]):
        taken = {
            *read,
            *stored,
            *(each.name for each in inputs),
            *(x for y in nodes for x in y.output),
        }
        seed = next(name for at in itertools.count() if (name := "seed" + "_" * at) not in taken)
        stored[seed] = onnx.numpy_helper.from_array(np.zeros((), "int64"), seed)
        inputs.append(onnx.helper.make_tensor_value_info(seed, onnx.TensorProto.INT64, ()))
        read.add(seed)
    declared = declared_shapes(inputs)
    given = input_shapes(declared, {} if shapes is None else shapes)
    # An initialiser that is listed as an input is one only if it is given a shape.
    defaults = stored.keys() - (shapes or ())
    return Source(
        [_detached(each) for each in nodes],
        opsets,
        functions,
        {name: shape for name, shape in given.items() if name not in defaults},
        declared,
        {x.name: element_type(x.type.tensor_type.elem_type, f"`{x.name}`") for x in inputs},
        outputs,
        {
            name: Constant.holding(weights[name], name) if name in weights else constant_of(each)
            for name, each in stored.items()
            if name in read and name in defaults
        },
        seed,
        precision,
    )


def _is_random(nodes: Iterable[onnx.NodeProto]) -> bool:
    inner = lambda node: any(_is_random(each.node) for each in subgraphs(node))
    return any(kind_of(each) in random.OPERATORS or inner(each) for each in nodes)


def initialisers(graph: onnx.GraphProto) -> dict[str, Any]:
    sparse = {each.values.name: each for each in graph.sparse_initializer}
    return {each.name: each for each in graph.initializer} | sparse


def constant_of(stored: onnx.TensorProto | onnx.SparseTensorProto) -> Constant:
    if isinstance(stored, onnx.TensorProto):
        array, described = as_array(stored), stored
    else:
        array, described = dense_array(stored), stored.values
    return Constant.of(array, described.name, element_type(described.data_type, described.name))


def _detached(proto: Any) -> Any:
    """A copy, which does not keep the whole model alive or change when the caller's does."""
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def _refuse_unsupported(
    nodes: Sequence[onnx.NodeProto], functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> None:
    """Lists every unsupported operator at once, and refuses functions that expand without end.

    A subgraph's operators are refused only when it is declared: a branch may never be taken.
    """
    missing = defaultdict(list)
    counts: dict[FunctionKey, int] = {}

    def count(body: Iterable[onnx.NodeProto], callers: list[FunctionKey], is_sure: bool) -> int:
        total = 0
        for node in body:
            key = function_key(node)
            total += 1 + sum(count(each.node, callers, False) for each in subgraphs(node))
            if key in callers or len(callers) > MODEL_CALL_DEPTH:
                raise ModelError(
                    f"the function `{kind_of(node)}` calls itself, or is nested over "
                    f"{MODEL_CALL_DEPTH} deep",
                    "ONNX does not allow recursion: unroll it, and export the model again",
                )
            if key in functions:
                if key not in counts:
                    function = functions[key]
                    inner = needed_nodes(function.node, function.input, function.output)
                    counts[key] = count(inner, [*callers, key], is_sure)
                total += counts[key]
            elif is_sure and kind_of(node) not in OPERATORS and kind_of(node) not in BY_DEFINITION:
                missing[kind_of(node)].append(node.name or ", ".join(node.output))
        return total

    if count(nodes, [], True) > MODEL_NODES:
        raise ModelError(
            f"with its functions expanded, the model has over {MODEL_NODES:,} nodes", "split it"
        )
    if missing:
        raise ModelError(
            "the model has operators that tedsl does not support",
            *(
                f"{kind}: `{names[0]}`" + (f" and {len(names) - 1} more" if names[1:] else "")
                for kind, names in sorted(missing.items())
            ),
            "export it without them, or cut them off with onnx.utils.extract_model",
        )


def _check_opset(nodes: Sequence[onnx.NodeProto], opsets: Opsets) -> None:
    """An older opset will do if none of the model's operators has changed since."""
    version, newest = opsets.get(""), onnx.defs.onnx_opset_version()
    standard = [each for each in nodes if kind_of(each) == each.op_type]
    if version is None and standard:
        raise ModelError(
            "the model has no opset for ONNX's operators, so it is cut short",
            "download or export it again",
        )
    if version is None or _OLDEST_OPSET <= version <= newest:
        return
    schemas = (schema_of(each, {"": _OLDEST_OPSET}) for each in standard)
    if version > newest or any(each is None or each.since_version > version for each in schemas):
        raise ModelError(
            f"the model has opset {version}, and tedsl reads {_OLDEST_OPSET} to {newest}",
            "upgrade onnx" if version > newest else "convert it with onnx.version_converter",
        )
