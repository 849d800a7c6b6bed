"""Makes the calls that compute a kernel's producers, such as its sums, in each register tile."""

import math
from itertools import product
from typing import Any

from tedsl.autoschedule import matrices, nests
from tedsl.autoschedule.cuts import PANEL
from tedsl.autoschedule.decisions import Decisions
from tedsl.autoschedule.indices import ceil_div
from tedsl.autoschedule.kernels import Part
from tedsl.autoschedule.nests import Sites
from tedsl.autoschedule.sums import Terms, cascade, in_boxes, terms_per_pass
from tedsl.autoschedule.tiles import SHORT_SUM, Tile, steps_per_load, term_order
from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp
from tedsl.ir import index
from tedsl.ir.dtypes import INDEX
from tedsl.ir.expr import postorder
from tedsl.schedule.handles import because, current_state
from tedsl.schedule.primitives.blocks import shared_range, uneven_terms
from tedsl.schedule.sets import affine, sessions
from tedsl.schedule.stage import Stage
from tedsl.support.limits import MAX_LANES, STAGE_OPERATIONS, UNROLLED_UPDATES
from tedsl.target.instructions import Row, has_byte_dot_product
from tedsl.te import Schedule

# The most results that leave registers for unrolling: of 32, and of 16 where products need some.
_FULL_TILE, _FULL_WITH_PRODUCTS = 24, 12
# Beside this many updates, a loop's own instructions cost nothing, so unrolling only adds code.
_LONG_STEP = 28
# The steps of a tile of matrix instructions that are unrolled. Each takes only a few cycles.
_MATRIX_STEPS = 4


