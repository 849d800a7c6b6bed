"""Adds up the lanes of several results together, as a tile of dot products needs at its end.

Each result halves its own vector until one lane is left, so most lanes of each step do nothing:

    p[0:2] += p[2:4];  p[0] += p[1];  y[0] = p[0]         q = [p0, p1, p4, p5] + [p2, p3, p6, p7]
    p[4:6] += p[6:8];  p[4] += p[5];  y[1] = p[4]    ->   p[0:2] = [q0, q2] + [q1, q3]
                                                          y[0] = p[0];  y[1] = p[1]

Every result combines the same lanes in the same order as before.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tedsl.ir import builder, index
from tedsl.ir import expr as e
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.ir.rewrite import map_expressions, map_statements, rebuild, rewriter
from tedsl.ir.stmt import Stmt
from tedsl.lower.program import Program
from tedsl.target import Target

# Shuffles within 128 bits are the cheap ones, on x86 and on NEON alike.
_BLOCK_BYTES = 16


@dataclass(frozen=True)
class _Fold:
    """`halvings` leave in `buffer[start]` what all its lanes come to, and `finish` takes that."""

    buffer: Buffer
    start: Expr
    halvings: Sequence[s.Store]
    finish: s.Store

    @property
    def kind(self) -> tuple[object, ...]:
        return self.buffer, len(self.halvings)

    def row(self, first: int, lanes: int) -> e.Load:
        return _row(self.buffer, index.add(self.start, first), lanes)


def join_folds(program: Program) -> Program:
    def joined(statement: Stmt) -> Stmt:
        if not isinstance(statement, s.Block):
            return statement
        parts, at = statement.statements, 0
        result: list[Stmt] = []
        while at < len(parts):
            folds = _folds_at(parts, at, program.target)
            count = sum(len(each.halvings) + 1 for each in folds) or 1
            result += _together(folds, program.target) if folds[1:] else parts[at : at + count]
            at += count
        return s.block(result)

    return program.map_bodies(lambda body: map_statements(body, joined))


def _row(buffer: Buffer, start: Expr, lanes: int) -> e.Load:
    return e.Load(buffer, builder.ramp(start, index.ONE, lanes), None)


def _halves(part: Stmt, buffer: Buffer, start: Expr, lanes: int) -> bool:
    """Whether it combines these lanes with as many that follow them, in place."""
    if not isinstance(part, s.Store) or not isinstance(part.value, e.Binary):
        return False
    low, high = (_row(buffer, index.add(start, each), lanes) for each in (0, lanes))
    is_in_place = part.buffer is buffer and part.index is low.index and part.mask is None
    return is_in_place and part.value.a is low and part.value.b is high


def _fold_at(parts: Sequence[Stmt], at: int) -> _Fold | None:
    first = parts[at]
    # The other lanes of a stage's partial results are never read again.
    if not isinstance(first, s.Store) or first.buffer.serves is None:
        return None
    start = builder.first_of(first.index)
    lanes = first.index.dtype.lanes
    *halvings, finish = parts[at : at + lanes.bit_length() + 1]
    stores = [
        each
        for level, each in enumerate(halvings)
        if isinstance(each, s.Store) and _halves(each, first.buffer, start, lanes >> level)
    ]
    is_whole = len(stores) == lanes.bit_length() and lanes.bit_count() == 1
    is_taken = isinstance(finish, s.Store) and finish.buffer is not first.buffer
    if not (is_whole and is_taken and isinstance(finish, s.Store)):
        return None
    return _Fold(first.buffer, start, stores, finish)


def _folds_at(parts: Sequence[Stmt], at: int, target: Target) -> list[_Fold]:
    """Those that follow one another from here, as long as their results fit one vector."""
    folds: list[_Fold] = []
    while at < len(parts) and (fold := _fold_at(parts, at)):
        room = min(2 ** len(fold.halvings), target.lanes(fold.buffer.dtype.bits))
        if folds and (fold.kind != folds[0].kind or len(folds) >= room):
            break
        folds.append(fold)
        at += len(fold.halvings) + 1
    return folds


def _together(folds: Sequence[_Fold], target: Target) -> list[Stmt]:
    first = folds[0]
    width = min(2 ** len(first.halvings), target.lanes(first.buffer.dtype.bits))
    # Halving whole registers wastes no lanes.
    wide = [x for each in folds for x in each.halvings if x.index.dtype.lanes >= width]
    combine = first.halvings[0].value
    vectors: list[Expr] = [each.row(0, width) for each in folds]
    # For each vector, the result that each of its runs of `width` lanes belongs to.
    owners = [[at] for at in range(len(folds))]
    while width > 1:
        if len(vectors) > 1 and len(vectors) % 2:
            vectors, owners = [*vectors, vectors[-1]], [*owners, owners[-1]]
        pairs = range(0, len(vectors), 2)
        halved = [_halved(combine, vectors[x : x + 2], owners[x : x + 2], width) for x in pairs]
        vectors, owners, width = [x for x, _ in halved], [x for _, x in halved], width // 2
    count = 1 << (len(folds) - 1).bit_length()
    totals = builder.shuffle(vectors, (owners[0].index(x % len(folds)) for x in range(count)))

    def finished(at: int, fold: _Fold) -> Stmt:
        old, new = fold.row(0, 1), first.row(at, 1)
        return map_expressions(fold.finish, rewriter(lambda node: new if node is old else node))

    store = s.Store(first.buffer, first.row(0, count).index, totals)
    return [*wide, store, *(finished(*each) for each in enumerate(folds))]


def _halved(
    combine: Expr, vectors: Sequence[Expr], owners: Sequence[list[int]], width: int
) -> tuple[Expr, list[int]]:
    """One vector from one or two, with the halves of each run combined, and its runs' owners."""
    lanes, block = vectors[0].dtype.lanes, _BLOCK_BYTES // vectors[0].dtype.scalar.bytes
    runs = [
        (before + at * width, owner)
        for before, own in zip((0, lanes), owners, strict=False)
        for at, owner in enumerate(own)
    ]
    if width <= block:
        runs.sort(key=lambda run: run[0] % lanes // block)
    halves = [
        builder.shuffle(vectors, (start + at for start, _ in runs for at in half))
        for half in (range(width // 2), range(width // 2, width))
    ]
    return rebuild(combine, halves), [owner for _, owner in runs]
