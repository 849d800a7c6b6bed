"""Cuts one unit into several, at given stages. A cut can affect speed, and never the answer."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tedsl import te
from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation, PlaceholderOp, ancestry
from tedsl.driver.graph.steps import Graph, Run
from tedsl.frontend.graph.regions import sizes_for, variables_of
from tedsl.ir.dtypes import BOOL
from tedsl.ir.expr import Call, Read, postorder
from tedsl.ops.declaring.sizes import same_shape
from tedsl.te import Tensor

# Each unit has its own copy of the constants that it reads. They may grow by this share.
_MORE_CONSTANTS = 0.02
_CHEAP_CALLS = frozenset({"not", "neg", "abs", "reinterpret", "muladd"})


class Stages:
    """Those of a graph of one unit, producers first."""

    def __init__(self, graph: Graph) -> None:
        self._graph, (self.whole,) = graph, graph.units
        self.ops = ancestry(each.op for each in self.whole.outputs)
        self.readers: dict[Operation, list[Operation]] = defaultdict(list)
        self.constant: set[Operation] = set()
        self.from_inputs: set[Operation] = set()
        for op in self.ops:
            sources = dict.fromkeys(each.op for each in op.input_tensors)
            for each in sources:
                self.readers[each].append(op)
            if isinstance(op, PlaceholderOp) or not self.from_inputs.isdisjoint(sources):
                self.from_inputs.add(op)
            elif sources.keys() <= self.constant and not variables_of(op):
                self.constant.add(op)
        # The unit that stores each stage which others read, or which is a result; and the last
        # unit that reads it.
        self._homes: dict[Operation, int] = {}
        self._lasts: dict[Operation, int] = {}

    @property
    def are_plain(self) -> bool:
        return all(
            type(x) in (ComputeOp, ConstantOp, PlaceholderOp) and not x.carry for x in self.ops
        )

    def cut(self, cuts: Sequence[Operation]) -> Graph:
        """A graph with a unit that ends at each of these stages, and one for the rest.

        It stays whole if units would share many constants, or an input that is written over.
        """
        graph, units = self._graph, self._units(cuts)
        if self._constant_bytes(units) > self._constant_bytes([self.ops]) * (1 + _MORE_CONSTANTS):
            return graph
        runs, donated = self._runs(units, cuts)
        outputs = {array: (run, tensor) for run in runs for tensor, array in run.outputs.items()}
        for output, source in graph.donated.items():
            writer, tensor = outputs[self.whole.outputs[output]]
            if [run for run in runs if source in set(run.inputs)] != [writer]:
                return graph
            donated[tensor] = source
        steps = [*graph.steps[:-1], *runs]
        return replace(graph, steps=steps, donated=donated, sizes=self.whole.sizes)

    def _units(self, cuts: Sequence[Operation]) -> list[list[Operation]]:
        """The stages that each computes. What is cheap is computed by all that read it."""
        after = {op: at for at, op in enumerate(cuts, 1)}
        firsts: dict[Operation, int] = {}
        for op in self.ops:
            sources = (after.get(x.op, firsts[x.op]) for x in op.input_tensors)
            firsts[op] = after[op] - 1 if op in after else max(sources, default=0)
        results = {each.op for each in self.whole.outputs}
        users: dict[Operation, set[int]] = {}
        units: list[list[Operation]] = [[] for _ in range(len(after) + 1)]
        for op in reversed(self.ops):
            users[op] = {at for each in self.readers[op] for at in users[each]}
            is_shared = len(users[op]) > 1 and self._is_worth_storing(op)
            if op in after or op in results or is_shared:
                self._homes[op], self._lasts[op] = firsts[op], max(users[op], default=0)
                users[op] = {firsts[op]}
            for at in users[op]:
                units[at].append(op)
        return [each[::-1] for each in units]

    def _is_worth_storing(self, op: Operation) -> bool:
        """A mask that data decide is small. One that sizes decide may cut its readers' loops."""
        is_mask = op in self.from_inputs and op.outputs[0].dtype == BOOL
        is_stage = isinstance(op, ComputeOp) and op not in self.constant
        return is_stage and (is_mask or _is_costly(op))

    def _constant_bytes(self, units: Sequence[Sequence[Operation]]) -> int:
        read = (
            {x for op in ops if op not in self.constant for x in op.input_tensors} for ops in units
        )
        stored = (x for each in read for x in each if x.op in self.constant)
        return sum(math.prod(each.shape) * each.dtype.bytes for each in stored)

    def _runs(
        self, units: Sequence[Sequence[Operation]], cuts: Sequence[Operation]
    ) -> tuple[list[Run], dict[Tensor, Tensor]]:
        """The units, and the array that each writes over: its residual, if that is then dead."""
        arrays = dict(self.whole.outputs)
        for each in (x for op in reversed(self._homes) for x in op.outputs if x not in arrays):
            arrays[each] = te.placeholder(each.shape, each.dtype, f"{each.name}.stored")
        chain, results = [each.outputs[0] for each in cuts], self.whole.outputs
        ends = (x for x in results if self._homes[x.op] == len(cuts))
        chain += [x for x in ends if _is_alike(x, chain[-1]) and x not in self._graph.donated][:1]
        for at, (old, new) in reversed([*enumerate(itertools.pairwise(chain), 1)]):
            if _is_alike(old, new) and old not in results and self._lasts[old.op] == at:
                arrays[old] = arrays[new]
        runs = [self._run(at, ops, arrays) for at, ops in enumerate(units)]
        return runs, {x: y for run in runs for x, y in run.outputs.items() if y in set(run.inputs)}

    def _run(self, number: int, ops: Sequence[Operation], arrays: Mapping[Tensor, Tensor]) -> Run:
        own: dict[Tensor, Tensor] = {}
        inputs: dict[Tensor, None] = {}
        for op in (each for each in ops if isinstance(each, ComputeOp)):
            for tensor in (each for each in op.input_tensors if each not in own):
                if tensor in arrays or isinstance(tensor.op, PlaceholderOp):
                    own[tensor] = arrays.get(tensor, tensor)
                    inputs[own[tensor]] = None
            copy = op.redirected(own)
            copy.shape, copy.origin, copy.requires = op.shape, op.origin, op.requires
            copy.folded = ()
            own |= zip(op.outputs, copy.outputs, strict=True)
        stored = (x for op in ops if self._homes.get(op) == number for x in op.outputs)
        outputs = {own[each]: arrays[each] for each in stored}
        return Run(list(inputs), sizes_for(list(inputs), [*ops, *(x.op for x in inputs)]), outputs)


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and same_shape(a.shape, b.shape)


def _is_costly(op: Operation) -> bool:
    """Whether it does more than a little arithmetic on elements at places that are known."""
    return bool(op.reduce_axis) or any(
        (isinstance(node, Call) and node.name not in _CHEAP_CALLS)
        or (isinstance(node, Read) and any(each.reads_memory for each in node.indices))
        for node in postorder(*op.expressions)
    )
