"""Divides a vector by a constant with a long multiplication, or with shifts alone."""

from tedsl.ir import builder
from tedsl.ir.dtypes import UINT64, DType
from tedsl.ir.expr import Binary, Expr
from tedsl.ir.idioms import exact, reciprocal
from tedsl.ir.spans import holds, narrowest, span_of, with_span
from tedsl.target import Target
from tedsl.target.instructions import rows_of

# Where LLVM does not turn a division by a constant into multiplications of whole vectors.
_DIVIDE_LANE_BY_LANE = ("armv7",)


def _signed(division: Binary, kind: DType) -> Expr | None:
    """For a negative `a`, `a // b` is `~(~a // b)`, and `~a` is not negative."""
    if not holds(kind, span_of(division.b)):
        return None
    value, (low, high) = builder.cast(kind, division.a), span_of(division.a)
    sign = builder.binary("shr", value, builder.const(kind.bits - 1, value.dtype))
    size = with_span(builder.binary("xor", value, sign), (0, max(~low, high)))
    quotient = builder.binary("floordiv", size, builder.cast(kind, division.b))
    return builder.binary("xor", quotient, sign)


def undivided(target: Target, node: Expr) -> Expr | None:
    """A quotient without its division, if the span of the dividend allows that."""
    division = exact(node, "floordiv", "truncdiv")
    if division is None or "a * b" not in rows_of(target):
        return None
    divisor, (low, high) = builder.uniform_value(division.b) or 0, span_of(division.a)
    kind = narrowest((low, high), at_least=16)
    if divisor < 3 or divisor & (divisor - 1) == 0 or kind is None or kind.bits > 32:
        return None
    is_left_to_llvm = target.architecture.name not in _DIVIDE_LANE_BY_LANE
    if low < 0:
        return (
            _signed(division, kind) if division.op == "floordiv" and not is_left_to_llvm else None
        )
    value = builder.cast(UINT64, division.a)

    def applied(op: str, left: Expr, number: int) -> Expr:
        return builder.binary(op, left, builder.const(number, value.dtype))

    bits = divisor.bit_length()
    if divisor == (1 << bits) - 1 and high + (high >> bits) + 1 < 1 << min(2 * bits, kind.bits):
        # x // 255 is (x + (x >> 8) + 1) >> 8.
        total = builder.binary("add", value, applied("shr", value, bits))
        return applied("shr", applied("add", total, 1), bits)
    for count in () if is_left_to_llvm else range(kind.bits, kind.bits + bits):
        if (factor := reciprocal(divisor, high, count)) and factor < 1 << kind.bits:
            return applied("shr", applied("mul", value, factor), count)
    return None
