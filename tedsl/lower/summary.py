"""All that the rest of a program needs to know of a nest's final loops."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import bodies, buffers_read, buffers_written, nodes, statements
from tedsl.target import Target


class Allocation(NamedTuple):
    """One place where a nest allocates a buffer, and how that lies to its parallel loops."""

    buffer: Buffer
    is_in_parallel: bool
    is_around_parallel: bool


@dataclass(frozen=True, eq=False)
class Summary:
    """`reads` and `writes` include the nest's own buffers.

    `narrows` says that it uses an index of over 31 bits as an int32. `ranges` has the values of
    each scalar for which its indices cannot overflow.
    """

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    allocations: Sequence[Allocation]
    narrows: bool
    ranges: Mapping[Var, tuple[int, int]]


def summary_of(code: s.Stmt, scalars: Iterable[Var], target: Target) -> Summary:
    inside = list(nodes(code))
    return Summary(
        buffers_read(code),
        buffers_written(code),
        list(_allocations(code, is_in_parallel=False)),
        any(map(_narrows, inside)),
        {each: scalar_range(inside, each, target) for each in scalars if each.dtype == INDEX},
    )


def _is_parallel(statement: s.Stmt) -> bool:
    return isinstance(statement, s.For) and statement.kind == "parallel"


def _allocations(statement: s.Stmt, is_in_parallel: bool) -> Iterator[Allocation]:
    if isinstance(statement, s.Allocate):
        is_around = not is_in_parallel and any(map(_is_parallel, statements(statement)))
        yield Allocation(statement.buffer, is_in_parallel, is_around)
    for body in bodies(statement):
        yield from _allocations(body, is_in_parallel or _is_parallel(statement))


def _narrows(node: Expr) -> bool:
    is_cast = isinstance(node, e.Cast) and node.dtype == "int32" and node.value.dtype == INDEX
    return is_cast and index.interval(node.operands[0])[1] > 2**31


def scalar_range(inside: Iterable[Expr], scalar: Var, target: Target) -> tuple[int, int]:
    """The values of a scalar that fit an index, and that leave room for each sum that it is in."""
    half = 2 ** (target.architecture.pointer_bits - 1)
    least, most = -half, half - 1
    for node in inside:
        if not isinstance(node, e.Poly) or scalar not in node.free:
            continue
        # Where the other terms have no bound, each is taken to need an equal share of the range.
        others = half - half // max(2, len(node.terms))
        for atoms, factor in node.terms:
            term = index.mul(*atoms)
            if scalar not in term.free or all(map(math.isfinite, index.interval(term))):
                continue
            low, high = index.interval(index.sub(node, index.mul(term, factor)))
            down = int(half - min(max(-low, 0), others)) // abs(factor)
            up = int(half - 1 - min(max(high, 0), others)) // abs(factor)
            if term is not scalar:
                down = up = min(down, up)
            down, up = (down, up) if factor > 0 else (up, down)
            least, most = max(least, -down), min(most, up)
    return least, most
