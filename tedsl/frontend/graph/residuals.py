"""Cuts a deep network at its residual connections, so that equal blocks are scheduled only once.

    x0 = embed(ids)              Run(ids -> x0, mask)
    x1 = x0 + attention(x0)      Run(x0, mask -> x1)
    x2 = x1 + dense(x1)          Run(x1 -> x2)
    x3 = x2 + attention(x2)      Run(x2, mask -> x3), which takes the code of the second

Such a tensor is stored whole and plain anyway. A cut can affect speed, and never the answer.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from tedsl import te
from tedsl.compute.tensor import ComputeOp, ConstantOp, Operation, PlaceholderOp, ancestry
from tedsl.driver.graph.steps import Graph, Run
from tedsl.frontend.graph.regions import sizes_for, variables_of
from tedsl.ir.dtypes import BOOL
from tedsl.ir.expr import Call, Const, Read, postorder
from tedsl.ops.declaring.sizes import same_shape
from tedsl.te import Tensor

# Fewer equal blocks than this build about as fast whole.
_WORTH_CUTTING = 8
# What is still read after this share of the stages, such as a mask, does not stand in a cut's way.
_LONG_LIFE = 0.25
# Each unit has its own copy of the constants that it reads. They may grow by this share.
_MORE_CONSTANTS = 0.02
_CHEAP_CALLS = frozenset({"not", "neg", "abs", "reinterpret", "muladd"})


def cut_at_residuals(graph: Graph) -> Graph:
    """The graph itself, unless it is one unit in which a block occurs many times."""
    if not graph.is_one_unit:
        return graph
    *checks, whole = graph.steps
    assert isinstance(whole, Run)
    stages = _Stages(whole)
    if not stages.are_plain or not (cuts := stages.cuts()):
        return graph
    units = stages.units(cuts)
    if stages.constant_bytes(units) > stages.constant_bytes([stages.ops]) * (1 + _MORE_CONSTANTS):
        return graph
    runs, donated = stages.runs(units, cuts, graph.donated)
    outputs = {array: (run, tensor) for run in runs for tensor, array in run.outputs.items()}
    for output, source in graph.donated.items():
        writer, tensor = outputs[whole.outputs[output]]
        if [run for run in runs if source in set(run.inputs)] != [writer]:
            return graph
        donated[tensor] = source
    return replace(graph, steps=[*checks, *runs], donated=donated, sizes=whole.sizes)


class _Stages:
    def __init__(self, whole: Run) -> None:
        self._whole = whole
        self.ops = ancestry(each.op for each in whole.outputs)
        self._readers: dict[Operation, list[Operation]] = defaultdict(list)
        self._constant: set[Operation] = set()
        self._from_inputs: set[Operation] = set()
        for op in self.ops:
            sources = dict.fromkeys(each.op for each in op.input_tensors)
            for each in sources:
                self._readers[each].append(op)
            if isinstance(op, PlaceholderOp) or not self._from_inputs.isdisjoint(sources):
                self._from_inputs.add(op)
            elif sources.keys() <= self._constant and not variables_of(op):
                self._constant.add(op)
        # The unit that stores each stage which others read, or which is a result; and the last
        # unit that reads it.
        self._homes: dict[Operation, int] = {}
        self._lasts: dict[Operation, int] = {}

    @property
    def are_plain(self) -> bool:
        return all(
            type(x) in (ComputeOp, ConstantOp, PlaceholderOp) and not x.carry for x in self.ops
        )

    def _is_product(self, op: Operation) -> bool:
        weights = (x for x in op.input_tensors if x.op in self._constant and x.ndim > 1)
        return bool(op.reduce_axis) and op not in self._constant and any(True for _ in weights)

    def _residuals(self, live: Sequence[Operation]) -> list[int]:
        """The places of the stages that go around a product, and that nothing goes around."""
        places, found = {op: at for at, op in enumerate(live)}, []
        # The last place at which a stage, or one that led to it, is read.
        reach: dict[Operation, int] = {}
        for at, op in enumerate(live):
            end = max((places[each] for each in self._readers[op]), default=at)
            before = max((reach.get(each.op, 0) for each in op.input_tensors), default=0)
            is_brief = end - at <= _LONG_LIFE * len(live)
            reach[op] = max(before, end * is_brief)
            is_rows = len(op.extents) <= 3 and op.num_outputs == 1 and len(self._readers[op]) > 1
            is_alone = before <= at and is_brief and is_rows
            if is_alone and any(map(self._is_product, self._fed(live[at:end]))):
                found.append(at)
        return found

    def _fed(self, ops: Sequence[Operation]) -> list[Operation]:
        """Those that the first leads to."""
        fed = {ops[0]}
        for op in ops:
            fed.update(self._readers[op] if op in fed else ())
        return [op for op in ops[1:] if op in fed]

    def _outline(self, block: Sequence[Operation]) -> Hashable:
        """Blocks that differ in this cannot share code. A convolution's layouts cross any cut."""
        if any(self._is_product(op) and len(op.reduce_axis) > 1 for op in block):
            return object()
        nodes = postorder(*(each for op in block for each in op.expressions))
        numbers = (each for each in nodes if isinstance(each, Const))
        shapes = tuple(op.extents for op in block if op.reduce_axis)
        return shapes, frozenset(map(id, numbers))

    def cuts(self) -> list[Operation]:
        """The ends of the blocks that repeat.

        If the results may need only some rows, the last block of each kind stays with them.
        """
        live = [x for x in self.ops if isinstance(x, ComputeOp) and x not in self._constant]
        spans = list(itertools.pairwise(self._residuals(live)))
        if len(spans) < _WORTH_CUTTING:
            return []
        outlines = [self._outline(self._fed(live[start : end + 1])) for start, end in spans]
        counts, lasts = Counter(outlines), dict(zip(outlines, spans, strict=True))
        end = live[spans[-1][1]]
        later = (each for each in self._whole.outputs if each.op.serial >= end.serial)
        if any(same_shape(each.shape[:-1], end.shape[:-1]) for each in later):
            lasts = {}
        pairs = zip(outlines, spans, strict=True)
        kept = (span for x, span in pairs if counts[x] >= _WORTH_CUTTING and span != lasts.get(x))
        return [live[at] for at in sorted({at for span in kept for at in span})]

    def units(self, cuts: Sequence[Operation]) -> list[list[Operation]]:
        """The stages that each computes. What is cheap is computed by all that read it."""
        after = {op: at for at, op in enumerate(cuts, 1)}
        firsts: dict[Operation, int] = {}
        for op in self.ops:
            sources = (after.get(x.op, firsts[x.op]) for x in op.input_tensors)
            firsts[op] = after[op] - 1 if op in after else max(sources, default=0)
        results = {each.op for each in self._whole.outputs}
        users: dict[Operation, set[int]] = {}
        units: list[list[Operation]] = [[] for _ in range(len(after) + 1)]
        for op in reversed(self.ops):
            users[op] = {at for each in self._readers[op] for at in users[each]}
            is_shared = len(users[op]) > 1 and self._is_worth_storing(op)
            if op in after or op in results or is_shared:
                self._homes[op], self._lasts[op] = firsts[op], max(users[op], default=0)
                users[op] = {firsts[op]}
            for at in users[op]:
                units[at].append(op)
        return [each[::-1] for each in units]

    def _is_worth_storing(self, op: Operation) -> bool:
        """A mask that data decide is small. One that sizes decide may cut its readers' loops."""
        is_mask = op in self._from_inputs and op.outputs[0].dtype == BOOL
        is_stage = isinstance(op, ComputeOp) and op not in self._constant
        return is_stage and (is_mask or _is_costly(op))

    def constant_bytes(self, units: Sequence[Sequence[Operation]]) -> int:
        read = (
            {x for op in ops if op not in self._constant for x in op.input_tensors} for ops in units
        )
        stored = (x for each in read for x in each if x.op in self._constant)
        return sum(math.prod(each.shape) * each.dtype.bytes for each in stored)

    def runs(
        self,
        units: Sequence[Sequence[Operation]],
        cuts: Sequence[Operation],
        donated: Collection[Tensor],
    ) -> tuple[list[Run], dict[Tensor, Tensor]]:
        """The units, and the array that each writes over: its residual, if that is then dead."""
        arrays = dict(self._whole.outputs)
        for each in (x for op in reversed(self._homes) for x in op.outputs if x not in arrays):
            arrays[each] = te.placeholder(each.shape, each.dtype, f"{each.name}.stored")
        chain, results = [each.outputs[0] for each in cuts], self._whole.outputs
        ends = (x for x in results if self._homes[x.op] == len(cuts) and x not in donated)
        chain += [each for each in ends if _is_alike(each, chain[-1])][:1]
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
            copy.shape, copy.origin, copy.requires, copy.folded = (
                op.shape,
                op.origin,
                op.requires,
                (),
            )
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
