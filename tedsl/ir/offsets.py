"""Indices that add axes to an offset from data, as a window at a given place does.

    x[index(start[i] + int32(j))]   <->   x[index(start[i]) + j]

Loops can follow the second form along `j`, and vectors compute the first along `i`. They differ
only where the sum wraps, which is far out of bounds in both.
"""

import functools

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX, INT32, INT64
from tedsl.ir.expr import Expr
from tedsl.ir.spans import holds, is_data_integer
from tedsl.ir.widen import as_index


def with_axes_apart(position: Expr) -> Expr:
    """The second form, if some axis moves the position and not the offset."""
    if not isinstance(position, e.Cast) or not position.reads_memory:
        return position
    whole = position.value
    if not whole.dtype.is_signed or whole.dtype.bits < 32:
        return position
    data: list[tuple[str, Expr]] = []
    axes: Expr = index.ZERO
    pending = [(1, whole)]
    while pending:
        sign, term = pending.pop()
        if isinstance(term, e.Binary) and term.op in ("add", "sub") and term.reads_memory:
            pending += (-sign if term.op == "sub" else sign, term.b), (sign, term.a)
        elif not term.reads_memory and _is_plain(exact := as_index(term)):
            axes = index.add(axes, index.mul(exact, sign))
        else:
            data.append(("add" if sign > 0 else "sub", term))
    zero: Expr = builder.const(0, whole.dtype)
    offset = functools.reduce(lambda total, x: builder.binary(x[0], total, x[1]), data, zero)
    if all(each.is_parameter for each in axes.free - offset.free):
        return position
    return index.add(builder.cast(INDEX, offset), axes)


def as_data(position: Expr) -> Expr | None:
    """The integer that a position of either form converts, if it is of one."""
    atoms = position.operands if isinstance(position, e.Poly) else (position,)
    offset, *others = [each for each in atoms if not _is_plain(each)] or [position]
    if others or not isinstance(offset, e.Cast) or not is_data_integer(offset.value.dtype):
        return None
    value, axes = offset.value, index.sub(position, offset)
    if axes is index.ZERO:
        return value
    if not _is_plain(axes):
        return None
    dtype = INT32 if value.dtype == INT32 and holds(INT32, index.interval(axes)) else INT64
    return builder.binary("add", builder.cast(dtype, value), builder.cast(dtype, axes))


def _is_plain(position: Expr) -> bool:
    return all(each.dtype == INDEX for each in e.postorder(position)) and not position.reads_memory
