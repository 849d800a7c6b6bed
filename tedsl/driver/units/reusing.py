"""Caches an object that holds kernels, so that a front end need not even declare them again."""

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from tedsl.driver.cache import folder as disk
from tedsl.driver.cache.key import Key, key_of
from tedsl.driver.cache.storing import load, store
from tedsl.driver.units.built_kernel import BuiltKernel, artifact_of
from tedsl.errors import user_location
from tedsl.target.host import usable_cpus

Result = TypeVar("Result")


class _NotCached(Exception):
    """One of the kernels has no entry of its own."""


def reused(make: Callable[[], Result], *inputs: object) -> Result:
    """What `make` returns, which must be picklable and depend only on `inputs`.

    Its entry only refers to those of its kernels, so their constants are stored once.
    """
    folder = disk.cache_folder()
    # Automatic schedules are made for the number of cores.
    if folder is None or not (key := key_of(usable_cpus(), *inputs)):
        return make()
    home, here, kernels = folder, user_location(), dict[str, BuiltKernel]()

    class Writer(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if not isinstance(thing, BuiltKernel):
                return None
            if (own := artifact_of(thing).key) is None:
                raise _NotCached
            return own.digest, own.locations, here

    class Reader(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> BuiltKernel:
            digest, locations, there = reference
            if digest not in kernels:
                moved = tuple(here if each == there else each for each in locations)
                if (artifact := load(home, Key(digest, moved))) is None:
                    raise _NotCached
                kernels[digest] = BuiltKernel(artifact)
            return kernels[digest]

    if entry := disk.read(folder, key.digest):
        with suppress(_NotCached):
            return Reader(io.BytesIO(entry[0])).load()
    result, file = make(), io.BytesIO()
    with suppress(_NotCached):
        Writer(file).dump(result)
        store(folder, key, file.getvalue(), np.empty(0, np.uint8))
    return result
