"""Orders the root stages to lower the peak of memory.

Finding the best order is NP-hard, so a few greedy ones are planned and the smallest is kept.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from tedsl.ir.buffer import Buffer
from tedsl.lower.memory.in_place import permissions
from tedsl.lower.memory.liveness import predecessors, shared_arrays
from tedsl.lower.memory.packing import typical_size
from tedsl.lower.memory.plan import place_temporaries
from tedsl.lower.program import Footprint, Program


def order_stages(program: Program) -> Program:
    footprints = [program.footprint(nest) for nest in program.nests]
    before = predecessors(footprints, shared_arrays(program))
    outputs = {program.arguments[each] for each in program.interface.outputs}
    needed, weight = {each for earlier in before for each in earlier}, _weigher(program.fixed)
    frugal = _greedy(footprints, before, weight, set())
    grows = lambda x: sum(map(weight, x.writes)) > sum(map(weight, x.reads))
    candidates = dict.fromkeys(
        [
            _greedy(footprints, before, lambda buffer: 0, set()),
            _depth_first(before, [at for at in range(len(before)) if at not in needed]),
            frugal,
            # Until it is written, an output is room for temporaries, so writing it has a cost.
            _greedy(footprints, before, _weigher(program.fixed - outputs), outputs),
            # A stage that takes more room than it frees can wait until it is needed.
            _depth_first(
                before, [x for x in frugal if x not in needed or not grows(footprints[x])]
            ),
        ]
    )

    def ordered(order: tuple[int, ...]) -> Program:
        nests = tuple(program.nests[at] for at in order)
        overwrites = permissions(nests, [footprints[at] for at in order])
        return replace(program, nests=nests, overwrites=overwrites)

    trials = [*map(ordered, candidates)]
    arena = lambda trial: typical_size(place_temporaries(trial, {}).arena)
    return min(trials, key=arena) if len(trials) > 1 else trials[0]


def _weigher(free: set[Buffer]) -> Callable[[Buffer], int]:
    return lambda buffer: 0 if buffer in free else typical_size(buffer.bytes)


def _depth_first(before: Sequence[set[int]], leading: Sequence[int]) -> tuple[int, ...]:
    """These stages in turn, and each of the others just before the first stage that needs it."""
    order: dict[int, None] = {}
    stack = [(at, False) for at in reversed(leading)]
    while stack:
        at, expanded = stack.pop()
        if expanded:
            order[at] = None
        elif at not in order:
            stack += [(at, True), *((each, False) for each in sorted(before[at], reverse=True))]
    return tuple(order)


def _greedy(
    footprints: Sequence[Footprint],
    before: Sequence[set[int]],
    weight: Callable[[Buffer], int],
    kept: set[Buffer],
) -> tuple[int, ...]:
    """Always runs the ready stage that adds least to the live bytes. `kept` buffers never die."""
    after: list[list[int]] = [[] for _ in footprints]
    users: dict[Buffer, list[int]] = {}
    for at, earlier in enumerate(before):
        for each in earlier:
            after[each].append(at)
        for buffer in footprints[at].reads:
            users.setdefault(buffer, []).append(at)
    unread = Counter(buffer for footprint in footprints for buffer in footprint.reads)
    waiting = [len(earlier) for earlier in before]

    def entry(at: int) -> tuple[int, int]:
        freed = (each for each in footprints[at].reads if unread[each] == 1 and each not in kept)
        return sum(map(weight, footprints[at].writes)) - sum(map(weight, freed)), at

    ready = sorted(entry(at) for at, count in enumerate(waiting) if not count)
    order: dict[int, None] = {}
    while ready:
        _, at = heapq.heappop(ready)
        if at in order:
            continue
        order[at] = None
        unread.subtract(footprints[at].reads)
        for each in after[at]:
            waiting[each] -= 1
        last_readers = (
            each for buffer in footprints[at].reads if unread[buffer] == 1 for each in users[buffer]
        )
        for each in {*after[at], *last_readers}:
            if not waiting[each] and each not in order:
                heapq.heappush(ready, entry(each))
    return tuple(order)
