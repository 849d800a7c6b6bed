"""Gives users' arithmetic on axes and sizes the width that its use needs.

An axis is an int32, and an int32 value wraps. Three uses must not:

    A[i*1000]                  an index: computed in `index`, which isl and addresses need
    i*1000 < n, te.min(...)    a comparison: in `index` if it is linear, and else in int64
    (r*c).astype("float64")    a conversion to a wider type: in int64

Scalar arguments are data, and wrap unless they meet an axis or a size there, or a comparison of
them guards a read that they index.
"""

import math
from collections.abc import Callable, Iterable

from tedsl.errors import LimitError, user_location
from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir.dtypes import BOOL, INDEX, INT32, INT64, DType
from tedsl.ir.expr import Expr, Var
from tedsl.ir.fusion import fused
from tedsl.ir.rewrite import folder, rebuild
from tedsl.ir.spans import Span, holds, unwrapped_span
from tedsl.support.limits import EXPRESSION_NODES, INDEX_DEGREE, INDEX_DEPTH, INDEX_PRODUCT_TERMS


class Widener:
    """Rewrites a declaration so that it mentions only `index` variables, and marks its fusions."""

    def __init__(self) -> None:
        # Each node that has one, as an index.
        self._exact: dict[Expr, Expr] = {}
        # The range of each node's value if nothing wrapped, with unknown sizes below 2**31.
        self._spans: dict[Expr, Span] = {}
        # The nodes that wrap somewhere on their way, at their own width and even in 64 bits.
        self._may_wrap: set[Expr] = set()
        self._huge: set[Expr] = set()
        # The nodes that are arithmetic on axes or sizes.
        self._counts: set[Expr] = set()
        # The variables in the indices that each node reads at.
        self._indexing: dict[Expr, frozenset[Var]] = {}
        self._depth: dict[Expr, int] = {}
        self._long_values: dict[Expr, Expr] = {}
        self._values: dict[Expr, Expr] = {}

    def value(self, expression: Expr) -> Expr:
        """An expression as a value of its own type."""
        if not self._values:
            _check_size(expression)
        return folder(self._combine, results=self._values)(expression)

    def index(self, expression: Expr) -> Expr:
        """An integer expression as an index."""
        value = self.value(expression)
        if expression in self._exact:
            return self._exact[expression]
        return builder.cast(INDEX, self._long(expression) if expression in self._counts else value)

    def guard(self, condition: Expr, guarded: Iterable[Expr]) -> Expr:
        """A condition under which these expressions are evaluated."""
        indexing = self._indexing_of(each for each in guarded if self.value(each).reads_memory)
        return self._condition(condition, lambda variables: not variables.isdisjoint(indexing))

    def _indexing_of(self, nodes: Iterable[Expr]) -> frozenset[Var]:
        return frozenset[Var]().union(*(self._indexing.get(each, ()) for each in nodes))

    def _condition(self, condition: Expr, is_address: Callable[[frozenset[Var]], bool]) -> Expr:
        """A condition, with a comparison of scalars made as an index if its variables are one's."""

        def is_open(node: Expr) -> bool:
            return node.dtype == BOOL and any(map(_is_scalar, self.value(node).free))

        def combine(node: Expr, operands: list[Expr]) -> Expr:
            if isinstance(node, e.Compare) and node.a.dtype != BOOL:
                as_indices = self._compared_as_indices(node, is_address)
                return self.value(node) if as_indices is None else as_indices
            pairs = zip(node.operands, operands, strict=True)
            return rebuild(node, [new if is_open(old) else self.value(old) for old, new in pairs])

        value = self.value(condition)
        return folder(combine, is_open)(condition) if is_open(condition) else value

    def _combine(self, node: Expr, operands: list[Expr]) -> Expr:
        if node.reads_memory:
            self._indexing[node] = self._indexing_of(node.operands)
        if node.dtype.is_integer and node.dtype.lanes == 1:
            self._measure(node)
            if (exact := self._as_integer(node, operands)) is not None:
                self._exact[node] = exact
                if node.dtype == INDEX or not node.operands or self._is_plainly(node, exact):
                    return builder.cast(node.dtype, exact)
        match node:
            case e.Read(tensor, indices):
                read = e.Read(tensor, tuple(map(self.index, indices)))
                self._indexing[node] = read.free
                return fused(read)
            case e.Compare(op, a, b):
                if (as_indices := self._compared_as_indices(node, lambda _: False)) is not None:
                    return as_indices
                if self._needs_64_bits(a, b):
                    return builder.compare(op, self._long(a), self._long(b))
            case e.Binary("min" | "max" as op, a, b) if self._needs_64_bits(a, b):
                return builder.cast(node.dtype, builder.binary(op, self._long(a), self._long(b)))
            case e.Cast(dtype, e.Var(wide=Var(is_parameter=False) as axis)) if dtype == INT64:
                # An axis over a product of sizes may itself outgrow an int32.
                return builder.cast(INT64, axis)
            case e.Cast(dtype, source) if _is_wider(dtype) and self._needs_64_bits(source):
                return builder.cast(dtype, self._long(source))
            case e.IfThenElse(condition, then, otherwise):
                operands[0] = self.guard(condition, (then, otherwise))
        return fused(rebuild(node, operands))

    def _is_plainly(self, node: Expr, exact: Expr) -> bool:
        """Whether a node's value is its index, and that fits the narrowest of pointers."""
        is_narrow = holds(INT32, index.interval(exact))
        return is_narrow and node not in self._may_wrap and not any(map(_is_scalar, exact.free))

    def _compared_as_indices(
        self, node: e.Compare, is_address: Callable[[frozenset[Var]], bool]
    ) -> Expr | None:
        if not all(each in self._exact and each not in self._huge for each in node.operands):
            return None
        a, b = self._exact[node.a], self._exact[node.b]
        variables = a.free | b.free
        if any(map(_is_scalar, variables)) and not is_address(variables):
            return None
        is_linear = all(len(monomial) < 2 for each in (a, b) for monomial in index.terms(each))
        is_narrow = all(holds(INT32, index.interval(each)) for each in (a, b))
        return index.compare(node.op, a, b) if is_linear or is_narrow else None

    def _needs_64_bits(self, *operands: Expr) -> bool:
        return not self._counts.isdisjoint(operands) and not self._may_wrap.isdisjoint(operands)

    def _measure(self, node: Expr) -> None:
        """Finds a node's span, whether it may wrap, and whether it is made of axes or sizes."""
        parts = _arithmetic_operands(node)
        span: Span
        if parts and all(each in self._spans for each in parts):
            span = unwrapped_span(node, [self._spans[each] for each in parts])
            if not self._counts.isdisjoint(parts):
                self._counts.add(node)
            if not self._huge.isdisjoint(parts) or not holds(INT64, span):
                self._huge.add(node)
                span = INT64.range
            if not self._may_wrap.isdisjoint(parts) or not holds(node.dtype, span):
                self._may_wrap.add(node)
        elif isinstance(node, e.Const):
            span = node.value, node.value
        elif (position := _index_behind(node)) is not None:
            low, high = index.interval(position)
            span = (
                INT32.range[0] if math.isinf(low) else int(low),
                INT32.range[1] if math.isinf(high) else int(high),
            )
            if not all(map(_is_scalar, position.free)):
                self._counts.add(node)
        else:
            is_condition = isinstance(node, e.Cast) and node.value.dtype == BOOL
            span = BOOL.range if is_condition else node.dtype.range
        self._spans[node] = span

    def _long(self, root: Expr) -> Expr:
        """A node's value with its arithmetic done in int64."""
        done, stack = self._long_values, [root]
        while stack:
            node = stack[-1]
            parts = _arithmetic_operands(node) if node in self._may_wrap else ()
            if node in done:
                stack.pop()
            elif not parts:
                done[stack.pop()] = builder.cast(INT64, self.value(node))
            elif pending := [each for each in parts if each not in done]:
                stack += pending
            else:
                conditions = map(self.value, node.operands[: -len(parts)])
                operands = [*conditions, *(done[each] for each in parts)]
                is_cast = isinstance(node, e.Cast)
                done[stack.pop()] = operands[0] if is_cast else rebuild(node, operands)
        return done[root]

    def _as_integer(self, node: Expr, operands: list[Expr]) -> Expr | None:
        """The value of `node` in unbounded arithmetic, if it is made of axes and sizes."""
        if node.dtype == INDEX:
            return rebuild(node, operands)
        match node:
            case e.Const(value):
                return index.lift(value) if value < 2**63 else None
            case e.Var():
                return node.wide
            case e.Cast(dtype, source) if source in self._exact:
                return self._exact[source] if self._keeps_its_value(source, dtype) else None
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

    def _keeps_its_value(self, source: Expr, dtype: DType) -> bool:
        """Whether a conversion changes nothing. An unknown size, or a sum of them, fits int32."""
        exact = self._exact[source]
        if dtype == INT64 or (dtype == INT32 and source.dtype == INDEX):
            return source.dtype.is_signed or dtype.bits > source.dtype.bits
        if dtype.bits < 32 or source in self._may_wrap:
            return False
        if dtype == INT32 and math.inf in index.interval(exact):
            parts = (each for each in index.terms(exact).items() if each[0])
            is_sum = all(len(monomial) == 1 and abs(factor) == 1 for monomial, factor in parts)
            return is_sum and not any(map(_is_scalar, exact.free))
        return holds(dtype, index.interval(exact))

    def _shallow(self, exact: Expr) -> Expr | None:
        """Index simplification recurses, so a very deep chain stays ordinary arithmetic."""
        inner = [atom for operand in exact.operands for atom in (operand, *operand.operands)]
        depth = max((self._depth.get(atom, 0) for atom in inner), default=0)
        self._depth[exact] = depth + (not isinstance(exact, e.Poly))
        return exact if depth < INDEX_DEPTH else None


