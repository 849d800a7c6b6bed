"""The range of values that an integer expression can take."""

from collections.abc import Sequence

from tedsl.ir import expr as e
from tedsl.ir.dtypes import DType
from tedsl.ir.expr import Expr

# The least and the greatest value.
Span = tuple[int, int]
# Wider than any type.
_ANY: Span = (-(2**65), 2**65)


def holds(dtype: DType, span: tuple[float, float]) -> bool:
    least, greatest = dtype.range
    return least <= span[0] and span[1] <= greatest


def unwrapped_span(node: Expr, spans: Sequence[Span]) -> Span:
    """The span of an operation on unbounded integers, from those of its integer operands."""
    low, high = spans[0]
    match node:
        case e.Binary(op):
            return _binary_span(op, spans[0], spans[1])
        case e.Call("abs"):
            return max(low, -high, 0), max(high, -low)
        case e.Call("not"):
            return ~high, ~low
        case e.Call("popcount"):
            return 0, high.bit_length() if low >= 0 else node.dtype.bits
        case e.Cast() | e.Choice() | e.Broadcast() | e.Shuffle():
            return min(each[0] for each in spans), max(each[1] for each in spans)
    return _ANY


def _binary_span(op: str, a: Span, b: Span) -> Span:
    size = max(-a[0], a[1])
    match op:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "mul":
            corners = [x * y for x in a for y in b]
        case "shl" if b[0] >= 0 and b[1] < 64:
            corners = [x << y for x in a for y in b]
        case "shr":
            corners = [x >> (y if 0 <= y < 64 else 64) for x in a for y in (*b, max(b[0], 0))]
        case "floordiv" | "truncdiv" if b[0] > 0 and (op == "floordiv" or a[0] >= 0):
            corners = [x // y for x in a for y in b]
        case "floordiv" | "truncdiv":
            return 0 if min(a[0], b[0]) >= 0 else -size, size
        case "floormod":
            return min(b[0] + 1, 0), max(b[1] - 1, 0)
        case "truncmod":
            most = max(-b[0], b[1], 1) - 1
            return max(min(a[0], 0), -most), min(max(a[1], 0), most)
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(each[1] for each in (a, b) if each[0] >= 0)
        case "and" | "or" | "xor":
            top = 1 << max((end if end >= 0 else ~end).bit_length() for end in (*a, *b))
            return 0 if min(a[0], b[0]) >= 0 else -top, top - 1
        case _:
            return _ANY
    return min(corners), max(corners)
