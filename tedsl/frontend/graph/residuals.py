"""Cuts a deep network at its residual connections, so that equal blocks are scheduled only once.

    x0 = embed(ids)              Run(ids -> x0, mask)
    x1 = x0 + attention(x0)      Run(x0, mask -> x1)
    x2 = x1 + dense(x1)          Run(x1 -> x2)
    x3 = x2 + attention(x2)      Run(x2, mask -> x3), which takes the code of the second

Such a tensor is stored whole and plain anyway.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.driver.graph.steps import Graph
from tedsl.frontend.graph.cutting import Stages
from tedsl.ir.expr import Const, postorder
from tedsl.ops.declaring.sizes import same_shape

# Fewer equal blocks than this build about as fast whole.
_WORTH_CUTTING = 8
# What is still read after this share of the stages, such as a mask, does not stand in a cut's way.
_LONG_LIFE = 0.25


def cut_at_residuals(graph: Graph) -> Graph:
    """The graph itself, unless it is one unit in which a block occurs many times."""
    if not graph.is_one_unit:
        return graph
    stages = Stages(graph)
    return stages.cut(cuts) if stages.are_plain and (cuts := _cuts(stages)) else graph


def _is_product(stages: Stages, op: Operation) -> bool:
    is_weight = (x.op in stages.constant and x.ndim > 1 for x in op.input_tensors)
    return bool(op.reduce_axis) and op not in stages.constant and any(is_weight)


def _residuals(stages: Stages, live: Sequence[Operation]) -> list[int]:
    """The places of the stages that go around a product, and that nothing goes around."""
    places, found = {op: at for at, op in enumerate(live)}, []
    # The last place at which a stage, or one that led to it, is read.
    reach: dict[Operation, int] = {}
    for at, op in enumerate(live):
        end = max((places[each] for each in stages.readers[op]), default=at)
        before = max((reach.get(each.op, 0) for each in op.input_tensors), default=0)
        is_brief = end - at <= _LONG_LIFE * len(live)
        reach[op] = max(before, end * is_brief)
        is_rows = len(op.extents) <= 3 and op.num_outputs == 1 and len(stages.readers[op]) > 1
        is_alone = before <= at and is_brief and is_rows
        if is_alone and any(_is_product(stages, each) for each in _fed(stages, live[at:end])):
            found.append(at)
    return found


def _fed(stages: Stages, ops: Sequence[Operation]) -> list[Operation]:
    """Those that the first leads to."""
    fed = {ops[0]}
    for op in ops:
        fed.update(stages.readers[op] if op in fed else ())
    return [op for op in ops[1:] if op in fed]


def _outline(stages: Stages, block: Sequence[Operation]) -> Hashable:
    """Blocks that differ in this cannot share code. A convolution's layouts cross any cut."""
    if any(_is_product(stages, op) and len(op.reduce_axis) > 1 for op in block):
        return object()
    nodes = postorder(*(each for op in block for each in op.expressions))
    numbers = (each for each in nodes if isinstance(each, Const))
    shapes = tuple(op.extents for op in block if op.reduce_axis)
    return shapes, frozenset(map(id, numbers))


def _cuts(stages: Stages) -> list[Operation]:
    """The ends of the blocks that repeat.

    If the results may need only some rows, the last block of each kind stays with them.
    """
    live = [x for x in stages.ops if isinstance(x, ComputeOp) and x not in stages.constant]
    spans = list(itertools.pairwise(_residuals(stages, live)))
    if len(spans) < _WORTH_CUTTING:
        return []
    outlines = [_outline(stages, _fed(stages, live[start : end + 1])) for start, end in spans]
    counts, lasts = Counter(outlines), dict(zip(outlines, spans, strict=True))
    end = live[spans[-1][1]]
    later = (each for each in stages.whole.outputs if each.op.serial >= end.serial)
    if any(same_shape(each.shape[:-1], end.shape[:-1]) for each in later):
        lasts = {}
    pairs = zip(outlines, spans, strict=True)
    kept = (span for x, span in pairs if counts[x] >= _WORTH_CUTTING and span != lasts.get(x))
    return [live[at] for at in sorted({at for span in kept for at in span})]
