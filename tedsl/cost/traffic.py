"""The bytes that each block of a nest fetches past each cache.

An access repeats with a stride in each loop around it. From those come the lines that one run of
each loop touches. A line that is touched again misses if too many others came in between.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tedsl.cost.blocks import Block, Loop
from tedsl.cost.caches import RAMP_BYTES, Caches
from tedsl.cost.evaluate import evaluate, is_known
from tedsl.cost.points import Counter
from tedsl.ir import expr as e
from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr, Var, postorder
from tedsl.ir.rewrite import own_expressions
from tedsl.target.cpus import CACHE_LINE

# The trips that are tried, to find the pattern of an index that is not linear in its loop.
_TRIED_TRIPS = 4096
# The ways of a private cache. Lines that lie a multiple of one way apart compete for these.
_WAYS = 8

# What is written must also go back, though nothing waits for that.
_WRITING = 1.25


class _Step(NamedTuple):
    """So many `places`, `stride` bytes apart."""

    stride: float
    places: float


class _Region(NamedTuple):
    """The bytes of the lines that some steps touch, in runs of `run` that are `pitch` apart."""

    bytes: float
    run: float
    pitch: float


@dataclass(eq=False)
class _Stream:
    """A block's accesses that differ only by constants.

    `regions[k]` is what one run of the block's k-th loop touches, and the last is for one run of
    the block. `periods[k]` are the trips after which that loop comes back to a line.
    """

    block: Block
    buffer: Buffer
    is_written: bool
    regions: list[_Region]
    periods: list[float]

    @property
    def presence(self) -> float:
        """The share of its loops' iterations in which the block runs."""
        return self.block.runs / math.prod(each.trips for each in self.block.loops)


@dataclass
class Fetches:
    """For the first, second and last cache: the bytes that it misses, and the cycles they cost."""

    bytes: list[float] = field(default_factory=lambda: [0.0] * 3)
    cycles: list[float] = field(default_factory=lambda: [0.0] * 3)
    # The cycles by buffer.
    waits: dict[Buffer, float] = field(default_factory=lambda: defaultdict(float))


def _steps_of(offsets: Iterable[float]) -> list[_Step]:
    """A lattice that has about these points."""
    points, steps = np.unique(np.fromiter(offsets, float)), []
    while len(points) > 1:
        gaps = np.diff(points)
        starts = points[np.r_[True, gaps > gaps.min()]]
        steps.append(_Step(float(gaps.min()), len(points) / len(starts)))
        points = starts
    return steps


def _region(steps: Sequence[_Step], element: int, most: float) -> _Region:
    run = extent = float(element)
    runs, pitch = 1.0, 0.0
    for stride, count in sorted(each for each in steps if each.stride and each.places > 1):
        extent += stride * (count - 1)
        if stride <= max(run, CACHE_LINE) and not pitch:
            run = extent
        else:
            pitch = pitch or stride
            runs = min(runs * count, math.ceil(extent / pitch))
    size = min(runs * max(run, CACHE_LINE), max(min(extent, most), CACHE_LINE))
    return _Region(size, run, pitch)


def _accesses(block: Block) -> dict[tuple[Buffer, Expr], tuple[set[int], set[_Step], list[bool]]]:
    """By buffer and varying index: the constants, the lanes, and whether each is a store."""
    found: dict[tuple[Buffer, Expr], tuple[set[int], set[_Step], list[bool]]] = {}
    leaves = [leaf for leaf, _ in block.leaves]
    nodes = postorder(*(x for leaf in leaves for x in own_expressions(leaf) if x.reads_memory))
    for each in (*leaves, *nodes):
        if isinstance(each, s.Store | e.Load | e.Address):
            position, lanes = each.index, _Step(0, 1)
            if isinstance(position, e.Ramp):
                stride = abs(index.constant(position.stride) or CACHE_LINE)
                lanes = _Step(stride * each.buffer.dtype.bytes, position.lanes)
                position = position.base
            shift = index.terms(position).get((), 0)
            entry = found.setdefault((each.buffer, index.sub(position, shift)), (set(), set(), []))
            entry[0].add(shift * each.buffer.dtype.bytes)
            entry[1].add(lanes)
            entry[2].append(isinstance(each, s.Store))
    return found


