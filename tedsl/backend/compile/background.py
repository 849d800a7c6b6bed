"""Runs native work, which releases the GIL, on other threads, so that this one can hear Ctrl-C.

A ThreadPoolExecutor would not do: it refuses work from a thread that outlives the main one.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")


@contextmanager
def in_background(
    jobs: Sequence[Callable[[], Result]], threads: int
) -> Iterator[list[Future[Result]]]:
    """Starts the jobs, in order. Those that have not begun when the block ends never do."""
    futures: list[Future[Result]] = [Future() for _ in jobs]
    waiting = deque(zip(jobs, futures, strict=True))

    def work() -> None:
        while True:
            try:
                job, future = waiting.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

    try:
        for _ in range(min(threads, len(jobs))):
            try:
                threading.Thread(target=work, name="tedsl").start()
            except RuntimeError:  # From Python 3.12, `atexit` functions may start none.
                work()
        yield futures
    finally:
        for future in futures:
            future.cancel()
