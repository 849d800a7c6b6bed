"""If. Where the condition is not a constant, the host runs one branch or the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from tedsl import te
from tedsl.driver.graph.steps import Assign, Branch
from tedsl.errors import BoundsError
from tedsl.frontend.graph.needs import NodeMisfit
from tedsl.frontend.graph.regions import Region
from tedsl.frontend.graph.values import Edge, as_tensor, as_value
from tedsl.frontend.onnx.node import Captured, Node
from tedsl.ir import builder, index
from tedsl.ir.expr import Expr, Var, in_order
from tedsl.ir.rewrite import substitute
from tedsl.ops.declaring.folding import elements, sizes_in
from tedsl.ops.declaring.sizes import Size, from_index
from tedsl.te import Tensor

_NAMES = "then_branch", "else_branch"


@dataclass(frozen=True)
class _Side:
    """A branch as it was declared. If its shapes could never fit, `failure` says why."""

    region: Region
    edges: Sequence[Edge] = ()
    failure: Exception | None = None

    @property
    def kinds(self) -> list[int | None]:
        """Each result's rank, or None for a sequence."""
        return [None if isinstance(x.operand, list) else len(x.operand.shape) for x in self.edges]


def if_(node: Node) -> tuple[Any, ...]:
    graphs = [node.attributes[each] for each in _NAMES]
    inlined = lambda at: node.results(node.scope.subgraph(graphs[at], []))
    known = node.known(0)
    test = node.test(node.tensor(0)) if known is None else index.compare("ne", int(known.item()), 0)
    if not test.free:
        return inlined(int(test is index.FALSE))
    captured = node.captured()
    sides = [_declared(node, captured, each) for each in graphs]
    then, otherwise = sides
    if then.failure and otherwise.failure:
        raise then.failure
    if then.failure or otherwise.failure:
        taken = int(then.failure is not None)
        why = f"cannot run: {' '.join(str(then.failure or otherwise.failure).split())}"
    elif then.kinds != otherwise.kinds or None in then.kinds:
        taken, why = _likelier(node, test), "gives results of other ranks, so it has no code"
    else:
        return node.results(_branched(node, test, sides, captured))
    message = f"the {_NAMES[1 - taken]} of the node `{node.layer}` {why}"
    node.scope.region.require(builder.negate(test) if taken else test, message)
    return inlined(taken)


def _declared(node: Node, captured: Captured, graph: onnx.GraphProto) -> _Side:
    region = Region(node.scope.region.host, node.scope.region)
    try:
        return _Side(region, node.scope.within(region, captured.edges).subgraph(graph, []))
    except (NodeMisfit, BoundsError) as error:
        return _Side(region, failure=error)


def _likelier(node: Node, test: Expr) -> int:
    """Exporters put an If around a Squeeze of a dimension that may be 1. Most sizes are larger."""
    host = node.scope.region.host
    if host.is_from_settings(node.tensor(0)):
        raise host.contents_needed(node.tensor(0), node.proto.input[0])
    large = {each: index.lift(1000 + at) for at, each in enumerate(in_order(test.free))}
    return int(substitute(test, large) is not index.TRUE)


def _branched(node: Node, test: Expr, sides: Sequence[_Side], captured: Captured) -> list[Edge]:
    region = node.scope.region
    host, inner = region.host, {size for each in sides for size in each.region.own}
    is_of_shapes = not host.is_computed(map(from_index, test.free))
    writes: dict[Tensor, Sequence[Tensor]] = {}
    sizes: dict[Var, Sequence[Expr]] = {}

    def extent(a: Expr, b: Expr) -> Size:
        if inner.isdisjoint(a.free | b.free) and (a is b or is_of_shapes):
            return from_index(builder.select(test, a, b))
        sizes[size := host.variable(f"{node.layer}.size")] = a, b
        return from_index(size)

    def result(a: Tensor, b: Tensor) -> Tensor:
        shape = [extent(*each) for each in zip(a.op.extents, b.op.extents, strict=True)]
        # A shape that the branches compute stays a formula, for later nodes to fold.
        if is_of_shapes and all(elements(x) and inner.isdisjoint(sizes_in(x)) for x in (a, b)):
            holds = from_index(test)
            return te.compute(shape, lambda *i: te.if_then_else(holds, a(*i), b(*i)), "chosen")
        array = host.array(shape, a.dtype, f"{node.layer}.result", *captured.tensors)
        writes[array] = a, b
        return array

    columns = ([as_tensor(as_value(x.operand)) for x in each.edges] for each in sides)
    results = [result(*pair) for pair in zip(*columns, strict=True)]
    if writes or any(each.region.has_steps for each in sides):
        then, otherwise = (
            [
                *side.region.cut({array: pair[at] for array, pair in writes.items()}),
                Assign({size: pair[at] for size, pair in sizes.items()}),
            ]
            for at, side in enumerate(sides)
        )
        level = max(captured.level, region.level_of(test.free))
        region.add(level, [Branch(test, then, otherwise)], [*writes, *sizes])
    return [Edge(x, edge.element_type) for x, edge in zip(results, sides[0].edges, strict=True)]
