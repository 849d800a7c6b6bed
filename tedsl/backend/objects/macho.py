"""Little-endian, 64-bit Mach-O files, as `mach-o/loader.h` describes them."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

from tedsl.backend.objects.image import Bytes, Image, Loaded, Reader

MAGICS = (b"\xcf\xfa\xed\xfe",)
NOTES_SECTION, CONSTANTS_SECTION = "__TEXT,__tedsl_notes", "__TEXT,__tedsl_const"
CONSTANTS_FLAGS = ""
_DYLIB, _ZERO_FILL = 6, 1
_SYMBOLS, _SEGMENTS, _TABLES = 0x2, 0x19, 0x80000022
# The file's type and its number of commands.
_HEADER = struct.Struct("<12xII12x")
# The kind and the size.
_COMMAND = struct.Struct("<II")
# The address and size in memory, the offset and size in the file, the protection, and the sections.
_SEGMENT = struct.Struct("<24x4Q4xII4x")
# Its name and its segment's, its size and offset, and its type.
_SECTION = struct.Struct("<16s16s8xQI12xB15x")
# An offset and a size for each table: rebases, three kinds of binding, and exports.
_DYLD_INFO = struct.Struct("<8x10I")
# Where the symbols are, how many there are, and the offset and size of their names.
_SYMBOL_TABLE = struct.Struct("<8x4I")
# Where its name is; its type, whose `_KIND` bits are 0 if it is undefined; and its address.
_SYMBOL, _KIND = struct.Struct("<IB3xQ"), 0x0E


def _read_commands(reader: Reader) -> Iterator[tuple[int, int]]:
    """The kind and the offset of each load command."""
    offset = _HEADER.size
    for _ in range(reader.unpack(_HEADER, 0)[1]):
        kind, size = reader.unpack(_COMMAND, offset)
        if size < _COMMAND.size:
            raise ValueError("it is damaged")
        yield kind, offset
        offset += size


def _read_sections(reader: Reader) -> Iterator[tuple[str, Bytes]]:
    for offset in (offset for kind, offset in _read_commands(reader) if kind == _SEGMENTS):
        _, _, start, length, _, count = reader.unpack(_SEGMENT, offset)
        reader.bytes_at(start, length)
        for at in range(count):
            place = offset + _SEGMENT.size + at * _SECTION.size
            name, segment, size, start, kind = reader.unpack(_SECTION, place)
            if kind != _ZERO_FILL:
                whole = b",".join(each.rstrip(b"\0") for each in (segment, name))
                yield whole.decode("latin-1"), reader.bytes_at(start, size)


def read_image(reader: Reader) -> Image:
    """A ValueError says what the file is, if not a whole shared library."""
    if reader.unpack(_HEADER, 0)[0] != _DYLIB:
        raise ValueError("it is not a shared library")
    sections = dict(_read_sections(reader))
    contents = list(sections.values())
    for offset in (offset for kind, offset in _read_commands(reader) if kind == _TABLES):
        tables = reader.unpack(_DYLD_INFO, offset)
        contents += map(reader.bytes_at, tables[::2], tables[1::2])
    return Image(dict(reader.notes(*sections.get(NOTES_SECTION, (0, 0)))), contents)


def read_loaded(reader: Reader) -> list[Loaded]:
    offsets = (offset for kind, offset in _read_commands(reader) if kind == _SEGMENTS)
    return [
        Loaded(address, size, reader.read(start, length), bool(access & 2), bool(access & 4))
        for address, size, start, length, access, _ in (reader.unpack(_SEGMENT, x) for x in offsets)
    ]


def read_symbols(reader: Reader) -> Iterator[tuple[str, int | None]]:
    """The name of each symbol, and its address if the file defines it."""
    for offset in (offset for kind, offset in _read_commands(reader) if kind == _SYMBOLS):
        table, count, start, size = reader.unpack(_SYMBOL_TABLE, offset)
        names = reader.read(start, size)
        for at, kind, address in _SYMBOL.iter_unpack(reader.read(table, count * _SYMBOL.size)):
            yield names[at : names.index(0, at)].decode(), address if kind & _KIND else None


def read_exports(reader: Reader) -> dict[str, int]:
    return {name: address for name, address in read_symbols(reader) if address is not None}


def stand_in_bytes(count: int) -> int:
    """How large a section must be for `write_with_constants` to put `count` bytes in it.

    Sections have addresses even in an object, so one cannot grow without moving the others.
    """
    return max(count, 64)


def write_with_constants(file: BinaryIO, code: bytes, content: memoryview) -> None:
    """Writes an object, with `content` at the start of its constants' section."""
    start = dict(_read_sections(Reader(io.BytesIO(code))))[CONSTANTS_SECTION].offset
    file.write(memoryview(code)[:start])
    file.write(content)
    file.write(memoryview(code)[start + content.nbytes :])
