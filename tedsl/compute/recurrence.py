"""Declares stages that read themselves: recurrences and scans.

The graph of operations stays acyclic. A recurrence reads a placeholder, its *state*, which stands
for its own result. The stages between the state and the result are its *cell*, and run inside its
loops. Each reduction in a recurrence's expression becomes a stage of the cell.
"""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.declare import compute, placeholder
from tedsl.compute.nested import Parts
from tedsl.compute.reducers import nested_reductions
from tedsl.compute.shapes import as_name
from tedsl.compute.tensor import Carry, ComputeOp, Operation, PlaceholderOp, Tensor
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.expr import Expr, Read, Var, postorder
from tedsl.ir.promote import as_expr, convert, invalid
from tedsl.ir.rewrite import rewriter


class ScanOp(ComputeOp):
    """One state of a scan: `init` for its first steps, and `update` for the rest."""

    init: Sequence[Tensor]
    update: Sequence[Tensor]
    state_placeholder: Sequence[Tensor]
    inputs: Sequence[Tensor]

    @property
    def scan_axis(self) -> IterVar:
        return self.axis[0]


def declare_recurrence(shape: Any, fcompute: Any, dtype: object, name: str) -> ComputeOp:
    """The operation, with every axis running upward for now."""
    state = placeholder(shape, dtype, name)
    reductions: list[Tensor] = []

    def element(*axes: Var) -> Expr:
        stops = zip(axes, state.op.extents, strict=True)
        parts = Parts(name, {axis.lowered: stop for axis, stop in stops}, has_all_axes=True)
        with nested_reductions(parts.read):
            value = fcompute(state, *axes)
            if isinstance(value, tuple | list):
                raise invalid(
                    f"the function of `{name}` returns {len(value)} values",
                    "return one; for several states, use te.scan",
                )
            value = convert(as_expr(value, state.dtype), state.dtype)
        reductions.extend(parts.results)
        return value

    op: ComputeOp = compute(shape, element, name, varargs_names=_axis_names(fcompute, state)).op
    op.reductions = reductions
    return carrying(op, state)


def carrying(op: ComputeOp, state: Tensor) -> ComputeOp:
    """Makes a new stage a recurrence, in which `state` stands for its result."""
    op.__dict__.pop("input_tensors", None)
    op.body = (rewriter(lambda node: _peelable(node, op.axis))(op.body[0]),)
    op.carry = Carry(state, free=_free_axes(op, state))
    op.folded = [each for each in op.folded if each is not state]
    return op


def _axis_names(function: Any, state: Tensor) -> list[str]:
    try:
        signature = inspect.signature(function)
        signature.bind(*range(state.ndim + 1))
    except (TypeError, ValueError):
        raise invalid(
            f"the function of `{state.name}` must take the tensor and {state.ndim} indices",
            "write for example `lambda itself, i, j: ...`",
        ) from None
    given = [x.name for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD][1:]
    return [given[at] if at < len(given) else f"i{at}" for at in range(state.ndim)]


def _peelable(node: Expr, axes: Sequence[IterVar]) -> Expr:
    """Turns `a if i == 0 or j == 0 else b` into `b if i >= 1 and j >= 1 else a`.

    Peeling takes only the second form out of a loop's interior.
    """
    if not isinstance(node, e.IfThenElse):
        return node
    ends = {}
    for axis in axes:
        for end, inside in ((index.ZERO, "gt"), (index.sub(axis.stop, 1), "lt")):
            ends[index.compare("ne", axis.index, end)] = index.compare(inside, axis.index, end)
    tests = [builder.negate(each) for each in builder.joined("or", node.condition)]
    if len(tests) > 1 or tests[0] in ends or getattr(tests[0], "op", "") == "ge":
        interior = builder.all_of(ends.get(each, each) for each in tests)
        return builder.if_then_else(interior, node.otherwise, node.then)
    interior = builder.all_of(ends.get(each, each) for each in builder.conjuncts(node.condition))
    return builder.if_then_else(interior, node.then, node.otherwise)


