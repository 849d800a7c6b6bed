"""cache_read and cache_write: a new stage that holds a copy, to be attached or laid out."""

from dataclasses import replace
from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Tensor
from tedsl.ir import index
from tedsl.ir.expr import Expr, Read
from tedsl.ir.rewrite import rewriter, substituter
from tedsl.schedule.analysis.loop_map import declared_loops, loop_positions
from tedsl.schedule.calls import call_site
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.state import Attachment, StageState, State


def cache_read(
    state: State, tensor: Any, scope: Any, readers: list[StageState], along: Any = None
) -> tuple[State, Tensor]:
    stage = state.find(tensor)
    source = stage.key.outputs[getattr(tensor, "value_index", 0)]
    carry = stage.op.carry
    if carry is not None and readers and carry.state in set(readers[0].op.input_tensors):
        # Inside its own loops, a recurrence is read through its state.
        source = carry.state
    for reader in readers or [stage]:
        if source not in set(reader.op.mentioned):
            actual = [f"`{each.name}`" for each in state.readers()[stage.key]]
            raise stage.refusal(
                "cache",
                f"`{reader.name}` does not read it" if readers else "no reader is given",
                f"its readers are {', '.join(actual) or 'none'}",
            )
    axes = [IterVar(f"ax{at}", index.ZERO, extent) for at, extent in enumerate(stage.key.extents)]
    copied = Read(source, tuple(axis.index for axis in axes))
    copy = ComputeOp(f"{source.name}.{scope}", axes, [copied])
    for reader in readers:
        state = state.changed(reader, op=_redirected(reader, source, copy.outputs[0], along))
    keys = {reader.key for reader in readers}
    first = readers[0].key if len(keys) == 1 else next(filter(keys.__contains__, state.stages))
    return state.inserted(StageState.fresh(copy), before=first), copy.outputs[0]


def _redirected(reader: StageState, source: Tensor, copy: Tensor, along: Any) -> ComputeOp:
    op = reader.definition
    if along is None:
        return op.redirected({source: copy})
    is_own = any(each is along for each in (*op.axis, *op.reduce_axis)) and not op.is_opaque

    def redirect(node: Expr) -> Expr:
        is_chosen = isinstance(node, Read) and node.tensor is source and along.index in node.free
        return Read(copy, node.operands) if is_chosen else node

    if not is_own or copy not in set((op := op.mapped(rewriter(redirect))).input_tensors):
        why = f"none of its reads of `{source.name}` moves along `{getattr(along, 'name', along)}`"
        raise reader.refusal("cache a read of", why, "give one of its declared axes, or none")
    return op


def cache_write(state: State, stage: StageState, scope: Any) -> tuple[State, tuple[Tensor, ...]]:
    """As in TVM, the cache has one dimension for each of the stage's spatial loops, in order."""
    op = stage.definition
    if op.is_opaque or stage.key.partners:
        kind = "an extern" if op.is_opaque else "one of a scan's several states"
        raise stage.refusal(
            "cache", f"it is {kind}", "cache a stage that it reads, or cache_read it"
        )
    with sessions.session():
        loop_map, values = declared_loops(stage)
        spatial = [loop for loop in loop_map.loops if not loop.is_reduce]
        # Affine maps keep every bounds proof; under a symbolic factor the cache keeps the shape.
        positions = loop_positions(stage, loop_map)
        positions = {axis: at for axis, at in positions.items() if not axis.is_reduce}
        element = [loop_map.expanded(values[axis.index]) for axis in op.axis]
        follows_loops = all(map(affine.is_affine, [*element, *positions.values()]))
    if follows_loops and op.carry is None:
        axes = [IterVar(f"{loop.axis.name}.c", index.ZERO, loop.extent) for loop in spatial]
        rename = substituter(
            {loop.variable: axis.index for loop, axis in zip(spatial, axes, strict=True)}
        )
        element, read_at = (
            [rename(each) for each in element],
            [positions[loop.axis] for loop in spatial],
        )
    else:
        axes = [IterVar(f"{axis.name}.c", index.ZERO, axis.stop) for axis in op.axis]
        element, read_at = [axis.index for axis in axes], [axis.index for axis in op.axis]
    moved = op.mapped(
        substituter({axis.index: at for axis, at in zip(op.axis, element, strict=True)})
    )
    cache = ComputeOp(f"{op.name}.{scope}", axes, moved.body, moved.reduction)
    cache.location, cache.folded, cache.carry = op.location, op.folded, op.carry
    copy = ComputeOp(op.name, op.axis, [Read(each, tuple(read_at)) for each in cache.outputs])
    reduce_part = stage.restricted(is_reduce=True)
    leaves = (*axes, *reduce_part.leaves)
    cached = replace(
        StageState.fresh(cache),
        leaves=leaves,
        relations=reduce_part.relations,
        marks=reduce_part.marks,
        imports=stage.imports,
    )
    kept = stage.restricted(is_reduce=False)
    state = state.changed(kept, op=copy, inherited=kept.leaves)
    if op.carry is None:
        return state.inserted(cached, before=stage.key), cache.outputs
    return _with_cell_moved(state, stage, cached), cache.outputs


def _with_cell_moved(state: State, old: StageState, cached: StageState) -> State:
    """The cache of a recurrence is the recurrence now, so the cell goes inside its loops."""
    carry = cached.op.carry
    home = Attachment(
        cached.key, cached.op.axis[0] if carry and carry.is_scan else None, call_site()
    )
    state = state.inserted(cached, before=old.key)
    state = state.changed(state[cached.key], home=old.home, attachment=old.home and old.attachment)
    for stage in state:
        if stage.home is not None and stage.home.parent is old.key:
            is_moved = stage.attachment is not None and stage.attachment.parent is old.key
            state = state.changed(
                stage, home=home, attachment=home if is_moved else stage.attachment
            )
    return state
