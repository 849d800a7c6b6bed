"""Generates one stage's loops with isl, a band of loops at a time.

Between bands come the things that isl does not write: the indices of a fused loop, attached
stages, a reduction's initial value, an intrinsic, and the test for a full tile. Each band is
generated in the context of all that is known where it stands, so under that test isl finds
constant bounds.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tedsl.compute.tensor import Operation
from tedsl.ir import builder, index
from tedsl.ir import stmt as s
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import Const, Var
from tedsl.ir.rewrite import substitute, substitute_in, substituter
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.generation.prefetch import prefetches
from tedsl.lower.generation.scopes import BandCount, Guests, Nested, Scope, allocating
from tedsl.lower.generation.statements import Shortcut, Statement, stage_code, vector_loop
from tedsl.lower.generation.tiles import TileTest, tile_tests
from tedsl.lower.generation.whole_tiles import PartialTile, register_loops
from tedsl.lower.remarks import dropped, origin_of, remark, stage_origin
from tedsl.schedule.analysis.loop_map import Definition, Loop
from tedsl.schedule.analysis.model import StageModel, reached, tile_axes
from tedsl.schedule.analysis.scatter import Lookup
from tedsl.schedule.analysis.storage import Storage, loader
from tedsl.schedule.sets import affine, ast_build, sessions
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set
from tedsl.support.limits import EDGE_DEPTH, MAX_LANES, TILE_ELEMENTS
from tedsl.target import Target


def _is_one_tile(model: StageModel) -> bool:
    """Whether all the elements that it computes at its site could be in registers together."""
    extents = (index.interval(each.extent)[1] for each in model.loops if not each.is_reduce)
    return math.prod(extents) <= 4 * TILE_ELEMENTS


def _outer_tests(guest: StageModel, tests: Sequence[TileTest]) -> list[TileTest]:
    """Those made outside its allocation, so that a full tile has an accumulator of its own, with
    constant indices, which can then live in registers."""
    site = guest.site
    assert site is not None
    if not any(map(_is_one_tile, guest.members)):
        return []
    found = [each for each in tests if each.depth == 0]
    beside = (x for x in site.model.attached if x.site and x.site.depth == site.depth)
    if all(any(map(_is_one_tile, each.members)) for each in beside):
        return found
    # A cache tile's edge is all that a small size runs, so it must not come second for code.
    return [each for each in found if not any(map(affine.is_size, poly.mentioned(each.holds)))]


class Generator:
    """Generates one stage, wherever and however many times it is asked to.

    `nested` gives the generator of each stage that is attached in it.
    """

    def __init__(
        self,
        model: StageModel,
        storage: Mapping[Operation, Storage],
        target: Target,
        use_intrinsics: bool,
        nested: Callable[[StageModel], Nested],
    ) -> None:
        self.model, self._storage, self._target = model, storage, target
        self._register_loops = register_loops(model)
        self.buffers = [] if model.stored_in else list(storage[model.stage.key].buffers)
        self._load = loader(storage)
        self.code = stage_code(model, storage, use_intrinsics)
        self.prefetches = prefetches(model, storage)
        self._guests = Guests()
        # What is attached in a shared loop belongs to all that share it.
        self.shared_guests = Guests()
        self.tests = tile_tests(model)
        for inner in model.attached:
            assert inner.site is not None
            depth, generator = inner.site.depth, nested(inner)
            if depth <= len(model.shared):
                self.shared_guests.add(generator)
                continue
            self._guests.add(generator)
            self.tests += [replace(x, depth=depth) for x in _outer_tests(inner, generator.tests)]
        self.fork = model.reduce_depth if self.code.before else None
        # A fused vector loop must end where its parts do, or each lane would need a test.
        moving = {lanes.variable} if (lanes := vector_loop(model)) else set()
        self._linked: list[Definition] = []
        for step in model.steps:
            if isinstance(step, Definition) and step.link and not moving.isdisjoint(step.needs):
                self._linked.append(step)
                moving.update(step.variables)

    @property
    def _has_several_tiles(self) -> bool:
        """Whether a plain spatial loop is inside a reduce loop, as in a panel of partial sums."""
        inner = (x for x in self.model.steps[self.fork :] if isinstance(x, Loop))
        plain = (x for x in inner if not x.is_reduce and not self.model.stage.kind(x.axis))
        return any(each.extent is not index.ONE for each in plain)

    def run(self, scope: Scope) -> Stmt:
        return s.block([self.code.clearing, self.inside(self.code.main, 0, scope)])

    def inside(self, statement: Statement, depth: int, scope: Scope) -> Stmt:
        """All that runs inside the first `depth` steps."""
        if statement is not self.code.main:
            return self.steps(statement, depth, scope)
        for test in (x for x in self.tests if x.depth <= depth and x not in scope.tested):
            scope = replace(scope, tested=scope.tested | {test})
            full, edge = scope.given(test.holds), scope.given(test.holds.complement())
            if full.known.is_empty() or edge.known.is_empty():
                continue
            if scope.is_cold or scope.edges >= EDGE_DEPTH:
                origin = stage_origin(self.model.stage)
                what = "the nest has many versions, so some edge tiles share one general version"
                remark(origin, what, "choose factors that divide the extents")
                continue
            edge = replace(edge, edges=scope.edges + 1)
            versions = (self.inside(statement, depth, each) for each in (full, edge))
            return s.branch(scope.test(test.holds), *versions)
        if depth == 0 and self._register_loops and (filled := self._filled(scope)):
            return filled
        prefetch = substitute_in(self.prefetches.get(depth, NOTHING), scope.names)
        whole, update = self.code.whole, self.model.update

        def own() -> Stmt:
            if whole is not None and whole.depth == depth:
                return self._shortcut(whole, scope, lambda rest: self._own(depth, rest))
            if self.code.first_steps and update and update.site and depth >= update.site.depth:
                return self.steps(self.code.first_steps, depth, scope)
            return self._own(depth, scope)

        return s.block([prefetch, self._guests.before(own, depth, scope)])

    def _filled(self, scope: Scope) -> Stmt | None:
        """A register tile whose shape varies here, computed whole: see `whole_tiles.py`."""
        tile = PartialTile(self.model, self._register_loops, scope.known)
        if not tile.can_be_filled(self._storage):
            return None
        if (test := tile.shorter(self._target)) is not None:
            short, long = scope.given(test), scope.given(test.complement())
            if any(scope.known.is_subset(each.known) for each in (short, long)):
                # A scope may forget an intricate fact, and the same test would then be made again.
                return self._whole(tile, scope)
            whole = PartialTile(self.model, self._register_loops, long.known)
            if not whole.can_be_filled(self._storage):
                return s.branch(scope.test(test), self.run(short), self.run(long))
            if (longer := self._whole(whole, long)) is not None:
                return s.branch(scope.test(test), self.run(short), longer)
        return self._whole(tile, scope)

    def _whole(self, tile: PartialTile, scope: Scope) -> Stmt | None:
        if (model := tile.filled(self._storage, self._target)) is None:
            return None
        other = copy.copy(self)
        other.model, other._register_loops = model, []
        other.code = stage_code(model, self._storage, use_intrinsics=False)
        other.tests = [each for each in self.tests if each.depth]
        # These versions are few, and a thin product runs nothing else, so they are never cold.
        return other.run(replace(scope, edges=0, effort=BandCount()))

    def _own(self, depth: int, scope: Scope) -> Stmt:
        code = self.code
        if depth != self.fork:
            return self.steps(code.main, depth, scope)
        parts = (
            self.steps(each, depth, scope) for each in (code.before, code.main, code.after) if each
        )
        return allocating([each.buffer for each in code.scratch], s.block(parts))

    def _shortcut(
        self, shortcut: Shortcut, scope: Scope, otherwise: Callable[[Scope], Stmt]
    ) -> Stmt:
        partial = scope.test(shortcut.partial)
        fast = scope.placed(shortcut.code)
        slow = NOTHING if partial is index.FALSE else otherwise(scope.given(shortcut.partial))
        if slow is not NOTHING:
            origin = origin_of(self.model.stage, tile_axes(self.model.stage)[0])
            what = "partial tiles run as declared, without the intrinsic"
            remark(origin, what, "pad the extents to a multiple of its tile")
        return s.branch(builder.negate(partial), fast, slow)

    def steps(self, statement: Statement, depth: int, scope: Scope) -> Stmt:
        if statement.shortcut is not None and statement.shortcut.depth == depth:
            return self._shortcut(
                statement.shortcut, scope, lambda rest: self._step(statement, depth, rest)
            )
        return self._step(statement, depth, scope)

    def _step(self, statement: Statement, depth: int, scope: Scope) -> Stmt:
        if depth == len(statement.steps):
            return s.branch(scope.test(statement.guard), scope.placed(statement.code))
        step = statement.steps[depth]
        if isinstance(step, Definition):
            return self._define(statement, depth, step, scope)
        if isinstance(step, Lookup):
            return self._look_up(statement, depth, step, scope)
        hoisted = self._guests.rolling.get(depth, []) if statement is self.code.main else []
        return allocating(hoisted, self._band(statement, depth, scope))

    def _look_up(self, statement: Statement, depth: int, step: Lookup, scope: Scope) -> Stmt:
        value, own = substitute(self._load(step.value), scope.names), step.variable
        found, inside = (
            Var(own.name, INDEX, index.interval(value)),
            Var(own.name, INDEX, own.bounds),
        )
        valid = reached(self.model, depth)
        known = scope.given(valid & poly.where(affine.within(own, 0, step.extent)))
        tests = index.compare("ge", found, 0), index.compare("lt", found, step.extent)
        fits = builder.all_of(tests)
        names = {**scope.names, own: found if fits is index.TRUE else inside}
        body = self.inside(statement, depth + 1, replace(known, names=names))
        if fits is not index.TRUE:
            body = s.branch(substitute(fits, scope.names), s.Let(inside, found, body))
        runs = builder.all_of([scope.test(valid), substitute(step.guard, scope.names)])
        return s.branch(runs, s.Let(found, value, body))

    def _define(self, statement: Statement, depth: int, step: Definition, scope: Scope) -> Stmt:
        valid = poly.where(step.requires) if step.requires else reached(self.model, depth)
        names, lets = dict(scope.names), []
        for variable, definition in zip(step.variables, step.values, strict=True):
            value = substitute(self._load(definition), scope.names)
            if (
                isinstance(value, Const)
                and not variable.bounds[0] <= value.value <= variable.bounds[1]
            ):
                return NOTHING
            if not isinstance(value, Var | Const):
                lets.append((Var(variable.name, variable.dtype, variable.bounds), value))
                value = lets[-1][0]
            names[variable] = value
        facts = *step.ensures, *(step.link if step in self._linked else ())
        inside = replace(scope.given(valid & poly.where(facts)), names=names)
        body = NOTHING if inside.known.is_empty() else self.inside(statement, depth + 1, inside)
        for variable, value in reversed(lets):
            body = body if body is NOTHING else s.Let(variable, value, body)
        return s.branch(scope.test(valid), body)

    def _band(self, statement: Statement, depth: int, scope: Scope) -> Stmt:
        # The limit is on one band's work: how many bands there are is bounded by the loop depth.
        sessions.context().reset_operations()
        scope.effort.bands += scope.copies
        loops = self._band_loops(statement, depth)
        end = depth + len(loops)
        points = self.band_points(statement, loops, end, scope)
        if points.is_empty():
            return NOTHING
        points = ast_build.scannable(points, scope.known, [loop.variable for loop in loops])
        kinds = self.kinds(loops, scope)
        if statement is self.code.before and self._has_several_tiles:
            # No test has found its tiles full, so each unrolled copy would need one.
            is_free = any(map(affine.is_size, poly.mentioned(points)))
            kinds = ["range" if is_free and x == "unrolled" else x for x in kinds]
        if (
            statement is self.code.before
            and end == len(statement.steps)
            and self._clears(loops[-1])
        ):
            kinds[-1] = "vectorized"
        unrolled = (loop for loop, kind in zip(loops, kinds, strict=True) if kind == "unrolled")
        inside = replace(
            scope.given(points),
            in_parallel=scope.in_parallel or "parallel" in kinds,
            copies=scope.copies * math.prod(index.constant(each.extent) or 1 for each in unrolled),
        )
        return ast_build.loops(
            points,
            scope.known,
            [(loop.variable, kind) for loop, kind in zip(loops, kinds, strict=True)],
            substituter(scope.names),
            lambda values: self.inside(
                statement, end, replace(inside, names={**scope.names, **values})
            ),
        )

    def _clears(self, loop: Loop) -> bool:
        """Whether it gives a long row of a scatter its first value. No call can annotate that."""
        model = self.model
        is_long = loop.variable.bounds[1] >= MAX_LANES and loop.variable in model.element[-1].free
        is_plain = not any(each.free for each in model.init)
        return loop.axis in set(model.stage.looked_up) and is_long and is_plain

    def _band_loops(self, statement: Statement, depth: int) -> list[Loop]:
        """The loops from `depth` on, as far as the first place where something comes between."""
        cuts = {statement.shortcut.depth if statement.shortcut else None}
        if statement is self.code.main:
            cuts |= {*self._guests.at, *self._guests.rolling, *self.prefetches, self.fork}
            cuts |= {test.depth for test in self.tests}
            cuts.add(self.code.whole.depth if self.code.whole else None)
        loops: list[Loop] = []
        for at, step in enumerate(statement.steps[depth:], depth):
            if not isinstance(step, Loop) or isinstance(step, Lookup) or (loops and at in cuts):
                break
            loops.append(step)
        return loops

    def band_points(self, statement: Statement, loops: list[Loop], end: int, scope: Scope) -> Set:
        """What a band visits. It may be more than is needed: the innermost code is guarded."""
        own = {loop.variable for loop in loops}
        visible, is_innermost = {*scope.names, *own}, end == len(statement.steps)
        # Outside the reduce loops, an element is visited even if its reduction is empty.
        is_shared = self.fork is not None and end <= self.fork
        domain = self.model.elements if is_shared else statement.domain
        points = poly.keep(domain & scope.known, visible)
        if any(own & each.needs for each in self._linked):
            links = [x for each in self._linked for x in each.link]
            points &= poly.keep(domain & scope.known & poly.where(links), visible).remove_divs()
        if not is_innermost or poly.existentials(points) > 1:
            points = points.remove_unknown_divs()
        # isl repeats the body for each piece, so the larger the body the fewer it may have.
        has_inner = statement is self.code.main and any(at >= end for at in self._guests.at)
        pieces = 4 if is_innermost else 2 if self.model.stage.rolling else 1
        points = points.coalesce()
        if is_innermost and points.n_basic_set() > 1 and poly.existentials(scope.known):
            # With a division from the loops outside, a border's pieces would become their hull.
            points = points.remove_divs().coalesce()
        points = poly.tractable(points, 1 if has_inner or scope.effort.is_spent else pieces)
        return points & poly.where(
            bound
            for bound in self.model.bounds
            if bound.free & own and all(each.is_parameter for each in bound.free - visible)
        )

    def kinds(self, loops: Sequence[Loop], scope: Scope) -> list[s.LoopKind]:
        kinds: list[s.LoopKind] = []
        for loop in loops:
            kind = self.model.stage.kind(loop.axis)
            if (
                kind is None
                or kind == "tensorized"
                or (kind == "parallel" and loop.extent is index.ONE)
            ):
                kinds.append("range")
                continue
            origin = origin_of(self.model.stage, loop.axis)
            objection = self._objection(loop, kind, scope, scope.in_parallel or "parallel" in kinds)
            if objection is not None and loop.extent is not index.ONE:
                dropped(origin, *objection)
            kinds.append("range" if objection else s.annotation(kind, origin))
        return kinds

    def _objection(
        self, loop: Loop, kind: str, scope: Scope, in_parallel: bool
    ) -> tuple[str, str] | None:
        """Why a loop cannot run as it is annotated here, and the remedy."""
        if kind == "unrolled" and scope.is_cold:
            return "the nest already has many versions", "choose factors that divide the extents"
        if kind == "parallel" and in_parallel:
            return "it is inside another parallel loop", "fuse the two loops, and parallelize that"
        lanes = vector_loop(self.model)
        if kind == "vectorized" and lanes is not None and loop is not lanes:
            return f"the inner loop `{lanes.axis.name}` gets the lanes", "unroll this one instead"
        if kind == "vectorized" and loop.is_reduce and not self.code.scratch:
            why = "this reduce loop's extent is not constant, or the stage is tensorized"
            return why, "split it by a constant, and vectorize the inner part"
        return None
