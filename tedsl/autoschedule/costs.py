"""The numbers in the scheduler's model of time.

The unit is a *slot*: the time to issue one vector instruction, on a core that issues two a cycle.
At 3 GHz that is about 0.17 ns. What differs much between cores comes from `target/speeds.py`. The
rest are estimates, and `tests/autoschedule/golden` shows what changing one does.
"""

from tedsl.target import Target
from tedsl.target.speeds import speeds_of

# Arithmetic, in slots for one vector.

# By kind, wherever the choice does not depend on the CPU. A function such as `exp` is a range
# reduction and a polynomial.
USUAL_SLOTS = {"simple": 1, "division": 8, "function": 20}
# Summing a vector's lanes takes a shuffle, an addition and their latency for each halving.
HALVING = 3
# Halving two vectors into one takes this many times as long, since it needs two shuffles.
JOINED_HALVING = 4 / 3
# A matrix instruction's latency, over that of a multiply-add: 6 cycles to 4 on Neoverse V2.
MATRIX_LATENCY = 1.5
# After a sum's loop, its accumulator is cleared for the next tile and handed on.
FINISHING = 2.0

# Moving data between registers and the first cache, in slots for one vector.

# A load and a store.
COPY = 2
# Transposing a square of 8 by 8 takes three rounds of shuffles, and one port does those.
TRANSPOSE = 6
# Fetching a whole line from the next cache for the sake of one element.
LINE = 3
# A gather, for each lane: a load and an insertion.
GATHERED_LANE = 2
# An in-order core waits for its loads when it turns from them to arithmetic, once in each step.
STALL = 10

# Shares, with no unit.

# An out-of-order core hides all but this much of its loads behind arithmetic.
UNHIDDEN_LOADS = 0.3
# How much slower a sum is if the rows of its tile take different terms, so that each needs a test.
UNEVEN_ROWS = 0.3
# How much more than guessed it costs to store a free loop in blocks, since it may be short.
FREE_LANES = 0.3
# The same for a free loop as a tile's rows.
FREE_ROWS = 0.1
# What is left of a formula's operations once its unrolled copies share their common parts.
AFTER_SHARING = 0.6
# A matrix product's arithmetic hides all but this much of its waits for memory.
UNHIDDEN_TRAFFIC = 0.4

# Moving data between caches, whose sizes and speeds are the target's: see `cost/caches.py`.
# The share of a fetch from the second cache, the last and memory that is spent waiting.
# Prefetching overlaps the rest with other work.
EXPOSED_FETCHES = 1 / 3, 5 / 6, 1 / 2

# Threads, in slots.

# Two microseconds of work repay handing it to threads that are still spinning.
WORTH_THREADS = 12_000
# Waiting for all of them: a cache line goes from core to core a few times.
BARRIER = 3_000
# Starting a cache tile: working out its bounds and its addresses.
TASK = 60
# How likely a kernel is to run on one thread, and on 1, 2 and 4 times this machine's cores.
ONE_THREAD, MORE_CORES = 0.5, {1: 0.44, 2: 0.04, 4: 0.02}

# Tie-breakers, as shares of a kernel's time. They prefer less code, which is quicker to build.

# For each row of a register tile; for a short last tile of rows; and for one of columns.
EACH_ROW, ROW_EDGE, COLUMN_EDGE = 0.0005, 0.004, 0.02
# They stop growing at this many slots, or 3 ms: a long kernel is worth any code.
WORTH_ANY_CODE = 2e7
# In a program of many stages, each instruction must save this many slots for each scalar operation
# in the whole. Some thousands of instructions, or a second to build, are then worth 1% of its time.
MANY_STAGES, PRICE_OF_CODE = 40, 1e-7
# For a short last cache tile; for a loop nest of its own; and, over their number, for few tasks.
TILE_EDGE, OWN_NEST, FEW_TASKS = 0.01, 0.02, 0.05
# And one that prefers less memory: for storing whole what does not fit the second cache.
LARGE_BUFFER = 0.02


def slots_by_kind(target: Target) -> dict[str, float]:
    speeds = speeds_of(target)
    return {**USUAL_SLOTS, "division": speeds.division * speeds.multiplies}


def updates_in_flight(target: Target) -> float:
    """The independent updates that keep every pipe busy while each waits for its last result."""
    speeds = speeds_of(target)
    return speeds.multiplies * speeds.latency
