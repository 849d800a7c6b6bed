"""What loop generation knows at a place in a nest, and the stages that are attached there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import map_statements, substitute, substitute_in
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.generation.tiles import TileTest
from tedsl.schedule.analysis.loop_map import Loop
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.sets import ast_build
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.support.limits import SPECIALISED_BANDS


@dataclass
class BandCount:
    """How many bands a nest has so far, over all its stages, versions and unrolled copies."""

    bands: int = 0

    @property
    def is_spent(self) -> bool:
        return self.bands > SPECIALISED_BANDS


@dataclass(frozen=True)
class Scope:
    """What holds at a place in the generated code, and what the model's variables are there."""

    known: Set
    names: Mapping[Var, Expr]
    effort: BandCount
    tested: frozenset[TileTest] = frozenset()
    edges: int = 0
    in_parallel: bool = False
    copies: int = 1

    @property
    def is_cold(self) -> bool:
        """Whether this is an edge of a nest that already has much code, and so is kept short."""
        return self.edges > 0 and self.effort.is_spent

    def given(self, fact: Set) -> Scope:
        # Facts tend to repeat a division, and isl slows down with each copy. Knowing less is safe.
        if poly.are_too_intricate(self.known, fact):
            fact = fact.remove_divs()
        return replace(self, known=poly.tractable((self.known & fact).coalesce(), 2))

    def placed(self, code: Stmt) -> Stmt:
        """A stage's code as it runs here. Loops that the user wrote do not nest threads either."""

        def serial(each: Stmt) -> Stmt:
            if not isinstance(each, s.For) or each.kind != "parallel":
                return each
            return replace(each, kind="range")

        def outermost(each: Stmt) -> Stmt:
            if isinstance(each, s.For) and each.kind == "parallel":
                return replace(each, body=map_statements(each.body, serial))
            return each

        code = substitute_in(code, self.names)
        if isinstance(code, s.Store):
            return code
        return map_statements(code, serial if self.in_parallel else outermost)

    def test(self, points: Set) -> Expr:
        return substitute(ast_build.condition(points, self.known), self.names)


class Nested(Protocol):
    """What generates an attached stage, or several that share loops."""

    model: StageModel
    buffers: list[Buffer]
    tests: list[TileTest]

    def run(self, scope: Scope) -> Stmt: ...


class Guests:
    """The stages that are attached in a nest's loops, by depth."""

    def __init__(self) -> None:
        self.at: dict[int, list[Nested]] = {}
        # A rolling buffer outlives an iteration, so it is allocated outside its loop.
        self.rolling: dict[int, list[Buffer]] = {}

    def add(self, guest: Nested) -> None:
        site = guest.model.site
        assert site is not None
        self.at.setdefault(site.depth, []).append(guest)
        steps = enumerate(site.model.steps[: site.depth])
        if guest.model.stage.rolling:
            loop = max(at for at, step in steps if isinstance(step, Loop))
            self.rolling.setdefault(loop, []).extend(guest.buffers)

    def before(self, rest: Callable[[], Stmt], depth: int, scope: Scope) -> Stmt:
        """The stages at this depth and then the rest, with buffers for them."""
        guests = self.at.get(depth, [])
        local = [x for guest in guests if not guest.model.stage.rolling for x in guest.buffers]
        return allocating(local, s.block([*(guest.run(scope) for guest in guests), rest()]))


def allocating(buffers: Sequence[Buffer], body: Stmt) -> Stmt:
    for buffer in reversed(buffers):
        body = body if body is NOTHING else s.Allocate(buffer, body)
    return body
