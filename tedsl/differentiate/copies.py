"""Declares stages again, on other inputs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tedsl.compute.recurrence import ScanOp, cell_of, declare_scan
from tedsl.compute.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tedsl.differentiate.adjoints import with_own_axes


def group_of(op: Operation) -> list[Operation]:
    return sorted([op, *op.partners], key=lambda each: each.serial)


def cells_in(ops: Iterable[Operation]) -> set[Operation]:
    """The stages that have values only inside the loops of these."""
    return {each for op in ops if op.carry for each in cell_of(group_of(op))}


def plain_copy(op: ComputeOp, tensors: Mapping[Tensor, Tensor]) -> ComputeOp:
    """It has axes of its own, reads these tensors' replacements, and is no recurrence."""
    copy = with_own_axes(op.redirected(tensors))
    copy.shape, copy.requires, copy.carry, copy.folded = op.shape, op.requires, None, ()
    return copy


def copied(ops: Iterable[Operation], replaced: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Copies stages, and the cells of those that are recurrences. Returns every replacement."""
    given, tensors = list(ops), dict(replaced)
    every = sorted({*given, *cells_in(given)}, key=lambda each: each.serial)
    for state in (op.carry.state for op in every if op.carry):
        tensors[state] = PlaceholderOp(state.name, state.op.extents, [state.dtype]).outputs[0]
    for op in (each for each in every if each is group_of(each)[-1]):
        assert isinstance(op, ComputeOp)
        for old, new in zip(group_of(op), _copies(op, tensors), strict=True):
            tensors.update(zip(old.outputs, new.outputs, strict=True))
    return tensors


def _copies(op: ComputeOp, tensors: Mapping[Tensor, Tensor]) -> list[ComputeOp]:
    """Of a stage and its partners."""
    if isinstance(op, ScanOp):
        parts = op.init, op.update, op.state_placeholder
        init, update, states = ([tensors.get(x, x) for x in each] for each in parts)
        return [*declare_scan(init, update, states, None, op.name)]
    if op.is_opaque:
        copies = [x.redirected(tensors) for x in group_of(op) if isinstance(x, ComputeOp)]
        for each in copies:
            each.partners = [other for other in copies if other is not each]
        return copies
    copy = plain_copy(op, tensors)
    copy.reductions = [tensors.get(each, each) for each in op.reductions]
    copy.carry = op.carry and replace(op.carry, state=tensors[op.carry.state])
    return [copy]
