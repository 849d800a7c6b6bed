"""Index arithmetic, simplified as it is built.

An index is a polynomial over atoms: variables, and whatever is not a sum or a product. Each
variable carries its bounds, so `(8*io + ii) // 8` is `io` wherever it is written, and no pass
needs to track a context in order to simplify.
"""

import functools
import math
from collections.abc import Callable, Iterable

from tedsl.ir import scalars
from tedsl.ir.dtypes import BOOL, INDEX
from tedsl.ir.expr import (
    UNBOUNDED,
    Binary,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Interval,
    Monomial,
    Poly,
    Var,
)
from tedsl.ir.intervals import interval_of

Index = Expr | int
# The constant term has the empty monomial.
Terms = dict[Monomial, int]

TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO, ONE = Const(0, INDEX), Const(1, INDEX)
NEGATED = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le", "eq": "ne", "ne": "eq"}
# A node's interval is kept only until this changes, or results would depend on which nodes live on.
_narrowings = 0


def lift(value: Index) -> Expr:
    return value if isinstance(value, Expr) else _literal(int(value))


@functools.lru_cache(maxsize=4096)
def _literal(value: int) -> Expr:
    return Const(value, INDEX)


def constant(value: Index) -> int | None:
    """The integer that `value` always is, if there is one."""
    if isinstance(value, Const):
        return int(value.value)
    return None if isinstance(value, Expr) else value


def counter(name: str, start: Index, stop: Index) -> Var:
    """A fresh variable that stays in `[start, stop)`."""
    low = interval(start)[0]
    return Var(name, INDEX, (low, max(low, interval(stop)[1] - 1)))


def terms(value: Index) -> Terms:
    if isinstance(value, Poly):
        return {**dict(value.terms), (): value.constant}
    if isinstance(value, Const):
        return {(): value.value}
    return {(value,): 1} if isinstance(value, Expr) else {(): int(value)}


def from_terms(parts: Terms) -> Expr:
    kept = [term for term in parts.items() if term[1] and term[0]]
    if len(kept) > 1 and any(_is_remainder(atom) for monomial, _ in kept for atom in monomial):
        rejoined = _rejoin_division(parts)
        if rejoined is not None:
            return rejoined
    offset = parts.get((), 0)
    if not kept:
        return _literal(offset)
    if len(kept) == 1 and not offset and kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    if len(kept) > 1:
        kept.sort(key=_term_order)
    return Poly(tuple(kept), offset)


def sorted_sum(parts: Iterable[tuple[Monomial, int]], offset: int) -> Poly:
    """A sum that was already simplified, of atoms that have since been made anew."""
    own = ((tuple(sorted(atoms, key=_atom_order)), factor) for atoms, factor in parts)
    return Poly(tuple(sorted(own, key=_term_order)), offset)


def _term_order(term: tuple[Monomial, int]) -> tuple[object, ...]:
    monomial, factor = term
    ranks = [_atom_order(atom) for atom in monomial]
    return ranks[0][0], -len(monomial), -abs(factor), ranks


def _atom_order(atom: Expr) -> tuple[bool, int, int]:
    """Loop variables before sizes, outer before inner: the order in which people write them."""
    if isinstance(atom, Var):
        return atom.is_parameter, atom.serial, 0
    fixed = all(variable.is_parameter for variable in atom.free)
    return fixed, max((variable.serial for variable in atom.free), default=0), atom.serial


def _is_remainder(atom: Expr) -> bool:
    return isinstance(atom, Binary) and atom.op == "floormod"


def _rejoin_division(parts: Terms) -> Expr | None:
    """Turns `k*(x//d)*d + k*(x%d)` into `k*x`, which undoes a fuse or a reshape."""
    for monomial, factor in parts.items():
        for position, atom in enumerate(monomial):
            if not (factor and isinstance(atom, Binary) and _is_remainder(atom)):
                continue
            scale = {monomial[:position] + monomial[position + 1 :]: factor}
            whole = _product(_product(scale, terms(floordiv(atom.a, atom.b))), terms(atom.b))
            if all(parts.get(each) == count for each, count in whole.items() if each and count):
                rest = {**parts, monomial: 0}
                _accumulate(rest, whole, -1)
                _accumulate(rest, _product(scale, terms(atom.a)), 1)
                return from_terms(rest)
    return None