def _movement(
    position: Expr, block: Block, loop: Loop, sizes: dict[Var, int], unit: int
) -> tuple[list[_Step], float]:
    """The steps that a loop takes an index through, and after how many trips it repeats."""
    variable, varying = loop.statement.var, block.varying(loop)
    terms = {
        atoms: factor
        for atoms, factor in index.terms(position).items()
        if any(each.free & varying for each in atoms)
    }
    if len(terms) == 1 and (variable,) in terms:
        return [_Step(abs(terms[variable,]) * unit, loop.trips)], 1
    if not terms:
        return [], 1
    values: dict[Var, object] = {**{x.statement.var: 0 for x in block.loops}, **sizes}
    values[variable] = np.arange(tried := min(math.ceil(loop.trips), _TRIED_TRIPS))
    for name, value in block.names.items():
        if is_known(value) and value.free <= values.keys():
            values[name] = evaluate(value, values)
    moving = index.from_terms(terms)
    if not is_known(moving) or not moving.free <= values.keys():
        return [_Step(max(CACHE_LINE, unit * max(map(abs, terms.values()))), loop.trips)], math.inf
    offsets = np.broadcast_to(evaluate(moving, values), tried) * unit
    steps = _steps_of(offsets)
    if steps and loop.trips > tried and offsets[-1] != offsets[: tried // 2].max():
        steps[-1] = _Step(steps[-1].stride, steps[-1].places * loop.trips / tried)
    again = np.flatnonzero(offsets[1:] == offsets[0])
    return steps, float(again[0] + 1) if len(again) else 1


class NestTraffic:
    """`touched` has the bytes that the nest touches in each buffer."""

    def __init__(self, blocks: Sequence[Block], counter: Counter) -> None:
        self._sizes = counter.sizes
        self._streams = [each for block in blocks for each in self._streams_of(block)]
        self._streams.sort(key=lambda each: -each.presence * each.regions[0].bytes)
        # For one trip of each loop, and for one whole run of it.
        trips: dict[Loop, dict[Buffer, float]] = defaultdict(dict)
        runs: dict[Loop | None, dict[Buffer, float]] = defaultdict(dict)
        for stream in self._streams:
            loops, regions = stream.block.loops, stream.regions
            places = [(runs[None], regions[0])]
            places += [(runs[loop], regions[at]) for at, loop in enumerate(loops)]
            places += [(trips[loop], regions[at + 1]) for at, loop in enumerate(loops)]
            for sizes, region in places:
                sizes[stream.buffer] = max(sizes.get(stream.buffer, 0), region.bytes)
        self.touched = runs.pop(None, {})
        self._in_a_trip = {loop: sum(each.values()) for loop, each in trips.items()}
        self._in_a_run = {loop: sum(each.values()) for loop, each in runs.items()}

    def _streams_of(self, block: Block) -> Iterable[_Stream]:
        for (buffer, position), (shifts, lanes, stores) in _accesses(block).items():
            if buffer in block.local and not position.free:
                continue
            unit, size = buffer.dtype.bytes, buffer.bytes
            is_sized = is_known(size) and size.free <= self._sizes.keys()
            most = float(evaluate(size, self._sizes)) if is_sized else math.inf
            steps = [max(lanes, key=lambda each: each.places), *_steps_of(shifts)]
            regions, periods = [_region(steps, unit, most)], list[float]()
            for loop in reversed(block.loops):
                more, period = _movement(position, block, loop, self._sizes, unit)
                steps += more
                regions.insert(0, _region(steps, unit, most))
                periods.insert(0, period)
            yield _Stream(block, buffer, any(stores), regions, periods)

    def fetches(
        self, caches: Caches, since_last_use: Callable[[Buffer], float]
    ) -> dict[Block, Fetches]:
        """`since_last_use` gives the bytes touched since an earlier nest used a buffer."""
        results: dict[Block, Fetches] = defaultdict(Fetches)
        leaders: dict[Buffer, _Stream] = {}
        for stream in self._streams:
            loops, regions = stream.block.loops, stream.regions
            # A buffer's largest stream brings it in, and the others find it where that left it.
            leader = leaders.setdefault(stream.buffer, stream)
            shared = 0 if leader is stream else len(set(loops) & set(leader.block.loops))
            if shared:
                first = self._in_a_trip[loops[shared - 1]]
            elif leader is stream and stream.buffer not in stream.block.local:
                first = since_last_use(stream.buffer)
            else:
                first = min(sum(self.touched.values()), 2 * regions[0].bytes)
            entries = stream.presence * math.prod(each.trips for each in loops[:shared])
            uses = [(entries * regions[shared].bytes, first, regions[shared])]
            for at, loop in list(enumerate(loops))[shared:]:
                again = loop.trips * regions[at + 1].bytes - regions[at].bytes
                between = min(self._in_a_trip[loop] * stream.periods[at], self._in_a_run[loop])
                uses.append((entries * max(again, 0), between, regions[at + 1]))
                entries *= loop.trips
            _charge(results[stream.block], stream, uses, caches)
        return results


def _charge(
    fetches: Fetches,
    stream: _Stream,
    uses: Sequence[tuple[float, float, _Region]],
    caches: Caches,
) -> None:
    """Each use has its bytes, those touched since the last, and the region that it repeats."""
    # The prefetcher follows the runs of the innermost loop that moves.
    last = stream.regions[-1].bytes
    run = next((x.run for x in reversed(stream.regions) if x.bytes > 8 * last), math.inf)
    for size, between, region in uses:
        share, paid = 1.0, 0.0
        for level in range(3):
            competing = between
            if level < 2 and region.pitch:
                spacing = math.gcd(int(region.pitch), caches.sizes[level] // _WAYS)
                competing = max(between, region.bytes * spacing / max(region.run, CACHE_LINE))
            share = min(share, caches.misses(level, competing))
            rate = caches.cycles[level] * (1 + min(RAMP_BYTES / run, 2) / 2 * (level > 0))
            cycles = size * share * (rate - paid) * (_WRITING if stream.is_written else 1)
            paid = rate
            fetches.bytes[level] += size * share
            fetches.cycles[level] += cycles
            fetches.waits[stream.buffer] += cycles
