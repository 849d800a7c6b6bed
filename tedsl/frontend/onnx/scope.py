"""Declares the nodes of a graph in order: the model's own, a subgraph's or a function's."""

import math
import os
from collections import ChainMap, Counter
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from tedsl.errors import DeclarationError, LimitError, ModelError, NotANumberError
from tedsl.frontend.graph.needs import ContentsNeeded, NodeError, NodeMisfit, SizeNeeded
from tedsl.frontend.graph.regions import Region
from tedsl.frontend.graph.values import Edge, Operand, Reshaped, map_tensors, tensors_of, widened
from tedsl.frontend.onnx import repeats
from tedsl.frontend.onnx.element_types import element_type, type_code
from tedsl.frontend.onnx.functions import (
    FunctionKey,
    Opsets,
    body_for,
    domain_of,
    function_key,
    kind_of,
    opsets_of,
    schema_of,
    standard_function,
)
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.table import BY_DEFINITION, OPERATORS
from tedsl.frontend.onnx.ordering import names_read, needed_nodes, subgraphs
from tedsl.frontend.onnx.source import constant_of, initialisers
from tedsl.ops.declaring import requirements
from tedsl.ops.declaring.checks import Refused, reads_inputs
from tedsl.ops.declaring.folding import folded
from tedsl.ops.declaring.requirements import Misfit, NotFixed
from tedsl.ops.declaring.tunable import noting_calls
from tedsl.te import Tensor

# What a malformed node can raise, in NumPy or in a declaration.
_MALFORMED = (
    ModelError, DeclarationError, LimitError, ValueError, IndexError, KeyError, TypeError,
    ArithmeticError, MemoryError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError,
)  # fmt: skip


@dataclass(frozen=True)
class Step:
    """A declared node's shapes: those of its first input and its first output."""

    layer: str
    kind: str
    before: Sequence[Any]
    after: Sequence[Any]


