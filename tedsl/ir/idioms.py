"""Reads an integer expression as the forms that `target/instructions.py` lists.

    min((int32(x) + int32(y) + 1) // 2, 100)   is   rshr(a + b), with n = 1, clamped to 100

Conversions that change no value are looked through, and only arithmetic that cannot wrap counts.
Expressions should be respelt first: see `ir.spellings`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import FLOAT32, INT64
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import rebuild
from tedsl.ir.spans import holds, span_of, uncast, wraps
from tedsl.support.limits import IDIOM_LEVELS


class Idiom(NamedTuple):
    """An `expression` of the table without its `sat`, and what its `a`, `b` and `n` are."""

    expression: str
    operands: tuple[Expr, ...]
    shift: int = 0


def exact(node: Expr, *ops: str) -> e.Binary | None:
    """The node behind any conversions, if it is one of these operations and cannot wrap."""
    node = uncast(node)
    return node if isinstance(node, e.Binary) and node.op in ops and not wraps(node) else None


def _with_constant(node: e.Binary) -> tuple[Expr, int] | None:
    pairs = [node.operands, node.operands[::-1]][: 1 + (node.op in builder.COMMUTATIVE)]
    numbers = ((value, builder.uniform_value(other)) for value, other in pairs)
    return next((each for each in numbers if each[1] is not None), None)


def unclamped(node: Expr) -> Expr:
    """What a node clamps between constants. Its own span then gives those constants."""
    value, limits = node, set()
    while (extreme := exact(value, "min", "max")) is not None and (
        parts := _with_constant(extreme)
    ):
        if extreme.op in limits:
            break
        value = parts[0]
        limits.add(extreme.op)
    return uncast(value)


def _shifted(node: Expr, *ops: str) -> tuple[Expr, int] | None:
    """The value and the count of a shift by a constant, which may be spelt with a power of two."""
    found = exact(node, *ops)
    if found is None or (parts := _with_constant(found)) is None:
        return None
    value, number = parts
    if found.op in ("shl", "shr"):
        return parts if 0 < number < 64 else None
    is_floor = found.op != "truncdiv" or span_of(value)[0] >= 0
    is_power = number > 1 and number & (number - 1) == 0
    return (value, number.bit_length() - 1) if is_power and is_floor else None


def _without_constant(node: Expr, levels: int = IDIOM_LEVELS) -> tuple[Expr, int]:
    """A sum as its varying part and its constant."""
    total = exact(node, "add", "sub") if levels else None
    if total is None:
        return node, 0
    sign = 1 if total.op == "add" else -1
    if parts := _with_constant(total):
        rest, constant = _without_constant(parts[0], levels - 1)
        return rest, constant + sign * parts[1]
    (a, first), (b, second) = (_without_constant(each, levels - 1) for each in total.operands)
    rest = builder.binary(total.op, builder.cast(INT64, a), builder.cast(INT64, b))
    is_usable = (first or second) and total.dtype.bits < 64
    return (rest, first + sign * second) if is_usable else (node, 0)


def _halved_product(node: Expr) -> Expr | None:
    """`a * b` from `2 * a * b`, wherever the 2 stands."""
    if (doubled := _shifted(node, "mul", "shl")) and doubled[1] == 1:
        return doubled[0] if exact(doubled[0], "mul") is not None else None
    product = exact(node, "mul")
    for a, b in (product.operands, product.operands[::-1]) if product is not None else ():
        if (doubled := _shifted(a, "mul", "shl")) and doubled[1] == 1:
            return builder.binary("mul", builder.cast(a.dtype, doubled[0]), b)
    return None


def cores(node: Expr, constant: int = 0) -> Iterator[tuple[str, tuple[Expr, ...]]]:
    """The ways to read `node + constant` as an operation on one or two values, the best first."""
    node = uncast(node)
    if constant:
        wide = INT64.with_lanes(node.dtype.lanes)
        if holds(wide, (span_of(node)[0] - abs(constant), span_of(node)[1] + abs(constant))):
            yield "a + b", (node, builder.const(constant, wide))
            yield "a - b", (node, builder.const(-constant, wide))
            yield (
                "a",
                (builder.binary("add", builder.cast(wide, node), builder.const(constant, wide)),),
            )
        return
    match node if not wraps(node) else None:
        case e.Binary("sub", a, b) if builder.uniform_value(a) == 0:
            yield "-a", (b,)
        case e.Binary("add" | "sub" | "mul" as op, a, b) as operation:
            yield {"add": "a + b", "sub": "a - b", "mul": "a * b"}[op], (a, b)
            if op == "mul":
                yield "a * b", (b, a)
            elif (parts := _with_constant(operation)) and parts[1] < 0 and node.dtype.bits < 64:
                opposite = builder.const(-parts[1], INT64.with_lanes(node.dtype.lanes))
                yield "a - b" if op == "add" else "a + b", (parts[0], opposite)
        case e.Call("abs", (value,)):
            if (difference := exact(value, "sub")) is not None:
                yield "abs(a - b)", difference.operands
            yield "abs(a)", (value,)
        case e.Call("popcount", (value,)) if span_of(value)[0] >= 0:
            yield "popcount(a)", (value,)
    yield "a", (node,)


def idioms(node: Expr) -> Iterator[Idiom]:
    """The ways to read a value that has no clamp around it, the best first."""
    right = ("shr", "floordiv", "truncdiv")
    if shifted := _shifted(node, *right):
        rest, constant = _without_constant(shifted[0])
        count = shifted[1]
        if constant and (inner := _shifted(rest, *right)):
            # ((x >> 7) + 1) >> 1 is (x + 128) >> 8.
            rest, more = _without_constant(inner[0])
            constant, count = more + (constant << inner[1]), count + inner[1]
        if count > 1 and constant % 2 == 0 and (product := _halved_product(rest)) is not None:
            rest, constant, count = product, constant // 2, count - 1
        half = 1 << count - 1
        name, constant = (
            ("rshr", constant - half) if constant % (2 * half) == half else ("shr", constant)
        )
        for core, operands in cores(rest, constant):
            yield Idiom(f"{name}({core})", operands, count)
    elif shifted := _shifted(node, "shl", "mul"):
        yield Idiom("shl(a)", shifted[:1], shifted[1])
    elif (division := exact(node, "floordiv", "truncdiv")) is not None and (
        parts := _with_constant(division)
    ):
        yield from _by_reciprocal(*parts)
    for core, operands in cores(node):
        yield Idiom(core, operands)


def reciprocal(divisor: int, greatest: int, count: int) -> int | None:
    """A factor with `x // divisor == (x * factor) >> count` for each `x` from 0 to `greatest`."""
    factor = -(-(1 << count) // divisor)
    return factor if (factor * divisor - (1 << count)) * greatest < 1 << count else None


def _by_reciprocal(value: Expr, divisor: int) -> Iterator[Idiom]:
    """`x // 9` is `(x * 3641) >> 15` for every `x` of a short enough span."""
    low, high = span_of(value)
    for count in (15, 16) if divisor > 1 and low >= 0 else ():
        if factor := reciprocal(divisor, high, count):
            multiplier = builder.const(factor, INT64.with_lanes(value.dtype.lanes))
            yield Idiom("shr(a * b)", (value, multiplier), count)


def narrow_factors(product: Expr, dtype: str) -> tuple[Expr, Expr] | None:
    """`a` and `b`, if this is `float32(a) * float32(b)` for a sum to fuse, with both of `dtype`."""

    def narrow(value: Expr) -> Expr | None:
        if isinstance(value, e.Broadcast | e.Shuffle):
            parts = [x for x in map(narrow, value.operands) if x is not None]
            return rebuild(value, parts) if len(parts) == len(value.operands) else None
        is_widened = isinstance(value, e.Cast) and value.value.dtype.scalar == dtype
        return value.operands[0] if is_widened else None

    if not (isinstance(product, e.Binary) and product.is_fused and product.dtype.scalar == FLOAT32):
        return None
    a, b = narrow(product.a), narrow(product.b)
    return None if a is None or b is None else (a, b)
