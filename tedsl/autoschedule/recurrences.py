"""Schedules recurrences, their cells, and scatters: the stages whose loops are not all free.

It runs before the other steps, which then treat these stages as fixed. The dependence distances
decide between four plans for a recurrence with no reductions:

| the last axis | other axes | plan |
|---|---|---|
| carries nothing | | lanes along it; skewed tiles if the first axis is time |
| carries | one is free | several rows at once, so that their chains overlap |
| carries | all carry; little is read afterwards | lanes along diagonals, stored contiguously |
| carries | all carry | bands of rows, each row a step behind the one above |
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tedsl.autoschedule.blocking import Blocking
from tedsl.autoschedule.cells import schedule_scatter, schedule_sum
from tedsl.autoschedule.indices import Sizes, ceil_div
from tedsl.autoschedule.time_tiles import is_worth_tiles, tile_time, tiling_skew
from tedsl.compute.recurrence import cell_of
from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.errors import ScheduleError
from tedsl.ir.expr import Binary, Call, Read, postorder
from tedsl.schedule.analysis.distances import Distances
from tedsl.schedule.analysis.scatter import scatter_keys
from tedsl.schedule.handles import because, current_state
from tedsl.schedule.sets import sessions
from tedsl.schedule.state import StageState
from tedsl.support.limits import STAGE_OPERATIONS
from tedsl.target import Target
from tedsl.te import Schedule

# Rows whose chains of dependent operations run side by side.
_CHAINS = 8
# The least elements that repay waking threads.
_THREADING_WORK = 1 << 15
# How many times the work of a scan's cell may grow, for its stages to be one stencil.
_REPEATED = 3
# The least length of a diagonal that repays vectors, and of the side of a tile in a wavefront.
_DIAGONAL, _WAVE_TILE = 32, 128
# The elements that a reducing reader is taken to read for each of its own.
_READS_OF_A_SUM = 100
# Storing by diagonals slows its readers, so they may read at most this share of the elements.
_SELDOM_READ = 1 / 16


def schedule_recurrences(s: Schedule, target: Target, cores: int) -> set[Operation]:
    """Returns the stages that it has dealt with, those that it made included."""
    ops = [each.origin_op for each in s.stages]
    sizes, done = Sizes(op.extents for op in ops), {op for op in ops if op.is_opaque}
    special = [op for op in ops if op.carry or op.reduce_axis]
    reads: Counter[Operation] = Counter()
    if any(op.carry for op in special):
        nodes = (x for op in ops for x in postorder(*op.expressions) if isinstance(x, Read))
        reads.update(each.tensor.op for each in nodes)
        reads.update(2 * [*s.outputs, *(x.op for op in done for x in op.input_tensors)])
    for op in reversed(special):
        if op in done:
            continue
        with sessions.session():
            keys = scatter_keys(op)
        if op.carry is not None:
            members = sorted([op, *op.partners], key=lambda each: each.serial)
            done |= _Recurrence(s, members, target, cores, sizes).schedule(reads, ops)
        elif keys:
            done |= schedule_scatter(s, op, list(keys), sizes, cores)
    return done


def _is_a_sweep(stage: StageState, scan: Sequence[Operation]) -> bool:
    """Whether a stage of a scan's cell is a recurrence that runs within one step."""
    op, home = stage.key, stage.home
    is_own = home is not None and home.parent in scan
    return is_own and op.carry is not None and 0 in op.carry.free and not op.partners


