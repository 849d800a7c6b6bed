"""The notes in a library: a manifest that says what it holds, and a checksum of what it loads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from tedsl.backend.objects import elf, macho
from tedsl.backend.objects.image import Bytes, Image, Reader, note
from tedsl.driver.signature import Signature

# Raise it whenever an older tedsl would misread the manifest or the slots of `backend/abi.py`.
# Format 2 added the checksum, `POOL_SUFFIX` and `EXPAND_SUFFIX`; format 3 added `shape_at` and the
# slot `heap`.
FORMAT = 3
# After a kernel's name: the function that takes slots, the one that finds its constants, and the
# one that makes it use another thread pool than its own.
ENTRY_SUFFIX, CONSTANTS_SUFFIX, POOL_SUFFIX = "_tedsl_entry", "_tedsl_constants", "_tedsl_pool"
# The function that computes the constants in a given workspace. Only the emulator needs to call it.
EXPAND_SUFFIX = "_tedsl_expand"
_MANIFEST, _CHECKSUM = (b"tedsl", 1), (b"tedsl", 2)
NO_CHECKSUM = bytes(32)


class Unreadable(Exception):
    """A file is not a library that can be loaded. The arguments are why, and the remedy."""


@dataclass(frozen=True)
class Manifest:
    """`extra` is whatever was exported beside the kernel.

    `scratch` is the bytes of workspace that computing its constants takes, or 0 if it holds them.
    A library that `is_foreign_link` has no checksum, and runs threads of its own that never end:
    it has format 1, or another tool linked it from a saved object.
    """

    format: int
    signature: Signature
    extra: dict[str, Any]
    scratch: int
    is_foreign_link: bool


def notes(
    signature: Signature, extra: Mapping[str, Any], scratch: int, checksum: bytes | None
) -> bytes:
    """`checksum` is None for an object, since nothing can know what it will be linked into."""
    fields = {"format": FORMAT, "signature": signature.to_json(), "extra": dict(extra)}
    fields |= {"scratch": scratch, "is_object": checksum is None}
    manifest = note(*_MANIFEST, json.dumps(fields, separators=(",", ":")).encode())
    return manifest if checksum is None else manifest + note(*_CHECKSUM, checksum)


def read_manifest(file: BinaryIO) -> Manifest:
    reader, image = _read_image(file)
    if _MANIFEST not in image.notes:
        raise Unreadable("it is not a tedsl library", "pass a file that export_library wrote")
    try:
        fields = json.loads(reader.read(*image.notes[_MANIFEST]))
        if fields["format"] > FORMAT:
            raise Unreadable(
                f"it has format {fields['format']}, and this tedsl reads up to format {FORMAT}",
                "upgrade tedsl, or export the kernel again with this version",
            )
        signature = Signature.from_json(fields["signature"])
        is_foreign_link = fields["format"] == 1 or fields.get("is_object", False)
        scratch = fields.get("scratch", 0)
        return Manifest(fields["format"], signature, fields["extra"], scratch, is_foreign_link)
    except (ValueError, KeyError, TypeError):
        raise Unreadable("its manifest is damaged", "export it again") from None


def checksum(file: BinaryIO) -> tuple[bytes, Bytes]:
    """What the library's checksum should be, and where it is kept. Format 1 keeps none."""
    reader, image = _read_image(file)
    place = image.notes.get(_CHECKSUM, Bytes(0, 0))
    return reader.digest(image, without=place), place


def verified_checksum(file: BinaryIO, manifest: Manifest) -> bytes:
    digest, place = checksum(file)
    if (not manifest.is_foreign_link or place.size) and Reader(file).read(*place) != digest:
        raise Unreadable("it is damaged: its checksum is wrong", "copy or export it again")
    return digest


def _read_image(file: BinaryIO) -> tuple[Reader, Image]:
    reader = Reader(file)
    try:
        start = reader.read(0, min(reader.length, 8))
        if start.startswith(elf.MAGICS):
            return reader, elf.read_image(reader)
        if start.startswith(macho.MAGICS):
            return reader, macho.read_image(reader)
        raise ValueError("it is not a shared library")
    except ValueError as error:
        raise Unreadable(str(error), "pass a file that export_library wrote") from None
