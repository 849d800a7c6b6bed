"""Redoes index arithmetic in 64 bits where a 32-bit pointer could overflow on the way.

A sum or a product may wrap, since only its low bits reach an address. What compares or divides
needs the whole value:

    i*1000 < n   ->   int64(i)*1000 < int64(n)
"""

from collections.abc import Callable

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX, INT32, INT64
from tedsl.ir.expr import Expr
from tedsl.ir.intervals import interval_of
from tedsl.ir.rewrite import folder, rebuild
from tedsl.ir.spans import Span, holds


def index_lengthener() -> Callable[[Expr], Expr]:
    """A function that rewrites expressions for a 32-bit target."""
    spans: dict[Expr, Span] = {}
    # The indices that may not fit, in int64.
    longs: dict[Expr, Expr] = {}

    def combine(node: Expr, operands: list[Expr]) -> Expr:
        result = rebuild(node, operands)
        new = dict(zip(node.operands, operands, strict=True))

        def long(part: Expr) -> Expr:
            return longs[part] if part in longs else builder.cast(INT64, new[part])

        overflows = any(each in longs for each in node.operands)
        match node:
            case e.Compare(op, a, b) if overflows:
                return builder.compare(op, long(a), long(b))
            case e.Cast(dtype, value) if overflows:
                return builder.cast(dtype, long(value))
            case e.Checked(position, _, message) if position in longs:
                spans[node] = _span(node, spans)
                return e.Checked(e.Cast(INDEX, long(position)), operands[1], message)
        if node.dtype != INDEX:
            return result
        spans[node] = _span(node, spans)
        if not overflows and holds(INT32, spans[node]):
            return result
        match node:
            case e.Const(value):
                longs[node] = builder.const(value, INT64)
            case e.Poly(terms, constant):
                total = builder.const(constant, INT64)
                for atoms, factor in terms:
                    term = builder.const(factor, INT64)
                    for atom in atoms:
                        term = builder.binary("mul", long(atom), term)
                    total = builder.binary("add", term, total)
                longs[node] = total
                result = _shortened(total, spans[node]) if overflows else result
            case e.Choice():
                longs[node] = rebuild(node, [operands[0], long(node.then), long(node.otherwise)])
            case e.Binary(op, a, b) if overflows:
                longs[node] = _long_binary(op, long(a), long(b))
                result = _shortened(longs[node], spans[node])
        if holds(INT32, spans[node]):
            longs.pop(node, None)
        return result

    return folder(combine)


def _shortened(value: Expr, span: Span) -> Expr:
    """From int64 the conversion saturates, which is needless for a value that fits."""
    return e.Cast(INDEX, builder.cast(INT32, value) if holds(INT32, span) else value)


def _span(node: Expr, spans: dict[Expr, Span]) -> Span:
    """A variable or a load fits an int32 here, whatever its bounds are."""
    low, high = index.interval(node)
    least, most = interval_of(node, spans.__getitem__) or INT32.range
    return int(max(low, least)), int(min(high, most))


def _long_binary(op: str, a: Expr, b: Expr) -> Expr:
    """A 64-bit division is a loop, so operands that turn out to be short avoid it."""
    whole, divisor = builder.binary(op, a, b), builder.uniform_value(b)
    if op in ("min", "max") or (divisor and divisor & (divisor - 1) == 0):
        return whole
    limit = builder.const(INT32.range[1], INT64)
    are_short = builder.all_of(builder.compare("le", builder.call("abs", x), limit) for x in (a, b))
    short = builder.binary(op, builder.cast(INT32, a), builder.cast(INT32, b))
    return e.IfThenElse(are_short, builder.cast(INT64, short), whole)
