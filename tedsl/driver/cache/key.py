"""A digest of everything that decides what a build produces."""

import functools
import hashlib
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import islpy
import llvmlite
import llvmlite.binding as llvm
import numpy as np

from tedsl.driver import IMPORTED_AT
from tedsl.driver.cache.flat import Hide, Opaque, flatten
from tedsl.target import Target

_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Key:
    """`locations` are the user's lines, in the order met. They are left out of the digest, so that
    a kernel is found again after the lines above it have changed.
    """

    digest: str
    locations: tuple[str, ...]


def key_of(*inputs: object, has_weights: bool = False) -> Key | None:
    """None if something in the inputs cannot be seen into. See `flatten` for `has_weights`."""
    try:
        flat = flatten(inputs, Hide.LOCATIONS, has_weights=has_weights)
    except Opaque:
        return None
    return Key(digest_of(flat.data), tuple(flat.texts)) if is_source_unchanged() else None


def digest_of(data: bytes) -> str:
    """It stands for what this version of tedsl makes of the data, on this processor."""
    return hashlib.sha256(_environment() + data).hexdigest()


@functools.cache
def _source_files() -> list[Path]:
    return sorted(each for each in _PACKAGE.rglob("*") if each.suffix in (".py", ".ll"))


def is_source_unchanged() -> bool:
    """Whether tedsl's files are what this process is running, and were not edited meanwhile."""
    now = time.time()
    try:
        files = _source_files()
        return bool(files) and not any(IMPORTED_AT < each.stat().st_ctime <= now for each in files)
    except OSError:
        return False


@functools.cache
def _environment() -> bytes:
    """This machine's processor counts too, since it computes the stages that are constant."""
    source = [
        (each.relative_to(_PACKAGE).as_posix(), hashlib.sha256(each.read_bytes()).digest())
        for each in _source_files()
    ]
    versions = [each.__version__ for each in (llvmlite, islpy, np)]
    parts = source, versions, llvm.llvm_version_info, sys.version, Target("llvm")
    return hashlib.sha256(flatten(parts).data).digest()
