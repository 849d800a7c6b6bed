"""Blocks a recurrence whose sums have ranges that depend on the element, as LU's and Cholesky's do.

The recurrence runs a register tile at a time. For each, the terms that lie in earlier tiles are one
rectangular product, and only the few inside the tile are added element by element. Register tiles
lie in cache tiles, and threads share those on one diagonal.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

from tedsl.autoschedule.cells import schedule_sum
from tedsl.autoschedule.indices import Sizes, ceil_div
from tedsl.compute.axis import IterVar
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import ScheduleError
from tedsl.ir.expr import Read, postorder
from tedsl.schedule.handles import because, history, undo_to
from tedsl.schedule.primitives.blocks import uneven_terms
from tedsl.schedule.sets import sessions
from tedsl.target import Target
from tedsl.te import Schedule

# A register tile's rows, and the most columns. Wider ones leave too many terms inside the tile.
_ROWS, _MOST_COLUMNS = 6, 16
# The rows of a recurrence of one axis whose dot products share their loads.
_DOT_ROWS = 8
# The least side that repays tiles, and the least that repays threads.
_LEAST_SIDE, _THREADED_SIDE = 24, 192
# The register tiles along a cache tile's side, at the most.
_MOST_TILES = 16


class Blocking:
    """`schedule` returns the stages that it has dealt with, or None if it has made no call."""

    def __init__(
        self,
        s: Schedule,
        op: Operation,
        cell: Sequence[Operation],
        target: Target,
        sizes: Sizes,
        cores: int,
    ) -> None:
        self._s, self._op, self._cell, self._stage = s, op, cell, s[op]
        self._target, self._sizes, self._cores = target, sizes, cores
        self._shape = [sizes(each) for each in op.extents]
        self._lanes = target.lanes(max(op.outputs[0].dtype.bits, 32))
        self._made: set[Operation] = set()

    def schedule(self) -> set[Operation] | None:
        own = {each.op for each in self._op.reductions}
        is_plain = all(x in own and len(x.axis) == len(self._shape) for x in self._cell)
        if not (self._cell and self._shape and is_plain) or min(self._shape[-2:]) < _LEAST_SIDE:
            return None
        with sessions.session():
            if not all(isinstance(x, ComputeOp) and uneven_terms(x) for x in self._cell):
                return None
        start = len(history(self._s)[1])
        for plan in [self._in_tiles] * (len(self._shape) > 1) + [self._in_runs]:
            with suppress(ScheduleError):
                plan()
                return self._made
            undo_to(self._s, start)
            self._made.clear()
        return None

    def _split(self, op: Operation, tile: Sequence[int]) -> Operation:
        before = set(self._s[op].op.input_tensors)
        with because(self._s, "the terms in earlier tiles are a rectangle"):
            self._s.split_terms(op.outputs[0], [*[1] * (len(self._shape) - len(tile)), *tile])
        added = [each.op for each in self._s[op].op.input_tensors if each not in before]
        self._made.update(added)
        return added[-1]

    def _in_runs(self) -> None:
        """A few elements at a time along the last axis, as in solving for one vector."""
        s, blocks = self._s, [self._split(each, [_DOT_ROWS]) for each in self._cell]
        with because(s, f"take {_DOT_ROWS} elements at a time"):
            outer, _ = self._stage.split(self._op.axis[-1], _DOT_ROWS)
        for block in blocks:
            with because(s, "all that it reads is known by then"):
                s[block].compute_at(self._stage, outer)
            settings = self._target, self._sizes, self._cores
            self._made |= schedule_sum(s, block, block.axis[-1:], *settings, _DOT_ROWS)
        self._share_batch()

    def _in_tiles(self) -> None:
        s, stage = self._s, self._stage
        width = min(self._lanes * self._target.vector_registers // 8, _MOST_COLUMNS)
        width = min(width, 2 * self._lanes) if self._lanes > 4 else width
        blocks = [self._split(each, [_ROWS, width]) for each in self._cell]
        # A cache tile's rows of one operand stay in the second cache while its columns pass.
        row_bytes = max(self._shape[-2:]) * self._op.outputs[0].dtype.bytes
        tiles = min(max(self._target.cache_bytes(2) // row_bytes // _ROWS, 4), _MOST_TILES)
        with because(s, f"register tiles of {_ROWS} by {width}, inside cache tiles"):
            *_, i, j = self._op.axis
            # Square ones meet a diagonal only at their corners.
            side = ceil_div(tiles * _ROWS, grain := math.lcm(_ROWS, width)) * grain
            down, across, rows, columns = stage.tile(i, j, side, side)
            strip, panel, row, column = stage.tile(rows, columns, _ROWS, width)
            stage.reorder(panel, strip)
        for block in blocks:
            with because(s, f"keep {_ROWS} by {width} in registers"):
                s[block].compute_at(stage, strip)
                *_, height, lanes = block.axis
                s[block].reorder(*block.reduce_axis, height, lanes)
                s[block].unroll(height)
                s[block].vectorize(lanes)
            self._pack(block, panel, strip)
        self._inside_tile(row, column)
        if not self._share_batch():
            self._share_tiles(down, across)

    def _pack(self, block: Operation, panel: IterVar, strip: IterVar) -> None:
        """Copies what a column of tiles reads in vectors: a bit at a time, if it is growing."""
        s, (*_, row, column) = self._s, block.axis
        reads = [x for x in postorder(*block.expressions) if isinstance(x, Read)]
        for read in (x for x in reads if column.index in x.free and row.index not in x.free):
            moved = [at for at, each in enumerate(read.indices) if column.index in each.free]
            is_alone = sum(x.tensor is read.tensor and column.index in x.free for x in reads) == 1
            if (
                len(moved) > 1
                or not is_alone
                or len(read.free) < 2
                or read.indices[moved[0]].reads_memory
            ):
                continue
            with because(s, "pack it in the order in which tiles read it"):
                copy = s.cache_read(read.tensor, "packed", [block], column)
                self._made.add(copy.op)
                order = sorted(range(copy.ndim), key=lambda at: at in moved)
                loops = list(copy.op.axis)
                if order != sorted(order):
                    loops = s[copy].transform_layout(lambda *at: [at[x] for x in order])
                    s[copy].unroll(loops[-1])
                else:
                    s[copy].vectorize(loops[-1])
                try:
                    s[copy].compute_at(self._stage, panel)
                except ScheduleError:
                    s[copy].compute_at(self._stage, strip)
                    s[copy].rolling_buffer()

    def _inside_tile(self, row: IterVar, column: IterVar) -> None:
        s, stage, start = self._s, self._stage, len(history(self._s)[1])
        with (
            suppress(ScheduleError),
            because(s, "no dependence crosses a row, so it gets the lanes"),
        ):
            for each in self._cell:
                s[each].compute_at(stage, row)
                s[each].reorder(*s[each].op.reduce_axis, s[each].op.axis[-1])
                s[each].vectorize(s[each].op.axis[-1])
            stage.vectorize(column)
            return
        undo_to(s, start)
        with suppress(ScheduleError), because(s, "a column's chains of operations overlap"):
            stage.reorder(column, row)

    def _share_batch(self) -> bool:
        assert self._op.carry is not None
        is_large = math.prod(self._shape) * self._shape[-1] >= _THREADED_SIDE**3 // 8
        is_batch = len(self._shape) > 2 or len(self._stage.leaf_iter_vars) == 3
        if not (is_batch and is_large and 0 in self._op.carry.free and self._shape[0] > 1):
            return False
        with because(self._s, "the first axis is free of dependences"):
            self._stage.parallel(self._op.axis[0])
        return True

    def _share_tiles(self, down: IterVar, across: IterVar) -> None:
        if self._cores == 1 or max(self._shape[-2:]) < _THREADED_SIDE:
            return
        assert self._op.carry is not None
        s, stage, rank = self._s, self._stage, len(self._shape)
        with (
            suppress(ScheduleError),
            because(s, "these tiles are independent, so threads share them"),
        ):
            if rank - 1 in self._op.carry.free:
                stage.reorder(across, down)
                stage.parallel(across)
                return
            if rank - 2 not in self._op.carry.free:
                stage.reorder(stage.skew(down, across), down)
            stage.parallel(down)
