"""Emits `lookup`, which picks each lane from a table that is held in registers."""

from tedsl.backend.selection.calls import instruction, lanes_of
from tedsl.ir import builder
from tedsl.ir.dtypes import make_dtype
from tedsl.ir.expr import Expr
from tedsl.target import Target
from tedsl.target.instructions import rows_of


def looked_up(target: Target, table: Expr, positions: Expr) -> Expr:
    """`table[positions]`. The table has at most 256 bytes."""
    element, lanes = table.dtype.scalar, positions.dtype.lanes
    size, byte = element.bytes, make_dtype("uint", 8, 1)
    # An element of several bytes is several lookups, at consecutive positions.
    words = builder.cast(make_dtype("uint", element.bits, 1), positions)
    spread = sum(size << 8 * at for at in range(size)), sum(at << 8 * at for at in range(size))
    for op, number in zip(("mul", "add"), spread, strict=True):
        words = builder.binary(op, words, builder.const(number, words.dtype))
    picks = builder.reinterpret(byte.with_lanes(lanes * size), words)
    contents = builder.reinterpret(byte.with_lanes(table.dtype.bytes), table)
    rows = rows_of(target)["table[a]"]
    row = next((each for each in rows if each.terms >= contents.dtype.lanes), rows[-1])
    result = None
    for first in range(0, contents.dtype.lanes, row.terms):
        start = builder.const(first, picks.dtype)
        part = lanes_of(contents, first, row.terms)
        found = instruction(row, [builder.binary("sub", picks, start)], table=part)
        is_here = builder.compare("ge", picks, start)
        result = found if result is None else builder.select(is_here, found, result)
    assert result is not None
    return builder.reinterpret(element.with_lanes(lanes), result)