def _check_size(expression: Expr) -> None:
    """Refuses at once what lowering would. Arithmetic on axes shrinks, so it is not counted."""
    counted: set[Expr] = set()
    for node in e.postorder(expression):
        if node.reads_memory or not node.dtype.is_integer:
            counted.update((node, *node.operands))
    if len(counted) > EXPRESSION_NODES:
        raise LimitError(
            f"an expression has more than {EXPRESSION_NODES} nodes ({user_location()})",
            "use a reduction, or split it over several stages",
        )


def _arithmetic_operands(node: Expr) -> tuple[Expr, ...]:
    """The operands of signed arithmetic that is not on data, and so can be redone in 64 bits."""
    if node.dtype not in (INT32, INT64):
        return ()
    match node:
        case e.Binary() | e.Call("abs" | "not"):
            parts = node.operands
        case e.Choice(_, then, otherwise):
            parts = then, otherwise
        case e.Cast("int64", source) if source.dtype == INT32:
            parts = (source,)
        case _:
            parts = ()
    return () if any(each.reads_memory for each in parts) else parts


def _index_behind(node: Expr) -> Expr | None:
    """The index that a user's variable, or an extent in a shape, stands for."""
    if isinstance(node, e.Cast) and node.value.dtype == INDEX and node.dtype in (INT32, INT64):
        return node.value
    return node.wide if isinstance(node, Var) else None


def _is_wider(dtype: DType) -> bool:
    """Whether a conversion from int32 depends on more than the low 32 bits of a value."""
    return dtype.bits == 64 or not dtype.is_integer


def _stays_simple(op: str, a: Expr, b: Expr) -> bool:
    """Products of sums multiply out, so long ones stay as the user wrote them."""
    count = index.constant(b)
    if op == "mul":
        left, right = index.terms(a), index.terms(b)
        degree = max(map(len, left)) + max(map(len, right))
        return degree <= INDEX_DEGREE and min(len(left), len(right)) ** 2 <= INDEX_PRODUCT_TERMS
    if op in ("shl", "shr"):
        return count is not None and 0 <= count < 31
    if op == "and":
        return count is not None and count >= 0 and count & (count + 1) == 0
    return op not in ("or", "xor")


def _is_scalar(variable: Var) -> bool:
    """Whether this is a scalar argument, and not a size."""
    return variable.is_parameter and variable.bounds[0] < 0


def as_index(expression: Expr) -> Expr:
    return Widener().index(expression)
