"""Generates the loops that several stages share.

    for i in range(8):                 for i in range(8):
        a[i] = ...                         a[i] = ...
    for i in range(6):            ->       if i < 6:
        b[i] = ...                             b[i] = ...

Inside the last loop that it shares, each stage is generated as usual, under its own guard.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.expr import Expr, Var
from tedsl.ir.rewrite import substitute_in, substituter
from tedsl.ir.stmt import NOTHING, Stmt
from tedsl.lower.generation.scopes import Guests, Scope, allocating
from tedsl.lower.generation.stage_loops import Generator
from tedsl.lower.generation.tiles import TileTest
from tedsl.schedule.analysis.groups import classes, producers_first
from tedsl.schedule.analysis.loop_map import Loop
from tedsl.schedule.analysis.model import StageModel
from tedsl.schedule.sets import affine, ast_build
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets.polyhedra import Set


class Partners:
    """Generates stages that share loops. A shared loop covers the ranges of all that share it."""

    def __init__(self, members: list[Generator]) -> None:
        self.model, self._members = members[-1].model, {each.model: each for each in members}
        self.buffers = [buffer for each in members for buffer in each.buffers]
        self.tests: list[TileTest] = []

    def run(self, scope: Scope) -> Stmt:
        return self._inside(list(self._members), 0, scope)

    def _guests(self, models: Sequence[StageModel]) -> Guests:
        found = (self._members[each].shared_guests.at.values() for each in models)
        by_model, guests = {x.model: x for a in found for b in a for x in b}, Guests()
        for model in producers_first(sorted(by_model, key=lambda each: each.rank)):
            guests.add(by_model[model])
        return guests

    def _inside(self, models: Sequence[StageModel], depth: int, scope: Scope) -> Stmt:
        def parts() -> Stmt:
            return s.block(
                self._members[part[0]].inside(self._members[part[0]].code.main, depth, scope)
                if len(part) == 1
                else self._loop(part, depth, scope)
                for part in classes(models, depth)
            )

        return self._guests(models).before(parts, depth, scope)

    def _loop(self, models: Sequence[StageModel], depth: int, scope: Scope) -> Stmt:
        members, variable = [self._members[each] for each in models], models[0].shared[depth]
        visited, kinds, buffers = [], [], list(self._guests(models).rolling.get(depth, []))
        before: list[Stmt] = []
        after: list[Stmt] = []
        for each in members:
            loop, code = each.model.loops[depth], each.code
            visited.append(each.band_points(code.main, [loop], depth + 1, scope).remove_divs())
            kinds += each.kinds([loop], scope)
            before.append(substitute_in(each.prefetches.get(depth, NOTHING), scope.names))
            if each.fork == depth:
                buffers += [scratch.buffer for scratch in code.scratch]
                before += [each.steps(code.before, depth, scope)] if code.before else []
                after += [each.steps(code.after, depth, scope)] if code.after else []
        points = _interval(poly.union(visited), variable, [each.loops[depth] for each in models])
        kind = kinds[-1] if len(set(kinds)) == 1 else "range"
        inside = replace(scope.given(points), in_parallel=scope.in_parallel or kind == "parallel")

        def body(values: Mapping[Var, Expr]) -> Stmt:
            return self._inside(models, depth + 1, replace(inside, names={**scope.names, **values}))

        rename = substituter(scope.names)
        nest = (
            NOTHING
            if points.is_empty()
            else ast_build.loops(points, scope.known, [(variable, kind)], rename, body)
        )
        return allocating(buffers, s.block([*before, nest, *after]))


def _interval(points: Set, variable: Var, loops: Sequence[Loop]) -> Set:
    """One range of a shared loop that holds these points, whichever stage's is the longest."""
    if points.n_basic_set() <= 1:
        return points
    longest = functools.reduce(index.maximum, (loop.extent for loop in loops))
    return poly.hull(points) & poly.where(affine.within(variable, 0, longest))
