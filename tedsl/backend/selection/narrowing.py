"""Computes each integer vector in the narrowest type that is exact, with the table's instructions.

`uint8 + 2` is an int32, which would take four registers for each one that was loaded:

    uint8(min(int32(a) + int32(b), 255))        ->  uqadd(a, b)
    uint8((int32(a) + 2*int32(b) + c + 2) >> 2)  ->  rshrn(uint16(a) + 2*uint16(b) + c, 2)
"""

from collections.abc import Iterator, Sequence

from tedsl.backend.selection.calls import converted, instruction, is_repeated
from tedsl.backend.selection.division import undivided
from tedsl.backend.selection.lookups import looked_up, tabulated
from tedsl.backend.selection.sums import added_groups, added_together, joined_groups
from tedsl.backend.selection.words import bound_for_words, is_light
from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.dtypes import INDEX, INT32, DType, as_dtype, make_dtype
from tedsl.ir.expr import Expr, postorder
from tedsl.ir.idioms import Idiom, cores, exact, idioms, unclamped
from tedsl.ir.rewrite import folder, rebuild
from tedsl.ir.spans import holds, is_data_integer, narrowest, span_of, with_span, wraps
from tedsl.ir.spellings import respelt
from tedsl.target import Target
from tedsl.target.instructions import Row, rows_of

# The operators whose low bits depend only on their operands' low bits.
_MODULAR = ("add", "sub", "mul", "and", "or", "xor")


def select_instructions(target: Target, root: Expr) -> Expr:
    """An expression of the same type and value."""
    if root.dtype.scalar == INDEX and not root.reads_memory:
        return root
    if not any(map(_is_integer_vector, postorder(root))):
        return root

    def respell(node: Expr, operands: list[Expr]) -> Expr:
        return respelt(rebuild(node, operands)) if node.dtype.lanes > 1 else rebuild(node, operands)

    root = folder(respell)(root)
    tables = {x: y for x in postorder(root) if (y := tabulated(target, x)) is not x}
    root = folder(rebuild, results=tables)(root) if tables else root
    return _restored(root, _Selector(target, root).select(root))


def _is_integer_vector(node: Expr) -> bool:
    return node.dtype.lanes > 1 and is_data_integer(node.dtype)


def _restored(node: Expr, selected: Expr) -> Expr:
    return selected if selected.dtype == node.dtype else converted(node.dtype, selected)


