"""Constructors that fold constants. Operands must already agree in type: see `ir.promote`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tedsl.ir import index, scalars
from tedsl.ir.dtypes import BOOL, INDEX, INT64, DType
from tedsl.ir.expr import (
    Binary,
    Broadcast,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    IfThenElse,
    Ramp,
    Select,
    Shuffle,
)
from tedsl.ir.index import FALSE, TRUE
from tedsl.ir.spans import index_span

COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor", "eq", "ne"})

_INDEX_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": index.add,
    "sub": index.sub,
    "mul": index.mul,
    "floordiv": index.floordiv,
    "floormod": index.floormod,
    "min": index.minimum,
    "max": index.maximum,
}
# The right operand that leaves an integer as it is.
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "floordiv": 1}


def const(value: Any, dtype: DType) -> Expr:
    """A constant, in every lane if the type is a vector."""
    return broadcast(Const(scalars.represent(value, dtype), dtype.scalar), dtype.lanes)


def uniform_value(value: Expr) -> Any:
    """The number that every lane holds, or None."""
    scalar = value.value if isinstance(value, Broadcast) else value
    return scalar.value if isinstance(scalar, Const) else None


def broadcast(value: Expr, lanes: int) -> Expr:
    return value if value.dtype.lanes == lanes else Broadcast(value, lanes)


def ramp(base: Expr, stride: Expr, lanes: int) -> Expr:
    return base if lanes == 1 else Ramp(base, stride, lanes)


def first_of(position: Expr) -> Expr:
    """The first lane of a ramp, or a scalar as it is."""
    return position.base if isinstance(position, Ramp) else position


def binary(op: str, a: Expr, b: Expr) -> Expr:
    dtype = a.dtype
    if dtype == INDEX:
        return _index_binary(op, a, b)
    x, y = uniform_value(a), uniform_value(b)
    if x is not None and y is not None:
        return const(scalars.evaluate(op, x, y, dtype), dtype)
    if dtype.kind == "bool" and op in ("and", "or"):
        for known, other, value in ((a, b, x), (b, a, y)):
            if value is not None:
                return other if value == (op == "and") else known
        if a is b:
            return a
    elif op in _NEUTRAL and (dtype.is_integer or op == "mul"):
        if y == _NEUTRAL[op]:
            return a
        if x == _NEUTRAL[op] and op in COMMUTATIVE:
            return b
    return Binary(op, a, b)


def _index_binary(op: str, a: Expr, b: Expr) -> Expr:
    count = index.constant(b)
    if op in ("truncdiv", "truncmod") and min(index.interval(a)[0], index.interval(b)[0]) >= 0:
        op = op.replace("trunc", "floor")
    elif op in ("truncdiv", "truncmod") and count is not None:
        floored = _INDEX_OPERATORS[op.replace("trunc", "floor")]
        mirrored = index.mul(floored(index.mul(a, -1), index.lift(abs(count))), -1)
        result = select(index.compare("ge", a, 0), floored(a, index.lift(abs(count))), mirrored)
        return index.mul(result, -1) if count < 0 and op == "truncdiv" else result
    elif op in ("shl", "shr") and count is not None and 0 <= count < 31:
        op, b = ("mul" if op == "shl" else "floordiv"), index.lift(1 << count)
    elif op == "and" and count is not None and count >= 0 and count & (count + 1) == 0:
        op, b = "floormod", index.lift(count + 1)
    if op in _INDEX_OPERATORS:
        return _INDEX_OPERATORS[op](a, b)
    return cast(INDEX, binary(op, cast(INT64, a), cast(INT64, b)))


def compare(op: str, a: Expr, b: Expr) -> Expr:
    if a.dtype == INDEX:
        return index.compare(op, a, b)
    x, y = uniform_value(a), uniform_value(b)
    if x is not None and y is not None:
        return const(scalars.COMPARISONS[op](x, y), BOOL.with_lanes(a.dtype.lanes))
    return Compare(op, a, b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    first, *rest = list(dict.fromkeys(conditions)) or [TRUE]
    return functools.reduce(functools.partial(binary, "and"), rest, first)


def any_of(conditions: Iterable[Expr]) -> Expr:
    first, *rest = list(dict.fromkeys(conditions)) or [FALSE]
    return functools.reduce(functools.partial(binary, "or"), rest, first)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `condition` is the conjunction of."""
    return [part for part in joined("and", condition) if part is not TRUE]


def joined(op: str, value: Expr) -> list[Expr]:
    """The distinct operands of a chain of one operator, in order."""
    found, seen, pending = [], set(), [value]
    while pending:
        part = pending.pop()
        if part not in seen:
            seen.add(part)
            if isinstance(part, Binary) and part.op == op:
                pending += [part.b, part.a]
            else:
                found.append(part)
    return found


