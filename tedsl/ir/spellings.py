"""Gives the many spellings of a clamp or a distance one form, made of `min`, `max` and `abs`.

    select(a > b, a - b, b - a)      ->  abs(a - b)
    select(a > 255 - b, 255, a + b)  ->  min(a + b, 255)
    max(a, b) - b                    ->  max(a - b, 0)

The right-hand sides are computed in a type wide enough not to wrap.
"""

from collections.abc import Callable

from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INT32, INT64, DType
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import folder, rebuild
from tedsl.ir.spans import holds, is_data_integer, span_of, uncast, wraps
from tedsl.support.limits import SPELLING_LEVELS

# A sum of multiples of values. The constant term is under None.
Linear = dict[Expr | None, int]


def respeller() -> Callable[[Expr], Expr]:
    """A function that respells every integer node of an expression."""
    return folder(lambda node, operands: respelt(rebuild(node, operands)))


def respelt(node: Expr) -> Expr:
    """The usual form of a node whose operands have theirs."""
    if not is_data_integer(node.dtype):
        return node
    result: Expr | None = None
    match node:
        case e.Choice(e.Compare("lt" | "le" | "gt" | "ge") as test):
            result = _choice(test, node) if is_data_integer(test.a.dtype) else None
        case e.Binary("add" | "sub"):
            result = _cancelled(node)
        case e.Binary("min" | "max" as op, a, b):
            for low, high in ((a, b), (b, a)):
                if span_of(low)[1] <= span_of(high)[0]:
                    return low if op == "min" else high
        case e.Call("abs", (value,)) if span_of(value)[0] >= 0:
            return value
    return node if result is None else builder.cast(node.dtype, result)


def _linear(value: Expr, modulo_bits: int | None = None, levels: int = SPELLING_LEVELS) -> Linear:
    """A sum that equals `value`, or that agrees with it in the low `modulo_bits`."""
    value = uncast(value)
    if (number := builder.uniform_value(value)) is not None:
        return {None: number}
    if levels and (not wraps(value) or value.dtype.bits >= (modulo_bits or 128)):

        def inner(operand: Expr) -> Linear:
            return _linear(operand, modulo_bits, levels - 1)

        match value:
            case e.Binary("add" | "sub" as op, a, b):
                return _plus(inner(a), inner(b), 1 if op == "add" else -1)
            case e.Cast(_, source) if is_data_integer(source.dtype):
                return inner(source)
    if levels and isinstance(value, e.Call) and value.name == "not" and value.dtype.kind == "uint":
        return _plus({None: value.dtype.range[1]}, _linear(value.args[0], None, levels - 1), -1)
    return {value: 1}


def _plus(left: Linear, right: Linear, scale: int) -> Linear:
    total = {key: left.get(key, 0) + scale * right.get(key, 0) for key in (*left, *right)}
    return {key: factor for key, factor in total.items() if factor}


def _constant(linear: Linear) -> int | None:
    return linear.get(None, 0) if linear.keys() <= {None} else None


def _wide_type(lanes: int, *sums: Linear) -> DType | None:
    """A type in which none of these sums can wrap."""
    size = max(
        sum(abs(factor) * (1 if x is None else max(map(abs, span_of(x)))) for x, factor in parts)
        for parts in map(dict.items, sums)
    )
    return next((each.with_lanes(lanes) for each in (INT32, INT64) if holds(each, (0, size))), None)


def _written(linear: Linear, dtype: DType) -> Expr:
    total = builder.const(0, dtype)
    for value, factor in sorted(linear.items(), key=lambda term: (term[0] is None, term[1] < 0)):
        term = builder.const(abs(factor), dtype)
        if value is not None:
            wide = builder.broadcast(builder.cast(dtype, value), dtype.lanes)
            term = builder.binary("mul", wide, term)
        total = builder.binary("add" if factor > 0 else "sub", total, term)
    return total


def _extreme(op: str, a: Linear, b: Linear, lanes: int) -> Expr | None:
    if (dtype := _wide_type(lanes, a, b)) is None:
        return None
    if op == "max" and not _plus(a, b, 1):
        return builder.call("abs", _written(a, dtype))
    return respelt(builder.binary(op, _written(a, dtype), _written(b, dtype)))


def _choice(test: e.Compare, node: e.Choice) -> Expr | None:
    """A choice is a `max` or a `min` if its condition compares the two values."""
    low, high = (test.a, test.b) if test.op in ("lt", "le") else (test.b, test.a)
    # The condition is `gap > 0`.
    gap = _plus(_linear(high), _linear(low), -1)
    gap = _plus(gap, {None: 1}, int(test.op in ("le", "ge")))
    then, otherwise = (_linear(each, node.dtype.bits) for each in node.operands[1:])
    if op := _compares(gap, then, otherwise):
        return _extreme(op, then, otherwise, node.dtype.lanes)
    # One end of a clamp around the other: `select(x < 0, 0, min(x, 255))`.
    for position in (0, 1):
        sides = [then, otherwise]
        end, inner = _constant(sides[1 - position]), _clamp(sides[position])
        if end is not None and inner is not None:
            inner_op, sides[position], other_end = inner
            op = _compares(gap, *sides)
            if op and op != inner_op and (end <= other_end) == (op == "max"):
                return _extreme(op, then, otherwise, node.dtype.lanes)
    return None


def _compares(gap: Linear, then: Linear, otherwise: Linear) -> str | None:
    """Whether `gap > 0` picks the greater of the two, the lesser, or neither."""
    difference = _plus(then, otherwise, -1)
    for scale in (1, -1, 2, -2):
        # With a gap of 1 the two may be equal, and then either will do.
        if _constant(gap) is None and _constant(_plus(difference, gap, -scale)) in (0, -scale):
            return "max" if scale > 0 else "min"
    return None


def _clamp(linear: Linear) -> tuple[str, Linear, int] | None:
    """The parts of a sum that is just a `min` or `max` with a constant."""
    match list(linear.items()):
        case [(e.Binary("min" | "max" as op, a, b), 1)]:
            for value, end in ((a, b), (b, a)):
                if (number := builder.uniform_value(end)) is not None:
                    return op, _linear(value), number
    return None


def _cancelled(node: e.Binary) -> Expr | None:
    """Moves a term into a `min` or `max` if it cancels one side of that."""
    a, b = uncast(node.a), uncast(node.b)
    sign, lanes = 1 if node.op == "add" else -1, node.dtype.lanes
    match a, b:
        case e.Binary("max", x, y), e.Binary("min") if sign < 0 and {x, y} == set(b.operands):
            gap = _plus(_linear(x), _linear(y), -1)
            return _extreme("max", gap, _plus({}, gap, -1), lanes)
    for extreme, its_sign, other, other_sign in ((a, 1, b, sign), (b, sign, a, 1)):
        if isinstance(extreme, e.Binary) and extreme.op in ("min", "max"):
            rest = _plus({}, _linear(other), other_sign)
            sides = [_plus(rest, _linear(each), its_sign) for each in extreme.operands]
            if _constant(rest) is None and any(_constant(each) is not None for each in sides):
                op = "max" if (extreme.op == "max") == (its_sign > 0) else "min"
                return _extreme(op, sides[0], sides[1], lanes)
    return None
