"""How compiled code is entered, the same by JIT, under emulation and from a library.

`i32 tedsl_entry(i64* slots)` returns zero, or a status that numbers one of the kernel's messages.
Its slots are: a pointer for each tensor, a word for each size and then each scalar, and `TRAILER`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tedsl.target.cpus import CACHE_LINE

ENTRY = "tedsl_entry"
# `tick`, unless null, is a `void(i32)` called after each stage. A failed run-time check writes
# its status to `status`, which must start as zero, and the offending index to `index`.
# A host graph also calls `tick` before each unit, with the complement of the position of its first
# stage, and allocates from `heap` unless that is null: see `driver/graph/host.ll`.
TRAILER = ("constants", "workspace", "threads", "tick", "status", "index", "heap")
# The slot of the offending index, counted from the end.
INDEX_SLOT = TRAILER.index("index") - len(TRAILER)


def scoped(scope: str | None, name: str = ENTRY) -> str:
    """What a function is called if its module is to be linked beside others."""
    return name if scope is None else f"tedsl.{scope}.{name}"


@dataclass
class Frame:
    """One call, checked and ready: every array is contiguous and aligned to its elements."""

    arrays: Sequence[np.ndarray]
    words: Sequence[int]
    workspace: np.ndarray
    threads: int
    tick: Callable[[int], object] | None = None


class Machine(Protocol):
    """Something that runs one kernel's machine code, and holds its constants."""

    def run(self, frame: Frame) -> tuple[int, int]:
        """Returns the status, and the offending index if a run-time check failed."""
        ...


def aligned_bytes(count: int, alignment: int = CACHE_LINE, zeroed: bool = False) -> np.ndarray:
    """Bytes that start on a cache line."""
    block = (np.zeros if zeroed else np.empty)(count + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + count]


def aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    block = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % CACHE_LINE)


def zeroed_arrays(forms: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> list[np.ndarray]:
    """An aligned array of each shape and type. They share a block, which can have huge pages."""
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in forms)
    *starts, end = itertools.accumulate((x + -x % CACHE_LINE for x in sizes), initial=0)
    block = aligned_bytes(end, zeroed=True)
    return [np.ndarray(*form, block, at) for form, at in zip(forms, starts, strict=True)]
