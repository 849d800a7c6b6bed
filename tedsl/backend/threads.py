"""How many threads kernels use."""

import numbers
import os

from tedsl.errors import CallError
from tedsl.target.host import usable_cpus

MAX_THREADS = 256
# The pool's one setting. Empty until it is set or first needed.
setting: list[int] = []


def _checked(count: object, source: str) -> int:
    if not isinstance(count, numbers.Integral) or int(count) < 1:
        raise CallError(f"{source} is {count!r}", "give a number of threads: 1 or more")
    return min(int(count), MAX_THREADS)


def set_num_threads(n: int) -> None:
    """Sets how many threads each parallel loop may use, up to 256."""
    setting[:] = [_checked(n, "the argument of set_num_threads")]


def get_num_threads() -> int:
    """The last number set, else TEDSL_NUM_THREADS, else the CPUs that this process may use."""
    if not setting:
        text = os.environ.get("TEDSL_NUM_THREADS", "").strip()
        count = int(text) if text.isdecimal() else text or usable_cpus()
        setting[:] = [_checked(count, "TEDSL_NUM_THREADS")]
    return setting[0]
