"""The cache's folder: a file for each entry, written in one step and checked when it is read.

Nothing here fails a build. What cannot be read is a miss, and what cannot be written is dropped.
"""

import hashlib
import os
import stat
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from tedsl.backend.abi import aligned_bytes
from tedsl.support import limits
from tedsl.support.files import locked_folder

# The digest of the key and the contents, and the length of the first of their two parts.
_HEADER = struct.Struct("<32sQ")
NO_BLOCK = np.empty(0, np.uint8)
# Whatever else is in the folder is not ours to remove.
_ENTRIES = "[0-9a-f]" * 64 + ".tedsl"


def cache_folder() -> Path | None:
    """None if the cache is off."""
    setting = os.environ.get("TEDSL_CACHE", "").strip()
    if setting.lower() == "off":
        return None
    return Path(os.path.expanduser(setting)) if setting else platformdirs.user_cache_path("tedsl")


def entries(folder: Path) -> dict[Path, os.stat_result]:
    """The most recently used first."""
    found = {}
    for path in folder.glob(_ENTRIES):
        with suppress(OSError):
            found[path] = path.lstat()
    return dict(sorted(found.items(), key=lambda pair: -pair[1].st_mtime))


def read(folder: Path, key: str) -> tuple[bytes, np.ndarray] | None:
    """The two parts of an entry. It is machine code, so only the user may have written it."""
    path = folder / f"{key}.tedsl"
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
            size = status.st_size - _HEADER.size
            if not (stat.S_ISREG(status.st_mode) and is_private and 0 < size <= limits.CACHE_BYTES):
                return None
            digest, length = _HEADER.unpack(file.read(_HEADER.size))
            description, block = file.read(min(length, size)), aligned_bytes(max(0, size - length))
            file.readinto(block.data)
    except (OSError, struct.error):
        return None
    if digest != _digest(key, [description, block.data]):
        return None
    with suppress(OSError):
        os.utime(path)
    return description, block


def write(folder: Path, added: Mapping[str, tuple[bytes, np.ndarray]]) -> None:
    """Adds entries by their keys, and removes the least recently used ones that no longer fit."""
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with locked_folder(folder) as private:
            for key, (description, block) in added.items():
                if len(description) + block.size <= limits.CACHE_BYTES // 2:
                    header = _HEADER.pack(_digest(key, [description, block.data]), len(description))
                    (private / "entry").touch(0o600)
                    with (private / "entry").open("wb") as file:
                        file.writelines([header, description, block.data])
                    (private / "entry").replace(folder / f"{key}.tedsl")
        total = 0
        for count, (path, status) in enumerate(entries(folder).items(), 1):
            total += status.st_size
            if total > limits.CACHE_BYTES or count > limits.CACHE_ENTRIES:
                path.unlink(missing_ok=True)


def _digest(key: str, parts: Sequence[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for part in parts:
        digest.update(b"%d:" % len(part))
        digest.update(part)
    return digest.digest()
