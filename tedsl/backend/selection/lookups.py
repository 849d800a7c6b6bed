"""Emits `lookup`, which picks each lane from a table that is held in registers.

It also makes such a table of a float that follows from a few bits, as a weight's level does:

    float32((w & 15) - 8)   ->   lookup([-8.0, ..., 7.0], w & 15)
"""

from collections.abc import Sequence

from tedsl.backend.selection.calls import instruction, lanes_of
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import make_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import rebuild
from tedsl.ir.spans import is_data_integer, span_of, uncast
from tedsl.target import Target
from tedsl.target.instructions import Row, rows_of, word_rows

# What a table can take the place of. None of these can fail, or round together with another.
_ON_INTEGERS, _ON_FLOATS = ("add", "sub", "mul", "xor", "and", "or"), ("add", "sub")


def tabulated(target: Target, node: Expr) -> Expr:
    """A lookup with the value of a float vector, if that is less work. Otherwise the node."""
    rows = (
        word_rows(target, node.dtype.bits) if node.dtype.is_float and node.dtype.lanes > 1 else ()
    )
    most = max((each.terms for each in rows if each.arguments == "t a"), default=0)
    chain, best = [node], 0
    while most and (source := _only_source(chain[-1])) is not None:
        chain.append(source)
        is_short = (
            is_data_integer(source.dtype) and 0 <= span_of(source)[0] <= span_of(source)[1] < most
        )
        best = len(chain) - 1 if is_short else best
    steps = chain[:best]
    if all(isinstance(each, e.Cast) for each in steps):
        return node
    positions = chain[best]
    entries = [builder.const(at, positions.dtype.scalar) for at in range(span_of(positions)[1] + 1)]
    for step in reversed(steps):
        entries = [_applied(step, each) for each in entries]
    return builder.call("lookup", builder.concatenate(entries), positions) if entries[1:] else node


def _only_source(node: Expr) -> Expr | None:
    """The operand of a conversion from integers, or the one beside a constant."""
    if isinstance(node, e.Cast):
        return node.value if is_data_integer(node.value.dtype) else None
    if isinstance(node, e.Binary) and node.op in (
        _ON_FLOATS if node.dtype.is_float else _ON_INTEGERS
    ):
        varying = [each for each in node.operands if builder.uniform_value(each) is None]
        return varying[0] if len(varying) == 1 else None
    return None


def _applied(step: Expr, value: Expr) -> Expr:
    if isinstance(step, e.Cast):
        return builder.cast(step.dtype.scalar, value)
    numbers = map(builder.uniform_value, step.operands)
    return rebuild(step, [value if x is None else builder.const(x, value.dtype) for x in numbers])


def looked_up(target: Target, table: Expr, positions: Expr) -> Expr:
    """`table[positions]`. The table has at most 256 bytes."""
    element, lanes, count = table.dtype.scalar, positions.dtype.lanes, table.dtype.lanes
    unsigned = make_dtype("uint", element.bits, 1)
    if rows := word_rows(target, element.bits):
        # A narrower instruction would need several calls.
        rows = [x for x in rows if x.variants[0].bytes >= 4 * lanes] or rows[-2:]
        mask = uncast(positions)
        is_periodic = count.bit_count() == 1 and count <= rows[-1].terms
        if isinstance(mask, e.Binary) and mask.op == "and" and is_periodic:
            positions = mask.a if builder.uniform_value(mask.b) == count - 1 else positions
        picks = builder.cast(unsigned, positions)
        contents = builder.reinterpret(unsigned.with_lanes(count), table)
    else:
        # An element of several bytes is several lookups, at consecutive positions.
        rows, size, byte = rows_of(target)["table[a]"], element.bytes, make_dtype("uint", 8, 1)
        words = builder.cast(unsigned, positions)
        spread = sum(size << 8 * at for at in range(size)), sum(at << 8 * at for at in range(size))
        for op, number in zip(("mul", "add"), spread, strict=True):
            words = builder.binary(op, words, builder.const(number, words.dtype))
        picks = builder.reinterpret(byte.with_lanes(lanes * size), words)
        contents = builder.reinterpret(byte.with_lanes(table.dtype.bytes), table)
    return builder.reinterpret(element.with_lanes(lanes), _in_parts(rows, contents, picks))


def _in_parts(rows: Sequence[Row], contents: Expr, picks: Expr) -> Expr:
    """With the first row that takes the whole table, or else with the last, a part at a time."""
    row = next((each for each in rows if each.terms >= contents.dtype.lanes), rows[-1])
    result = None
    for first in range(0, contents.dtype.lanes, row.terms):
        start = builder.const(first, picks.dtype)
        part = lanes_of(contents, first, row.terms)
        found = instruction(row, [builder.binary("sub", picks, start)], table=part)
        is_here = builder.compare("ge", picks, start)
        result = found if result is None else builder.select(is_here, found, result)
    assert result is not None
    return result
