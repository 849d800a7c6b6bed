"""Little-endian ELF files, of 32 or 64 bits."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from tedsl.backend.objects.image import Bytes, Image, Loaded, Reader

MAGICS = (b"\x7fELF\1\1", b"\x7fELF\2\1")
# Linkers keep a large section out of the way of code, which reaches the others within 2 GiB.
NOTES_SECTION, CONSTANTS_SECTION, CONSTANTS_FLAGS = ".note.tedsl", ".lrodata.tedsl", ',"a"'
_LOAD, _DYNAMIC, _NOTES = 1, 2, 4
_SHARED_OBJECT = 3
_ALLOCATED, _NO_BITS, _DYNAMIC_SYMBOLS, _STRINGS = 2, 8, 11, 3
# By bits. Padding skips the fields that are not needed.
_HEADER = {32: struct.Struct("<16xH6xIII6x5H"), 64: struct.Struct("<16xH6xQQQ6x5H")}
_SEGMENT = {32: struct.Struct("<III4xIII"), 64: struct.Struct("<IIQQ8xQQ")}
_SECTION = {32: struct.Struct("<6I"), 64: struct.Struct("<IIQQQQ")}
# Where its name is, and its address.
_SYMBOL = {32: struct.Struct("<II8x"), 64: struct.Struct("<I4xQ8x")}


class Header(NamedTuple):
    """`segments` and `sections` are the offsets of their tables, and `names` is a section."""

    bits: int
    kind: int
    entry: int
    segments: int
    sections: int
    segment_stride: int
    segment_count: int
    section_stride: int
    section_count: int
    names: int


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    file_size: int
    size: int


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int


def read_header(reader: Reader) -> Header:
    bits = 32 * reader.read(4, 1)[0]
    return Header(bits, *reader.unpack(_HEADER[bits], 0))


def _read_segments(reader: Reader, header: Header) -> Iterator[Segment]:
    for at in range(header.segment_count):
        fields = reader.unpack(_SEGMENT[header.bits], header.segments + at * header.segment_stride)
        # The flags come last in a 32-bit file.
        yield Segment(*(fields if header.bits == 64 else (fields[0], fields[-1], *fields[1:-1])))


def _read_sections(reader: Reader, header: Header) -> Iterator[_Section]:
    reader.bytes_at(header.sections, header.section_count * header.section_stride)
    for at in range(header.section_count):
        offset = header.sections + at * header.section_stride
        yield _Section(*reader.unpack(_SECTION[header.bits], offset))


def read_image(reader: Reader) -> Image:
    """A ValueError says what the file is, if not a whole shared library."""
    header = read_header(reader)
    if header.kind != _SHARED_OBJECT:
        raise ValueError("it is not a shared library")
    sections, segments = list(_read_sections(reader, header)), list(_read_segments(reader, header))
    notes: dict[tuple[bytes, int], Bytes] = {}
    for each in segments:
        # Touching a mapped page past the end of the file would end the process.
        span = reader.bytes_at(each.offset, each.file_size)
        notes.update(reader.notes(*span) if each.kind == _NOTES else ())
    # `strip` rewrites the gaps between sections. Each is read through the segment that loads it.
    contents = [
        reader.bytes_at(segment.offset + each.address - segment.address, each.size)
        for each in sections
        if each.flags & _ALLOCATED and each.kind != _NO_BITS
        for segment in segments
        if segment.kind == _LOAD
        and 0 <= each.address - segment.address <= segment.file_size - each.size
    ]
    layout = [
        (each.kind, each.flags, each.address) for each in segments if each.kind in (_LOAD, _DYNAMIC)
    ]
    return Image(notes, contents, repr(layout).encode())


def read_loaded(reader: Reader) -> list[Loaded]:
    return [
        Loaded(
            each.address,
            each.size,
            reader.read(each.offset, each.file_size),
            is_writable=bool(each.flags & 2),
            is_executable=bool(each.flags & 1),
        )
        for each in _read_segments(reader, read_header(reader))
        if each.kind == _LOAD
    ]


def read_exports(reader: Reader) -> dict[str, int]:
    """The address of each symbol that a library defines for others."""
    header = read_header(reader)
    loaded = (each for each in _read_sections(reader, header) if each.flags & _ALLOCATED)
    by_kind = {each.kind: each for each in loaded}
    table, names = (
        reader.read(by_kind[kind].offset, by_kind[kind].size)
        for kind in (_DYNAMIC_SYMBOLS, _STRINGS)
    )
    symbols = _SYMBOL[header.bits].iter_unpack(table)
    return {names[at : names.index(0, at)].decode(): address for at, address in symbols if address}


def stand_in_bytes(count: int) -> int:
    """How large a section must be for `write_with_constants` to put `count` bytes in it."""
    return 64


def write_with_constants(file: BinaryIO, code: bytes, content: memoryview) -> None:
    """Writes an object, with `content` in place of what its constants' section holds.

    Only the section's header changes, so however large the content is, it is never copied.
    """
    reader = Reader(io.BytesIO(code))
    header = read_header(reader)
    sections = list(_read_sections(reader, header))
    name, names = CONSTANTS_SECTION.encode() + b"\0", sections[header.names].offset
    (at,) = (at for at, each in enumerate(sections) if code.startswith(name, names + each.name))
    patched = bytearray(code + bytes(-len(code) % 64))
    moved = sections[at]._replace(offset=len(patched), size=content.nbytes)
    _SECTION[header.bits].pack_into(patched, header.sections + at * header.section_stride, *moved)
    file.write(patched)
    file.write(content)
