"""One sentence on what would make a stage faster."""

from collections import defaultdict
from collections.abc import Sequence

from tedsl.cost.times import BlockTime
from tedsl.ir.printer import printable
from tedsl.lower.work import StageWork

# A stage this near its limit needs no advice, and nor does one that takes fewer cycles.
_NEAR_ENOUGH, _NEGLIGIBLE_CYCLES = 0.7, 3000
# The cycles of work that repay handing it to threads several times over.
_WORTH_THREADS = 100_000
# A stage that fetches this many times the bytes that it touches keeps losing them from a cache.
_REFETCHED = 3
_SOURCES = "the second cache", "the last cache", "memory"


def bound_of(blocks: Sequence[tuple[float, BlockTime]]) -> str:
    """What limits the blocks in which a stage spends most of its time."""
    cycles: dict[str, float] = defaultdict(float)
    for own, each in blocks:
        cycles[each.bound] += own
    return max(cycles, key=cycles.__getitem__, default="overhead")


def advice_for(
    blocks: Sequence[tuple[float, BlockTime]],
    work: StageWork,
    of_limit: float,
    threads: int,
    touched: float,
) -> str | None:
    """`blocks` has the stage's cycles in each, and it shares `touched` bytes with other nests."""
    if waste := work.waste():
        return f"{waste[0][0].upper()}{waste[0][1:]}: {waste[1]}."
    total, bound = sum(own for own, _ in blocks), bound_of(blocks)
    if of_limit >= _NEAR_ENOUGH or total < _NEGLIGIBLE_CYCLES:
        return None
    _, main = max((x for x in blocks if x[1].bound == bound), key=lambda pair: pair[0])
    busy = sum(own * each.threads for own, each in blocks) / total
    is_waiting = bound == "memory" and sum(main.fetches.cycles) > main.core.cycles
    if is_waiting and (again := _refetched(main, touched)):
        return again
    if bound == "gathers":
        return "It moves data a lane at a time: vectorize an axis along which they are contiguous."
    if bound == "latency" and main.core.is_chained:
        return "Each step waits for the last: work on more independent results at once."
    if main.core.is_scalar:
        return "It takes an element at a time: vectorize a loop along which they are contiguous."
    if main.core.spills:
        return f"Its tile of results is {main.core.spills} registers too large: make it smaller."
    if bound == "memory" and not is_waiting and work.operations > touched:
        return "Loads and stores outpace its arithmetic: unroll a tile of results into registers."
    if busy < 0.7 * threads and total > _WORTH_THREADS:
        idle = "one thread" if busy < 1.05 else f"{busy:.1f} threads on average"
        return f"It runs on {idle}, of {threads}: make a long outer loop parallel."
    if bound == "memory":
        return "It mostly moves data: fuse it with a neighbouring stage, or use a narrower type."
    if bound == "latency":
        return "Its formula is one long chain: unroll its inner loop, so that several overlap."
    if bound == "overhead":
        return "Loops, tests and indices take much of its time: lengthen or unroll its inner loop."
    return None


def _refetched(time: BlockTime, touched: float) -> str | None:
    fetches = time.fetches
    level = max(range(len(_SOURCES)), key=fetches.cycles.__getitem__)
    if fetches.bytes[level] < _REFETCHED * touched:
        return None
    worst = max(fetches.waits, key=fetches.waits.__getitem__)
    return (
        f"It fetches `{printable(worst.name)}` from {_SOURCES[level]} over and over: "
        "reorder or tile its loops, so that data are used again while they are near."
    )
