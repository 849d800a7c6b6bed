"""Moves users' integer arithmetic onto the `index` type wherever that keeps its meaning.

Users' axes are int32 and wrap. isl and addresses need mathematical integers. Arithmetic on axes
and sizes that is used as an index is pointer-wide by definition. Used as a value, it is widened
only if it cannot overflow, so that it wraps where it would have. Between the two lies a comparison
that guards a read. It counts as part of the index, or no guard on symbolic sizes could be proved.
"""

import math
from collections.abc import Callable, Iterable

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import BOOL, INDEX, INT32, DType
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import folder, rebuild

# Products of sums multiply out, so long ones stay as the user wrote them.
_MAX_PRODUCT_TERMS = 32
_MAX_DEGREE = 8
_MAX_DEPTH = 48


class Widener:
    """Rewrites expressions so that they mention only `index` variables."""

    def __init__(self) -> None:
        self._exact: dict[Expr, Expr] = {}
        self._may_wrap: set[Expr] = set()
        # The nodes that equal their exact form only if sums of symbolic sizes do not overflow.
        self._assumed: set[Expr] = set()
        # The variables in the indices that each node reads at.
        self._indexing: dict[Expr, frozenset[Var]] = {}
        self._depth: dict[Expr, int] = {}
        self.value: Callable[[Expr], Expr] = folder(self._combine)

    def index(self, expression: Expr) -> Expr:
        """An integer expression as an index."""
        value = self.value(expression)
        exact = self._exact.get(expression)
        return builder.cast(INDEX, value) if exact is None else exact

    def guard(self, condition: Expr, guarded: Iterable[Expr]) -> Expr:
        """A condition under which these expressions are evaluated."""
        reading = [each for each in guarded if self.value(each).reads_memory]
        indexing = self._indexing_of(reading)

        def is_address(variables: frozenset[Var]) -> bool:
            are_sizes = all(map(_is_size, variables))
            return bool(reading) and (are_sizes or not variables.isdisjoint(indexing))

        return self._condition(condition, is_address)

    def _indexing_of(self, nodes: Iterable[Expr]) -> frozenset[Var]:
        return frozenset[Var]().union(*(self._indexing.get(each, ()) for each in nodes))

    def _condition(self, condition: Expr, is_address: Callable[[frozenset[Var]], bool]) -> Expr:
        """A condition, pointer-wide in each comparison whose variables make it an address."""

        def is_open(node: Expr) -> bool:
            return node.dtype == BOOL and node in self._assumed

        def combine(node: Expr, operands: list[Expr]) -> Expr:
            if isinstance(node, e.Compare) and node.a in self._exact:
                a, b = self._exact[node.a], self._exact[node.b]
                if is_address(a.free | b.free):
                    return index.compare(node.op, a, b)
            pairs = zip(node.operands, operands, strict=True)
            return rebuild(node, [new if is_open(old) else self.value(old) for old, new in pairs])

        value = self.value(condition)
        return folder(combine, is_open)(condition) if is_open(condition) else value

    def _combine(self, node: Expr, operands: list[Expr]) -> Expr:
        exact = self._as_integer(node, operands)
        is_assumed = any(operand in self._assumed for operand in node.operands)
        if node.reads_memory:
            self._indexing[node] = self._indexing_of(node.operands)
        wraps = any(operand in self._may_wrap for operand in node.operands)
        if exact is not None:
            self._exact[node] = exact
            if wraps or not _fits(exact, node.dtype) or _needs_64_bits(exact, node):
                self._may_wrap.add(node)
            elif node.dtype == INDEX or not node.operands or (_is_narrow(exact) and not is_assumed):
                if isinstance(exact, Var) and exact.is_parameter and not _is_size(exact):
                    # A scalar may be as large as a 32-bit index, which leaves no room to compare.
                    self._assumed.add(node)
                return builder.cast(node.dtype, exact)
            else:
                self._assumed.add(node)
        match node:
            case e.Read(tensor, indices):
                read = e.Read(tensor, tuple(map(self.index, indices)))
                self._indexing[node] = read.free
                return read
            case e.Compare(op, a, b) if not wraps and a in self._exact and b in self._exact:
                if not is_assumed:
                    return index.compare(op, self._exact[a], self._exact[b])
                self._assumed.add(node)
            case e.IfThenElse(condition, then, otherwise):
                operands[0] = self.guard(condition, (then, otherwise))
            case e.Binary(dtype="bool") | e.Call(dtype="bool") if is_assumed:
                self._assumed.add(node)
        return rebuild(node, operands)

    def _as_integer(self, node: Expr, operands: list[Expr]) -> Expr | None:
        """The value of `node` in unbounded arithmetic, if it is made of axes and sizes."""
        if node.dtype == INDEX:
            return rebuild(node, operands)
        if not node.dtype.is_integer or node.dtype.lanes > 1:
            return None
        match node:
            case e.Const(value):
                return index.lift(value) if value < 2**63 else None
            case e.Var():
                return node.wide
            case e.Cast(dtype, source) if source in self._exact:
                exact = self._exact[source]
                return exact if dtype.bits >= 32 and _fits(exact, node.dtype) else None
            case e.Call("abs", (source,)) if source in self._exact:
                return builder.call("abs", self._exact[source])
        if not node.dtype.is_signed or node.dtype.bits < 32:
            return None
        parts = [self._exact.get(operand) for operand in node.operands[-2:]]
        if len(parts) != 2 or parts[0] is None or parts[1] is None:
            return None
        if isinstance(node, e.Choice) and not operands[0].reads_memory:
            condition = self._condition(node.condition, lambda _: True)
            return self._shallow(builder.select(condition, parts[0], parts[1]))
        if isinstance(node, e.Binary) and _stays_simple(node.op, parts[0], parts[1]):
            return self._shallow(builder.binary(node.op, parts[0], parts[1]))
        return None

    def _shallow(self, exact: Expr) -> Expr | None:
        """Index simplification recurses, so a very deep chain stays ordinary arithmetic."""
        inner = [atom for operand in exact.operands for atom in (operand, *operand.operands)]
        depth = max((self._depth.get(atom, 0) for atom in inner), default=0)
        self._depth[exact] = depth + (not isinstance(exact, e.Poly))
        return exact if depth < _MAX_DEPTH else None


