"""Times a kernel's nests on this machine, and this machine's clock."""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl import te
from tedsl.driver.kernel import Kernel, nest_clocks
from tedsl.driver.units import build

# How long to go on repeating a kernel, and how often at most.
_SECONDS, _REPEATS = 0.25, 200


class Timed(NamedTuple):
    """A nest's least time in one call, and how often that call runs it."""

    seconds: float
    runs: int


def _repeats(kernel: Kernel, arguments: Sequence[Any], seconds: float) -> tuple[int, float]:
    """How many calls fit in so many seconds, and the time of one."""
    start = time.perf_counter()
    kernel(*arguments)
    one = time.perf_counter() - start
    if one < _SECONDS:
        # A first call also starts the threads, and faults in its pages.
        one = kernel.time_evaluator(number=1)(*arguments).min
    return min(int(seconds / one), _REPEATS), one


def time_of(kernel: Kernel, arguments: Sequence[Any], seconds: float = _SECONDS) -> float:
    """The least of several calls. A long call is made only once."""
    repeats, one = _repeats(kernel, arguments, seconds)
    if one > _SECONDS:
        return one
    timer = kernel.time_evaluator(number=1, repeat=max(repeats, 2), min_repeat_ms=0.2)
    return timer(*arguments).min


def nest_times(kernel: Kernel, arguments: Sequence[Any]) -> list[Timed]:
    clocks = nest_clocks(kernel, arguments, max(_repeats(kernel, arguments, _SECONDS)[0], 2))
    seconds = np.min([each.seconds for each in clocks], axis=0)
    # Reading the clock after each nest takes about a microsecond, which matters in a short call.
    if 0 < seconds.sum() < 1e-4 * len(seconds):
        seconds *= min(time_of(kernel, arguments) / seconds.sum(), 1)
    return [*map(Timed, seconds.tolist(), clocks[0].runs)]


@functools.cache
def gigahertz() -> float:
    """From a chain of integer operations, each of which takes every CPU one cycle."""
    steps = te.reduce_axis((0, 1 << 20), "step")
    chained = te.comm_reducer(lambda a, b: (a ^ b) + b, lambda dtype: te.const(0, dtype))
    seed = te.placeholder((1,), "int32", "seed")
    result = te.compute((1,), lambda i: chained(seed[i], steps), "chain")
    schedule = te.create_schedule(result.op)
    schedule[result].unroll(schedule[result].split(steps, 8)[1])
    kernel = build(schedule, [seed, result], "llvm")
    seconds = kernel.time_evaluator(number=1, repeat=20)(np.array([12345], "int32")).min
    return 2 * (1 << 20) / seconds / 1e9
