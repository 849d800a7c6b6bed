"""The few fields of little-endian ELF files that libraries are written and checked with.

They are read here, rather than by pyelftools, so that loading a library needs no extra.
"""

import io
import struct
from typing import BinaryIO

_MAGIC = b"\x7fELF"
_SHARED_OBJECT = 3
_NOTE_SEGMENT = 4
# By the file's class (1 is 32-bit, 2 is 64-bit). Padding skips the fields that are not needed.
# Type; the offsets of the segment and section tables; their entry sizes and counts; the names.
_HEADER = {1: struct.Struct("<16xH10xII6x5H"), 2: struct.Struct("<16xH14xQQ6x5H")}
# Type, offset, size in the file.
_SEGMENT = {1: struct.Struct("<II8xI"), 2: struct.Struct("<I4xQ16xQ")}
# Name; type, flags and address, unparsed; offset; size.
_SECTION = {1: struct.Struct("<I12sII"), 2: struct.Struct("<I20sQQ")}
_NOTE = struct.Struct("<III")


def note(owner: bytes, kind: int, content: bytes) -> bytes:
    name = owner + b"\0"
    return _NOTE.pack(len(name), len(content), kind) + _padded(name) + _padded(content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def read_notes(file: BinaryIO) -> dict[tuple[bytes, int], bytes]:
    """A shared library's notes by owner and kind. A ValueError says what else the file is."""
    length = file.seek(0, io.SEEK_END)

    def require(end: int) -> None:
        if end > length:
            raise ValueError(f"it is truncated: it has {length:,} bytes of at least {end:,}")

    def read(offset: int, size: int) -> bytes:
        require(offset + size)
        file.seek(offset)
        return file.read(size)

    start = read(0, min(length, 6))
    if start not in (_MAGIC + b"\1\1", _MAGIC + b"\2\1"):
        raise ValueError("it is not a shared library")
    header, segment = _HEADER[start[4]], _SEGMENT[start[4]]
    role, segments, sections, stride, count, *table, _ = header.unpack(read(0, header.size))
    if role != _SHARED_OBJECT:
        raise ValueError("it is not a shared library")
    require(sections + table[0] * table[1])
    notes = {}
    for at in range(count):
        role, offset, size = segment.unpack(read(segments + at * stride, segment.size))
        # Touching a mapped page past the end of the file would end the process.
        end = offset + size
        require(end)
        while role == _NOTE_SEGMENT and offset + _NOTE.size <= end:
            name_size, content_size, kind = _NOTE.unpack(read(offset, _NOTE.size))
            owner = read(offset + _NOTE.size, name_size).rstrip(b"\0")
            offset += _NOTE.size + name_size + -name_size % 4
            notes[owner, kind] = read(offset, content_size)
            offset += content_size + -content_size % 4
    return notes


def write_with_section(file: BinaryIO, code: bytes, name: str, content: memoryview) -> None:
    """Writes an object, with `content` in place of what its section `name` holds.

    Only the section's header changes, so however large the content is, it is never copied.
    """
    header, section = _HEADER[code[4]], _SECTION[code[4]]
    _, _, table, _, _, stride, count, names_index = header.unpack_from(code)
    names = section.unpack_from(code, table + names_index * stride)[2]
    patched = bytearray(code + bytes(-len(code) % 64))
    (at,) = (
        at
        for at in range(table, table + count * stride, stride)
        if code.startswith(name.encode() + b"\0", names + section.unpack_from(code, at)[0])
    )
    section.pack_into(patched, at, *section.unpack_from(code, at)[:2], len(patched), content.nbytes)
    file.write(patched)
    file.write(content)
