"""Matches an expression against an intrinsic's, up to the order of commutative operands."""

from collections.abc import Iterator, Sequence

from tedsl.ir import builder
from tedsl.ir import expr as e
from tedsl.ir.expr import Expr, Read, Var

# Pairs of a leaf in the loops and the leaf of the intrinsic that it corresponds to.
Pairs = list[tuple[Expr, Expr]]


class Matcher:
    """Finds each way in which two expressions have one structure.

    Any read matches any other. One of `parameters` matches what is the same throughout the `tile`.
    """

    def __init__(self, tile: set[Var], parameters: set[Var]) -> None:
        self._tile, self._parameters = tile, parameters
        self.difference: tuple[Expr, Expr] | None = None

    def match_all(self, actual: Sequence[Expr], pattern: Sequence[Expr]) -> Iterator[Pairs]:
        if not actual:
            yield []
            return
        for head in self._match(actual[0], pattern[0]):
            for rest in self.match_all(actual[1:], pattern[1:]):
                yield head + rest

    def _match(self, actual: Expr, pattern: Expr) -> Iterator[Pairs]:
        hole = pattern.value if isinstance(pattern, e.Cast) else pattern
        if actual.dtype != pattern.dtype:
            self.difference = self.difference or (actual, pattern)
        elif isinstance(actual, Read) and isinstance(pattern, Read):
            yield [(actual, pattern)]
        elif isinstance(hole, Var) and hole in self._parameters and self._is_scalar(actual):
            yield [(builder.cast(hole.dtype, actual), hole)]
        elif actual is pattern and not actual.reads_memory:
            yield []
        elif type(actual) is type(pattern) and _same_operator(actual, pattern):
            yield from self.match_all(actual.operands, pattern.operands)
            if getattr(actual, "op", None) in builder.COMMUTATIVE:
                yield from self.match_all(actual.operands[::-1], pattern.operands)
        else:
            self.difference = self.difference or (actual, pattern)

    def _is_scalar(self, value: Expr) -> bool:
        return value.free.isdisjoint(self._tile) and not value.reads_memory


def _same_operator(a: Expr, b: Expr) -> bool:
    if not isinstance(a, e.Binary | e.Compare | e.Call | e.Cast | e.Choice):
        return False
    return all(getattr(a, key, None) == getattr(b, key, None) for key in ("op", "name"))
