"""Times several implementations of one job against each other, fairly.

Each side has a process of its own, which is stopped while another is timed, because idle threads
spin. Sides take turns over several rounds, and every one is checked for the right answer first.
"""

import multiprocessing
import os
import signal
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy as np

# Sides take this many turns, or as few as the second number once they have had so many seconds.
_ROUNDS, _LEAST_ROUNDS, _ENOUGH_SECONDS = 20, 4, 3
_ROUND_SECONDS = 0.025


class Job(Protocol):
    """For each side, a job has a method of that name: threads -> a function that does the work."""

    @property
    def sides(self) -> Sequence[str]: ...

    def check(self, side: str, result: np.ndarray) -> None: ...


@dataclass(frozen=True)
class Result:
    """The median call of each side's best round, and the seconds that it took to prepare."""

    seconds: dict[str, float]
    preparation: dict[str, float]

    def fastest_peer(self) -> tuple[str, float]:
        is_peer = lambda side: not side.startswith(("tedsl", "limit"))
        peers = {side: each for side, each in self.seconds.items() if is_peer(side)}
        return min(peers.items(), key=lambda pair: pair[1])

    @property
    def speedup(self) -> float:
        return self.fastest_peer()[1] / self.seconds["tedsl"]


def _serve(side: str, threads: int, pipe: Connection) -> None:
    while True:
        request = pipe.recv()
        if request is not None:
            start = time.perf_counter()
            run = getattr(request, side)(threads)
            preparation = time.perf_counter() - start
            request.check(side, np.asarray(run()))
            pipe.send(preparation)
            continue
        times: list[float] = []
        deadline = time.perf_counter() + _ROUND_SECONDS
        while time.perf_counter() < deadline or (len(times) < 3 and sum(times) < 0.3):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


class _Side:
    def __init__(self, name: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        # BLAS reads this when it loads.
        os.environ.update(OPENBLAS_NUM_THREADS=str(threads if name == "numpy" else 1))
        self._process = context.Process(target=_serve, args=(name, threads, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, request: Any) -> float:
        assert self._process.pid is not None
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(request)
        answer: float = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()


class Bench:
    """The sides' processes, at one thread count."""

    def __init__(self, threads: int, stack: ExitStack) -> None:
        self.threads, self._stack = threads, stack
        self._sides: dict[str, _Side] = {}

    def compare(self, job: Job) -> Result:
        for name in job.sides:
            if name not in self._sides:
                self._sides[name] = _Side(name, self.threads)
                self._stack.callback(self._sides[name].close)
        preparation = {name: self._sides[name].ask(job) for name in job.sides}
        rounds: list[dict[str, float]] = []
        deadline = time.perf_counter() + _ENOUGH_SECONDS
        while len(rounds) < (_ROUNDS if time.perf_counter() < deadline else _LEAST_ROUNDS):
            rounds.append({name: self._sides[name].ask(None) for name in job.sides})
        return Result({name: min(each[name] for each in rounds) for name in job.sides}, preparation)


def in_turns(*runs: Callable[[], object], rounds: int = 8) -> list[float]:
    """For functions of this one process: the median of each one's best round of three calls."""
    times = [[timeit.repeat(run, number=1, repeat=3) for run in runs] for _ in range(rounds)]
    return list(np.median(times, axis=2).min(axis=0))


@contextmanager
def bench(threads: int) -> Iterator[Bench]:
    with ExitStack() as stack:
        yield Bench(threads, stack)
