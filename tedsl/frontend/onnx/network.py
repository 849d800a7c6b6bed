"""Declares a whole model as tensor expressions."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tedsl import te
from tedsl.driver.graph.steps import Graph, Run
from tedsl.errors import BoundsError, ModelError
from tedsl.frontend.graph.caches import LENGTH, NEXT_LENGTH, Cache
from tedsl.frontend.graph.host import Host
from tedsl.frontend.graph.layers import Layers
from tedsl.frontend.graph.regions import Region, as_output
from tedsl.frontend.graph.residuals import cut_at_residuals
from tedsl.frontend.graph.values import Edge, as_tensor, as_value, cast, widened
from tedsl.frontend.onnx.element_types import stored
from tedsl.frontend.onnx.inputs import Shape
from tedsl.frontend.onnx.overrides import check_overrides
from tedsl.frontend.onnx.scope import Scope
from tedsl.frontend.onnx.source import Source
from tedsl.ir import index
from tedsl.ir.expr import Compare, Expr, Var
from tedsl.ops.declaring.precision import multiplying_in
from tedsl.ops.declaring.sizes import same
from tedsl.ops.scheduling import schedule
from tedsl.records.knobs import is_tuned
from tedsl.support.floats import default_float_mode
from tedsl.support.garbage import fewer_collections
from tedsl.target.target import as_target
from tedsl.te import Schedule, Tensor


@dataclass(frozen=True)
class Known:
    """What a kernel may take for granted: some inputs' contents, and some measured sizes."""

    contents: Mapping[str, np.ndarray] = field(default_factory=dict)
    pins: Mapping[str, int] = field(default_factory=dict)


class Network:
    """A model as a host graph of tensor expressions, for the current target.

    `conditions` has what its sizes must satisfy, and `types` the outputs' element types.
    """

    def __init__(self, source: Source, known: Known) -> None:
        self.shapes, self.known = source.shapes, known
        names = {size for shape in self.shapes.values() for size in shape}
        sizes = {name: te.size_var(name) for name in sorted(x for x in names if isinstance(x, str))}
        extents: dict[Any, Any] = sizes | (
            {LENGTH: source.carried.capacity} if source.carried else {}
        )
        self.inputs = [
            te.placeholder([extents.get(x, x) for x in shape], stored(source.types[name]), name)
            for name, shape in self.shapes.items()
        ]
        edges = {name: each.edge() for name, each in source.constants.items()}
        for each in self.inputs:
            array = known.contents.get(each.name)
            tensor = each if array is None else te.constant(array, each.name)
            edges[each.name] = Edge(widened(tensor), source.types[each.name])
        self.layers = Layers([*source.inputs, *source.outputs])
        host = Host(self.inputs, self.layers, known.pins)
        caches = {
            x.name: Cache(x, self.shapes[x.name].index(LENGTH), sizes[LENGTH])
            for x in self.inputs
            if source.carried and LENGTH in self.shapes[x.name]
        }
        host.caches = {each.past: each for each in caches.values()}
        edges |= {name: Edge(each.past, source.types[name]) for name, each in caches.items()}
        seeds = [edges[source.seed].operand] if source.seed else []
        scope = Scope(edges, source.opsets, source.functions, Region(host), seeds=seeds)
        with multiplying_in(source.precision):
            declared = scope.declare(source.nodes, source.outputs)
        results = dict(zip(source.outputs, declared, strict=True))
        carry = source.carried.inputs if source.carried else {}
        results |= _in_stores(results, {x: caches.get(name) for x, name in carry.items()})
        self.types = {name: edge.element_type for name, edge in results.items()}
        self.outputs: list[Tensor] = []
        for name, edge in results.items():
            self.outputs.append(self._output(edge, name, host))
        pairs = zip(results, self.outputs, strict=True)
        writes = {host.array(x.shape, x.dtype, name): x for name, x in pairs}
        outputs = dict(zip(results, self.outputs, strict=True))
        donated = {outputs[x]: caches[name].store for x, name in carry.items()}
        self._whole = Graph(self.inputs, scope.region.cut(writes), list(writes), donated)
        if carry and not self._whole.is_one_unit:
            raise NotInPlace
        self.schedules: dict[Run, Schedule] = {}
        self._target = as_target()
        self.conditions, self.steps = scope.region.conditions, scope.steps

    @functools.cached_property
    def graph(self) -> Graph:
        """Records are consulted for each layer, so a tuned network's layers may not be equal."""
        with fewer_collections():
            return self._whole if is_tuned() else cut_at_residuals(self._whole)

    def schedule_of(self, unit: Run) -> Schedule:
        if unit not in self.schedules:
            with self._target, default_float_mode():
                try:
                    self.schedules[unit] = schedule(list(unit.outputs), self._target)
                except BoundsError:
                    # Building says the same, and knows whether every call would get there.
                    self.schedules[unit] = te.create_schedule([each.op for each in unit.outputs])
        return self.schedules[unit]

    def schedule(self) -> dict[Run, Schedule]:
        """Each unit's schedule, which is made when first asked for and kept in `schedules`."""
        return {each: self.schedule_of(each) for each in self.graph.units}

    def _output(self, edge: Edge, name: str, host: Host) -> Tensor:
        """A kernel of one unit knows its outputs by the names of their stages."""
        if isinstance(edge.operand, list):
            raise ModelError(f"the output `{name}` is not a tensor", "make it a plain tensor")
        tensor = as_tensor(as_value(edge.operand))
        tensor = (
            cast(tensor, stored(edge.element_type)) if "float16" in edge.element_type else tensor
        )
        if host.is_array(tensor) and tensor not in set(self.inputs):
            return tensor
        tensor = as_output(tensor, self.outputs)
        self.layers.claim(tensor, name)
        tensor.op.name = name
        return tensor


class NotInPlace(Exception):
    """A session's model does more with a carried tensor than append to it, or has several units."""


def _in_stores(results: Mapping[str, Edge], caches: Mapping[str, Cache | None]) -> dict[str, Edge]:
    """In place of each carried output, its store after the step. Then the session's next length."""
    stores, totals = {}, []
    for name, cache in caches.items():
        present = results[name].operand
        if cache is None or not isinstance(present, Tensor) or present not in cache.updates:
            raise NotInPlace
        stores[name] = Edge(cache.updates[present], str(cache.store.dtype))
        totals.append(present.shape[cache.axis])
    if not all(same(each, totals[0]) for each in totals):
        raise NotInPlace
    for total in totals[:1]:
        stores[NEXT_LENGTH] = Edge(te.compute((), lambda: te.const(total, "int64")), "int64")
    return stores


def declare_network(source: Source, known: Known) -> Network:
    """The network, with one variable for the free dimensions that it needs to be equal."""
    network, shapes = Network(source, known), source.shapes
    if (merged := _merged(shapes, network.conditions)) != shapes:
        network = Network(replace(source, inputs=merged), known)
    exported = {name: _as_exported(source.declared[name], x) for name, x in shapes.items()}
    if exported != shapes and source.carried is None:
        firsts = [(exported[name][:1], shape[:1]) for name, shape in shapes.items()]
        batches = [old[0] for old, new in firsts if old != new and isinstance(old[0], int)]
        try:
            original = Network(replace(source, inputs=exported), known)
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

    free = {size for shape in shapes.values() for size in shape} - {LENGTH}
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
