"""Remembers the pieces of a large build, in this process and on disk, for others to share."""

import zlib
from typing import Self

from tedsl.driver.cache import folder as disk
from tedsl.driver.cache.key import digest_of, is_source_unchanged
from tedsl.support import limits

# The least recently used first.
REMEMBERED: dict[str, bytes] = {}


class Memo:
    """What was made of each request. New answers are stored together, when the block ends."""

    def __init__(self, is_on: bool = True) -> None:
        self._is_on = is_on and is_source_unchanged()
        self._folder = disk.cache_folder()
        self._added: dict[str, bytes] = {}

    def get(self, request: bytes) -> bytes | None:
        if not self._is_on:
            return None
        key = digest_of(request)
        if (packed := REMEMBERED.pop(key, None)) is None:
            if self._folder is None or (entry := disk.read(self._folder, key)) is None:
                return None
            packed = entry[0]
        REMEMBERED[key] = packed
        return zlib.decompress(packed)

    def add(self, request: bytes, answer: bytes) -> None:
        if self._is_on:
            self._added[digest_of(request)] = zlib.compress(answer, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A module that was first imported during the build may be newer than the keys.
        if self._added and is_source_unchanged():
            REMEMBERED.update(self._added)
            if self._folder is not None:
                disk.write(self._folder, {x: (y, disk.NO_BLOCK) for x, y in self._added.items()})
        total = 0
        # Of a copy, since other threads may be building.
        for key, packed in reversed(REMEMBERED.copy().items()):
            if (total := total + len(packed)) > limits.REMEMBERED_BYTES:
                REMEMBERED.pop(key, None)
