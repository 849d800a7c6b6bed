"""reshape and reshape_read: a stage, or an operand, in other coordinates.

Each leaves a copy that only reshapes, which lowering makes a view.
"""

from collections.abc import Sequence
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.reshaping import reshaped
from tedsl.compute.shapes import as_extents
from tedsl.compute.tensor import ComputeOp, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Expr, Read
from tedsl.ir.rewrite import rewriter, substitute, substituter
from tedsl.schedule.primitives.restating import plain_definition, restated
from tedsl.schedule.state import StageState, State


def _filled_out(old: Sequence[Expr], new: Sequence[Expr]) -> Sequence[Expr]:
    """The old extents rounded up, if the new ones only cut some of them into rows."""
    found, left = [], list(new)
    for extent in old:
        width = index.constant(left[1]) if left[1:] and left[0] is not extent else None
        count = 2 if width else 1
        if not left or left[0] is not index.ceildiv(extent, width or 1):
            return old
        found.append(index.mul(*left[:count]))
        del left[:count]
    return old if left else found


def _axes(stage: StageState, shape: Any, old: Sequence[Expr]) -> tuple[list[IterVar], list[Expr]]:
    """Axes for the new shape, and the stage's element that they name."""
    extents = as_extents(shape, stage.name)
    if not extents or index.mul(*extents) is not index.mul(*old):
        why = (
            f"the shape {shape} does not hold as many elements as {stage.key.shape}, at every size"
        )
        raise stage.refusal("reshape", why, "give a shape with the same product")
    axes = [IterVar(f"ax{at}", index.ZERO, extent) for at, extent in enumerate(extents)]
    return axes, reshaped([each.index for each in axes], extents, old)


def reshape(state: State, stage: StageState, shape: Any) -> tuple[State, tuple[Tensor, ...]]:
    op = plain_definition(stage, "reshape")
    whole = _filled_out(op.extents, as_extents(shape, stage.name))
    axes, element = _axes(stage, shape, whole)
    values = {axis.index: at for axis, at in zip(op.axis, element, strict=True)}
    terms = []
    for old in op.reduce_axis:
        start, stop = (substitute(each, values) for each in (old.start, old.stop))
        terms.append(IterVar(old.name, start, stop, is_reduce=True))
        values[old.index] = terms[-1].index
    work = op.mapped(substituter(values), axes, terms)
    work.name = f"{op.name}.reshaped"
    place = tuple(reshaped([each.index for each in op.axis], whole, work.extents))
    copy = ComputeOp(op.name, op.axis, [Read(each, place) for each in work.outputs])
    return restated(state, stage, copy, [work]), work.outputs


def reshape_read(
    state: State, tensor: Tensor, shape: Any, readers: Sequence[StageState]
) -> tuple[State, Tensor]:
    stage = state.find(tensor)
    axes, element = _axes(stage, shape, stage.key.extents)
    view = ComputeOp(f"{tensor.name}.reshaped", axes, [Read(tensor, tuple(element))])

    def redirect(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.tensor is not tensor:
            return node
        place = reshaped(node.indices, stage.key.extents, view.extents)
        # An index that is out of bounds in one shape may be inside the other.
        if not all(map(index.is_within, node.indices, stage.key.extents)):
            why = f"`{node}` is not plainly inside its shape"
            raise stage.refusal("reshape the reads of", why, "use cache_read")
        return Read(view.outputs[0], tuple(place))

    for reader in readers or [stage]:
        if tensor not in set(reader.op.input_tensors) or reader.op.is_opaque:
            why = f"`{reader.name}` does not read it" if readers else "no reader is given"
            raise stage.refusal("reshape the reads of", why, "list stages that index it")
        state = state.changed(reader, op=reader.definition.mapped(rewriter(redirect)))
    keys = {reader.key for reader in readers}
    first = next(filter(keys.__contains__, state.stages))
    return state.inserted(StageState.fresh(view), before=first), view.outputs[0]
