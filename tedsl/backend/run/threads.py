"""How many threads kernels use."""

import ctypes
import numbers
import os

from tedsl.errors import CallError
from tedsl.support.limits import THREADS
from tedsl.target.host import usable_cpus

# The pool's one setting. It is 0 until it is set or first needed. Machine code reads it too.
setting = ctypes.c_int64(0)


def _checked(count: object, source: str) -> int:
    if not isinstance(count, numbers.Integral) or int(count) < 1:
        raise CallError(f"{source} is {count!r:.60}", "give a number of threads: 1 or more")
    return min(int(count), THREADS)


def set_num_threads(n: int) -> None:
    """Sets how many threads each parallel loop may use, up to 256."""
    setting.value = _checked(n, "the argument of set_num_threads")


def get_num_threads() -> int:
    """The last number set, else TEDSL_NUM_THREADS, else the CPUs that this process may use."""
    if not setting.value:
        text = os.environ.get("TEDSL_NUM_THREADS", "").strip()
        count = int(text) if text.isdecimal() else text or usable_cpus()
        setting.value = _checked(count, "TEDSL_NUM_THREADS")
    return setting.value
