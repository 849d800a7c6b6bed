"""Timing a kernel's machine code, with its checks and allocations done beforehand."""

import math
import numbers
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from tedsl.errors import CallError


@dataclass(frozen=True)
class Timings:
    """Seconds for one call. Each of `results` is the mean of one repeat."""

    results: tuple[float, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)

    def __str__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4f} ms" for name in names)


def check_counts(number: object, repeat: object, min_repeat_ms: object) -> None:
    for name, count in (("number", number), ("repeat", repeat)):
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise CallError(f"cannot time a kernel with {name}={count!r}", "give 1 or more")
    if not isinstance(min_repeat_ms, numbers.Real) or not 0 <= float(min_repeat_ms) < math.inf:
        raise CallError(
            f"cannot time a kernel with min_repeat_ms={min_repeat_ms!r}", "give 0 or more"
        )


def measure(run: Callable[[], object], number: int, repeat: int, min_repeat_ms: float) -> Timings:
    """Raises `number` until a repeat lasts `min_repeat_ms`."""
    results: list[float] = []
    while len(results) < repeat:
        start = time.perf_counter()
        for _ in range(number):
            run()
        elapsed = time.perf_counter() - start
        if elapsed * 1e3 >= min_repeat_ms:
            results.append(elapsed / number)
        else:
            number = max(number + 1, int(1.2 * number * min_repeat_ms / max(elapsed * 1e3, 1e-6)))
    return Timings(tuple(results))


class StageClock:
    """A frame's `tick`, which adds up the `seconds` and the `runs` of each of `count` stages."""

    def __init__(self, count: int) -> None:
        self.seconds, self.runs = [0.0] * count, [0] * count
        self._first, self._last = 0, time.perf_counter()

    def __call__(self, position: int) -> None:
        """A negative position is the complement of that of the next unit's first stage."""
        elapsed = time.perf_counter() - self._last
        if position < 0:
            self._first = ~position
        else:
            self.seconds[self._first + position] += elapsed
            self.runs[self._first + position] += 1
        self._last = time.perf_counter()
