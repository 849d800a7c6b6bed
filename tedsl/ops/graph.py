"""What `ops.schedule` knows of the stages that it is given: who reads what, and how."""

from typing import Any

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir.expr import Read, postorder
from tedsl.ops.recipe import recipe_of
from tedsl.te import Schedule


def reads(op: Any) -> list[Read]:
    return [node for node in postorder(*op.expressions) if isinstance(node, Read)]


def is_pointwise(op: Any, read: Read) -> bool:
    """Whether a read is of the very element being computed, in a tensor of the same shape."""
    own = [axis.index for axis in op.axis]
    extents = read.tensor.op.extents
    return len(own) == len(extents) and all(
        extent is mine and (position is axis or axis.bounds == (0, 0))
        for position, axis, extent, mine in zip(read.indices, own, extents, op.extents, strict=True)
    )


def is_elementwise(op: Operation) -> bool:
    return not op.reduce_axis and op.num_outputs == 1


def is_epilogue(op: Operation, producer: Operation) -> bool:
    """Whether a stage needs only the matching element of a producer, and so can follow it."""
    own = [each for each in reads(op) if each.tensor.op is producer]
    return is_elementwise(op) and all(is_pointwise(op, each) for each in own)


class Graph:
    """The computed stages, producers first. `owners` gives an inner stage's operator."""

    def __init__(self, s: Schedule) -> None:
        self.ops: list[Operation] = [each.op for each in s.stages if isinstance(each.op, ComputeOp)]
        self.outputs = set(s.outputs)
        self.recipes = {op: found for op in self.ops if (found := recipe_of(op.outputs[0]))}
        self.owners = {inner.op: op for op, each in self.recipes.items() for inner in each.stages}
        self.readers: dict[Operation, list[Operation]] = {op: [] for op in self.ops}
        for op in self.ops:
            for producer in dict.fromkeys(tensor.op for tensor in op.input_tensors):
                self.readers.setdefault(producer, []).append(op)

    def sole_reader(self, op: Operation) -> Operation | None:
        """The one stage that needs this one, if the caller does not need it too."""
        readers = self.readers[op]
        return readers[0] if len(readers) == 1 and op not in self.outputs else None
