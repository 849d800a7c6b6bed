"""Declares a whole model as tensor expressions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ComputeOp
from tedsl.errors import ModelError
from tedsl.frontend.graph.layers import Layers
from tedsl.frontend.graph.phases import Phases
from tedsl.frontend.graph.values import Edge, as_tensor, as_value, elementwise
from tedsl.frontend.onnx.element_types import carrier
from tedsl.frontend.onnx.inputs import Shape
from tedsl.frontend.onnx.overrides import check_overrides
from tedsl.frontend.onnx.scope import Scope
from tedsl.frontend.onnx.source import Source
from tedsl.ir import index
from tedsl.ir.expr import Compare, Expr, Var
from tedsl.te import Schedule, Tensor


class Network:
    """A model as tensor expressions, for the current target.

    Inputs in `fixed` are taken to hold those arrays. `conditions` has what the free dimensions must
    satisfy, each with the layer that needs it, and `types` the outputs' element types.

    With `padding`, from another declaration's `Phases.lengths`, the network is padded. `lengths`
    then lists each output and axis that is to be cut, with the output that holds its length.
    """

    def __init__(
        self,
        source: Source,
        fixed: Mapping[str, np.ndarray],
        padding: Mapping[tuple[str, int], int] | None = None,
    ) -> None:
        self.shapes = source.inputs
        names = {size for shape in source.inputs.values() for size in shape}
        sizes = {name: te.size_var(name) for name in sorted(x for x in names if isinstance(x, str))}
        self.inputs = [
            te.placeholder([sizes.get(x, x) for x in shape], carrier(source.types[name]), name)  # type: ignore[arg-type]
            for name, shape in source.inputs.items()
        ]
        edges = {name: Edge(x.tensor, x.element_type) for name, x in source.constants.items()}
        for each in self.inputs:
            tensor = te.constant(fixed[each.name], each.name) if each.name in fixed else each
            edges[each.name] = Edge(tensor, source.types[each.name])
        self.layers = Layers([*source.inputs, *source.outputs])
        phases = Phases(self.inputs, padding is not None)
        scope = Scope(edges, source.opsets, source.functions, self.layers, phases)
        results = dict(
            zip(source.outputs, scope.declare(source.nodes, source.outputs), strict=True)
        )
        self.types = {name: edge.element_type for name, edge in results.items()}
        self.outputs: list[Tensor] = []
        for name, edge in results.items():
            self.outputs.append(self._output(edge, name))
        counts = {}
        for at in sorted(set((padding or {}).values())):
            counts[at] = self.layers.unique("count")
            self.outputs.append(self._output(Edge(phases.counts[at], "int64"), counts[at]))
        self.lengths = [(*place, counts[at]) for place, at in (padding or {}).items()]
        is_free = not any(phases.number_of_sizes(each) for each in scope.conditions)
        self.padding = phases.lengths(self.outputs) if is_free else None
        self.phases = phases.cut(self.outputs)
        self.schedules: list[Schedule] = []
        self.conditions, self.steps = scope.conditions, scope.steps

    def _output(self, edge: Edge, name: str) -> Tensor:
        """A kernel's outputs are computed, distinct, and known to it by their names."""
        if isinstance(edge.operand, list):
            raise ModelError(f"the output `{name}` is not a tensor", "make it a plain tensor")
        tensor = as_tensor(as_value(edge.operand))
        is_plain = type(tensor.op) is ComputeOp and tensor.op.num_outputs == 1
        if not is_plain or any(tensor is each for each in self.outputs):
            tensor = elementwise(lambda x: x, tensor)
        self.layers.claim(tensor, name)
        tensor.op.name = name
        return tensor


def declare_network(source: Source, fixed: Mapping[str, np.ndarray]) -> Network:
    """The network, with one variable for the free dimensions that it needs to be equal."""
    network = Network(source, fixed)
    if (merged := _merged(source.inputs, network.conditions)) != source.inputs:
        network = Network(replace(source, inputs=merged), fixed)
    if network.padding is not None:
        network = Network(replace(source, inputs=merged), fixed, network.padding)
    exported = {name: _as_exported(source.declared[name], x) for name, x in source.inputs.items()}
    if exported != source.inputs:
        firsts = [(exported[name][:1], shape[:1]) for name, shape in source.inputs.items()]
        batches = [old[0] for old, new in firsts if old != new and isinstance(old[0], int)]
        try:
            original = Network(replace(source, inputs=exported), fixed)
        except ModelError:
            # The shapes in the file are not the ones that the graph was made for.
            return network
        check_overrides(original.steps, network.steps, batches)
    return network


def _as_exported(declared: Shape | None, given: Shape) -> Shape:
    """The given shape, with the sizes that the file fixes put back."""
    pairs = zip(declared or given, given, strict=True)
    return tuple(old if isinstance(old, int) else new for old, new in pairs)


def _merged(shapes: Mapping[str, Shape], conditions: Mapping[Expr, str]) -> dict[str, Shape]:
    """The shapes, with `n == m` and `n == 3` substituted, so that indices simplify."""
    result = dict(shapes)
    renamed: dict[int | str, int | str] = {}

    def latest(size: int | str) -> int | str:
        return latest(renamed[size]) if size in renamed else size

    free = {size for shape in shapes.values() for size in shape}
    for condition in conditions:
        if not isinstance(condition, Compare) or condition.op != "eq":
            continue
        variables = sorted(condition.free, key=lambda each: each.serial)
        number = index.constant(condition.b)
        if not all(each.name in free for each in variables) or number is None:
            continue
        if isinstance(condition.a, Var):
            pair = latest(condition.a.name), number
        elif len(variables) == 2 and index.compare("eq", *variables) is condition:
            pair = latest(variables[1].name), latest(variables[0].name)  # type: ignore[assignment]
        else:
            continue
        if pair[0] != pair[1] and isinstance(pair[0], str):
            renamed[pair[0]] = pair[1]
    return {name: tuple(map(latest, shape)) for name, shape in result.items()}