class _Selector:
    """`select` gives an expression with a node's value, in whatever integer type suits."""

    def __init__(self, target: Target, root: Expr) -> None:
        self._target, self._rows = target, rows_of(target)
        self._done: dict[Expr, Expr] = {}
        self.select = folder(self._combine, results=self._done)
        # The width in which each value ends up, and how many of its low bits matter. Both only
        # steer choices: there is no gain in narrowing what must be widened again.
        self._destined = {root: root.dtype.bits}
        self._demanded = {root: root.dtype.bits}
        self._wide = bound_for_words(target, root)
        for node in reversed(list(postorder(root))):
            destined = min(self._destined[node], node.dtype.bits) if node.dtype.is_integer else 64
            destined = self._destined[node] if node.dtype.kind == "bool" else destined
            is_modular = getattr(node, "op", None) in _MODULAR or isinstance(node, e.Cast)
            is_modular = is_modular and node.dtype.is_integer
            demanded = min(self._demanded[node], node.dtype.bits) if is_modular else 64
            for each in node.operands:
                is_summed = getattr(node, "name", None) == "add_groups" and each is node.operands[1]
                self._destined[each] = max(
                    self._destined.get(each, 8), 8 if is_summed else destined
                )
                self._demanded[each] = max(self._demanded.get(each, 8), demanded)

    def _combine(self, node: Expr, operands: list[Expr]) -> Expr:
        match node:
            case e.Call("add_groups", (total, terms)):
                return self._sum(node, _restored(total, operands[0]), terms)
            case e.Call("lookup", (table, _)):
                return looked_up(self._target, _restored(table, operands[0]), operands[1])
            case e.Cast(_, source) if _is_integer_vector(source) and _is_integer_vector(node):
                return self._truncated(node, operands[0]) if wraps(node) else operands[0]
            case e.Compare(_, a, b) if _is_integer_vector(a):
                dtype = self._working_type(node, [a, b], a.dtype)
                return rebuild(node, [converted(dtype, each) for each in operands])
            case e.Shuffle((source,), picks) if _is_integer_vector(node):
                return builder.shuffle(operands, picks)
            case e.Binary() | e.Choice() | e.Call("abs" | "popcount") if _is_integer_vector(node):
                if not wraps(node):
                    found = self._by_table(node)
                    if found is None and (product := undivided(self._target, node)) is not None:
                        found = self.select(product)
                    return self._narrowed(node, operands) if found is None else found
        return rebuild(node, list(map(_restored, node.operands, operands)))

    def _truncated(self, node: e.Cast, value: Expr) -> Expr:
        """A row that narrows without saturating keeps the low bits, as a conversion does."""
        if (
            node in self._wide
            and value.dtype.bits == 32 > node.dtype.bits
            and not node.dtype.is_signed
        ):
            return builder.binary("and", value, builder.const(node.dtype.range[1], value.dtype))
        idiom = next(idioms(node.value))
        for row in self._rows.get(idiom.expression, ()) if idiom.expression == "rshr(a)" else ():
            kind, result = as_dtype(row.operands[0]), as_dtype(row.result)
            is_narrowing = kind.bits > result.bits == node.dtype.bits and idiom.shift in row.shifts
            if is_narrowing and holds(kind, span_of(idiom.operands[0])):
                value = instruction(row, [self.select(idiom.operands[0])], idiom.shift)
                break
        return builder.cast(node.dtype, value)

    def _sum(self, node: Expr, total: Expr, terms: Expr) -> Expr:
        """A sum that cannot wrap needs no more than its own span."""
        start, groups = joined_groups(self._target, node)
        if len(groups) > 1:
            total = builder.cast(node.dtype, self.select(start))
            return added_together(self._target, total, groups, self.select)
        if not wraps(node) and builder.uniform_value(total) == 0:
            least = narrowest(span_of(node), span_of(terms)) or node.dtype
            bits = min(max(least.bits, self._destined.get(node, 8)), node.dtype.bits)
            total = builder.cast(make_dtype(least.kind, bits, 1), total)
        return added_groups(self._target, total, terms, self.select)

    def _working_type(self, node: Expr, values: Sequence[Expr], declared: DType) -> DType:
        """The narrowest type for an operation, short of narrowing operands for nothing."""
        varying = (each for each in values if each is not node and not is_repeated(each))
        present = max((self._done[each].dtype.bits for each in varying), default=8)
        at_least = min(present, self._destined.get(node, 8))
        if getattr(node, "op", None) == "sub" and "a * b" not in self._rows:
            # Without long multiplications, `b * (255 - t)` would widen its factor a second time.
            at_least = max(at_least, min(16, declared.bits))
        if node in self._wide and is_light(node) and declared.bits <= 32:
            return INT32 if declared.bits < 32 else declared
        dtype = narrowest(*map(span_of, values), at_least=at_least)
        return dtype if dtype is not None and dtype.bits <= declared.bits else declared

    def _narrowed(self, node: Expr, operands: list[Expr]) -> Expr:
        kept = int(isinstance(node, e.Choice))
        values = node.operands[kept:]
        gap = exact(values[0], "sub") if getattr(node, "name", None) == "abs" else None
        if gap is not None:
            # The difference itself would need a bit more than its operands.
            dtype = self._working_type(node, gap.operands, gap.dtype)
            a, b = (converted(dtype, self._done[each]) for each in gap.operands)
            ends = (builder.binary(op, a, b) for op in ("max", "min"))
            return builder.cast(make_dtype("uint", dtype.bits, 1), builder.binary("sub", *ends))
        dtype = self._working_type(node, [*values, node], node.dtype)
        if isinstance(node, e.Call) and node.name == "popcount" and span_of(values[0])[0] < 0:
            dtype = node.dtype
        if self._is_multiplied_wide(node, operands):
            dtype = INT32
        return rebuild(node, [*operands[:kept], *(converted(dtype, x) for x in operands[kept:])])

    def _is_multiplied_wide(self, node: Expr, operands: list[Expr]) -> bool:
        """Bytes by a weight, on the way to 32 bits: on x86 that is one `pmaddwd`."""
        if getattr(node, "op", None) != "mul" or "a * b" in self._rows or node.dtype.bits != 32:
            return False
        types = [each.dtype.scalar for each in operands]
        is_narrow = "uint8" in types and all(each.bits == 8 or each == "int16" for each in types)
        is_variable = all(builder.uniform_value(each) is None for each in operands)
        return is_narrow and is_variable and self._destined.get(node) == 32

    def _by_table(self, node: Expr) -> Expr | None:
        """One instruction for the node, with a clamp after it if the node's is tighter."""
        if getattr(node, "op", None) in ("add", "sub", "and", "or", "xor"):
            return None
        value = unclamped(node)
        for idiom in self._idioms(value, is_clamped=value is not node):
            matches = [
                (row, operands)
                for expression in (idiom.expression, f"sat({idiom.expression})")
                for row in self._rows.get(expression, ())
                if (operands := self._operands(row, idiom, node, value)) is not None
            ]
            if matches:
                row, operands = min(matches, key=lambda match: self._cost(match[0], node))
                shift = idiom.shift if idiom.shift in row.shifts else row.shifts[0]
                result = instruction(row, [self.select(each) for each in operands], shift)
                return self._clamped(result, span_of(value), span_of(node))
        return None

    def _idioms(self, value: Expr, is_clamped: bool) -> Iterator[Idiom]:
        match value:
            case e.Call("add_groups", (total, terms)) if builder.uniform_value(total) == 0:
                if is_clamped and not wraps(value) and terms.dtype.lanes == 2 * total.dtype.lanes:
                    yield from (Idiom(f"sum({core})", parts) for core, parts in cores(terms))
        yield from idioms(value)

    def _operands(self, row: Row, idiom: Idiom, node: Expr, value: Expr) -> Sequence[Expr] | None:
        """The operands with which a row computes the node, if it can and that is a gain."""
        operands, types = idiom.operands, [as_dtype(each) for each in row.operands]
        result, is_product = as_dtype(row.result), "a * b" in row.expression
        if idiom.shift not in row.shifts:
            # (a * 77) >> 8 is (a * 19712) >> 16.
            factor, more = builder.uniform_value(operands[-1]), row.shifts[0] - idiom.shift
            if not is_product or factor is None or more < 0 or abs(factor) >= 2**31:
                return None
            operands = (
                operands[0],
                builder.const(factor << more, make_dtype("int", 64, node.dtype.lanes)),
            )
        fits = all(holds(kind, span_of(each)) for kind, each in zip(types, operands, strict=True))
        if not fits or not holds(result, span_of(node)):
            return None
        saturates = not holds(result, span_of(value))
        if saturates != row.expression.startswith("sat") and (saturates or not is_product):
            return None
        if value is not node and not saturates:
            return None
        if result.bits < types[0].bits and self._destined.get(node, 8) > result.bits:
            return None
        if is_product and row.terms == 1 and not self._is_long_product(row, operands, node):
            return None
        return operands

    def _is_long_product(self, row: Row, operands: Sequence[Expr], node: Expr) -> bool:
        """Whether a product needs more bits than the row's operands have."""
        bits = as_dtype(row.operands[0]).bits
        corners = [x * y for x in span_of(operands[0]) for y in span_of(operands[1])]
        needed = narrowest((min(corners), max(corners)))
        if row.expression != "a * b":
            inner = exact(node, "shr", "floordiv", "truncdiv")
            is_short = inner is not None and holds(as_dtype(row.operands[0]), span_of(inner.a))
            is_division = inner is not None and inner.op != "shr" and exact(inner.a, "mul") is None
            return is_division or not is_short
        # Bytes times a scalar, on the way to 32 bits, are widened first: `mlal` then adds them too.
        by_scalar = any(is_repeated(x) and builder.uniform_value(x) is None for x in operands)
        if by_scalar and self._destined.get(node, 8) >= 32 and bits <= 16:
            return bits == 16
        return needed is not None and needed.bits > bits and self._demanded.get(node, 64) > bits

    def _cost(self, row: Row, node: Expr) -> tuple[int, ...]:
        """The narrowest operands, then a result that needs no further clamp, then the narrowest."""
        result = as_dtype(row.result)
        return (
            as_dtype(row.operands[0]).bits,
            result.range != span_of(node),
            result.bits,
            result.is_signed,
        )

    def _clamped(self, result: Expr, before: tuple[int, int], after: tuple[int, int]) -> Expr:
        """A result whose value had the span `before` ahead of any clamp, brought to `after`."""
        least, greatest = result.dtype.range
        low, high = (min(max(each, least), greatest) for each in before)
        self._done[result] = clamped = with_span(result, (low, high))
        for op, end, is_needed in (
            ("max", after[0], low < after[0]),
            ("min", after[1], high > after[1]),
        ):
            if is_needed:
                clamped = builder.binary(op, clamped, builder.const(end, result.dtype))
        return self.select(clamped)
