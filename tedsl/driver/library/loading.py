"""`load_module`: checks a library before any of it runs, then loads it."""

import ctypes
import io
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tedsl.backend.abi import Machine
from tedsl.backend.run.jit import address_of
from tedsl.backend.run.native import NativeMachine
from tedsl.backend.run.pool import process_pool
from tedsl.driver.kernel import Kernel
from tedsl.driver.library.emulated import emulated_library
from tedsl.driver.library.manifest import (
    CONSTANTS_SUFFIX,
    ENTRY_SUFFIX,
    POOL_SUFFIX,
    Manifest,
    Unreadable,
    read_manifest,
    verified_checksum,
)
from tedsl.errors import CallError, TargetError
from tedsl.support.files import as_path, scratch
from tedsl.target import Target


class _Library:
    """A private copy of a library, which is unloaded when nothing refers to it any more.

    Given the user's path, `dlopen` would return whatever it first found there, and writing over
    the file would pull the code from under the kernels that were already loaded.
    """

    def __init__(self, copy: Path, manifest: Manifest) -> None:
        name = manifest.signature.name
        try:
            self.handle = ctypes.CDLL(str(copy))
        except OSError as error:
            raise Unreadable(
                str(error), "check the file, and that TMPDIR is not mounted noexec"
            ) from None
        weakref.finalize(self, _close, self.handle._handle).atexit = False
        # For pickling. The copy's bytes are kept for as long as they are mapped anyway.
        self.file = copy.open("rb")
        weakref.finalize(self, self.file.close)
        try:
            entry, constants = (
                self.handle[name + each] for each in (ENTRY_SUFFIX, CONSTANTS_SUFFIX)
            )
        except AttributeError:
            raise Unreadable(f"it lacks the function `{name}`", "export it again") from None
        constants.restype = ctypes.c_void_p
        self.entry, self.constants = address_of(entry), constants()
        if not self.constants:
            raise Unreadable("there is not enough memory for its constants", "free some")
        if use_pool := getattr(self.handle, name + POOL_SUFFIX, None):
            use_pool(ctypes.c_void_p(process_pool()))


# By checksum, so that loading a file again takes no more memory.
_LOADED: weakref.WeakValueDictionary[bytes, _Library] = weakref.WeakValueDictionary()
# Those that run threads of their own, which never end, so that they cannot be unloaded.
_KEPT: set[_Library] = set()


def _close(handle: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))


class LoadedKernel(Kernel):
    """A kernel from a library. `file` is a private copy of that."""

    def __init__(self, manifest: Manifest, machine: Machine, file: BinaryIO) -> None:
        super().__init__(manifest.signature, lambda: machine)
        self._manifest, self._file = manifest, file

    def __reduce__(self) -> tuple[Any, ...]:
        with mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ) as contents:
            return _unpickle, (contents[:], self.emulated)


def _unpickle(contents: bytes, may_emulate: bool) -> LoadedKernel:
    return _load(io.BytesIO(contents), "the pickled kernel", may_emulate)


def extra_of(kernel: LoadedKernel) -> Mapping[str, Any]:
    """Whatever was exported beside the kernel."""
    return kernel._manifest.extra


def load_module(path: str | os.PathLike[str], fmt: str = "") -> LoadedKernel:
    """The kernel in a library that `export_library` wrote. Its code is trusted.

    `fmt` is TVM's, and has no effect: the file's contents say what it is.
    """
    return load_library(as_path(path), may_emulate=False)


def load_library(path: Path, may_emulate: bool) -> LoadedKernel:
    """With `may_emulate`, ARM code that this machine cannot run goes to the emulator."""
    try:
        with path.open("rb") as file:
            return _load(file, f"`{path}`", may_emulate)
    except OSError as error:
        raise CallError(f"cannot load `{path}`: {error.strerror or error}") from None


def _load(file: BinaryIO, name: str, may_emulate: bool) -> LoadedKernel:
    try:
        # Most files that are wrong are refused here, before they are copied.
        read_manifest(file)
        with scratch() as folder, tempfile.NamedTemporaryFile(dir=folder) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy, 2**20)
            copy.flush()
            return _load_copy(Path(copy.name), may_emulate)
    except Unreadable as error:
        raise TargetError(f"cannot load {name}: {error.args[0]}", error.args[1]) from None


def _load_copy(copy: Path, may_emulate: bool) -> LoadedKernel:
    with copy.open("rb") as file:
        manifest = read_manifest(file)
        checksum = verified_checksum(file, manifest)
    target = Target(manifest.signature.target)
    if may_emulate and target.is_foreign and target.architecture.has_emulator:
        file = copy.open("rb")
        machine: Machine = emulated_library(file, manifest)
        weakref.finalize(machine, file.close)
        return LoadedKernel(manifest, machine, file)
    if target.is_foreign:
        raise Unreadable(
            target.why_foreign,
            f"load it on a machine like `{target}`, or export a kernel built for this one",
        )
    library = _LOADED[checksum] = _LOADED.get(checksum) or _Library(copy, manifest)
    if manifest.is_foreign_link:
        _KEPT.add(library)
    machine = NativeMachine(library.entry, library.constants, library)
    return LoadedKernel(manifest, machine, library.file)