@dataclass(frozen=True)
class Scope:
    """The values in sight. `functions`, `steps` and `sizes` are shared by the whole network.

    If `owner` is set, the nodes define that layer, and their stages are named after it. `copies` is
    how many times the loops around them are unrolled.
    """

    edges: MutableMapping[str, Edge]
    opsets: Opsets
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    region: Region
    steps: list[Step] = field(default_factory=list)
    owner: str | None = None
    copies: int = 1
    # What random numbers depend on: the model's seed, and the step of each loop around.
    seeds: Sequence[Any] = ()
    # The lists of sizes that nodes have made, by `repeats.key_of`.
    sizes: dict[Hashable, Edge] = field(default_factory=dict)

    def at_step(self, number: Any) -> "Scope":
        return replace(self, seeds=(*self.seeds, number))

    def copied(self, count: int) -> "Scope":
        return replace(self, copies=self.copies * count)

    def within(self, region: Region, edges: Mapping[str, Edge]) -> "Scope":
        return replace(self, region=region, edges=dict(edges))

    def declare(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Edge]:
        """Declares nodes that are in order, and returns these values."""
        readers = Counter([*outputs, *(name for each in nodes for name in names_read(each))])
        makers: dict[str, Node] = {}
        for proto in nodes:
            first = proto.input[0] if proto.input else ""
            wanted = {at for at, name in enumerate(proto.output) if name and readers[name]}
            maker = makers.get(first) if readers[first] == 1 else None
            makers[proto.output[0]] = self._declare_node(proto, wanted, maker)
        return [self.edges[name] for name in outputs]

    def subgraph(self, graph: onnx.GraphProto, arguments: Sequence[Edge]) -> list[Edge]:
        """The outputs of a branch or a loop's body, which can read this scope's values."""
        stored = {name: constant_of(each) for name, each in initialisers(graph).items()}
        names = [each.name for each in graph.input if each.name not in stored]
        if len(names) != len(arguments):
            raise ModelError(f"its subgraph takes {len(names)} inputs, and gets {len(arguments)}")
        own = {name: each.edge() for name, each in stored.items()}
        edges = ChainMap(own | dict(zip(names, arguments, strict=True)), self.edges)
        outputs = [each.name for each in graph.output]
        return replace(self, edges=edges).declare(needed_nodes(graph.node, edges, outputs), outputs)

    def apply(
        self, layer: str, kind: str, operands: Sequence[Operand | None], attributes: dict[str, Any]
    ) -> Operand:
        edges = {f"x{at}": edge_of(x) for at, x in enumerate(operands) if x is not None}
        names = ["" if each is None else f"x{at}" for at, each in enumerate(operands)]
        proto = onnx.helper.make_node(kind, names, ["y"], **attributes)
        inner = replace(self, edges=edges, opsets={"": onnx.defs.onnx_opset_version()}, owner=layer)
        return inner.declare([proto], ["y"])[0].operand

    def _declare_node(self, proto: onnx.NodeProto, wanted: set[int], maker: Node | None) -> Node:
        layer = self.owner or self.region.host.layers.unique(
            proto.name or f"{proto.op_type}:{proto.output[0]}"
        )
        edges = [self.edges[name] if name else None for name in proto.input]
        schema = None if function_key(proto) in self.functions else schema_of(proto, self.opsets)
        operands = [each.operand if each else None for each in edges]
        types = [each.element_type if each else None for each in edges]
        node = Node(layer, proto, schema, self, operands, types, [], wanted, maker)
        key = repeats.key_of(node) if wanted == {0} else None
        if key in self.sizes:
            self.edges[proto.output[0]] = self.sizes[key]
            result = self.sizes[key].operand
        else:
            result = self._declare_anew(node, edges)
            if key is not None and repeats.holds_sizes(self.edges[proto.output[0]].operand):
                self.sizes[key] = self.edges[proto.output[0]]
        if self.owner is None and operands and operands[0] is not None and result is not None:
            shapes = (getattr(each, "shape", ()) for each in (operands[0], result))
            self.steps.append(Step(layer, proto.op_type, *shapes))
        return node

    def _declare_anew(self, node: Node, edges: Sequence[Edge | None]) -> Any:
        """Returns its first result."""
        try:
            node.output_types = _output_types(node, edges)
            with requirements.collecting() as conditions, noting_calls() as calls:
                results = self._at_its_level(node)
            for at in sorted(node.wanted):
                self._keep(node, at, results[at])
        except (ContentsNeeded, NodeError) as error:
            if self.owner is None or isinstance(error, ContentsNeeded):
                raise
            raise (Misfit if isinstance(error, NodeMisfit) else ModelError)(str(error)) from None
        except _MALFORMED as error:
            raise self._named(node, error) from None
        node.require(conditions)
        if calls:
            self.region.host.layers.calls[node.layer] = calls[-1]
        return results[0] if results else None

    def _named(self, node: Node, error: Exception) -> Exception:
        reason = " ".join(str(error).split("\n\n")[0].splitlines()[:1] or [repr(error)])
        details = [line.strip() for line in str(error).splitlines()[1:]]
        needs_size = isinstance(error, SizeNeeded | NotFixed | NotANumberError)
        is_misfit = isinstance(error, Refused)
        if self.owner is not None:
            return (SizeNeeded if needs_size else Misfit if is_misfit else ModelError)(reason)
        shapes = (str(list(x.shape)) for x in node.inputs if x is not None and hasattr(x, "shape"))
        summary = f"cannot compile the {node.proto.op_type} node `{node.layer}`"
        summary += f", on inputs {', '.join(shapes)}" if node.inputs else ""
        if needs_size and self._has_computed_sizes(node):
            remedy = "cut the model before that node, with onnx.utils.extract_model"
            return NodeError(summary, reason, "the model's data decide that size", remedy)
        if needs_size:
            return SizeNeeded(summary, reason, "fix that dimension with input_shapes")
        is_ours = isinstance(error, ModelError | DeclarationError | LimitError)
        kind = NodeMisfit if is_misfit else NodeError
        return kind(summary, reason, *(details if is_ours else ["export the model again"]))

    def _has_computed_sizes(self, node: Node) -> bool:
        """Whether `input_shapes` could not fix a node's sizes. Unrolling may fix a loop's."""
        shapes = (getattr(each, "shape", ()) for each in node.inputs)
        return self.region.loop is None and any(map(self.region.host.is_computed, shapes))

    def _at_its_level(self, node: Node) -> Sequence[Any]:
        """Declares a node. Inputs from an earlier level than its own are carried into that."""
        region = self.region

        def carry_to(operands: Sequence[Any]) -> None:
            level = max(map(region.level, tensors_of(list(operands))), default=0)
            carried = lambda x: region.carried(x) if region.level(x) < level else x
            node.inputs = [map_tensors(each, carried) for each in node.inputs]

        if region.is_cut:
            carry_to(node.inputs)
        results = self._results(node)
        if not node.has_measured:
            return results
        carry_to(results)
        return self._results(node)

    def _results(self, node: Node) -> Sequence[Any]:
        kind, function = kind_of(node.proto), self.functions.get(function_key(node.proto))
        if function is not None:
            return self._called(node, function, self.owner)
        if kind in OPERATORS:
            result = OPERATORS[kind](node)
            return result if isinstance(result, tuple) else (result,)
        if kind not in BY_DEFINITION or node.schema is None:
            raise ModelError(f"tedsl does not support {kind}", "export the model without it")
        pairs = zip(node.inputs, node.input_types, strict=True)
        types = [_type_proto(*each, has_shape=True) for each in pairs]
        return self._called(node, standard_function(node.schema, node.proto, types), node.layer)

    def _called(self, node: Node, function: onnx.FunctionProto, owner: str | None) -> list[Any]:
        body = body_for(function, node.proto)
        given = zip(function.input, node.inputs, node.input_types, strict=False)
        edges = {name: Edge(x, kind) for name, x, kind in given if x is not None and kind}
        outputs = [function.output[at] for at in sorted(node.wanted)]
        inner = replace(
            self, edges=edges, opsets={**self.opsets, **opsets_of(function)}, owner=owner
        )
        found = inner.declare(needed_nodes(body, edges, outputs), outputs)
        results: list[Any] = [None] * len(node.proto.output)
        for at, edge in zip(sorted(node.wanted), found, strict=True):
            results[at], node.output_types[at] = edge.operand, edge.element_type
        return results

    def _keep(self, node: Node, position: int, operand: Any) -> None:
        kind = node.output_types[position] or edge_of(operand).element_type
        operand = map_tensors(operand, widened)
        if isinstance(operand, Tensor):
            operand = folded(operand)
            _check_size(operand)
        for tensor in tensors_of(operand):
            self.region.host.layers.claim(tensor, node.layer)
        self.edges[node.proto.output[position]] = Edge(operand, kind)


