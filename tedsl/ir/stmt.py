"""Statement nodes: the loop IR."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast

from tedsl.ir import builder, index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var

LoopKind = Literal["range", "parallel", "vectorized", "unrolled"]


@dataclass(frozen=True)
class Origin:
    """The call that a remark is about: a primitive, on an axis or a whole stage, at a line."""

    stage: str
    axis: str | None
    location: str
    primitive: str = ""


class _Annotation(str):
    origin: Origin


def annotation(kind: LoopKind, origin: Origin) -> LoopKind:
    """A kind that remembers who asked for it, so that every copy of the loop does too."""
    result = _Annotation(kind)
    result.origin = origin
    return cast(LoopKind, result)


class Stmt:
    """Base of all statements."""


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Writes the element at `index`, or one for each lane of a Ramp that is within `mask`."""

    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr | None = None


@dataclass(frozen=True, eq=False)
class Together(Stmt):
    """Evaluates every value, then stores them all: `a[i], b[i] = x, y`."""

    stores: tuple[Store, ...]


@dataclass(frozen=True, eq=False)
class Evaluate(Stmt):
    """Evaluates a call for its effect."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Block(Stmt):
    statements: tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """Runs `body` for `var` in `[start, stop)`, which lies within the variable's bounds."""

    var: Var
    start: Expr
    stop: Expr
    kind: LoopKind
    body: Stmt

    @property
    def origin(self) -> Origin | None:
        """The call that gave the loop its kind, unless tedsl chose that."""
        return self.kind.origin if isinstance(self.kind, _Annotation) else None

    @property
    def trips(self) -> int | None:
        """The number of iterations, if that is a constant."""
        return index.constant(index.sub(self.stop, self.start))

    @property
    def most_trips(self) -> float:
        """A bound on the number of iterations, which may be infinite."""
        low, high = self.var.bounds
        return min(high - low + 1, index.tight_interval(index.sub(self.stop, self.start))[1])


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Stmt
    otherwise: Stmt


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Names an index."""

    var: Var
    value: Expr
    body: Stmt


@dataclass(frozen=True, eq=False)
class Allocate(Stmt):
    """A buffer that lives while `body` runs."""

    buffer: Buffer
    body: Stmt


NOTHING = Block(())


def block(statements: Iterable[Stmt]) -> Stmt:
    flat: list[Stmt] = []
    for statement in statements:
        flat += statement.statements if isinstance(statement, Block) else [statement]
    return flat[0] if len(flat) == 1 else Block(tuple(flat)) if flat else NOTHING


def together(stores: Iterable[Store]) -> Stmt:
    kept = tuple(stores)
    return Together(kept) if len(kept) > 1 else block(kept)


def branch(condition: Expr, then: Stmt, otherwise: Stmt = NOTHING) -> Stmt:
    decided = builder.uniform_value(condition)
    if decided is not None or then is otherwise:
        return then if decided else otherwise
    if then is NOTHING:
        return If(builder.negate(condition), otherwise, NOTHING)
    return If(condition, then, otherwise)