class ProducerScheduler:
    def __init__(self, s: Schedule, tile: Tile, part: Part, decisions: Decisions) -> None:
        self._s, self._tile, self._part, self._decisions = s, tile, part, decisions
        # Whether its innermost reduce loop fills vector lanes.
        self._has_lanes = tile.lane in part.reduce or tile.dot in part.reduce

    def schedule(self, sites: Sites) -> None:
        s, tile, part = self._s, self._tile, self._part
        stage = s[part.node.tensors[0]]
        if part.intrinsic is not None and sites.tile is not None:
            with because(s, "the declaration offers an intrinsic for this tile"):
                stage.compute_at(sites.stage, sites.tile)
                stage.tensorize(stage.op.axis[-2], part.intrinsic)
            return
        if tile.matrix and sites.tile is not None:
            with because(s, "one instruction sums a square of rows by columns"):
                stage.compute_at(sites.stage, sites.tile)
                self._in_blocks(stage, tile.matrix)
            return
        stages = [stage]
        if sites.tile is not None and (shared := self._shared_terms(stage)):
            before = set(stage.op.input_tensors)
            with because(s, "the terms that a whole tile takes are a rectangle"):
                s.split_terms(part.node.tensors[0], shared)
            added = dict.fromkeys(x.op for x in stage.op.input_tensors if x not in before)
            stages += [s[each] for each in added]
        for each in stages:
            self._summed(each, sites, is_rest=len(stages) > 1 and each is not stages[-1])

    def _shared_terms(self, stage: Stage) -> list[int] | None:
        """The tile for `split_terms`, if the elements of a register tile take different terms."""
        tile, part = self._tile, self._part
        spans = [int(each.span(tile.sizes)) + 1 for each in part.place]
        side = max((tile.sizes.get(each, 1) for each in part.uneven), default=1)
        if side == 1 or part.is_ragged or part.is_unlikely or part.terms < 2 * side:
            return None
        with sessions.session():
            terms = uneven_terms(stage.op) if isinstance(stage.op, ComputeOp) else None
        state = current_state(self._s)
        if terms is None or shared_range(state, state[stage.origin_op], terms, spans) is None:
            return None
        ends = [x for x in postorder(terms.start, terms.stop) if x.dtype == INDEX]
        if any(getattr(x, "op", "").startswith("floor") and not affine.is_size(x) for x in ends):
            # With the tile's own divisions besides, isl could not follow such a range.
            return None
        pairs = zip(stage.op.axis, spans, strict=True)
        # The terms that are left over are added in one chain, so they must be few.
        rest = max(
            (
                abs(index.terms(end).get((axis.index,), 0)) * (span - 1)
                for (axis, span), end in product(pairs, ends)
            ),
            default=0,
        )
        return spans if 0 < rest <= MAX_LANES else None

    def _summed(self, stage: Stage, sites: Sites, is_rest: bool) -> None:
        s, tile, part = self._s, self._tile, self._part
        with because(s, "walk the terms in the order in which they lie in memory"):
            terms = self._ordered(stage)
        per_pass = terms_per_pass(tile).terms if part is tile.kernel.main else 0
        parent, site = sites.stage, sites.levels.get(PANEL) if per_pass else sites.tile
        levels = (
            [(stage, terms, 0)]
            if is_rest
            else list(cascade(s, stage, part, tile, terms, int(self._has_lanes)))
        )
        for stage, loops, each in levels:
            is_wide = bool(per_pass and each)
            if site is not None:
                with because(s, f"it stays in {'cache' if is_wide else 'registers'}"):
                    stage.compute_at(parent, site)
            with because(s, nests.reason_for(tile)):
                last_term: IterVar | None
                last_point: IterVar | None
                if is_wide and each > per_pass:
                    last_term = last_point = self._in_rows(stage, loops)
                else:
                    last_term, last_point = self._tiled(stage, loops, is_wide, not each)
            parent, site = stage, last_point if is_wide and each <= per_pass else last_term

    def _ordered(self, stage: Stage) -> list[Terms]:
        tile, part = self._tile, self._part
        axes, order = (
            nests.split_axes(stage, stage.op.reduce_axis, part.reduce),
            term_order(part, tile),
        )
        loops = [Terms(axes[each], each.size if each.is_fixed else None) for each in order]
        width = tile.depth * tile.terms
        if self._has_lanes and (loops[-1].count or math.inf) > width:
            steps, lane = stage.split(loops[-1].axis, width)
            count = loops[-1].count and ceil_div(loops[-1].count, width)
            loops[-1:] = [Terms(steps, count), Terms(lane, width)]
        loops = in_boxes(stage, part, tile, loops, int(self._has_lanes))
        nests.reorder(stage, [*stage.op.axis, *(each.axis for each in loops)])
        return loops

    def _in_blocks(self, stage: Stage, instruction: Row) -> None:
        """Stores the tile's sums in the squares that a matrix instruction updates."""
        side = instruction.side
        tile, part = self._tile, self._part
        *loops, last = self._ordered(stage)
        terms, within, steps = [each.axis for each in loops], last.axis, []
        if loops and (count := loops[-1].count or 0):
            if count > _MATRIX_STEPS and count % _MATRIX_STEPS == 0:
                terms[-1:], count = stage.split(terms[-1], _MATRIX_STEPS), _MATRIX_STEPS
            steps = terms[-1:] * (count <= _MATRIX_STEPS)
        row, column = (
            next(at for at, form in enumerate(part.place) if loop in form.slopes)
            for loop in (tile.row, tile.column)
        )
        rest = [at for at in range(len(part.place)) if at not in (row, column)]
        block = (row, column) if matrices.rows_lead(tile, part) else (column, row)

        def place(*at: Any) -> list[Any]:
            return [
                *(at[x] for x in rest),
                at[row] // side,
                at[column] // side,
                *(at[x] % side for x in block),
            ]

        *points, rows, columns, first, second = stage.transform_layout(place)
        sides = (rows, columns) if tile.rows > tile.columns else (columns, rows)
        stage.reorder(*points, *terms, *sides, first, second, within)
        nests.annotate(stage, [*steps, rows, columns], [])
        stage.tensorize(first, matrices.intrinsic(tile, part, instruction))

    def _in_rows(self, stage: Stage, terms: list[Terms]) -> IterVar:
        """For a level that seldom runs, and only adds one panel of sums to another."""
        extra, axes = len(stage.op.axis) - len(self._part.place), list(stage.op.axis)
        moving = (at for at, x in enumerate(self._part.place) if self._tile.column in x.slopes)
        column = extra + next(moving)
        order = sorted(range(len(axes)), key=lambda at: at == column)
        if order != sorted(order):
            axes = stage.transform_layout(lambda *indices: [indices[at] for at in order])
        nests.reorder(stage, [*(each.axis for each in terms), *axes])
        stage.vectorize(axes[-1])
        return terms[-1].axis

    def _tiled(
        self, stage: Stage, terms: list[Terms], is_wide: bool, is_innermost: bool
    ) -> tuple[IterVar | None, IterVar | None]:
        """Puts one register tile innermost. A stage that `is_wide` holds a whole panel's sums.

        Returns the last reduce loop, and the last loop around the tile.
        """
        tile, part = self._tile, self._part
        points, unrolled, lanes = self._spatial(stage, is_wide)
        reduce, within = [each.axis for each in terms], []
        if is_innermost and tile.lane in part.reduce:
            lanes = [reduce.pop()]
        elif is_innermost and terms and not part.is_ragged:
            within = [reduce.pop()] if self._has_lanes else []
            reduce, written = self._steps(stage, terms[: len(reduce)])
            unrolled = [*written, *unrolled]
        if part.is_unlikely:
            # It seldom runs, so keep its code short: one row at a time, with nothing unrolled.
            nests.reorder(
                stage, [*points, *unrolled[:-1], *reduce, *unrolled[-1:], *lanes, *within]
            )
            unrolled = []
        elif part.is_ragged:
            inner = [*reduce, *lanes] if tile.lane in part.reduce else [*lanes, *reduce]
            nests.reorder(stage, [*points, *unrolled, *inner])
        else:
            outside = [*reduce, *points] if is_wide else [*points, *reduce]
            nests.reorder(stage, [*outside, *unrolled, *lanes, *within])
        nests.annotate(stage, unrolled, lanes)
        return next(reversed(reduce), None), next(reversed([*reduce, *points]), None)

    def _spatial(
        self, stage: Stage, is_wide: bool
    ) -> tuple[list[IterVar], list[IterVar], list[IterVar]]:
        """The loops around a tile, those to unroll, and that of its lanes if it is spatial."""
        tile, part = self._tile, self._part
        sizes = tile.sizes | {each: each.size for each in part.inner}
        # Each rfactor has added a dimension in front.
        extra = len(stage.op.axis) - len(part.place)
        spans = [1] * extra + [int(each.span(sizes)) + 1 for each in part.place]
        moving = (at + extra for at, form in enumerate(part.place) if tile.column in form.slopes)
        column = None if tile.is_dots else next(moving, None)
        order = sorted(range(len(spans)), key=lambda at: at == column)
        axes = list(stage.op.axis)
        if order != sorted(order):
            axes = stage.transform_layout(lambda *indices: [indices[at] for at in order])
        points, unrolled, lanes = [], [], []
        for at, axis in zip(order, axes, strict=True):
            if spans[at] == 1:
                points.append(axis)
                continue
            if is_wide:
                point, axis = stage.split(axis, spans[at])
                points.append(point)
            if at == column:
                block = nests.block_along_lanes(tile, part.accesses)
                lanes = nests.vectors(stage, axis, tile, block)
            else:
                unrolled.append(axis)
        return points, [*unrolled, *lanes[:-1]], lanes[-1:]

    def _steps(self, stage: Stage, terms: list[Terms]) -> tuple[list[IterVar], list[IterVar]]:
        """The reduce loops that stay loops, and those that are unrolled."""
        tile, part = self._tile, self._part
        loops, counts = [x.axis for x in terms], [x.count or math.inf for x in terms]
        if part.is_unlikely or part.uneven:
            return loops, []
        if not loops:
            return [], []
        last, results = term_order(part, tile)[-1], tile.rows * ceil_div(tile.columns, tile.lanes)
        # With a free length, each version of a tile would need one more for the last steps.
        if not last.is_fixed and tile.rows > 1 and not tile.target.can("multiply_by_lane"):
            return loops, []
        if math.prod(counts) <= SHORT_SUM and not self._has_lanes:
            return [], loops
        forms = (form for each in part.accesses for form in each.forms)
        if any({last, tile.row} <= form.slopes.keys() for form in forms):
            # Unrolling lets neighbouring taps share their loads, if there are registers to hold
            # those.
            has_room = 2 * results <= tile.target.vector_registers and counts[-1] <= SHORT_SUM
            return (loops[:-1], loops[-1:]) if has_room else (loops, [])
        most = min(
            self._decisions.choice(part.node, "unroll", self._unrollings(results)),
            UNROLLED_UPDATES // results,
            int(STAGE_OPERATIONS // (part.node.operations + 1)),
        )
        # Unroll fully: a two-trip loop inside a window is mostly overhead.
        is_pair = most > 1 and counts[-1] == 2 * most and counts[-1] * results <= UNROLLED_UPDATES
        is_windowed = any(each.has_windows for each in part.accesses) and not part.is_unlikely
        if counts[-1] <= most or (
            is_pair and is_windowed and not tile.target.can("multiply_by_lane")
        ):
            return loops[:-1], loops[-1:]
        if most <= 1 or (tile.is_dots and not last.is_fixed):
            return loops, []
        steps, step = stage.split(loops[-1], most)
        return [*loops[:-1], steps], [step]

    def _unrollings(self, results: int) -> list[int]:
        """Factors by which to unroll the sum's loop, the likeliest first.

        LLVM hoists the loads of later copies, so a tile that fills the registers would spill.
        """
        target = self._tile.target
        if target.can("multiply_by_lane"):
            likely = 8 if steps_per_load(self._tile, self._part) >= 8 else 4
            return list(dict.fromkeys([likely, 4, 8, 2, 1]))
        if self._tile.dot is not None and not has_byte_dot_product(target):
            # Each product waits in a register of its own until it is added.
            return (
                [2, 4, 1]
                if target.can("fused_multiply_add") and results <= _FULL_WITH_PRODUCTS
                else [1, 2, 4]
            )
        if not target.can("fused_multiply_add") or results > _FULL_TILE:
            return [1, 2, 4]
        likely = next((x for x in (1, 2) if x * results >= _LONG_STEP), 4)
        return list(dict.fromkeys([likely, 4, 8, 2, 1]))
