"""A digest of everything that decides what a build produces.

It walks every field of every object that it reaches, so a new primitive or a new kind of stage is
covered with no change here. If it meets something that it cannot see into, there is no key.
"""

import functools
import hashlib
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import islpy
import llvmlite
import llvmlite.binding as llvm
import numpy as np

from tedsl.compute.shapes import Extent
from tedsl.compute.tensor import Operation
from tedsl.driver import IMPORTED_AT
from tedsl.ir.dtypes import DType
from tedsl.ir.expr import Expr, Var
from tedsl.schedule.calls import CallSite
from tedsl.target import Target

_PACKAGE = Path(__file__).parents[2]
_PLAIN = {type(None), bool, int, float, str, bytes, DType, Extent}


@dataclass(frozen=True)
class Key:
    """`locations` are the user's lines, in the order met. They are left out of the digest, so that
    a kernel is found again after the lines above it have changed.
    """

    digest: str
    locations: tuple[str, ...]


class _Opaque(Exception):
    """An object, such as a function, whose meaning is not all in its fields."""


class _Location(str):
    """A line of the user's, as `file.py:12`."""


def key_of(*inputs: object) -> Key | None:
    if not is_source_unchanged():
        return None
    walk = _Walk()
    try:
        text = "\n".join(walk.tokens([_environment(), *inputs]))
    except _Opaque:
        return None
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return Key(digest, tuple(walk.locations))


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
def _environment() -> tuple[object, ...]:
    """This machine's processor counts too, since it computes the stages that are constant."""
    source = [
        (each.relative_to(_PACKAGE).as_posix(), hashlib.sha256(each.read_bytes()).digest())
        for each in _source_files()
    ]
    versions = [each.__version__ for each in (llvmlite, islpy, np)]
    digest = hashlib.sha256(repr([source, versions, llvm.llvm_version_info, sys.version]).encode())
    return digest.hexdigest(), Target("llvm")


class _Walk:
    """Spells out a graph of objects. One that is met again is spelt as its number."""

    def __init__(self) -> None:
        self.locations: dict[str, int] = {}
        self._numbers: dict[int, int] = {}
        # Keeps each numbered object alive, so that no other gets its id.
        self._met: list[Any] = []

    def tokens(self, pending: list[Any]) -> Iterator[str]:
        while pending:
            thing = pending.pop()
            kind = type(thing)
            if kind in _PLAIN:
                # `repr` gives every NaN alike.
                is_nan = kind is float and thing != thing
                yield f"nan {np.float64(thing).tobytes()!r}" if is_nan else repr(thing)
            elif kind is _Location:
                yield f"line {self.locations.setdefault(str(thing), len(self.locations))}"
            elif isinstance(thing, tuple | list):
                yield f"{kind.__qualname__} {len(thing)}"
                pending += thing
            elif id(thing) in self._numbers:
                yield f"again {self._numbers[id(thing)]}"
            else:
                self._numbers[id(thing)] = len(self._met)
                self._met.append(thing)
                heading, parts = _opened(thing)
                yield f"{kind.__module__}.{kind.__qualname__} {heading} {len(parts)}"
                pending += parts
        # Lowering puts these in the order of their creation.
        for family in (Var, Operation):
            members = [(x.serial, at) for at, x in enumerate(self._met) if isinstance(x, family)]
            yield repr([at for _, at in sorted(members)])


def _opened(thing: Any) -> tuple[object, list[Any]]:
    """What can be said of an object at once, and the objects that make up the rest of it."""
    if isinstance(thing, Expr):
        return "", [getattr(thing, name) for name in type(thing).__match_args__]
    if isinstance(thing, Mapping):
        return "", [part for pair in thing.items() for part in pair]
    if isinstance(thing, CallSite):
        return "", [_Location(thing), thing.reason]
    if isinstance(thing, Target):
        return thing.canonical, [thing.cache_bytes(1), thing.cache_bytes(2)]
    if isinstance(thing, np.ndarray | np.generic) and not thing.dtype.hasobject:
        contents = np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
        return (thing.dtype.str, thing.shape, hashlib.sha256(contents.data).hexdigest()), []
    if hasattr(type(thing), "SerializeToString"):
        return hashlib.sha256(thing.SerializeToString(deterministic=True)).hexdigest(), []
    if isinstance(thing, set | frozenset) and all(type(each) in (str, int) for each in thing):
        return sorted(map(repr, thing)), []
    kind: Any = type(thing)
    names = _fields(kind, tuple(getattr(thing, "__dict__", ())))
    values = ((name, getattr(thing, name)) for name in names)
    heading = (str(thing), names) if isinstance(thing, str) else names
    return heading, [
        _Location(x) if name == "location" and type(x) is str else x for name, x in values
    ]


@functools.cache
def _fields(kind: type, present: tuple[str, ...]) -> list[str]:
    """Those of an instance's attributes that matter. `attrs` only steers automatic scheduling.

    A bare `object()` has none: it only tells one call with side effects from another.
    """
    is_plain = all(
        base.__module__.startswith(("tedsl.", "typing")) and not vars(base).get("__slots__")
        for base in kind.__mro__[:-1]
        if base is not str
    )
    if not is_plain:
        raise _Opaque
    ignored = ("serial", "attrs") if issubclass(kind, Operation) else ()
    is_derived = lambda name: isinstance(getattr(kind, name, None), functools.cached_property)
    return sorted(name for name in present if name not in ignored and not is_derived(name))
