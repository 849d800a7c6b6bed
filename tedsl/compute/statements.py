"""What the body of an intrinsic is written with: buffers, and a builder of statements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tedsl.compute.shapes import Extent, as_bound, as_extents, user_extent
from tedsl.errors import IntrinsicError, suggestion, user_location
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer, compact, row_major
from tedsl.ir.dtypes import DType, as_dtype
from tedsl.ir.expr import UNBOUNDED, Address, Expr, Load, Ramp, Read, Var
from tedsl.ir.promote import as_condition, as_expr, convert
from tedsl.ir.rewrite import map_expressions, nodes
from tedsl.ir.stmt import Stmt
from tedsl.ir.widen import Widener

_LOOP_KINDS: dict[str, s.LoopKind] = {
    "serial": "range",
    "parallel": "range",
    "unroll": "unrolled",
    "vectorize": "vectorized",
}


def malformed(summary: str, *details: str) -> IntrinsicError:
    return IntrinsicError(f"{summary} ({user_location()})", *details)


@dataclass(frozen=True, eq=False)
class BoundBuffer:
    """How an intrinsic sees one operand. A stride that is a variable takes the actual one."""

    storage: Buffer
    offset_factor: int = 0

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def shape(self) -> list[Any]:
        return [user_extent(extent) for extent in self.storage.shape]

    @property
    def strides(self) -> list[Any]:
        return [user_extent(stride) for stride in self.storage.strides]

    @property
    def data(self) -> Expr:
        """A pointer to the first element, so that `elem_offset` is always zero."""
        return self.access_ptr("rw")

    @property
    def elem_offset(self) -> Extent:
        return Extent(0)

    @property
    def variables(self) -> set[Var]:
        return {each for part in (*self.storage.shape, *self.storage.strides) for each in part.free}

    def _position(self, begin: Any, lanes: int) -> Expr:
        """The offset of an element: one index for each dimension, or one for the whole block."""
        given = list(begin) if isinstance(begin, tuple | list) else [begin]
        strides = self.storage.strides if len(given) == len(self.storage.shape) else (index.ONE,)
        if len(given) != len(strides):
            raise malformed(
                f"the buffer `{self.name}` has {len(self.shape)} dimensions, not {len(given)}",
                "give one index for each",
            )
        step: Expr = index.ONE
        if given and isinstance(given[-1], Ramp):
            given[-1], step, lanes = given[-1].base, given[-1].stride, given[-1].lanes
            step = as_bound(step, "a stride")
        base = index.dot([as_bound(each, f"an index of `{self.name}`") for each in given], strides)
        return builder.ramp(base, index.mul(step, strides[-1] if strides else 1), lanes)

    def vload(self, begin: Any, dtype: object = None) -> Expr:
        """Loads consecutive elements from `begin`: as many as fill `dtype`."""
        wanted = self.dtype if dtype is None else as_dtype(dtype)
        loaded = Load(self.storage, self._position(begin, self._lanes_of(wanted)), None)
        return loaded if dtype is None else builder.reinterpret(wanted, loaded)

    def vstore(self, begin: Any, value: Any) -> Stmt:
        """Stores the lanes of `value` in consecutive elements from `begin`."""
        if isinstance(value, int | float):
            value = convert(value, self.dtype)
        stored = as_expr(value)
        if stored.dtype.scalar != self.dtype:
            raise malformed(
                f"cannot store {stored.dtype} in `{self.name}`, which holds {self.dtype}",
                "convert the value with .astype, or reinterpret it",
            )
        position = self._position(begin, stored.dtype.lanes)
        return s.Store(
            self.storage, position, convert(stored, self.dtype.with_lanes(position.dtype.lanes))
        )

    def _lanes_of(self, dtype: DType) -> int:
        if dtype.bytes % self.dtype.bytes:
            raise malformed(
                f"cannot load {dtype} from `{self.name}`, which holds {self.dtype}",
                "load a whole number of its elements",
            )
        return dtype.bytes // self.dtype.bytes

    def access_ptr(
        self,
        access_mask: object = "r",
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Any = 0,
    ) -> Expr:
        """A pointer to the element at `offset`, for `call_extern`."""
        return Address(self.storage, as_bound(offset, "an offset"))

    def __getitem__(self, indices: Any) -> Expr:
        return self.vload(indices)

    def __repr__(self) -> str:
        return f"Buffer({self.name!r}, shape={self.shape}, dtype={self.dtype})"


def decl_buffer(
    shape: Any,
    dtype: object = None,
    name: str = "buffer",
    data: object = None,
    strides: Sequence[Any] | None = None,
    elem_offset: object = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
) -> BoundBuffer:
    """A buffer to bind to an intrinsic's operand. Without `strides` it must be compact.

    With `offset_factor`, the operand must start at a multiple of that many elements. `data`,
    `elem_offset`, `scope`, `data_alignment` and `buffer_type` are accepted for TVM's sake.
    """
    extents = as_extents(shape, name)
    steps = tuple(as_bound(each, f"a stride of `{name}`") for each in strides or ())
    if steps and len(steps) != len(extents):
        raise malformed(
            f"the buffer `{name}` has {len(extents)} dimensions and {len(steps)} strides",
            "give one stride for each dimension",
        )
    element = as_dtype("float32" if dtype is None else dtype)
    return BoundBuffer(Buffer(name, element, extents, steps or row_major(extents)), offset_factor)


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
        storage = compact(name, element.scalar, extents)
        self._scopes[-1].append(lambda rest: s.Allocate(storage, rest))
        return Variable(self, BoundBuffer(storage), element)

    def buffer_ptr(self, buf: BoundBuffer) -> Variable:
        """A view of an operand whose elements can be assigned to."""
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
        """A loop over `[begin, end)`; `kind` is `serial`, `unroll` or `vectorize`."""
        if kind not in _LOOP_KINDS:
            raise malformed(f"unknown kind of loop {kind!r}", suggestion(kind, _LOOP_KINDS))
        start, stop = as_bound(begin, "a loop's start"), as_bound(end, "a loop's end")
        counter = index.counter(name, start, stop)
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
