"""The modelled time of a sequence of nests, block by block: in the core, and waiting for data."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tedsl.cost.blocks import Block
from tedsl.cost.caches import Caches
from tedsl.cost.cycles import CoreTime, core_time
from tedsl.cost.points import Counter
from tedsl.cost.traffic import Fetches, NestTraffic
from tedsl.ir.buffer import Buffer
from tedsl.target import Target
from tedsl.target.speeds import Speeds

# In cycles: calling a nest, and handing a loop to the threads and waiting for them all.
_CALL, _BARRIER = 20, 1500
# Between 1, if the core and the caches took turns, and infinity, if they overlapped perfectly.
_OVERLAP = 3.0
# How many cores it takes to use all of the memory's bandwidth.
_SATURATING_CORES = 3


@dataclass(frozen=True)
class BlockTime:
    """`cycles` pass on the clock, with `threads` at work on average."""

    block: Block
    cycles: float
    bound: str
    core: CoreTime
    fetches: Fetches
    threads: float


@dataclass(frozen=True)
class NestTime:
    """`fetching` has the least cycles in which all threads could bring in each shared buffer."""

    blocks: Sequence[BlockTime]
    touched: dict[Buffer, float]
    fetching: dict[Buffer, float]

    @property
    def cycles(self) -> float:
        return _CALL + sum(each.cycles for each in self.blocks)


def nest_times(
    nests: Sequence[Sequence[Block]],
    lasting: Collection[Buffer],
    counter: Counter,
    machine: tuple[Target, Speeds, int],
) -> Iterator[NestTime]:
    """For a program that is called over and over, on a target, at its speeds, with some threads.

    The `lasting` buffers keep their addresses, and the others take turns in a workspace.
    """
    target, speeds, threads = machine
    caches, traffic = Caches(target), [NestTraffic(each, counter) for each in nests]
    sizes = [sum(each.touched.values()) for each in traffic]
    whole: dict[Buffer, float] = {}
    for buffer, size in (pair for each in traffic for pair in each.touched.items()):
        whole[buffer] = max(whole.get(buffer, 0), size)
    everything = sum(size for each, size in whole.items() if each in lasting) + max(
        (sum(n for x, n in each.touched.items() if x not in lasting) for each in traffic), default=0
    )
    last_use: dict[Buffer, int] = {}
    for at, (blocks, own) in enumerate(zip(nests, traffic, strict=True)):

        def since_last_use(buffer: Buffer) -> float:
            if buffer in lasting and buffer not in last_use:
                return everything
            before = last_use.get(buffer, max(at - 1, 0))
            between = sum(sizes[before + 1 : at]) + (sizes[before] + sizes[at]) / 2
            return min(between, everything)

        fetches = own.fetches(caches, since_last_use)
        fetching = {}
        for buffer, size in own.touched.items():
            if blocks and buffer not in blocks[0].local:
                level = sum(since_last_use(buffer) > each for each in caches.sizes)
                rates = [1 / speeds.loads / speeds.datapath, *caches.cycles]
                fetching[buffer] = size * rates[level] / threads
        times = [
            _block_time(each, core_time(each, counter, target, speeds), fetches[each], threads)
            for each in blocks
        ]
        last_use |= dict.fromkeys(own.touched, at)
        yield NestTime(times, own.touched, fetching)


def _block_time(block: Block, core: CoreTime, fetches: Fetches, threads: int) -> BlockTime:
    shared = next((each for each in block.loops if each.statement.kind == "parallel"), None)
    busy = shared.trips / math.ceil(shared.trips / threads) if shared else 1
    busy = max(busy, 1)
    *near, far = fetches.cycles
    waiting = sum(near) / busy + far / min(busy, _SATURATING_CORES)
    cycles = ((core.cycles / busy) ** _OVERLAP + waiting**_OVERLAP) ** (1 / _OVERLAP)
    bound = "memory" if waiting > core.cycles / busy else core.bound
    if shared and threads > 1 and block.loops[-1] is shared and block.runs == shared.runs:
        barriers = _BARRIER * shared.entries
        cycles, bound = cycles + barriers, "overhead" if barriers > cycles else bound
    return BlockTime(block, cycles, bound, core, fetches, busy)
