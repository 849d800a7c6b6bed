"""Emits `add_groups`, a sum of neighbouring lanes, with dot products and pairwise sums."""

from collections.abc import Callable

from tedsl.backend.selection.calls import converted, instruction
from tedsl.ir import builder
from tedsl.ir.dtypes import as_dtype, make_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.spans import holds, span_of, with_span
from tedsl.lower.sum_instructions import summing
from tedsl.target import Target
from tedsl.target.instructions import Row, rows_of


def added_groups(target: Target, total: Expr, terms: Expr, select: Callable[[Expr], Expr]) -> Expr:
    """`total` has been through `select`, which narrows a value, and `terms` has not."""
    dtype = total.dtype
    while (run := terms.dtype.lanes // dtype.lanes) > 1:
        found = summing(target, terms, dtype, run)
        if found is None:
            wide = builder.cast(dtype, select(terms))
            step = 2 if run % 2 == 0 else run
            first, *rest = (
                builder.shuffle([wide], range(at, wide.dtype.lanes, step)) for at in range(step)
            )
            for each in rest:
                first = builder.binary("add", first, each)
            terms, select = first, _as_it_is
            continue
        row, operands = found.row, [select(each) for each in found.operands]
        kind, span, select = as_dtype(row.result), found.span, _as_it_is
        passes = [operands]
        if found.takes_bytes_as_words and run % 4 == 0:
            halves = [_even_and_odd(*pair) for pair in zip(found.operands, operands, strict=True)]
            passes, span = (
                [list(each) for each in zip(*halves, strict=True)],
                (2 * span[0], 2 * span[1]),
            )
        is_last = run == row.terms * len(passes) and kind.bits == dtype.bits
        sums = total if is_last and builder.uniform_value(total) != 0 else None
        row = _alone(target, row) if sums is None else row
        for parts in passes:
            sums = instruction(row, parts, total=sums)
        assert sums is not None
        if is_last:
            return builder.cast(dtype, sums)
        terms = with_span(sums, span) if holds(kind, span) else sums
    return builder.binary("add", total, builder.cast(dtype, terms))


def _alone(target: Target, row: Row) -> Row:
    """The form of an instruction that adds its result to nothing, if it has one."""
    rows = rows_of(target)[row.expression]
    alike = (x for x in rows if (x.operands, x.result) == (row.operands, row.result))
    return next((each for each in alike if "c" not in each.arguments), row)


def _as_it_is(value: Expr) -> Expr:
    return value


def _even_and_odd(declared: Expr, value: Expr) -> tuple[Expr, Expr]:
    """Alternate bytes as 16-bit lanes. Shifts take them apart, which is cheaper than a shuffle."""
    kind = "int" if span_of(declared)[0] < 0 else "uint"
    pairs = make_dtype(kind, 16, value.dtype.lanes // 2)
    words = builder.reinterpret(pairs, converted(make_dtype(kind, 8, 1), value))
    eight = builder.const(8, pairs)
    low = builder.binary("shl", words, eight)
    return builder.binary("shr", low, eight), builder.binary("shr", words, eight)
