"""Inlines elementwise stages, which leaves groups that each end in one stored stage."""

from dataclasses import dataclass
from typing import Any

from tedsl.compute.tensor import Operation
from tedsl.ir.expr import postorder
from tedsl.ops.graph import Graph, is_elementwise, is_epilogue, reads
from tedsl.ops.tiling import estimate
from tedsl.te import Schedule

# A chain of elementwise stages is cut once it has about this many expression nodes.
_MAX_FUSED_NODES = 200


@dataclass(frozen=True)
class Fusion:
    """`groups` pairs each operator or plain stage with the stage that now stores its result.

    `heads` gives the operator of each stage that was fused onto one.
    """

    groups: list[tuple[Operation, Operation]]
    heads: dict[Operation, Operation]


def fuse_stages(s: Schedule, graph: Graph) -> Fusion:
    plain = [op for op in graph.ops if op not in graph.recipes and op not in graph.owners]
    free = set(plain)
    heads: dict[Operation, Operation] = {}
    lasts: dict[Operation, Operation] = {}
    # Where two operators feed one sum, the later takes it.
    for op in reversed(graph.recipes):
        *inlined, lasts[op] = chain = _epilogues(graph, op, free)
        for each in inlined:
            s[each].compute_inline()
        free.difference_update(chain)
        heads |= dict.fromkeys(chain[1:], op)
    sizes: dict[Operation, int] = {}
    for op in plain:
        sources = (each.op for each in op.input_tensors if each.op not in lasts)
        sizes[op] = _size(op) + sum(sizes.get(each, 0) for each in sources)
        if op not in free:
            continue
        reader = graph.sole_reader(op)
        if reader in free and sizes[op] < _MAX_FUSED_NODES and _inlines_freely(op, reader):
            s[op].compute_inline()
        else:
            lasts[op], sizes[op] = op, 0
    return Fusion(sorted(lasts.items(), key=lambda pair: pair[1].serial), heads)


def _epilogues(graph: Graph, op: Operation, free: set[Operation]) -> list[Operation]:
    """An operator's result, and then the elementwise stages that can be computed with it."""
    chain, size = [op], 0
    while (reader := graph.sole_reader(chain[-1])) in free and is_epilogue(reader, chain[-1]):
        size += _size(reader)
        if size > _MAX_FUSED_NODES:
            break
        chain.append(reader)
    return chain


def _size(op: Any) -> int:
    return sum(1 for _ in postorder(*op.body))


def _inlines_freely(op: Operation, reader: Operation) -> bool:
    """Whether inlining computes no element twice, as far as the shapes tell."""
    own = [each for each in reads(reader) if each.tensor.op is op]
    instances = estimate(*reader.shape, *(axis.dom.extent for axis in reader.reduce_axis))
    return is_elementwise(op) and len(own) == 1 and instances <= estimate(*op.shape)
