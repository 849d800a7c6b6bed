"""Emits `add_groups`, a sum of neighbouring lanes, with dot products and pairwise sums."""

from collections.abc import Callable, Sequence

from tedsl.backend.selection.calls import converted, instruction, is_repeated
from tedsl.ir import builder
from tedsl.ir.dtypes import as_dtype, make_dtype
from tedsl.ir.expr import Expr
from tedsl.ir.spans import holds, span_of, with_span
from tedsl.lower.sum_instructions import Summing, summing, terms_per_instruction
from tedsl.target import Target
from tedsl.target.instructions import Row, rows_of

# The bytes that a dot product takes for each lane.
_DOT = 4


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
        if run % 4 == 0 and dtype.bits == 32 and (mixed := _mixed_signs(target, found)):
            exact = _rebased(mixed, found.operands, select, total if run == 4 else None)
            if run == 4:
                return builder.cast(dtype, exact)
            terms, select = with_span(exact, (2 * found.span[0], 2 * found.span[1])), _as_it_is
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


def joined_groups(target: Target, node: Expr) -> tuple[Expr, list[Expr]]:
    """What nested sums start from, and their terms, if a dot product takes only part of a run."""
    start, groups, lanes = node, list[Expr](), node.operands[1].dtype.lanes
    run = lanes // node.dtype.lanes
    while getattr(start, "name", "") == "add_groups" and start.dtype.bits == 32:
        terms = start.operands[1]
        is_long = terms.dtype.lanes == lanes and run > _DOT and run % _DOT == 0
        if not is_long or terms_per_instruction(target, terms) != _DOT:
            break
        start, groups = start.operands[0], [terms, *groups]
    return start, groups


def added_together(
    target: Target, total: Expr, groups: Sequence[Expr], select: Callable[[Expr], Expr]
) -> Expr:
    """The dot products add to one another, so that only one set of them is shuffled."""
    sums = builder.const(0, total.dtype.with_lanes(groups[0].dtype.lanes // _DOT))
    for terms in groups:
        sums = added_groups(target, sums, terms, select)
    return added_groups(target, total, sums, _as_it_is)


def _mixed_signs(target: Target, found: Summing) -> Row | None:
    """For a product of signed bytes that has no instruction: one for unsigned by signed ones."""
    are_bytes = all(holds(as_dtype("int8"), span_of(each)) for each in found.operands)
    rows = rows_of(target).get("sum(a * b)", ()) if found.row.expression == "sum(a * b)" else ()
    mixed = (each for each in rows if each.operands == ("uint8", "int8") and each.terms == 4)
    return next(mixed, None) if found.takes_bytes_as_words and are_bytes else None


def _rebased(
    row: Row, factors: Sequence[Expr], select: Callable[[Expr], Expr], total: Expr | None
) -> Expr:
    """`a * b` as `(a + n) * b - n * b`. The last part is shared by all that multiply `b`."""
    a, b = sorted(factors, key=lambda each: (is_repeated(each), -span_of(each)[0]))
    unsigned, rise = make_dtype("uint", 8, a.dtype.lanes), max(0, -span_of(a)[0])
    offset, b = builder.const(rise, unsigned), select(b)
    raised = builder.binary("add", converted(unsigned.scalar, select(a)), offset)
    sums = instruction(row, [raised, b], total=total)
    return builder.binary("sub", sums, instruction(row, [offset, b]))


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