def _accumulate(total: Terms, parts: Terms, scale: int) -> None:
    for monomial, factor in parts.items():
        total[monomial] = total.get(monomial, 0) + factor * scale


def _product(left: Terms, right: Terms) -> Terms:
    result: Terms = {}
    for first, a in left.items():
        for second, b in right.items():
            both = first + second
            # An axis of extent 1 is 0. Times a size, it would make an index that isl cannot follow.
            if a and b and not (first and second and any(interval(x) == (0, 0) for x in both)):
                both = tuple(sorted(both, key=_atom_order)) if first and second else both
                result[both] = result.get(both, 0) + a * b
    return result


def add(*values: Index) -> Expr:
    total: Terms = {}
    for value in values:
        _accumulate(total, terms(value), 1)
    return from_terms(total)


def sub(a: Index, b: Index) -> Expr:
    total = terms(a)
    _accumulate(total, terms(b), -1)
    return from_terms(total)


def mul(*values: Index) -> Expr:
    total: Terms = {(): 1}
    for value in values:
        total = _product(total, terms(value))
    return from_terms(total)


def dot(values: Iterable[Index], weights: Iterable[Index]) -> Expr:
    total: Terms = {}
    for value, weight in zip(values, weights, strict=True):
        _accumulate(total, _product(terms(value), terms(weight)), 1)
    return from_terms(total)


def map_atoms(poly: Poly, replacement: Callable[[Expr], Expr]) -> Expr:
    total: Terms = {(): poly.constant}
    for monomial, factor in poly.terms:
        first = replacement(monomial[0])
        if first is monomial[0] and len(monomial) == 1:
            total[monomial] = total.get(monomial, 0) + factor
            continue
        product = terms(first)
        for atom in monomial[1:]:
            product = _product(product, terms(replacement(atom)))
        _accumulate(total, product, factor)
    return from_terms(total)


def linear_in(value: Expr, variable: Var) -> tuple[Expr, Expr] | None:
    """`(slope, rest)` with `value == slope*variable + rest`, where neither mentions it."""
    slope: Terms = {}
    rest: Terms = {}
    for monomial, factor in terms(value).items():
        others = tuple(atom for atom in monomial if atom is not variable)
        if len(monomial) - len(others) > 1 or any(variable in atom.free for atom in others):
            return None
        (rest if len(others) == len(monomial) else slope)[others] = factor
    return from_terms(slope), from_terms(rest)


