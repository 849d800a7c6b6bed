"""Compares evenly spaced indices with a constant in 32-bit lanes, to save half the registers."""

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INT32
from tedsl.ir.expr import Expr

_RANGE = 2**30


def steps_compared(op: str, ramp: e.Ramp | None, bound: int) -> Expr | None:
    """`i + 2*lane < 100`, of which only the distance from `i` to the bound matters."""
    stride = None if ramp is None else index.constant(ramp.stride)
    if ramp is None or stride is None or op in ("le", "gt") or abs(stride) * ramp.lanes >= _RANGE:
        return None
    distance, is_equality = index.sub(bound, ramp.base), op in ("eq", "ne")
    if stride < 0:
        op = op if is_equality else index.NEGATED[op]
        stride, distance = -stride, index.sub(int(not is_equality), distance)
    distance = index.minimum(distance, stride * (ramp.lanes - 1) + 1)
    distance = index.maximum(distance, -int(is_equality))
    steps = e.Ramp(builder.const(0, INT32), builder.const(stride, INT32), ramp.lanes)
    return builder.compare(op, steps, builder.broadcast(builder.cast(INT32, distance), ramp.lanes))


def remainders_compared(op: str, ramp: e.Ramp | None, divisor: Expr, bound: int) -> Expr | None:
    """`(i + lane) % 3` is `i % 3` plus a constant vector, less 3 where that is too much."""
    stride = None if ramp is None else index.constant(ramp.stride)
    period = index.constant(divisor) or 0
    if ramp is None or stride is None or not 0 < period < _RANGE:
        return None
    steps = [builder.const(at * stride % period, INT32) for at in range(ramp.lanes)]
    first = builder.broadcast(builder.cast(INT32, index.floormod(ramp.base, period)), ramp.lanes)
    total = builder.binary("add", first, builder.concatenate(steps))
    whole = builder.const(period, total.dtype)
    is_over = builder.compare("ge", total, whole)
    remainders = builder.select(is_over, builder.binary("sub", total, whole), total)
    return builder.compare(op, remainders, builder.const(bound, remainders.dtype))
