"""Caches an object that holds a kernel, so that a front end need not even declare it again."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tedsl.driver.cache import folder as disk
from tedsl.driver.cache.key import key_of
from tedsl.driver.cache.storing import moved, mover, pack, store, unpack
from tedsl.driver.units.built_kernel import BuiltKernel, artifact_of
from tedsl.errors import user_location
from tedsl.target.host import usable_cpus

Result = TypeVar("Result")


def reused(make: Callable[[], Result], *inputs: object) -> Result:
    """What `make` returns, which must be picklable, hold one kernel and depend only on `inputs`."""
    folder = disk.cache_folder()
    # Automatic schedules are made for the number of cores.
    if folder is None or not (key := key_of(usable_cpus(), *inputs, has_weights=True)):
        return make()
    here, blocks = user_location(), list[np.ndarray]()

    class Writer(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if not isinstance(thing, BuiltKernel):
                return None
            blocks.append(artifact_of(thing).constants)
            return packed(thing), here

    class Reader(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> BuiltKernel:
            return kernel(*reference)

    @functools.cache
    def kernel(description: bytes, there: str) -> BuiltKernel:
        return BuiltKernel(moved(unpack(description, blocks[0]), mover({there: here})))

    if entry := disk.read(folder, key.digest):
        blocks.append(entry[1])
        return Reader(io.BytesIO(entry[0])).load()
    packed = functools.cache(lambda each: pack(artifact_of(each)))
    result, file = make(), io.BytesIO()
    Writer(file).dump(result)
    store(folder, key, file.getvalue(), blocks[0])
    return result