class _Recurrence:
    def __init__(
        self, s: Schedule, members: Sequence[Operation], target: Target, cores: int, sizes: Sizes
    ) -> None:
        self._s, self._members, self._target, self._cores = s, members, target, cores
        self._op, self._sizes = members[-1], sizes
        self._stage, self._axes = s[self._op], list(self._op.axis)
        self._shape = [sizes(each) for each in self._op.extents]
        assert self._op.carry is not None
        self._carry = self._op.carry
        # One in a scan's cell runs a step of that scan at a time.
        self._is_inner = current_state(s)[self._op].home is not None
        if self._is_inner:
            self._shape[0] = 1

    def schedule(self, reads: Counter[Operation], ops: Sequence[Operation]) -> set[Operation]:
        cell = cell_of(self._members)
        has_sums = any(each.reduce_axis or each.carry or each.is_opaque for each in cell)
        is_stencil = not has_sums and len(self._members) == 1
        inlined = self._as_one_stencil(cell) if self._carry.is_scan and not has_sums else set()
        is_stencil |= bool(inlined)
        inlined = inlined or self._inline(cell, reads, is_stencil)
        kept = [each for each in reversed(cell) if each not in inlined]
        made: set[Operation] = set()
        settings = self._target, self._sizes, self._cores
        if (blocked := Blocking(self._s, self._op, kept, *settings).schedule()) is not None:
            made = blocked
        elif kept or not is_stencil:
            made = self._with_cell(kept, reads, ops)
        elif self._axes:
            with sessions.session(), sessions.optional():
                readers = [x for x in ops if self._op.outputs[0] in set(x.input_tensors)]
                self._stencil(Distances(self._op), readers)
        return {*self._members, *cell, *inlined, *made}

    def _as_one_stencil(self, cell: dict[Operation, None]) -> set[Operation]:
        """Inlines a cell of maps, if its steps outgrow the cache and that repeats little work."""
        size = sum(each.outputs[0].dtype.bytes for each in self._members)
        extents = {tuple(map(id, each.extents)) for each in self._members}
        if len(self._shape) < 2 or len(extents) > 1 or len(self._members) + len(cell) < 3:
            return set()
        copies = Counter(self._members)
        for op in (*self._members, *reversed(cell)):
            for read in (x for x in postorder(*op.expressions) if isinstance(x, Read)):
                copies[read.tensor.op] += copies[op] * (read.tensor.op in cell)
        nodes = {op: sum(1 for _ in postorder(*op.expressions)) for op in cell}
        grown = sum(copies[op] * count for op, count in nodes.items())
        is_cheap = grown <= min(_REPEATED * sum(nodes.values()), STAGE_OPERATIONS)
        if not is_cheap or not is_worth_tiles(self._shape, size, self._target):
            return set()
        with because(self._s, "one pass over the states does a whole step"):
            for op in cell:
                self._s[op].compute_inline()
            for op in self._members[:-1]:
                self._s[op].compute_with(self._stage, self._axes[-1])
        return set(cell)

    def _inline(
        self, cell: dict[Operation, None], reads: Counter[Operation], is_stencil: bool
    ) -> set[Operation]:
        """Inlines the maps that are read once: those of the cell, and a stencil's producers."""
        inlined: set[Operation] = set()
        updates = {each.op for each in getattr(self._op, "update", ())}
        pending = [*self._members, *cell]
        for reader in pending:
            for op in (each.op for each in reader.input_tensors):
                is_map = type(op) is ComputeOp and not (op.reduce_axis or op.carry)
                if not is_map or op in inlined or reads[op] > 1 or reader.reduce_axis:
                    continue
                is_alike = [*map(id, op.extents)] == [*map(id, reader.extents)]
                is_near = is_stencil and (op in cell or is_alike)
                is_small = sum(1 for _ in postorder(*op.expressions)) <= STAGE_OPERATIONS
                if is_small and (is_near or (op in cell and is_alike and op not in updates)):
                    with because(self._s, "each element is used once"):
                        self._s[op].compute_inline()
                    inlined.add(op)
                    pending += [] if op in cell else [op]
        return inlined

    def _try(self, reason: str, call: Callable[..., Any], *arguments: Any) -> bool:
        """Makes a call if it keeps the dependences."""
        with suppress(ScheduleError), because(self._s, reason):
            call(*arguments)
            return True
        return False

    def _with_cell(
        self, cell: Sequence[Operation], reads: Counter[Operation], ops: Sequence[Operation]
    ) -> set[Operation]:
        """Each stage of the cell gets as many elements at a time as the dependences allow.

        Returns the stages that this adds.
        """
        made: set[Operation] = set()
        state = current_state(self._s)
        s, lanes = self._s, "no dependence crosses the last axis, so it gets the lanes"
        inner = {x for op in cell if op.carry for x in (op, *cell_of([op, *op.partners]))}
        depth = 0 if self._carry.is_scan else len(self._axes) - 1
        is_by_element = bool(inner) and not self._carry.is_scan
        # Stages that feed one another stay together, at the innermost loop.
        is_flat = not any(x.op in cell for op in cell for x in op.input_tensors)
        for op in (each for each in cell if each not in inner and not each.is_opaque):
            level = depth
            for at, axis in enumerate(self._axes[:depth] if is_flat else ()):
                if self._try(
                    "all that it reads is known by then", s[op].compute_at, self._stage, axis
                ):
                    level = at
                    break
            rows = op.axis[level + 1 :]
            if op.reduce_axis:
                made |= schedule_sum(s, op, rows, self._target, self._sizes, self._cores)
            elif rows:
                self._try(lanes, s[op].vectorize, rows[-1])
                if self._carry.is_scan and len(rows) > 1 and self._is_large_step(op):
                    self._try("one step is enough work for threads", s[op].parallel, rows[0])
            is_by_element |= level == len(self._axes) - 1
        for op in (x for x in cell if self._carry.is_scan and _is_a_sweep(state[x], self._members)):
            settings = self._target, self._cores, self._sizes
            made |= _Recurrence(s, [op], *settings).schedule(reads, ops)
        for op in self._members:
            if len(op.axis) > 1 and not is_by_element:
                self._try(lanes, s[op].vectorize, op.axis[-1])
        if 0 in self._carry.free and math.prod(self._shape) >= _THREADING_WORK // 8:
            self._try("the first axis is free of dependences", self._stage.parallel, self._axes[0])
        return made

    def _is_large_step(self, op: Operation) -> bool:
        is_large = math.prod(map(self._sizes, op.extents[1:])) >= _THREADING_WORK
        return self._cores > 1 and is_large and self._sizes(op.extents[1]) >= self._cores

    def _stencil(self, distances: Distances, readers: Sequence[Operation]) -> None:
        last = len(self._axes) - 1
        free = [at for at in sorted(self._carry.free) if self._shape[at] > 1]
        if distances.example(range(last)) is None:
            self._in_lanes(distances, free)
        elif free:
            self._side_by_side(free)
        elif last > 0 and (factor := distances.skew(last - 1, last, is_wave=True)):
            read = sum(
                math.prod(map(self._sizes, x.extents)) * (_READS_OF_A_SUM if x.reduce_axis else 1)
                for x in readers
            )
            is_seldom_read = read <= _SELDOM_READ * math.prod(self._shape)
            is_scratch = self._op not in self._s.outputs and is_seldom_read
            if (
                is_scratch
                and not self._is_inner
                and min(self._shape[-2:]) >= _DIAGONAL
                and not self._carry.downward
            ):
                self._along_diagonals(factor)
            elif self._shape[last - 1] >= _CHAINS and self._shape[last] >= 4 * _CHAINS * factor:
                self._in_bands(factor, distances.skew(last - 1, last))

    @property
    def _is_large(self) -> bool:
        return self._cores > 1 and math.prod(self._shape) >= _THREADING_WORK

    def _in_lanes(self, distances: Distances, free: list[int]) -> None:
        stage, axes, last = self._stage, self._axes, len(self._axes) - 1
        lanes = axes[last]
        if free and self._is_large:
            with because(
                self._s, f"{axes[free[0]].name} is free of dependences, so threads share it"
            ):
                shared = axes[free[0]]
                if free[0] == last:
                    step = self._target.vector_bytes
                    width = ceil_div(self._shape[last], self._cores * step) * step
                    shared, lanes = stage.split(lanes, width)
                stage.reorder(shared, *axes[: free[0]])
                stage.parallel(shared)
        elif last > 0 and not free and not self._is_inner:
            size = sum(each.outputs[0].dtype.bytes for each in self._members)
            is_kept = any(each in self._s.outputs for each in self._members)
            is_worth = is_worth_tiles(self._shape, size, self._target)
            if is_worth and (factor := tiling_skew(distances, is_kept)) is not None:
                settings = self._shape, size, factor, self._target, self._cores
                slab, band, lanes = tile_time(self._s, stage, *settings)
                self._as_wavefront(slab, band)
        self._try("no dependence crosses this loop, so it gets the lanes", stage.vectorize, lanes)

    def _as_wavefront(self, outer: Any, inner: Any) -> None:
        if self._is_large:
            with because(
                self._s, "the tiles on one diagonal are independent, so threads share them"
            ):
                self._stage.reorder(self._stage.skew(outer, inner), outer)
                self._stage.parallel(outer)

    def _side_by_side(self, free: list[int]) -> None:
        stage, axes, at = self._stage, self._axes, free[-1]
        count = min(_CHAINS, self._shape[at])
        with because(self._s, f"each row is one chain of operations, so run {count} side by side"):
            outer, inner = stage.split(axes[at], count)
            loops = [outer if position == at else axis for position, axis in enumerate(axes)]
            shared = loops.pop(free[0])
            stage.reorder(shared, *loops, inner)
            stage.unroll(inner)
        if self._is_large:
            self._try("the rows are independent, so threads share them", stage.parallel, shared)

    def _along_diagonals(self, factor: int) -> None:
        stage, (*_, rows, columns) = self._stage, self._axes
        with because(self._s, "the elements of a diagonal are independent, so they get the lanes"):
            stage.reorder(stage.skew(rows, columns, factor), rows)
            stage.vectorize(rows)
        with because(self._s, "store each diagonal contiguously, and keep only the last few"):
            stage.transform_layout(lambda *x: [*x[:-2], factor * x[-2] + x[-1], x[-2]])

    def _in_bands(self, factor: int, tiling: int | None) -> None:
        stage, (*_, rows, columns) = self._stage, self._axes
        tiles = min(self._shape[-2:]) // _WAVE_TILE
        # An integer addition takes one cycle, so there is no latency for a skew to hide.
        data = [x for x in postorder(*self._op.expressions) if isinstance(x, Binary | Call)]
        is_quick = tiling == 0 and all(
            x.dtype.is_integer and getattr(x, "op", "") in ("add", "sub")
            for x in data
            if x.reads_memory
        )
        # Such a recurrence waits for memory, and narrower tiles would only make that worse.
        if self._is_large and tiling == 0 and tiles >= 2 * self._cores and not is_quick:
            with because(self._s, "cut it into tiles for the threads"):
                width = ceil_div(self._shape[-1], self._cores)
                down, across, rows, columns = stage.tile(rows, columns, _WAVE_TILE // 4, width)
            self._as_wavefront(down, across)
        lag = "" if is_quick else ", each behind the one above"
        with because(self._s, f"run {_CHAINS} rows side by side{lag}"):
            _, row = stage.split(rows, _CHAINS)
            stage.reorder(columns if is_quick else stage.skew(row, columns, factor), row)
            stage.unroll(row)
