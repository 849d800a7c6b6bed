"""The builder of the statements in the body of an intrinsic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tedsl.compute.buffers import BoundBuffer, malformed
from tedsl.compute.shapes import as_bound, as_extents, as_name
from tedsl.errors import suggestion
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import compact
from tedsl.ir.dtypes import DType, as_dtype
from tedsl.ir.expr import UNBOUNDED, Expr, Read, Var
from tedsl.ir.promote import as_condition, as_expr, convert
from tedsl.ir.rewrite import map_expressions, nodes
from tedsl.ir.stmt import Stmt
from tedsl.ir.widen import Widener

_LOOP_KINDS: dict[str, s.LoopKind] = {
    "serial": "range",
    "parallel": "parallel",
    "unroll": "unrolled",
    "vectorize": "vectorized",
}


def as_statement(value: Any) -> Stmt:
    """A statement, or a call made for its effect, with its arithmetic widened."""
    statement = value if isinstance(value, Stmt) else s.Evaluate(as_expr(value))
    for node in nodes(statement):
        if isinstance(node, Read):
            raise malformed(
                f"the body of an intrinsic reads the tensor `{node.tensor.name}`",
                "read its buffer in `ins` instead",
            )
    return map_expressions(statement, Widener().value)


class Variable:
    """A buffer of a BodyBuilder: assigning to an element emits a store."""

    def __init__(self, body: BodyBuilder, buffer: BoundBuffer, dtype: DType) -> None:
        self._body, self._buffer, self.dtype = body, buffer, dtype

    def _begin(self, indices: Any) -> Any:
        if self.dtype.lanes == 1:
            return indices
        return [*(indices if isinstance(indices, tuple) else [indices]), 0]

    def __getitem__(self, indices: Any) -> Expr:
        return self._buffer.vload(
            self._begin(indices), self.dtype if self.dtype.lanes > 1 else None
        )

    def __setitem__(self, indices: Any, value: Any) -> None:
        self._body.emit(self._buffer.vstore(self._begin(indices), convert(value, self.dtype)))


class BodyBuilder:
    """Collects statements in the order in which they are emitted."""

    def __init__(self) -> None:
        # Each open scope holds statements, and functions that wrap all that follows them.
        self._scopes: list[list[Stmt | Callable[[Stmt], Stmt]]] = [[]]

    def emit(self, stmt: Any) -> None:
        """Appends a statement, or a call made for its effect."""
        self._scopes[-1].append(as_statement(stmt))

    def allocate(self, dtype: object, shape: Any, name: str = "buf", scope: str = "") -> Variable:
        """A local array that lives to the end of the current scope."""
        element = as_dtype(dtype)
        extents = (*as_extents(shape, name), *[index.lift(element.lanes)] * (element.lanes > 1))
        storage = compact(as_name(name), element.scalar, extents)
        self._scopes[-1].append(lambda rest: s.Allocate(storage, rest))
        return Variable(self, BoundBuffer(storage), element)

    def buffer_ptr(self, buf: BoundBuffer) -> Variable:
        """A view of an operand whose elements can be assigned to."""
        if not isinstance(buf, BoundBuffer):
            raise malformed(f"{buf!r:.60} is not a buffer", "pass one of `ins` or `outs`")
        return Variable(self, buf, buf.dtype)

    @contextmanager
    def _scope(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self._scopes[-1].append(wrap(body))

    @contextmanager
    def for_range(
        self, begin: Any, end: Any, name: str = "i", dtype: str = "int32", kind: str = "serial"
    ) -> Iterator[Expr]:
        """A loop over `[begin, end)`; `kind` is `serial`, `parallel`, `unroll` or `vectorize`."""
        if as_name(kind) not in _LOOP_KINDS:
            raise malformed(f"unknown kind of loop {kind!r}", suggestion(kind, _LOOP_KINDS))
        start, stop = as_bound(begin, "a loop's start"), as_bound(end, "a loop's end")
        counter = index.counter(as_name(name), start, stop)
        with self._scope(lambda body: s.For(counter, start, stop, _LOOP_KINDS[kind], body)):
            yield Var(name, as_dtype(dtype), UNBOUNDED, counter)

    def if_scope(self, cond: Any) -> Any:
        """Runs the statements of the `with` block where the condition holds."""
        condition = as_condition(cond)
        return self._scope(lambda body: s.If(condition, body, s.NOTHING))

    def else_scope(self) -> Any:
        """The alternative to the `if_scope` just closed."""
        last = self._scopes[-1][-1] if self._scopes[-1] else None
        if not isinstance(last, s.If) or last.otherwise is not s.NOTHING:
            raise malformed("`else_scope` does not follow an `if_scope`", "put it right after one")
        self._scopes[-1].pop()
        return self._scope(lambda body: replace(last, otherwise=body))

    def get(self) -> Stmt:
        """Everything emitted, as one statement."""
        if len(self._scopes) > 1:
            raise malformed("`get` is called inside a scope", "call it after the `with` block")
        return _sequence(self._scopes[0])


def _sequence(items: Sequence[Stmt | Callable[[Stmt], Stmt]]) -> Stmt:
    rest: list[Stmt] = []
    for item in reversed(items):
        if isinstance(item, Stmt):
            rest.append(item)
        else:
            rest = [item(s.block(reversed(rest)))]
    return s.block(reversed(rest))


def create() -> BodyBuilder:
    """A builder for the body of an intrinsic."""
    return BodyBuilder()
