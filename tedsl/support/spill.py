"""Large read-only arrays in a temporary file of their own, whose pages the system may take back.

A model's declared weights are needed again only to compile another kernel. In memory they would
double what the model takes.
"""

import itertools
import mmap
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

_CHUNK_BYTES, _ALIGNMENT = 2**20, 64
# Less than this stays in memory.
SPILLED_BYTES = 2**26


class Stretch(NamedTuple):
    path: Path
    offset: int
    length: int


def read_stretches(stretches: Sequence[Stretch]) -> list[np.ndarray]:
    """A copy of each, as bytes that no later change to its file will affect."""
    rooms = (each.length + -each.length % _ALIGNMENT for each in stretches)
    *starts, size = itertools.accumulate(rooms, initial=0)
    try:
        whole = _spilled(stretches, starts, size) if size >= SPILLED_BYTES else None
    except OSError:
        # There is no temporary folder, or it is full.
        whole = None
    if whole is None:
        whole = np.empty(size, np.uint8)
        for each, start in zip(stretches, starts, strict=True):
            with each.path.open("rb") as source:
                source.seek(each.offset)
                _fill(source, whole[start : start + each.length].data)
        whole.flags.writeable = False
    return [whole[at : at + each.length] for each, at in zip(stretches, starts, strict=True)]


def _spilled(stretches: Sequence[Stretch], starts: Sequence[int], size: int) -> np.ndarray:
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    with tempfile.TemporaryFile() as file:
        for each, start in zip(stretches, starts, strict=True):
            file.seek(start)
            with each.path.open("rb") as source:
                source.seek(each.offset)
                for left in range(each.length, 0, -_CHUNK_BYTES):
                    _fill(source, chunk[:left])
                    file.write(chunk[:left])
        file.truncate(size)
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)


def _fill(source: BinaryIO, place: memoryview) -> None:
    if source.readinto(place) < len(place):  # type: ignore[attr-defined]
        raise OSError(0, "it was cut short while it was being read")


def spills_of(arrays: Iterable[np.ndarray]) -> list[mmap.mmap]:
    """The files that any of these lie in."""
    return list({id(x): x for x in map(_owner, arrays) if isinstance(x, mmap.mmap)}.values())


def put_away(files: Iterable[mmap.mmap]) -> None:
    """Takes their pages out of this process's memory, until they are next read."""
    for each in files:
        each.madvise(mmap.MADV_DONTNEED)


def _owner(array: object) -> object:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array.obj if isinstance(array, memoryview) and array.readonly else None
