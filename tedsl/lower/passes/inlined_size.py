"""Counts the nodes that inlining would make, without making them, so that a refusal comes quickly.

Each index is evaluated at one arbitrary point, and every other node is reduced to a hash. Nodes
that differ there differ everywhere, so the count is a lower bound.
"""

import math
from collections.abc import Mapping

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import expr as e
from tedsl.ir import scalars
from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.expr import Expr, postorder
from tedsl.support.limits import EXPRESSION_NODES

# What stands for a node that is no index and reads nothing, which may fold away.
_FOLDS = None
_Values = dict[Expr, int | None]


def is_surely_too_large(op: ComputeOp, definitions: Mapping[Operation, ComputeOp]) -> bool:
    """Whether `op` would pass the limit on nodes once these producers are inlined into it."""
    made: set[int] = set()
    elements: dict[tuple[object, ...], _Values] = {}
    own: _Values = {}
    stack = [(each, own) for each in op.body]
    while stack and len(made) <= EXPRESSION_NODES and len(elements) <= EXPRESSION_NODES:
        node, done = stack[-1]
        if node in done:
            stack.pop()
            continue
        operands = node.operands
        if isinstance(node, e.Choice) and not node.condition.reads_memory:
            # Only the branch taken here is sure to stay.
            if node.condition in done and done[node.condition] is _FOLDS:
                return False
            operands = (
                (operands[2 - bool(done[operands[0]])],) if operands[0] in done else operands[:1]
            )
        if pending := [(each, done) for each in operands if each not in done]:
            stack += pending
            continue
        values = [done[each] for each in operands]
        if len(operands) < len(node.operands):
            done[node] = values[0]
        elif isinstance(node, e.Read) and (producer := definitions.get(node.tensor.op)):
            if _FOLDS in values or any(each.reads_memory for each in operands):
                return False
            axes = (axis.index for axis in producer.axis)
            inner = elements.setdefault((producer, *values), dict(zip(axes, values, strict=True)))
            body = producer.body[node.tensor.value_index]
            if body in inner:
                done[node] = inner[body]
            else:
                stack.append((body, inner))
        else:
            done[node] = _value(node, values, made)
    return len(made) > EXPRESSION_NODES


def tree_size(op: ComputeOp, inlined: Mapping[Operation, int]) -> int:
    """The size of a definition if no two reads shared a node, given that of each inlined stage."""
    tensors = (getattr(each, "tensor", None) for each in postorder(*op.body))
    size = sum(1 if each is None else inlined.get(each.op, 1) for each in tensors)
    return min(size, EXPRESSION_NODES + 1)


def _value(node: Expr, values: list[int | None], made: set[int]) -> int | None:
    """An index's or a condition's value, or else a hash, which `made` gets if the node stays."""
    known = [each for each in values if each is not None]
    if isinstance(node, e.Read):
        made.update((key := hash((node.tensor, *values)), *known))
        return key
    if node.reads_memory:
        data = [x for x, operand in zip(values, node.operands, strict=True) if operand.reads_memory]
        if _FOLDS in data or len(data) < 2 or node.dtype == BOOL or isinstance(node, e.Choice):
            return next((each for each in data if each is not None), _FOLDS)
        made.add(key := hash((getattr(node, "op", None), *values)))
        return key
    if node.dtype not in (INDEX, BOOL) or len(known) < len(values):
        return _FOLDS
    match node:
        case e.Const(number):
            return int(number)
        case e.Var():
            return (
                int(max(node.bounds[0], min(node.bounds[1], 1009)))
                if node.dtype == INDEX
                else _FOLDS
            )
        case e.Poly(terms, constant):
            atoms = dict(zip(node.operands, known, strict=True))
            return constant + sum(k * math.prod(map(atoms.__getitem__, part)) for part, k in terms)
        case e.Binary(op):
            return int(scalars.evaluate(op, known[0], known[1], node.dtype))
        case e.Compare(op):
            return scalars.COMPARISONS[op](*known)
    return _FOLDS
