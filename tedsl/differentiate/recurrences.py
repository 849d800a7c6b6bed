"""The adjoint of a recurrence, which is a recurrence that runs the other way.

Its step is the derivative of the forward step. A cell has no values outside its loops, so that step
is first declared again as plain stages, which read the finished result in place of the state.
"""

from collections.abc import Callable, Mapping, Sequence

from tedsl.compute.recurrence import carrying, cell_of, declare_scan
from tedsl.compute.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tedsl.differentiate.adjoints import Adjoint, Total, axes_over, stage
from tedsl.differentiate.copies import copied, plain_copy
from tedsl.ir import index
from tedsl.ir.expr import Expr, Read
from tedsl.ir.rewrite import rewriter, substitute
from tedsl.schedule.analysis.distances import find_directions

# From the adjoints of a step's results, adds to the totals what the states that it reads receive.
StepBack = Callable[[Mapping[Tensor, Adjoint]], None]


def plain_step(members: Sequence[Operation]) -> tuple[list[Operation], dict[Tensor, Tensor]]:
    """The stages of that step, and for each result the one among them that equals it."""
    results = {op.carry.state: op.outputs[0] for op in members if op.carry}
    tensors = copied(cell_of(members), results)
    last = {op.outputs[0]: plain_copy(op, tensors) for op in members if isinstance(op, ComputeOp)}
    made = {each.op for old, each in tensors.items() if old not in results}
    ops = sorted([*made, *last.values()], key=lambda each: each.serial)
    return ops, {result: op.outputs[0] for result, op in last.items()}


def adjoint_recurrence(totals: Mapping[Tensor, Total], step_back: StepBack) -> list[Tensor]:
    """`totals` has what each result receives from outside the recurrence."""
    states = {
        result: PlaceholderOp(x.name, [a.stop for a in x.axes], [x.value.dtype]).outputs[0]
        for result, x in totals.items()
    }
    result, total = next(iter(totals.items()))
    if result.op.carry is not None and result.op.carry.is_scan:
        return _scan(totals, states, step_back)
    step_back({result: Adjoint(states[result], total.has_zeros)})
    op = stage(total.name, total.axes, total.value).op
    assert isinstance(op, ComputeOp)
    op = carrying(_with_maps_inlined(op, states[result]), states[result])
    op.reductions = [tensor for each in cell_of([op]) for tensor in each.outputs]
    find_directions(op)
    return [op.outputs[0]]


def _with_maps_inlined(op: ComputeOp, state: Tensor) -> ComputeOp:
    """So that only reductions are left in its cell, as in a recurrence that a user declares."""
    tensors: dict[Tensor, Tensor] = {}

    def expanded(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.tensor not in tensors:
            return node
        source = tensors[node.tensor].op
        if not isinstance(source, ComputeOp) or source.reduction is not None:
            return Read(tensors[node.tensor], node.indices)
        names = zip((each.index for each in source.axis), node.indices, strict=True)
        return substitute(source.body[0], dict(names))

    cell = cell_of([carrying(op.mapped(lambda each: each), state)])
    if any(each.carry for each in cell):
        return op
    for each in (x for x in (*cell, op) if isinstance(x, ComputeOp)):
        tensors[each.outputs[0]] = (copy := each.mapped(rewriter(expanded))).outputs[0]
    return copy


def _scan(
    totals: Mapping[Tensor, Total], states: Mapping[Tensor, Tensor], step_back: StepBack
) -> list[Tensor]:
    """A scan runs upward, so it counts its steps from the end."""

    def turned(total: Total, value: Expr, name: str) -> Tensor:
        time = total.axes[0]
        return stage(
            name,
            total.axes,
            substitute(value, {time.index: index.sub(time.stop, index.add(time.index, 1))}),
        )

    def mirrored(total: Total, tensor: Tensor) -> Tensor:
        return turned(total, Read(tensor, tuple(each.index for each in total.axes)), total.name)

    inits = []
    for total in totals.values():
        # No step reads the last, so that receives only what comes from outside.
        time, *others = total.axes
        value = substitute(total.value, {time.index: index.sub(time.stop, 1)})
        inits.append(stage(f"{total.name}.init", [*axes_over([index.ONE]), *others], value))
    step_back({x: Adjoint(mirrored(totals[x], states[x]), totals[x].has_zeros) for x in totals})
    updates = [turned(each, each.value, f"{each.name}.step") for each in totals.values()]
    name = next(iter(totals.values())).name
    scans = declare_scan(inits, updates, [*states.values()], None, name)
    return [mirrored(x, op.outputs[0]) for x, op in zip(totals.values(), scans, strict=True)]
