"""What the readers of both file formats share: bounded reads, notes, and their result."""

import hashlib
import io
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

_NOTE = struct.Struct("<III")
_CHUNK = 2**20


class Bytes(NamedTuple):
    """Some bytes of a file."""

    offset: int
    size: int


class Loaded(NamedTuple):
    """A segment in memory. `data` is its start, and the rest of it is zeros."""

    address: int
    size: int
    data: bytes
    is_writable: bool
    is_executable: bool


@dataclass(frozen=True)
class Image:
    """A shared library. `notes` go by owner and kind.

    `contents` are the parts that get loaded, and `layout` says how. `strip` changes neither.
    """

    notes: Mapping[tuple[bytes, int], Bytes]
    contents: Sequence[Bytes]
    layout: bytes = b""


class Reader:
    """Reads a file. Whatever lies past its end is a ValueError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.length = file.seek(0, io.SEEK_END)

    def bytes_at(self, offset: int, size: int) -> Bytes:
        if offset + size > self.length:
            raise ValueError(
                f"it is truncated: it has {self.length:,} bytes of at least {offset + size:,}"
            )
        return Bytes(offset, size)

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(self.bytes_at(offset, size).offset)
        return self._file.read(size)

    def unpack(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        return layout.unpack(self.read(offset, layout.size))

    def notes(self, offset: int, size: int) -> Iterator[tuple[tuple[bytes, int], Bytes]]:
        end = offset + size
        while offset + _NOTE.size <= end:
            name_size, content_size, kind = self.unpack(_NOTE, offset)
            owner = self.read(offset + _NOTE.size, name_size).rstrip(b"\0")
            offset += _NOTE.size + name_size + -name_size % 4
            yield (owner, kind), self.bytes_at(offset, content_size)
            offset += content_size + -content_size % 4

    def digest(self, image: Image, without: Bytes) -> bytes:
        """The SHA-256 of all that the library loads, but for one span."""
        digest = hashlib.sha256(image.layout)
        for offset, size in image.contents:
            end = offset + size
            before, after = min(end, without.offset), max(offset, without.offset + without.size)
            for start, stop in ((offset, before), (after, end)):
                for at in range(start, stop, _CHUNK):
                    digest.update(self.read(at, min(_CHUNK, stop - at)))
        return digest.digest()


def note(owner: bytes, kind: int, content: bytes) -> bytes:
    """An ELF note. Mach-O libraries hold them in the same form."""
    name = owner + b"\0"
    return _NOTE.pack(len(name), len(content), kind) + _padded(name) + _padded(content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