def declare_scan(
    init: Any, update: Any, state_placeholder: Any, inputs: Any, name: str
) -> list[ScanOp]:
    """One operation for each state. They are partners, and share their first loop."""
    inits, updates, states, given = (
        list(each) if isinstance(each, list | tuple) else [each]
        for each in (init, update, state_placeholder, [] if inputs is None else inputs)
    )
    _check_scan(as_name(name), inits, updates, states, given)
    ops = []
    for at, (first, rest, state) in enumerate(zip(inits, updates, states, strict=True)):
        labels = [each.name for each in rest.op.axis] or [f"i{x}" for x in range(state.ndim)]
        axes = [IterVar(x, index.ZERO, n) for x, n in zip(labels, state.op.extents, strict=True)]
        element = tuple(axis.index for axis in axes)
        is_later = index.compare("ge", element[0], first.op.extents[0])
        value = builder.if_then_else(is_later, Read(rest, element), Read(first, element))
        op = ScanOp(f"{name}.v{at}" if len(states) > 1 else name, axes, [value])
        op.shape = state.shape
        op.init, op.update, op.state_placeholder, op.inputs = inits, updates, states, given
        op.folded = [each for each in (first, rest) if each not in set(op.input_tensors)]
        free = _free_axes(op, state) - {0} if len(states) == 1 else frozenset()
        op.carry = Carry(state, free=free, is_scan=True)
        ops.append(op)
    for op in ops:
        op.partners = [each for each in ops if each is not op]
    for each in given:
        if each in set(states) or each.op in cell_of(ops):
            raise invalid(
                f"`{each.name}` is among the inputs of the scan `{name}`, but depends on its state",
                "leave it out of `inputs`",
            )
    return ops


def _check_scan(
    name: str, inits: list[Any], updates: list[Any], states: list[Any], inputs: list[Any]
) -> None:
    for each in (*inits, *updates, *states, *inputs):
        if not isinstance(each, Tensor):
            raise invalid(
                f"the scan `{name}` is given {each!r:.60}", "give tensors, or lists of them"
            )
    if not 0 < len(set(states)) == len(states) == len(inits) == len(updates):
        raise invalid(
            f"the scan `{name}` has {len(inits)} inits and {len(updates)} updates for "
            f"{len(set(states))} distinct states",
            "give one of each for every state",
        )
    for first, rest, state in zip(inits, updates, states, strict=True):
        if not isinstance(state.op, PlaceholderOp) or not state.ndim:
            raise invalid(
                f"{state!r} cannot be a state of the scan `{name}`",
                "make it with te.placeholder, with the steps as its first dimension",
            )
        shape = (states[0].op.extents[0], *state.op.extents[1:])
        wanted = ((state, shape), (rest, shape), (first, (*inits[0].op.extents[:1], *shape[1:])))
        for tensor, extents in wanted:
            same = tensor.ndim == len(extents) and all(
                a is b for a, b in zip(tensor.op.extents, extents, strict=True)
            )
            if not same or tensor.dtype != state.dtype:
                raise invalid(
                    f"{tensor!r} does not fit the state {state!r} of the scan `{name}`",
                    "give an update its state's shape and dtype, and an init too but for its "
                    "steps; all states take the same steps",
                )


def cell_of(ops: Sequence[Operation]) -> dict[Operation, None]:
    """The stages between these recurrences' states and their results, producers first."""
    states = {op.carry.state.op for op in ops if op.carry}
    return _between(states, ops)


def _between(states: Collection[Operation], ops: Sequence[Operation]) -> dict[Operation, None]:
    oldest = min(each.serial for each in states)
    found, pending = set(), list(ops)
    while pending:
        op = pending.pop()
        for each in (*(tensor.op for tensor in op.input_tensors), *op.partners):
            if each.serial > oldest and each not in found and each not in ops:
                found.add(each)
                pending.append(each)
    cell: dict[Operation, None] = {}
    for op in sorted(found, key=lambda each: each.serial):
        if any(each.op in cell or each.op in states for each in op.input_tensors):
            cell.update(dict.fromkeys([op, *op.partners]))
    return dict.fromkeys(sorted(cell, key=lambda each: each.serial))


def _free_axes(op: ComputeOp, state: Tensor) -> frozenset[int]:
    """The axes that every read of the state, through the whole cell, repeats unchanged."""
    cell = _between({state.op}, [op])

    def is_free(position: int) -> bool:
        # Which dimension of each stage follows the axis.
        dimensions: dict[Operation, int] = {op: position, state.op: position}
        for stage in (op, *reversed(cell)):
            at = dimensions.get(stage)
            if at is None or stage.is_opaque or (stage.carry and at not in stage.carry.free):
                return False
            variable = stage.axis[at].index
            for read in postorder(*stage.expressions):
                if isinstance(read, Read) and (read.tensor is state or read.tensor.op in cell):
                    same = [at for at, each in enumerate(read.indices) if each is variable]
                    if not same or dimensions.setdefault(read.tensor.op, same[0]) not in same:
                        return False
        return True

    return frozenset(filter(is_free, range(len(op.axis))))
