"""Operators that are defined by other operators: a model's own functions, and ONNX's."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tedsl.errors import ModelError
from tedsl.frontend.onnx.ordering import subgraphs

Opsets = Mapping[str, int]
FunctionKey = tuple[str, str, str]


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def kind_of(node: onnx.NodeProto) -> str:
    """An operator's name, after its domain unless that is the standard one."""
    return f"{domain_of(node)}.{node.op_type}".removeprefix(".")


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(each): each.version for each in proto.opset_import}


def function_key(proto: onnx.NodeProto | onnx.FunctionProto) -> FunctionKey:
    name = proto.op_type if isinstance(proto, onnx.NodeProto) else proto.name
    return domain_of(proto), name, proto.overload


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> onnx.defs.OpSchema | None:
    domain = domain_of(node)
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(domain, 1), domain)
    except onnx.defs.SchemaError:
        return None


def standard_function(
    schema: Any, node: onnx.NodeProto, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """The newest body that ONNX gives an operator, for these attributes and input types."""
    if schema.has_context_dependent_function:
        text = schema.get_context_dependent_function_with_opset_version(
            max(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    else:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise ModelError("ONNX does not define it for these attributes and inputs")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(each for each in defaults if each.type)
    return function


def body_for(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes, with the call's attributes, and without the inputs that it omits."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(
            f"it has {len(call.input)} inputs and {len(call.output)} outputs, and the function "
            f"has {len(function.input)} and {len(function.output)}",
            "export the model again",
        )
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    present = {name for name, own in zip(function.input, call.input, strict=False) if own}
    omitted = set(function.input) - present

    def resolve(node: onnx.NodeProto) -> None:
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for graph in subgraphs(node):
            for inner in graph.node:
                resolve(inner)
        for at, attribute in reversed(list(enumerate(node.attribute))):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                del node.attribute[at]

    nodes = [onnx.NodeProto.FromString(each.SerializeToString()) for each in function.node]
    for node in nodes:
        resolve(node)
    return nodes