def negate(condition: Expr) -> Expr:
    return call("not", condition)


def call(name: str, *args: Expr) -> Expr:
    """A built-in function whose result has the type of its first argument.

    `any` and `greatest` reduce its lanes to one, and `lookup` has the lanes of its second.
    """
    first, dtype = args[0], args[0].dtype
    value = uniform_value(first)
    if name == "neg" and dtype.is_integer:
        return binary("sub", const(0, dtype), first)
    if name == "abs" and dtype == INDEX:
        return index.maximum(first, index.mul(first, -1))
    if value is not None and name in ("neg", "abs"):
        return const(-value if name == "neg" else abs(value), dtype)
    if name == "any":
        return Call(name, args, BOOL) if value is None else const(value, BOOL)
    if name == "greatest":
        return Call(name, args, dtype.scalar)
    if name == "lookup":
        return Call(name, args, dtype.with_lanes(args[1].dtype.lanes))
    if name == "not":
        if value is not None:
            return const(not value if dtype.kind == "bool" else ~value, dtype)
        if isinstance(first, Compare) and not first.a.dtype.is_float:
            return compare(index.NEGATED[first.op], first.a, first.b)
        if isinstance(first, Call) and first.name == "not":
            return first.args[0]
    return Call(name, args, dtype)


def reinterpret(dtype: DType, value: Expr) -> Expr:
    """The same bits as another type of the same total width."""
    if isinstance(value, Call) and value.name == "reinterpret":
        value = value.args[0]
    return value if value.dtype == dtype else Call("reinterpret", (value,), dtype)


def cast(dtype: DType, value: Expr) -> Expr:
    """Converts each lane of `value` to the scalar type of `dtype`."""
    dtype = dtype.with_lanes(value.dtype.lanes)
    if value.dtype == dtype:
        return value
    if (number := uniform_value(value)) is not None:
        return const(number, dtype)
    if isinstance(value, Broadcast):
        return Broadcast(cast(dtype, value.value), dtype.lanes)
    if isinstance(value, Cast) and _is_lossless(value):
        return cast(dtype, value.value)
    return Cast(dtype, value)


def _is_lossless(conversion: Cast) -> bool:
    source, result = conversion.value.dtype, conversion.dtype
    if source.is_float or result.is_float or result.kind == "index":
        return False
    low, high = index.interval(conversion.value) if source == INDEX else source.range
    return result.range[0] <= low and high <= result.range[1]


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    decided = uniform_value(condition)
    if decided is not None or then is otherwise:
        return then if decided else otherwise
    return Select(condition, then, otherwise)


def if_then_else(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    lazy = then.reads_memory or otherwise.reads_memory
    if not lazy or then is otherwise or uniform_value(condition) is not None:
        return select(condition, then, otherwise)
    return IfThenElse(condition, then, otherwise)


def checked(position: Expr, extent: Expr, message: str) -> Expr:
    low, high = index_span(position)
    is_below = high < index.interval(extent)[0] or index.compare("lt", position, extent) is TRUE
    if low >= 0 and is_below:
        return position
    return Checked(position, extent, message)


def shuffle(vectors: Sequence[Expr], picks: Iterable[int]) -> Expr:
    """Picks lanes from `vectors` laid end to end, dropping the vectors that give none."""
    lanes = [(vector, lane) for vector in vectors for lane in range(vector.dtype.lanes)]
    chosen = [lanes[pick] for pick in picks]
    starts: dict[Expr, int] = {}
    total = 0
    for vector, _ in chosen:
        if vector not in starts:
            starts[vector] = total
            total += vector.dtype.lanes
    renumbered = tuple(starts[vector] + lane for vector, lane in chosen)
    first = chosen[0][0]
    if len(starts) == 1 and (first.dtype.lanes == 1 or isinstance(first, Broadcast)):
        return broadcast(first.value if isinstance(first, Broadcast) else first, len(chosen))
    if len(starts) == 1 and renumbered == tuple(range(total)):
        return first
    return Shuffle(tuple(starts), renumbered)


def add_groups(total: Expr, terms: Expr) -> Expr:
    """Each lane of `total` plus a run of neighbouring lanes of `terms`, which has more of them."""
    return call("add_groups", total, terms)


def concatenate(vectors: Sequence[Expr]) -> Expr:
    """One vector from scalars or vectors laid end to end."""
    return shuffle(vectors, range(sum(vector.dtype.lanes for vector in vectors)))
