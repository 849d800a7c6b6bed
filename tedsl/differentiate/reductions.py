"""What each term of a reduction receives.

In a sum, that is all that the result does. In a maximum, the terms that reach it share that
equally. Any other reducer is restated as a scan over its terms.
"""

from collections.abc import Sequence

from tedsl.compute.axis import IterVar
from tedsl.compute.recurrence import declare_scan
from tedsl.compute.reshaping import reshaped
from tedsl.compute.tensor import ComputeOp, PlaceholderOp, Tensor
from tedsl.differentiate.adjoints import axes_over, guarded, lazily, stage, summed
from tedsl.differentiate.derivatives import Flow, NoDerivative, zero_like
from tedsl.differentiate.equations import Ends, hulls
from tedsl.ir import builder, index
from tedsl.ir.expr import Binary, Expr, Read, Var
from tedsl.ir.rewrite import substituter


def term_ranges(op: ComputeOp) -> dict[Var, Ends]:
    ranges = op.reduction.ranges if op.reduction else ()
    return {axis.index: ends for axis, ends in zip(op.reduce_axis, ranges, strict=True)}


def operator_of(op: ComputeOp, position: int) -> str | None:
    """`add`, `max` or `min`, if that is all that combines one of a reduction's values."""
    assert op.reduction is not None
    combiner = op.reduction.combiner
    result, sides = combiner.results[position], {combiner.left[position], combiner.right[position]}
    is_plain = isinstance(result, Binary) and {*result.operands} == sides
    return (
        result.op
        if isinstance(result, Binary) and is_plain and result.op in ("add", "max", "min")
        else None
    )


def shares(op: ComputeOp, position: int, flow: Flow, extra: Sequence[IterVar]) -> list[Flow]:
    """For a term of a maximum or a minimum, and for its initial value."""
    assert op.reduction is not None
    element, reduction = tuple(each.index for each in op.axis), op.reduction
    result, dtype = Read(op.outputs[position], element), flow.value.dtype
    hits = [each[position].equal(result) for each in (op.body, reduction.init)]
    if reduction.init[position] is reduction.combiner.identities[position]:
        hits[1] = index.FALSE
    ties = summed(f"{op.name}.ties", op.axis, builder.cast(dtype, hits[0]), reduction)
    count = builder.binary(
        "max", Read(ties, element) + builder.cast(dtype, hits[1]), builder.const(1, dtype)
    )
    share = stage(f"d_{op.name}.share", [*op.axis, *extra], flow.value / count)
    value = Read(share, (*element, *(each.index for each in extra)))
    return [Flow(builder.select(each, value, zero_like(value)), True) for each in hits]


def as_scan(op: ComputeOp, domain: Expr) -> list[Tensor]:
    """Stages with the values of a reduction, which take its terms a step at a time."""
    assert op.reduction is not None
    reduction, ranges = op.reduction, term_ranges(op)
    spans = hulls({each.index: (each.start, each.stop) for each in op.axis} | ranges)
    if not spans.keys() >= ranges.keys():
        raise NoDerivative("has a reducer of its own over a range that the data delimit")
    counts = [index.maximum(spans[each].extent, 0) for each in ranges]
    last, element = index.mul(*counts), tuple(each.index for each in op.axis)
    first, step = axes_over([index.ONE, index.add(last, 1)], ["step", "step"])
    extents = (step.stop, *op.extents)
    states = [PlaceholderOp(f"{x.name}.state", extents, [x.dtype]).outputs[0] for x in op.outputs]
    digits = reshaped([index.sub(step.index, 1)], [last], counts)
    place = {x: index.add(spans[x].origin, at) for x, at in zip(ranges, digits, strict=True)}
    bind, tests = substituter(place), [domain]
    for variable, (start, stop) in ranges.items():
        if (start.free | stop.free) & spans.keys():
            tests += [index.compare("ge", variable, start), index.compare("lt", variable, stop)]
    counts_now = bind(lazily([*tests, reduction.where]))
    old = [Read(each, (index.sub(step.index, 1), *element)) for each in states]
    new = reduction.combiner(old, [*map(bind, op.body)])
    inits = [
        stage(f"{op.name}.init", [first, *op.axis], guarded([domain], x)) for x in reduction.init
    ]
    updates = [
        stage(f"{op.name}.step", [step, *op.axis], builder.if_then_else(counts_now, *pair))
        for pair in zip(new, old, strict=True)
    ]
    scans = declare_scan(inits, updates, states, None, f"{op.name}.steps")
    return [stage(op.name, op.axis, Read(each.outputs[0], (last, *element))) for each in scans]
