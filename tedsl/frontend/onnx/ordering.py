"""Finds the nodes that a graph's outputs need, and an order in which to declare them."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

import onnx

from tedsl.errors import ModelError, suggestion


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs read from the graphs around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(each.values.name for each in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        inner_reads = (name for inner in graph.node for name in names_read(inner))
        names += [x for x in (*inner_reads, *(each.name for each in graph.output)) if x not in own]
    return names


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], given: Container[str], outputs: Iterable[str]
) -> list[onnx.NodeProto]:
    """Those that lead to the outputs: producers first, and otherwise in the order of the file."""
    makers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, at) != at:
                raise ModelError(f"two nodes make `{name}`", "export the model again")
    waits: dict[int, set[int]] = {}
    readers = defaultdict(list)
    pending = [(name, "the output") for name in outputs]
    while pending:
        name, role = pending.pop()
        if name not in makers and name not in given:
            raise ModelError(f"no node makes {role} `{name}`", suggestion(name, makers))
        if name in makers and (at := makers[name]) not in waits:
            read = names_read(nodes[at])
            waits[at] = {makers[each] for each in read if each in makers}
            pending += [(each, "the value") for each in read]
            for maker in waits[at]:
                readers[maker].append(at)
    ready = sorted(at for at in waits if not waits[at])
    order = []
    while ready:
        at = heapq.heappop(ready)
        order.append(nodes[at])
        for reader in readers[at]:
            waits[reader].remove(at)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(waits):
        stuck = nodes[min(at for at in waits if waits[at])]
        raise ModelError(
            f"the graph has a cycle, which `{stuck.name or stuck.output[0]}` is in or after",
            "export the model again",
        )
    return order
