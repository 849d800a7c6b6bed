"""Finds where a model's file holds its large initialisers, so that they are read only once.

Protocol buffers would copy each twice more. This walks just the three levels of the encoding that
lead to `ModelProto.graph.initializer.raw_data`, and leaves all else to the library.
"""

from collections.abc import Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

_PATH = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_LARGE_BYTES = 2**14


def without_weights(file: BinaryIO, size: int) -> tuple[bytes, dict[int, tuple[int, int]]]:
    """The rest of a model, and the offset and length of each initialiser's bytes, by its number."""
    places: dict[int, tuple[int, int]] = {}
    count = 0

    def message(end: int, depth: int) -> Iterator[bytes]:
        nonlocal count
        while file.tell() < end:
            tag = _read_number(file)
            yield from field(tag, end, depth)
            count += depth == 1 and tag == _PATH[1] << 3 | _DELIMITED

    def field(tag: int, end: int, depth: int) -> Iterator[bytes]:
        if tag & 7 == _VARINT:
            yield _encoded(tag) + _encoded(_read_number(file))
            return
        length = _read_number(file) if tag & 7 == _DELIMITED else _FIXED_BYTES.get(tag & 7, size)
        if (start := file.tell()) + length > end:
            raise DecodeError
        if tag != _PATH[depth] << 3 | _DELIMITED or (depth and length < _LARGE_BYTES):
            body = file.read(length)
        elif depth + 1 < len(_PATH):
            body = b"".join(message(start + length, depth + 1))
        else:
            places[count] = start, length
            file.seek(start + length)
            return
        yield _encoded(tag) + (_encoded(len(body)) if tag & 7 == _DELIMITED else b"") + body

    return b"".join(message(size, 0)), places


def _read_number(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
