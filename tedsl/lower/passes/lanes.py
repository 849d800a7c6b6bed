"""Widens scalar code over one variable into code that runs all its values in vector lanes.

Conditions travel as scalar expressions of that variable, named `active`. Whatever has no vector
form, such as a gather, can then be written lane by lane under each lane's own condition.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.branches import shared_by_branches
from tedsl.ir.buffer import Buffer, compact
from tedsl.ir.dtypes import INDEX, INT32
from tedsl.ir.expr import Expr, Var
from tedsl.ir.index import FALSE, TRUE
from tedsl.ir.rewrite import (
    map_expressions,
    map_statements,
    rebuild,
    rewriter,
    statements,
    substitute_in,
    substituter,
)
from tedsl.ir.spans import holds
from tedsl.ir.stmt import Stmt
from tedsl.lower.passes.axis_values import axis_values
from tedsl.lower.passes.gathers import (
    checked_at_ends,
    from_masked_run,
    from_positions,
    from_strided_tail,
    from_table,
    from_windows,
    is_inside,
)
from tedsl.lower.passes.masks import remainders_compared, steps_compared
from tedsl.lower.passes.sums import added_term
from tedsl.support.limits import COSTLY_LANES, SINGLE_LANES
from tedsl.target import Target

Part = TypeVar("Part", Stmt, Expr)


class NotVectorizableError(Exception):
    """The loop must run one iteration at a time. The arguments say why, and give the remedy."""


TOO_MANY_LANES = (
    "too much of the nest would be done a lane at a time",
    "vectorize an axis along which the accesses are contiguous",
)
TAIL = (
    "the number of trips varies, and the target cannot mask these accesses",
    "split by a factor that divides the extent",
)


@dataclass
class Allowance:
    """What the vector loops of one nest have left of `COSTLY_LANES`."""

    lanes: int = COSTLY_LANES
    # Gathers at the same positions share their check.
    checks: set[Expr] = field(default_factory=set)


def _both(active: Expr, condition: Expr) -> Expr:
    if condition.reads_memory and active is not TRUE:
        return builder.if_then_else(active, condition, FALSE)
    return builder.all_of([active, condition])


def _has_data(position: Expr, lane: Var) -> bool:
    """Whether its lanes differ by something that is not an index, such as a float."""
    return any(lane in x.free and x.dtype not in (INDEX, "bool") for x in e.postorder(position))


def _is_division(node: Expr) -> bool:
    return isinstance(node, e.Binary) and node.dtype == INDEX and node.op.startswith("floor")


class Lanes:
    """`lane` runs over `count` lanes. With a `limit`, only so many are `occupied`: one or more.

    No other thread uses the buffers in `private`.
    """

    def __init__(
        self,
        lane: Var,
        count: int,
        limit: Expr | None,
        private: Iterable[Buffer],
        allowance: Allowance,
        target: Target,
    ) -> None:
        self._target = target
        self._lane, self._count, self._limit = lane, count, limit
        self.occupied = TRUE if limit is None else index.compare("lt", lane, limit)
        self._private = set(private)
        self._each = [substituter({lane: index.lift(at)}) for at in range(count)]
        self._allowance, self._single = allowance, 0
        # For each condition, the values that are certainly evaluated where it holds.
        self._done: dict[Expr, dict[Expr, Expr]] = {}
        # The accesses that have to be made a lane at a time.
        self.scattered: dict[tuple[str, Buffer], None] = {}
        # Whether something besides an access is computed a lane at a time.
        self.computes_by_lane = False
        # The stride of each other access. A later pass may find shuffles for it.
        self.strided: dict[tuple[Buffer, Expr], None] = {}

    def statement(self, statement: Stmt, active: Expr) -> Stmt:
        match statement:
            case s.Store() | s.Together():
                stores = statement.stores if isinstance(statement, s.Together) else [statement]
                return s.together(each for store in stores for each in self._store(store, active))
            case s.Block(inner):
                return s.block(self.statement(each, active) for each in inner)
            case s.Let(var, value, body) if self._lane in value.free or value.reads_memory:
                return self.statement(substitute_in(body, {var: value}), active)
            case s.If(condition, then, otherwise) if not self._is_plain(condition, active):
                writes = sum(isinstance(each, s.Store | s.For) for each in statements(statement))
                if condition.reads_memory and writes > 1 and not isinstance(then, s.Together):
                    raise NotVectorizableError(
                        "a condition on data guards several statements",
                        "move the condition into the value, with te.if_then_else",
                    )
                cases = (condition, then), (builder.negate(condition), otherwise)
                return s.block(self.statement(body, _both(active, test)) for test, body in cases)
            case s.If(condition, then, otherwise):
                sides = (
                    self._in_branch(self.statement, each, active) for each in (then, otherwise)
                )
                return s.branch(condition, *sides)
            case s.For(_, start, stop) if all(self._is_plain(x, active) for x in (start, stop)):
                return replace(
                    statement, body=self._in_branch(self.statement, statement.body, active)
                )
            case s.Let(_, _, body):
                return replace(statement, body=self.statement(body, active))
            case s.Allocate():
                private = self._privatised(statement)
                return replace(private, body=self.statement(private.body, active))
            case s.Evaluate():
                return substitute_in(statement, {self._lane: index.ZERO})
        raise NotVectorizableError(
            "the range of a loop inside it differs from lane to lane",
            "vectorize the inner loop, or give it a fixed range and a `where=` condition",
        )

    def _in_branch(self, widen: Callable[[Part, Expr], Part], part: Part, active: Expr) -> Part:
        """Widens code that may not run. That it loads something says nothing of other code."""
        outside = self._done
        self._done = {each: dict(done) for each, done in outside.items()}
        result = widen(part, active)
        self._done = outside
        return result

    def _is_plain(self, value: Expr, active: Expr) -> bool:
        """Whether a value is the same in each lane, and safe to evaluate whatever is active."""
        return self._lane not in value.free and (
            not value.reads_memory or active is TRUE or active is self.occupied
        )

    def _privatised(self, allocation: s.Allocate) -> s.Allocate:
        """Gives each lane its own copy of a buffer, interleaved with the others."""
        old = allocation.buffer
        new = compact(old.name, old.dtype, [old.elements, self._count], old)
        self._private.add(new)

        def spread(position: Expr) -> Expr:
            return index.add(index.mul(position, self._count), self._lane)

        def load(node: Expr) -> Expr:
            if isinstance(node, e.Address) and node.buffer is old:
                return e.Address(new, spread(node.index))
            if isinstance(node, e.Load) and node.buffer is old:
                return e.Load(new, spread(node.index), None)
            return node

        def store(each: Stmt) -> Stmt:
            if isinstance(each, s.Store) and each.buffer is old:
                return s.Store(new, spread(each.index), each.value)
            return each

        return s.Allocate(
            new, map_statements(map_expressions(allocation.body, rewriter(load)), store)
        )

    def _store(self, store: s.Store, active: Expr) -> list[s.Store]:
        mask = self._mask(active)
        if mask is not None and builder.uniform_value(mask) is False:
            return []
        is_fixed = self._lane not in store.index.free
        if store.index.reads_memory or (is_fixed and added_term(store) is None):
            raise NotVectorizableError(
                f"two lanes could write the same element of `{store.buffer.name}`",
                "vectorize a loop that moves through the result",
            )
        if is_fixed or self._collides(store.index):
            return [self._grouped_sum(store, active)]
        value = self.vector(store.value, active)
        ramp = self._ramp(store.index)
        if ramp is not None and (mask is None or ramp.stride is index.ONE):
            is_private = store.buffer in self._private and is_inside(store.buffer, store.index)
            if mask is not None and is_private:
                # LLVM keeps a buffer in registers only if no access to it is masked.
                value, mask = builder.select(mask, value, e.Load(store.buffer, ramp, None)), None
            return [s.Store(store.buffer, self._charged(store.buffer, ramp), value, mask)]
        if mask is not None:
            raise NotVectorizableError(
                f"a store to `{store.buffer.name}` is both conditional and not contiguous",
                "vectorize its last axis, or split by a factor that divides the extent",
            )
        self.scattered["stores to", store.buffer] = None
        return [
            s.Store(store.buffer, at(store.index), builder.shuffle([value], [lane]))
            for lane, at in enumerate(self._each)
        ]

    def _collides(self, position: Expr) -> bool:
        """Whether neighbouring lanes share an element, as the partial results of a sum may."""
        if index.linear_in(position, self._lane):
            return False
        if (offsets := self._offsets(position)) is not None:
            return len(set(offsets)) < self._count
        atoms = position.operands if isinstance(position, e.Poly) else (position,)
        moving = [getattr(each, "op", None) for each in atoms if self._lane in each.free]
        return moving == ["floordiv"]

    def _grouped_sum(self, store: s.Store, active: Expr) -> s.Store:
        """`sums[lane // 4] += term` adds each four lanes of the term to one of `sums`."""
        term, offsets = added_term(store), self._offsets(store.index) or []
        run = offsets.count(0)
        if term is None or not run or offsets != [at // run for at in range(self._count)]:
            raise NotVectorizableError(*TAIL)
        padding = [builder.const(0, term.dtype)] * (-self._count % run)
        terms = builder.concatenate([self._or_zero(term, active), *padding])
        position = builder.ramp(self._each[0](store.index), index.ONE, offsets[-1] + 1)
        total = builder.add_groups(e.Load(store.buffer, position, None), terms)
        return s.Store(store.buffer, position, total)

    def _charged(self, buffer: Buffer, access: e.Ramp) -> e.Ramp:
        """An access with a symbolic stride is made a lane at a time, and counts as a costly one."""
        self.strided[buffer, access.stride] = None
        if index.constant(access.stride) is None:
            self._allowance.lanes -= 1
            if self._allowance.lanes < 0:
                raise NotVectorizableError(*TOO_MANY_LANES)
        return access

    def _mask(self, active: Expr) -> Expr | None:
        mask = self.vector(active, TRUE)
        return None if builder.uniform_value(mask) else mask

    def _ramp(self, position: Expr) -> e.Ramp | None:
        if linear := index.linear_in(position, self._lane):
            return e.Ramp(linear[1], linear[0], self._count)
        offsets = self._offsets(position)
        if offsets is not None and offsets == [at * offsets[1] for at in range(self._count)]:
            return e.Ramp(self._each[0](position), index.lift(offsets[1]), self._count)
        return None

    def _offsets(self, position: Expr) -> list[int] | None:
        """Each lane's distance from the first, if they are all constant."""
        first = self._each[0](position)
        offsets = []
        for at in self._each:
            if (offset := index.constant(index.sub(at(position), first))) is None:
                return None
            offsets.append(offset)
        return offsets

    def vector(self, root: Expr, active: Expr) -> Expr:
        """A vector with the value in each active lane, and something harmless in the others."""
        return builder.broadcast(self._widened(root, active), self._count)

    def _widened(self, root: Expr, active: Expr) -> Expr:
        done = self._done.setdefault(active, {})
        stack = [root]
        while stack:
            node = stack[-1]
            if node in done or self._is_plain(node, active):
                done.setdefault(stack.pop(), node)
                continue
            pending = [each for each in self._needed_first(node) if each not in done]
            if pending:
                stack += pending
            else:
                done[stack.pop()] = self._node(
                    node, active, lambda each: builder.broadcast(done[each], self._count)
                )
        return done[root]

    def _needed_first(self, node: Expr) -> list[Expr]:
        if isinstance(node, e.IfThenElse):
            return [
                each for each in (node.condition, *shared_by_branches(node)) if each.dtype != INDEX
            ]
        return [] if any(each.dtype == INDEX for each in node.operands) else list(node.operands)

    def _node(self, node: Expr, active: Expr, vector: Callable[[Expr], Expr]) -> Expr:
        match node:
            case e.Load():
                return self._load(node, active)
            case e.IfThenElse():
                return self._choice(node, active)
            case e.Compare(op, a, e.Const(bound)) if a.dtype == INDEX and not a.reads_memory:
                return self._comparison(node, op, a, bound)
            case e.Cast(dtype, value) if value.dtype == INDEX and not value.reads_memory:
                is_short = holds(INT32, index.interval(value))
                steps = dtype if dtype.is_integer else INT32 if is_short else None
                if steps is not None and (ramp := self._ramp(value)) is not None:
                    base, stride = (builder.cast(steps, each) for each in ramp.operands)
                    return builder.cast(dtype, e.Ramp(base, stride, self._count))
                if (values := self._axis_values(node, value)) is not None:
                    return builder.cast(dtype, values)
        if any(each.dtype == INDEX for each in node.operands):
            return self._lane_by_lane(node, active)
        return rebuild(node, [vector(each) for each in node.operands])

    def _axis_values(self, node: Expr, value: Expr) -> Expr | None:
        """Not if lanes share the node's values, or they are constants."""
        lanes = {at(node) for at in self._each}
        is_varied = 2 * len(lanes) > self._count and any(each.free for each in lanes)
        return axis_values(value, self._lane, self._count) if is_varied else None

    def _lane_by_lane(self, node: Expr, active: Expr) -> Expr:
        if node.reads_memory and active is not TRUE and self.occupied is not TRUE:
            # A test for each lane of a loop's tail is slower than running the tail as a loop.
            raise NotVectorizableError(*TAIL)
        if isinstance(node, e.Load):
            self.scattered["loads from", node.buffer] = None
        zero = builder.const(0, node.dtype)
        safe = builder.if_then_else(active, node, zero) if node.reads_memory else node
        divides = any(_is_division(x) and self._lane in x.free for x in e.postorder(node))
        lanes = []
        for at in self._each:
            lanes.append(at(safe))
            is_costly = any(
                isinstance(x, (e.IfThenElse, e.Checked)) or (divides and _is_division(x))
                for x in e.postorder(lanes[-1])
            )
            self._spend(1, is_costly)
        is_constant = all(isinstance(each, e.Const) for each in lanes)
        self.computes_by_lane |= not is_constant and not isinstance(node, e.Load)
        return builder.concatenate(lanes)

    def _spend(self, lanes: int, costly: int) -> None:
        """Counts lanes that are made one at a time, and those of them that test or divide."""
        self._single += lanes
        self._allowance.lanes -= costly
        if self._single > SINGLE_LANES or (costly and self._allowance.lanes < 0):
            raise NotVectorizableError(*TOO_MANY_LANES)

    def _comparison(self, node: Expr, op: str, value: Expr, bound: int) -> Expr:
        mask = None
        if not all(isinstance(at(node), e.Const) for at in self._each):
            if isinstance(value, e.Binary) and value.op == "floormod":
                mask = remainders_compared(op, self._ramp(value.a), value.b, bound)
            if mask is None:
                mask = steps_compared(op, self._ramp(value), bound)
            values = self._axis_values(node, value) if mask is None else None
            if values is not None and holds(values.dtype, (bound, bound)):
                mask = builder.compare(op, values, builder.const(bound, values.dtype))
        return self._lane_by_lane(node, TRUE) if mask is None else mask

    def _choice(self, node: e.IfThenElse, active: Expr) -> Expr:
        parts = builder.conjuncts(node.condition)
        plain = builder.all_of(each for each in parts if self._is_plain(each, active))
        varying = builder.all_of(each for each in parts if not self._is_plain(each, active))
        if varying is TRUE or (plain is not TRUE and not node.otherwise.reads_memory):
            inner = builder.if_then_else(varying, node.then, node.otherwise)
            branches = (self._in_branch(self.vector, x, active) for x in (inner, node.otherwise))
            return builder.if_then_else(plain, *branches)
        mask = self.vector(node.condition, active)
        if (decided := builder.uniform_value(mask)) is not None:
            return self.vector(node.then if decided else node.otherwise, active)
        sides = []
        for test, value in (
            (node.condition, node.then),
            (builder.negate(node.condition), node.otherwise),
        ):
            narrower = _both(active, test)
            # What is evaluated anyway needs no mask.
            self._done.setdefault(narrower, dict(self._done[active]))
            sides.append(self.vector(value, narrower))
        return builder.select(mask, *sides)

    def _load(self, node: e.Load, active: Expr) -> Expr:
        buffer, position = node.buffer, node.index
        if is_inside(buffer, position):
            active = TRUE
        mask = self._mask(active)
        if self._lane not in position.free:
            used = TRUE if mask is None else builder.call("any", mask)
            return builder.if_then_else(used, node, builder.const(0, node.dtype))
        live = index.lift(self._count) if mask is None else self._live(active)
        if live is not None:
            position = checked_at_ends(position, self._lane, live)
        ramp, is_sure = self._ramp(position), live is not None or not position.reads_memory
        if ramp is not None and (mask is None or (ramp.stride is index.ONE and is_sure)):
            return e.Load(buffer, self._charged(buffer, ramp), mask)
        if (
            mask is not None
            and live is None
            and (run := from_masked_run(node, self._lane, mask)) is not None
        ):
            return run
        found = None
        if ramp is not None and live is not None:
            found = from_strided_tail(buffer, ramp, live)
        elif position.reads_memory:
            found = from_table(self._target, node, self._lane, lambda x: self._or_zero(x, active))
        elif mask is None:
            found = from_windows(buffer, [at(position) for at in self._each])
        steps = any(each is self._lane for atoms in index.terms(position) for each in atoms)
        is_whole = mask is None or (live is not None and not steps)
        if found is None and is_whole and _has_data(position, self._lane):
            widened = lambda each: self._or_first(each, active)
            whole = e.Load(buffer, position, None)
            if (found := from_positions(whole, self._lane, self._count, widened)) is not None:
                self.scattered["loads from", buffer] = None
                checks = {x.index for x in e.postorder(found) if isinstance(x, e.Checked)}
                self._spend(self._count, self._count * bool(checks - self._allowance.checks))
                self._allowance.checks |= checks
        return self._lane_by_lane(node, active) if found is None else found

    def _live(self, active: Expr) -> Expr | None:
        """How many lanes are active, if they are the first ones of a loop's tail."""
        return self._limit if active is self.occupied else None

    def _or_first(self, value: Expr, active: Expr) -> Expr:
        """In a loop's tail, the lanes past the end repeat the first, which is surely active."""
        vector, mask = self.vector(value, active), self._mask(active)
        first = builder.shuffle([vector], [0] * self._count)
        return vector if mask is None else builder.select(mask, vector, first)

    def _or_zero(self, value: Expr, active: Expr) -> Expr:
        vector, mask = self.vector(value, active), self._mask(active)
        return (
            vector if mask is None else builder.select(mask, vector, builder.const(0, vector.dtype))
        )
