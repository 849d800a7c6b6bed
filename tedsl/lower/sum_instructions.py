"""Which of the target's instructions add up neighbouring lanes of a term, such as `sdot`."""

from typing import NamedTuple

from tedsl.ir.dtypes import FLOAT32, DType, as_dtype
from tedsl.ir.expr import Expr, External, Load, Read, Var
from tedsl.ir.fusion import fused_term
from tedsl.ir.idioms import cores, narrow_factors
from tedsl.ir.spans import Span, holds, is_data_integer, narrowest, span_of, with_span
from tedsl.ir.spellings import respeller
from tedsl.target import Target
from tedsl.target.instructions import Row, rows_of


class Summing(NamedTuple):
    """An instruction that sums a term, its operands, and the span of each sum."""

    row: Row
    operands: tuple[Expr, ...]
    span: Span

    @property
    def takes_bytes_as_words(self) -> bool:
        """Whether it multiplies 16-bit lanes that hold bytes, so that two of it can sum four."""
        types = (narrowest(span_of(each)) for each in self.operands)
        are_bytes = all(each is not None and each.bits == 8 for each in types)
        return self.row.operands == ("int16", "int16") and are_bytes


def summing(target: Target, term: Expr, total: DType, run: int | None = None) -> Summing | None:
    """The best instruction to start adding runs of `run` terms, or of any number, into `total`."""
    if term.dtype.is_float:
        return _summing_floats(target, term, run)
    rows, (low, high) = rows_of(target), span_of(term)
    found, loaded = [], _loaded_bits(term)
    for core, operands in cores(term):
        for row in (*rows.get(f"sum({core})", ()), *rows.get(f"sat(sum({core}))", ())):
            if as_dtype(row.result).is_float:
                continue
            result, span = as_dtype(row.result), (low * row.terms, high * row.terms)
            fits = all(
                holds(as_dtype(kind), span_of(operand))
                for kind, operand in zip(row.operands, operands, strict=True)
            )
            fits = fits and as_dtype(row.operands[0]).bits >= loaded
            wraps_alike = result.bits == total.bits and not row.expression.startswith("sat")
            # Narrowing a result costs an instruction, which only a long expression repays.
            is_too_wide = result.bits > total.bits and core != "abs(a - b)"
            is_exact = wraps_alike or holds(result, span)
            if fits and is_exact and not is_too_wide and (run or row.terms) % row.terms == 0:
                found.append(Summing(row, operands, span))
    return max(found, key=_worth, default=None)


def _summing_floats(target: Target, term: Expr, run: int | None) -> Summing | None:
    for row in rows_of(target).get("sum(a * b)", ()):
        factors = narrow_factors(term, row.operands[0]) if row.result == FLOAT32 else None
        if factors and run in (None, row.terms):
            return Summing(row, factors, (0, 0))
    return None


def _worth(each: Summing) -> tuple[int, ...]:
    """Most terms, then most of the term's own work, then the narrowest operands, unsigned."""
    row, operand = each.row, as_dtype(each.row.operands[0])
    return row.terms, row.expression != "sum(a)", -operand.bits, not operand.is_signed


def _loaded_bits(term: Expr) -> int:
    """The widest data in a term. Narrowing that would cost what an instruction on it saves."""
    bits, seen, pending = 8, {term}, [term]
    while pending:
        node = pending.pop()
        if node.dtype.kind == "index":
            continue
        if isinstance(node, Load | Read | External | Var):
            bits = max(bits, node.dtype.bits)
        else:
            fresh = set(node.operands) - seen
            seen |= fresh
            pending += fresh
    return bits


def terms_per_instruction(target: Target, term: Expr) -> int:
    """How many neighbouring values of a sum's term the target best adds into one lane.

    That is 4 for products of bytes where there is `sdot` or VNNI, and 1 if no instruction helps.
    """
    if not is_data_integer(term.dtype):
        found = _summing_floats(target, fused_term(term), None)
        return found.row.terms if found else 1
    total, term, count = term.dtype, respeller()(term), 1
    while found := summing(target, term, total):
        count *= found.row.terms * (1 + found.takes_bytes_as_words)
        if as_dtype(found.row.result).bits >= total.bits:
            break
        term = with_span(Var("sums", as_dtype(found.row.result)), found.span)
    return count
