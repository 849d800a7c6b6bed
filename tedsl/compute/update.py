"""`te.update`: a tensor with one box of it replaced."""

from typing import Any

from tedsl.compute.axis import IterVar
from tedsl.compute.checks import check_axes
from tedsl.compute.shapes import as_bound, as_name
from tedsl.compute.tensor import ComputeOp, Operation, Tensor
from tedsl.compute.whole_tensors import as_stage
from tedsl.errors import BoundsError, user_location
from tedsl.ir import builder, index
from tedsl.ir.expr import Choice, Compare, Expr, Read, postorder
from tedsl.ir.promote import invalid


def update(base: Tensor, value: Tensor, at: Any, name: str = "update") -> Tensor:
    """`base`, with the box that starts at the index `at` replaced by `value`.

    `at` may hold scalars and data. With `base` donated, only the box is written.
    """
    base, value = as_stage(base), as_stage(value)
    starts = _starts(as_name(name), base, value, at)
    axes = [IterVar(f"i{x}", index.ZERO, n) for x, n in enumerate(base.op.extents)]
    problem = f"`{name}` puts {value!r} outside the shape {base.shape} ({user_location()})"
    inside, place, needs = [], [], []
    for axis, start, size in zip(axes, starts, value.op.extents, strict=True):
        room = index.sub(axis.stop, size)
        fits = builder.all_of([index.compare("ge", start, 0), index.compare("le", start, room)])
        if fits is index.FALSE:
            raise BoundsError(problem, f"it starts at {start}, and may start from 0 to {room}")
        if start.reads_memory:
            start = builder.checked(start, index.add(room, 1), problem)
        elif fits is not index.TRUE:
            needs.append((fits, f"{problem} unless {fits}"))
        step = index.sub(axis.index, start)
        if start is not index.ZERO or room is not index.ZERO:
            inside += [index.compare("ge", step, 0), index.compare("lt", step, size)]
        place.append(index.ZERO if size is index.ONE else step)
    old = Read(base, tuple(axis.index for axis in axes))
    new = builder.if_then_else(builder.all_of(inside), Read(value, tuple(place)), old)
    op = ComputeOp(name, axes, [new])
    op.shape, op.requires = base.shape, needs
    op.folded = [each for each in (base, value) if each not in set(op.input_tensors)]
    op.label("", None)
    return op.outputs[0]


def _starts(name: str, base: Any, value: Any, at: Any) -> list[Expr]:
    are_tensors = isinstance(base, Tensor) and isinstance(value, Tensor)
    if not are_tensors or (base.ndim, base.dtype) != (value.ndim, value.dtype):
        raise invalid(
            f"`{name}` cannot put {value!r:.80} into {base!r:.80}",
            "give two tensors of one type and one number of dimensions",
        )
    if isinstance(at, Tensor) and at.ndim == 1 and at.op.extents[0] is index.lift(base.ndim):
        at = [at[x] for x in range(base.ndim)]
    given = list(at) if isinstance(at, tuple | list) else [at]
    if len(given) != base.ndim:
        raise invalid(
            f"`{name}` starts at {at!r:.80}", f"give an index for each of {base.ndim} dimensions"
        )
    starts = [as_bound(each, f"a start of `{name}`") for each in given]
    check_axes(name, starts, ())
    return starts


def updated_tensor(op: Operation) -> Tensor | None:
    """The tensor that a stage only copies, but for a box that is the same for all its elements."""
    value = op.body[0] if type(op) is ComputeOp and not (op.reduction or op.body[1:]) else None
    if not isinstance(value, Choice) or not isinstance(old := value.otherwise, Read):
        return None
    own = [(axis.index, axis.stop) for axis in op.axis]
    theirs = zip(old.indices, old.tensor.op.extents, strict=True)
    is_same = len(own) == old.tensor.ndim and all(
        (x is y or n is index.ONE) and n is m for (x, n), (y, m) in zip(own, theirs, strict=True)
    )
    axes = {x for x, _ in own}
    reads = (x for x in postorder(value.condition) if isinstance(x, Read))
    tests = builder.conjuncts(value.condition)
    is_box = all(isinstance(x, Compare) and len(x.free & axes) <= 1 for x in tests)
    is_fixed = all(axes.isdisjoint(each.free) for each in reads)
    return old.tensor if is_same and is_box and is_fixed else None
