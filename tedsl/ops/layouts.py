"""Stores an NCHW tensor with its channels blocked where its producer and a reader both gain."""

from collections.abc import Mapping

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ops.fusion import Fusion
from tedsl.ops.graph import Graph, is_elementwise, is_epilogue, is_pointwise, reads
from tedsl.te import Tensor


def channel_blocks(graph: Graph, fusion: Fusion) -> dict[Tensor, int]:
    """The block of each tensor that is to be stored as NCHWc."""
    welcome, stored = _welcome(graph, fusion), {last for _, last in fusion.groups}
    blocks: dict[Tensor, int] = {}
    for head, last in fusion.groups:
        if (recipe := graph.recipes.get(head)) is not None:
            block = recipe.block if recipe.follows is None else blocks.get(recipe.follows)
        else:
            block = _inherited(head, blocks, stored)
        if block is not None and last in welcome:
            blocks[last.outputs[0]] = block
    return blocks


def _welcome(graph: Graph, fusion: Fusion) -> set[Operation]:
    """The stages that some operator, perhaps through elementwise stages, would like blocked."""
    operators = graph.owners | fusion.heads
    found: set[Operation] = set()
    for op in sorted(graph.readers, key=lambda each: -each.serial):
        for reader in graph.readers[op]:
            recipe = graph.recipes.get(operators.get(reader, reader))
            if recipe is not None:
                likes = recipe.block is not None or recipe.follows is not None
            else:
                likes = reader in found and is_epilogue(reader, op)
            if likes and op not in graph.outputs and len(op.shape) == 4:
                found.add(op)
    return found


def _inherited(op: Operation, blocks: Mapping[Tensor, int], stored: set[Operation]) -> int | None:
    """The block of an input that an elementwise stage reads pointwise, through inlined stages."""
    for each in reads(op) if is_elementwise(op) else ():
        if is_pointwise(op, each):
            source = each.tensor.op
            is_inlined = isinstance(source, ComputeOp) and source not in stored
            block = _inherited(source, blocks, stored) if is_inlined else blocks.get(each.tensor)
            if block is not None:
                return block
    return None
