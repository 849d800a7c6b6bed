"""Keeps Python's search for cyclic garbage from slowing a build down."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# What survives one search mostly lasts to the end of the build, so it is seldom searched again.
_SEARCHES_OF_THE_YOUNG = 100


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Compiling makes millions of objects and few cycles, so the search seldom finds any."""
    before = gc.get_threshold()
    # Another thread's build may have raised it already, and will put it back.
    if not 0 < before[0] < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, _SEARCHES_OF_THE_YOUNG, *before[2:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
