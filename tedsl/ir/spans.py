"""The range of values that an integer expression can take.

`uint8 + 2` is an int32 whose span is (2, 257). That says which narrower types would do as well.
"""

import math
from collections.abc import Sequence

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX, DType, make_dtype
from tedsl.ir.expr import Expr, Interval
from tedsl.ir.intervals import combined

# The least and the greatest value.
Span = tuple[int, int]
# Wider than any type.
_ANY: Span = (-(2**65), 2**65)


def holds(dtype: DType, span: Interval) -> bool:
    least, greatest = dtype.range
    return least <= span[0] and span[1] <= greatest


def narrowest(*spans: Span, at_least: int = 8) -> DType | None:
    """The narrowest type that holds all of these, unsigned if it can be."""
    whole = min(each[0] for each in spans), max(each[1] for each in spans)
    kind = "int" if whole[0] < 0 else "uint"
    types = (make_dtype(kind, bits, 1) for bits in (8, 16, 32, 64) if bits >= at_least)
    return next((each for each in types if holds(each, whole)), None)


def span_of(root: Expr) -> Span:
    """Bounds on each lane of an integer or a condition."""
    stack = [root]
    while stack:
        node = stack[-1]
        if "span" in node.__dict__:
            stack.pop()
        elif pending := [each for each in _inputs(node) if "span" not in each.__dict__]:
            stack += pending
        else:
            span = _own_span(stack.pop())
            node.__dict__["wraps"] = wrapped = not holds(node.dtype, span)
            node.__dict__["span"] = node.dtype.range if wrapped else span
    known: Span = root.__dict__["span"]
    return known


def wraps(node: Expr) -> bool:
    """Whether an operation's result might differ from the one on unbounded integers."""
    span_of(node)
    return bool(node.__dict__["wraps"])


def with_span(node: Expr, span: Span) -> Expr:
    """Records what is known of a node that says nothing itself, such as an instruction."""
    node.__dict__.update(span=span, wraps=False)
    return node


def record_contents(buffer: Buffer, span: Span) -> None:
    """Records the span of every value that is ever stored in a buffer."""
    buffer.__dict__["span"] = span


def contents_of(buffer: Buffer) -> Span | None:
    return buffer.__dict__.get("span")


def uncast(node: Expr) -> Expr:
    """A value without the conversions between integer types that leave it as it is."""
    while isinstance(node, e.Cast) and is_data_integer(node.value.dtype):
        if not node.dtype.is_integer or wraps(node):
            break
        node = node.value
    return node


def is_data_integer(dtype: DType) -> bool:
    return dtype.kind in ("int", "uint")


def index_span(position: Expr) -> Interval:
    """Like `index.interval`, but also knows the spans of data, as in `table[x[i] >> 4]`."""
    total: Interval = 0, 0
    for atoms, factor in index.terms(position).items():
        if len(atoms) == 1 and isinstance(atoms[0], e.Cast) and atoms[0].value.dtype.is_integer:
            ends = combined("mul", span_of(atoms[0].value), (factor, factor))
        else:
            ends = index.interval(index.mul(factor, *atoms))
        total = combined("add", total, ends)
    return total


def _inputs(node: Expr) -> tuple[Expr, ...]:
    """The operands from whose spans a node's follows."""
    if node.dtype == INDEX or isinstance(node, e.Load | e.Read | e.External | e.Compare):
        return ()
    operands = node.operands[1:] if isinstance(node, e.Choice) else node.operands
    return () if any(each.dtype.is_float for each in operands) else operands


def _own_span(node: Expr) -> Span:
    spans = [span_of(each) for each in _inputs(node)]
    if node.dtype == INDEX:
        low, high = index.interval(node)
        return int(max(low, INDEX.range[0])), int(min(high, INDEX.range[1]))
    if isinstance(node, e.Const):
        return int(node.value), int(node.value)
    if isinstance(node, e.Load) and (contents := contents_of(node.buffer)):
        low, high = contents
        return (low, high) if node.mask is None else (min(low, 0), max(high, 0))
    if not spans:
        return node.dtype.range
    match node:
        case e.Ramp(lanes=lanes):
            return _binary_span("add", spans[0], _binary_span("mul", spans[1], (0, lanes - 1)))
        case e.Call("add_groups", (total, terms)):
            count = terms.dtype.lanes // total.dtype.lanes
            return _binary_span("add", spans[0], _binary_span("mul", spans[1], (count, count)))
        case e.Binary("add", a, b) if blend := _blend_span(a, b) or _blend_span(b, a):
            return blend
    return unwrapped_span(node, spans)


def _blend_span(left: Expr, right: Expr) -> Span | None:
    """`a*t + b*(255 - t)` lies between `a*255` and `b*255`, which its two terms do not show."""
    products = [uncast(left), uncast(right)]
    if not all(isinstance(x, e.Binary) and x.op == "mul" and not wraps(x) for x in products):
        return None
    first, second = ([uncast(each) for each in product.operands] for product in products)
    for a, weight in (first, first[::-1]):
        for b, rest in (second, second[::-1]):
            match rest:
                case e.Call("not", (taken,)) if rest.dtype.kind == "uint":
                    whole = rest.dtype.range[1], rest.dtype.range[1]
                case e.Binary("sub", total, taken) if not wraps(rest):
                    whole = span_of(total)
                case _:
                    continue
            if uncast(taken) is weight and min(span_of(weight)[0], span_of(rest)[0]) >= 0:
                ends = (*span_of(a), *span_of(b))
                return _binary_span("mul", (min(ends), max(ends)), whole)
    return None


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
    low, high = combined(op, a, b)
    return _ANY if math.isinf(low) else (int(low), int(high))