def edge_of(operand: Operand) -> Edge:
    """An operand, with the element type in which it is held."""
    value: Any = operand.source if isinstance(operand, Reshaped) else operand
    if isinstance(value, list):
        return Edge(operand, str(value[0].dtype) if value else "float32")
    return Edge(operand, str(value.dtype))


def _check_size(tensor: Tensor) -> None:
    """A tensor that depends on constants alone is computed at build, so it must fit in memory."""
    if all(isinstance(each, int) for each in tensor.shape):
        size = math.prod(tensor.shape) * tensor.dtype.bytes
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if size > memory and not reads_inputs(tensor):
            raise ModelError(
                f"its result is a constant of {size:,} bytes, more than this machine's memory",
                "check the shape that it is given",
            )


def _type_proto(operand: Any, kind: str | None, has_shape: bool = False) -> onnx.TypeProto:
    if operand is None or kind is None:
        return onnx.TypeProto()
    if isinstance(operand, list):
        return onnx.helper.make_sequence_type_proto(_type_proto((), kind))
    shape = [x if isinstance(x, int) else None for x in operand.shape] if has_shape else None
    return onnx.helper.make_tensor_type_proto(type_code(kind), shape)


def _output_types(node: Node, edges: Sequence[Edge | None]) -> list[str | None]:
    """Has ONNX check a node's attributes and types. It is shown no shapes: tedsl's own decide."""
    proto, unknown = node.proto, [None] * len(node.proto.output)
    # onnxruntime puts one operator of its own in ONNX's domain.
    is_standard = not domain_of(proto) and kind_of(proto) != "SimplifiedLayerNormalization"
    if node.schema is None and is_standard and kind_of(proto) in OPERATORS:
        raise ModelError(f"opset {node.opset} has no such operator", "export the model again")
    if node.schema is None or subgraphs(proto):
        return list(unknown)
    pairs = zip(proto.input, edges, strict=True)
    # Some operators that are defined by others have no inference without shapes.
    has_shapes = kind_of(proto) in BY_DEFINITION
    types = {name: _type_proto(x.operand, x.element_type, has_shapes) for name, x in pairs if x}
    found = onnx.shape_inference.infer_node_outputs(node.schema, _for_checking(proto), types)

    def kind(name: str) -> str | None:
        described = found.get(name, onnx.TypeProto())
        if described.HasField("sequence_type"):
            described = described.sequence_type.elem_type
        code = described.tensor_type.elem_type
        return element_type(code, f"`{name}`") if code else None

    # Older versions of onnx take the result of LessOrEqual and its like to have the operands' type.
    if [each.types for each in node.schema.outputs] == [{"tensor(bool)"}]:
        return [element_type(onnx.TensorProto.BOOL, "its result")]
    return [kind(name) for name in proto.output]


def _for_checking(proto: onnx.NodeProto) -> onnx.NodeProto:
    """Without empty strings as trailing inputs or as attributes, which onnxruntime accepts."""
    inputs = list(proto.input)
    while inputs and not inputs[-1]:
        inputs.pop()
    attributes = [each for each in proto.attribute if each.type != each.STRING or each.s]
    return onnx.NodeProto(
        op_type=proto.op_type,
        domain=domain_of(proto),
        input=inputs,
        output=proto.output,
        attribute=attributes,
    )
