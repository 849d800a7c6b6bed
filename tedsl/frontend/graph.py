"""Declares a graph's nodes in order, and names each stage after the node that it came from."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import DeclarationError, ModelError
from tedsl.frontend.element_types import carrier
from tedsl.frontend.node import Call, ContentsNeeded, Node
from tedsl.frontend.operators.table import OPERATORS
from tedsl.frontend.source import Source
from tedsl.frontend.values import Quantized, Value, as_tensor, elementwise
from tedsl.ops.recipe import recipe_of
from tedsl.te import Tensor


class Network:
    """A model as tensor expressions, for the current target.

    Inputs in `fixed` are taken to hold those arrays. `calls` has each layer that can be tuned.
    """

    def __init__(self, source: Source, fixed: Mapping[str, np.ndarray]) -> None:
        self._taken = {*source.inputs, *source.outputs}
        self._layers: dict[Operation, str] = {}
        self.inputs = [
            te.placeholder(shape, carrier(source.types[name]), name)
            for name, shape in source.inputs.items()
        ]
        values: dict[str, Value] = {**source.constants, **{x.name: x for x in self.inputs}}
        values.update((name, te.constant(array, name)) for name, array in fixed.items())
        readers = Counter([*source.outputs, *(name for x in source.nodes for name in x.input)])
        makers: dict[str, Node] = {}
        for proto in source.nodes:
            if not any(readers[name] for name in proto.output if name):
                continue
            inputs = [values[name] if name else None for name in proto.input]
            maker = makers.get(proto.input[0]) if inputs and readers[proto.input[0]] == 1 else None
            layer = self._unique(proto.name or f"{proto.op_type}:{proto.output[0]}")
            node = Node(layer, proto, source.opset, inputs, source.types, maker)
            makers[proto.output[0]] = node
            for name, value in zip(proto.output, _declared(node), strict=False):
                values[name] = value
                stored = value.levels if isinstance(value, Quantized) else value
                self._name_stages(stored, node.layer)
        self.outputs: list[Tensor] = []
        for name in source.outputs:
            self.outputs.append(self._output(as_tensor(values[name]), name))
        self.calls: dict[str, Call] = {x.layer: x.call for x in makers.values() if x.call}

    def _unique(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
        name = next(each for each in candidates if each not in self._taken)
        self._taken.add(name)
        return name

    def _name_stages(self, result: Tensor, layer: str) -> None:
        pending = [result.op]
        while pending:
            op = pending.pop()
            if isinstance(op, ComputeOp) and op not in self._layers:
                self._layers[op] = layer
                op.name = self._unique(f"{layer}.{op.name}")
                pending += [each.op for each in op.input_tensors]

    def _output(self, tensor: Tensor, name: str) -> Tensor:
        """A kernel's outputs are computed, distinct, and known to it by their names."""
        if not isinstance(tensor.op, ComputeOp) or any(tensor is x for x in self.outputs):
            tensor = elementwise(lambda x: x, tensor)
        self._name_stages(tensor, name)
        tensor.op.name = name
        return tensor

    def layers(self, stages: Sequence[str]) -> list[str]:
        """The node that each of a kernel's stages works for: the operator fused in, or its own."""
        names = set(stages)
        roots = {op.name: op for op in self._layers if op.name in names}

        def layer(root: Operation) -> str:
            pending, seen = [root], {root}
            for op in pending:
                if recipe_of(op.outputs[0]) is not None:
                    return self._layers[op]
                for each in op.input_tensors:
                    is_fused = each.op in self._layers and each.op.name not in roots
                    if is_fused and each.op not in seen:
                        seen.add(each.op)
                        pending.append(each.op)
            return self._layers[root]

        return [layer(roots[name]) if name in roots else name for name in stages]


def _declared(node: Node) -> Sequence[Value]:
    try:
        result = OPERATORS[node.proto.op_type](node)
    except ContentsNeeded:
        raise
    except (ModelError, DeclarationError, ValueError, IndexError, ZeroDivisionError) as error:
        # Shape inference stops at the first computed shape, so malformed nodes can get this far.
        shapes = ", ".join(str(list(each.shape)) for each in node.inputs if each is not None)
        raise ModelError(
            f"cannot compile the {node.proto.op_type} node `{node.layer}`, on inputs {shapes}",
            str(error),
        ) from None
    return [result] if isinstance(result, Tensor | Quantized) else result