def _stays_simple(op: str, a: Expr, b: Expr) -> bool:
    count = index.constant(b)
    if op == "mul":
        left, right = index.terms(a), index.terms(b)
        degree = max(map(len, left)) + max(map(len, right))
        return degree <= _MAX_DEGREE and min(len(left), len(right)) ** 2 <= _MAX_PRODUCT_TERMS
    if op in ("shl", "shr"):
        return count is not None and 0 <= count < 31
    if op == "and":
        return count is not None and count >= 0 and count & (count + 1) == 0
    return op not in ("or", "xor")


def _is_size(variable: Var) -> bool:
    return variable.is_parameter and variable.bounds[0] >= 0


def _is_narrow(exact: Expr) -> bool:
    """Whether a value is known, and not just taken, to fit the narrowest index."""
    low, high = index.interval(exact)
    return INT32.range[0] <= low and high <= INT32.range[1]


def _fits(exact: Expr, dtype: DType) -> bool:
    """Whether the type holds the value. Sums of symbolic sizes are taken to."""
    least, greatest = dtype.range
    low, high = index.interval(exact)
    if least <= low and high <= greatest:
        return True
    if not dtype.is_signed or dtype.bits < 32 or high - low != float("inf"):
        return False
    parts = index.terms(exact).items()
    return all(
        len(monomial) < 2 and (abs(factor) < 2**12 or not monomial) for monomial, factor in parts
    )


def _needs_64_bits(exact: Expr, node: Expr) -> bool:
    """Whether a value could overflow the 32-bit index of a target that can hold its axes."""
    if node.dtype.bits < 64 or node.dtype == INDEX or isinstance(node, e.Var):
        return False
    is_huge = any(2**31 <= each.bounds[1] < math.inf for each in exact.free)
    return not is_huge and not _fits(exact, INT32)


def as_index(expression: Expr) -> Expr:
    return Widener().index(expression)