def _split_multiples(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `value == q*divisor + r`, and every term that divides evenly in `q`."""
    quotient: Terms = {}
    remainder: Terms = {}
    for monomial, factor in terms(value).items():
        if not monomial:
            quotient[()], remainder[()] = divmod(factor, divisor)
        elif factor % divisor == 0:
            quotient[monomial] = factor // divisor
        else:
            remainder[monomial] = factor
    return from_terms(quotient), from_terms(remainder)


def _split_small(value: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """`(g, q, r)` with `value == g*q + r` and `0 <= r < g`, for a factor `g` of the divisor."""
    factors = {math.gcd(divisor, factor) for monomial, factor in terms(value).items() if monomial}
    for common in sorted(factors - {1}, reverse=True):
        quotient, remainder = _split_multiples(value, common)
        band = _single_quotient(remainder, common)
        if band is not None:
            return common, add(quotient, band), sub(remainder, band * common)
    return None


def _single_quotient(value: Expr, divisor: int) -> int | None:
    low, high = interval(value)
    if math.isinf(low) or math.isinf(high) or low // divisor != high // divisor:
        return None
    return int(low // divisor)


def exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """Long division of polynomials, or None if it leaves a remainder."""

    def leading(value: Expr) -> tuple[Monomial, int]:
        parts = (term for term in terms(value).items() if term[1])
        return max(parts, key=lambda term: (len(term[0]), sorted(x.serial for x in term[0])))

    atoms, factor = leading(divisor)
    result: Expr = ZERO
    while dividend is not ZERO:
        monomial, count = leading(dividend)
        rest = list(monomial)
        for atom in atoms:
            position = next((at for at, each in enumerate(rest) if each is atom), None)
            if position is None:
                return None
            del rest[position]
        if count % factor:
            return None
        step = mul(count // factor, *rest)
        result, dividend = add(result, step), sub(dividend, mul(step, divisor))
    return result


def _last(atom: Expr) -> Expr | None:
    """The most that an atom can be, in terms of sizes, if it is never negative."""
    if interval(atom)[0] < 0:
        return None
    if all(each.is_parameter for each in atom.free) and not atom.reads_memory:
        return atom
    stop = atom.__dict__.get("stop")
    if stop is not None and all(each.is_parameter for each in stop.free) and not stop.reads_memory:
        return sub(stop, 1)
    if isinstance(atom, Binary) and atom.op in ("floordiv", "floormod") and _last(atom.b) is atom.b:
        # If the dividend stays below a multiple of the divisor, then that is not 0.
        most = last_value(atom.a)
        whole = None if most is None else exact_quotient(add(most, 1), atom.b)
        if whole is not None:
            return sub(whole if atom.op == "floordiv" else atom.b, 1)
    return None if math.isinf(interval(atom)[1]) else lift(int(interval(atom)[1]))


def last_value(value: Expr) -> Expr | None:
    """A bound on an index of a declaration's axes: `n*m - 1` for `i*m + j`, in an n by m stage."""
    total: Terms = {}
    for monomial, factor in terms(value).items():
        ends = [each for each in map(_last, monomial) if each is not None]
        if len(ends) < len(monomial):
            return None
        if factor > 0 or all(a is b for a, b in zip(ends, monomial, strict=True)):
            _accumulate(total, terms(mul(*ends)), factor)
    return from_terms(total)


def is_within(value: Expr, stop: Expr) -> bool:
    """Whether an index of a declaration's axes is surely in `[0, stop)`, whatever the sizes."""
    most = last_value(value) if interval(value)[0] >= 0 else None
    return most is not None and interval(sub(stop, most))[0] > 0


def _digits(value: Expr, base: Expr) -> tuple[Expr, Expr] | None:
    """`(i, j)` for `i*base + j`, if `j` is an axis, or a sum of axes, that stays below `base`."""
    if all(each.is_parameter for each in value.free) or _last(base) is not base:
        return None
    common = math.gcd(*terms(base).values())
    if common > 1 and (digits := _digits(value, inner := floordiv(base, common))):
        return floordiv(digits[0], common), add(mul(floormod(digits[0], common), inner), digits[1])
    parts = (exact_quotient(from_terms(dict([term])), base) for term in terms(value).items())
    quotient = add(*(each for each in parts if each is not None))
    rest = sub(value, mul(quotient, base))
    return (quotient, rest) if is_within(rest, base) else None


def floordiv(a: Index, b: Index) -> Expr:
    a, divisor = lift(a), constant(b)
    if divisor is None:
        if digits := _digits(a, lift(b)):
            return digits[0]
        return ZERO if a is ZERO else _quotient(a, lift(b))
    if divisor <= 0:
        return floordiv(mul(a, -1), -divisor) if divisor else ZERO
    quotient, rest = _split_multiples(a, divisor)
    if (band := _single_quotient(rest, divisor)) is not None:
        return add(quotient, band)
    if small := _split_small(rest, divisor):
        return add(quotient, floordiv(small[1], divisor // small[0]))
    return add(quotient, _quotient(rest, lift(divisor)))


def _quotient(a: Expr, b: Expr) -> Expr:
    """`a // b`, with `x // c // b` as `x // (c*b)`. Both are 0 if a divisor is."""
    if isinstance(a, Binary) and a.op == "floordiv":
        both = mul(a.b, b)
        is_plain = isinstance(both, Const) or (_last(a.b) is a.b and _last(b) is b)
        # The product of two free sizes could overflow, unless an axis is as long.
        most = last_value(a.a) if is_plain and both.free else None
        if is_plain and (
            not both.free or (most is not None and exact_quotient(add(most, 1), both) is not None)
        ):
            return floordiv(a.a, both)
    return Binary("floordiv", a, b)


def floormod(a: Index, b: Index) -> Expr:
    a, divisor = lift(a), constant(b)
    if divisor is None:
        if digits := _digits(a, lift(b)):
            return digits[1]
        return ZERO if a is ZERO else Binary("floormod", a, lift(b))
    if divisor <= 0:
        return mul(floormod(mul(a, -1), -divisor), -1) if divisor else ZERO
    _, rest = _split_multiples(a, divisor)
    if (band := _single_quotient(rest, divisor)) is not None:
        return sub(rest, band * divisor)
    if small := _split_small(rest, divisor):
        common, quotient, remainder = small
        return add(mul(floormod(quotient, divisor // common), common), remainder)
    if isinstance(rest, Binary) and _is_remainder(rest) and (constant(rest.b) or 1) % divisor == 0:
        return floormod(rest.a, divisor)
    return Binary("floormod", rest, lift(divisor))


def ceildiv(a: Index, b: Index) -> Expr:
    return floordiv(add(a, b, -1), b)


def minimum(a: Index, b: Index) -> Expr:
    low, high = tight_interval(sub(a, b))
    return lift(a) if high <= 0 else lift(b) if low >= 0 else Binary("min", lift(a), lift(b))


def maximum(a: Index, b: Index) -> Expr:
    low, high = tight_interval(sub(a, b))
    return lift(b) if high <= 0 else lift(a) if low >= 0 else Binary("max", lift(a), lift(b))


def compare(op: str, a: Index, b: Index) -> Expr:
    """A comparison in the canonical form `terms OP constant`, with OP one of lt, ge, eq, ne."""
    difference = sub(a, b)
    if op in ("le", "gt"):
        op, difference = ("lt" if op == "le" else "ge"), sub(difference, 1)
    low, high = interval(difference)
    if low == high or high < 0 or low > 0 or (low == 0 and op in ("lt", "ge")):
        return TRUE if scalars.COMPARISONS[op](low, 0) else FALSE
    parts = terms(difference)
    bound = -parts.pop((), 0)
    common = math.gcd(*parts.values())
    if op in ("eq", "ne") and bound % common:
        return FALSE if op == "eq" else TRUE
    bound = -(-bound // common)
    if min(parts.items(), key=_term_order)[1] < 0:
        common = -common
        op, bound = (op, -bound) if op in ("eq", "ne") else (NEGATED[op], 1 - bound)
    left = from_terms({monomial: factor // common for monomial, factor in parts.items()})
    return Compare(op, left, lift(bound))


def interval(value: Index) -> Interval:
    """Bounds that an index never leaves. They are integers or infinite."""
    if not isinstance(value, Expr):
        return value, value
    if isinstance(value, Var):
        return value.bounds
    known: tuple[int, Interval] | None = value.__dict__.get("interval")
    if known is None or known[0] != _narrowings:
        known = value.__dict__["interval"] = _narrowings, _interval(value)
    return known[1]


def narrow(variable: Var, least: float, most: float = math.inf) -> None:
    """Tightens the bounds of a variable that expressions may already use."""
    global _narrowings
    low, high = variable.bounds
    if low < least or high > most:
        variable.__dict__["bounds"] = max(low, least), min(high, most)
        _narrowings += 1


def tight_interval(value: Expr, effort: int = 3) -> Interval:
    """Like `interval`, but also sees what cancels through a min, a max or a division."""
    low, high = interval(value)
    if not isinstance(value, Poly) or len(value.terms) < 2 or not effort:
        return low, high
    for (atom, *others), factor in value.terms:
        if others or not isinstance(atom, Binary):
            continue
        rest = sub(value, mul(atom, factor))
        if rest.free.isdisjoint(atom.free):
            continue
        if atom.op in ("min", "max"):
            pick = min if (atom.op == "min") == (factor > 0) else max
            a, b = (tight_interval(add(rest, mul(x, factor)), effort - 1) for x in atom.operands)
            return max(low, pick(a[0], b[0])), min(high, pick(a[1], b[1]))
        if atom.op == "floordiv" and (divisor := constant(atom.b)):
            # divisor*value is this, less factor times a remainder.
            scaled = tight_interval(add(mul(rest, divisor), mul(atom.a, factor)), effort - 1)
            slack = -factor * (divisor - 1)
            least, most = scaled[0] + min(slack, 0), scaled[1] + max(slack, 0)
            return (
                low if math.isinf(least) else max(low, -(-least // divisor)),
                high if math.isinf(most) else min(high, most // divisor),
            )
    return low, high


def _interval(value: Expr) -> Interval:
    low, high = interval_of(value, interval) or UNBOUNDED
    match value:
        case Binary("max", a, b) if a.free and a.free == b.free:
            # `max(x, -x)` is at least the mean of the two, though neither has that bound.
            total = interval(add(a, b))[0]
            return low if math.isinf(total) else max(low, -(-total // 2)), high
        case Checked(_, extent):
            return 0, max(0, interval(extent)[1] - 1)
        case Cast(_, source) if not source.dtype.is_float and source.dtype.bits < 32:
            return source.dtype.range
    return low, high
