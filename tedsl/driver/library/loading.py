"""`load_module`, and the manifest that says what a library holds before any of it runs."""

import ctypes
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tedsl.backend.elf import note, read_notes
from tedsl.backend.native import NativeMachine
from tedsl.driver.kernel import Kernel
from tedsl.driver.signature import Signature
from tedsl.errors import CallError, TargetError
from tedsl.files import as_path
from tedsl.target import Target
from tedsl.target.host import host

# Raise it whenever an older tedsl would misread the manifest or the slots of `backend/abi.py`.
FORMAT = 1
# After a kernel's name, the function that takes slots and the one that finds its constants.
ENTRY_SUFFIX, CONSTANTS_SUFFIX = "_tedsl_entry", "_tedsl_constants"
_MANIFEST = (b"tedsl", 1)
_BUILD_ID = (b"GNU", 3)
# A library is never unloaded, since its threads never end. So each is loaded once, by build id.
_LOADED: dict[bytes, ctypes.CDLL] = {}
_LOADING = threading.Lock()


class LoadedKernel(Kernel):
    """A kernel from a library."""

    def __init__(self, signature: Signature, machine: NativeMachine, extra: dict[str, Any]) -> None:
        super().__init__(signature, lambda: machine)
        self._extra = extra


def extra_of(kernel: LoadedKernel) -> Mapping[str, Any]:
    """Whatever was exported beside the kernel."""
    return kernel._extra


def manifest_note(signature: Signature, extra: Mapping[str, Any]) -> bytes:
    """The manifest as an ELF note, which `strip` keeps."""
    fields = {"format": FORMAT, "signature": signature.to_json(), "extra": dict(extra)}
    return note(*_MANIFEST, json.dumps(fields, separators=(",", ":")).encode())


def load_module(path: str | os.PathLike[str], fmt: str = "") -> LoadedKernel:
    """The kernel in a library that `export_library` wrote. Its code is trusted.

    `fmt` is accepted for TVM's sake: there is one kind of library.
    """
    path = as_path(path)
    try:
        with path.open("rb") as file:
            signature, extra, build_id = _read_manifest(file, path)
            _check_processor(signature, path)
            with _LOADING:
                if build_id not in _LOADED:
                    _LOADED[build_id] = _open_copy(file, path)
    except OSError as error:
        raise CallError(f"cannot load `{path}`", error.strerror or str(error)) from None
    library = _LOADED[build_id]
    try:
        entry = library[signature.name + ENTRY_SUFFIX]
        constants = library[signature.name + CONSTANTS_SUFFIX]
    except AttributeError:
        raise _refusal(path, f"it lacks the function `{signature.name}`") from None
    constants.restype = ctypes.c_void_p
    address = ctypes.cast(entry, ctypes.c_void_p).value or 0
    return LoadedKernel(signature, NativeMachine(address, constants(), library), extra)


def _refusal(
    path: Path, why: str, remedy: str = "pass a file that export_library wrote"
) -> TargetError:
    return TargetError(f"cannot load `{path}`: {why}", remedy)


def _read_manifest(file: BinaryIO, path: Path) -> tuple[Signature, dict[str, Any], bytes]:
    try:
        notes = read_notes(file)
    except ValueError as error:
        raise _refusal(path, str(error)) from None
    if _MANIFEST not in notes:
        raise _refusal(path, "it is not a tedsl library")
    try:
        fields = json.loads(notes[_MANIFEST])
        if fields["format"] > FORMAT:
            raise _refusal(
                path,
                f"it has format {fields['format']}, and this tedsl reads up to format {FORMAT}",
                "upgrade tedsl, or export the kernel again with this version",
            )
        return Signature.from_json(fields["signature"]), fields["extra"], notes[_BUILD_ID]
    except (ValueError, KeyError, TypeError):
        raise _refusal(path, "its manifest is damaged", "export it again") from None


def _check_processor(signature: Signature, path: Path) -> None:
    target, here = Target(signature.target), host()
    if not target.is_foreign:
        return
    why = f"it is for {target.architecture.name}, and this CPU is {here.architecture.name}"
    if target.architecture is here.architecture:
        why = f"this CPU lacks {', '.join(sorted(target.features - here.features))}"
    raise _refusal(
        path, why, f"load it on a machine like `{target}`, or export a kernel built for this one"
    )


def _open_copy(file: BinaryIO, path: Path) -> ctypes.CDLL:
    """Opens a private copy of the library.

    Given the path itself, `dlopen` would return whatever it first found there, and writing over
    the file would pull the code from under the kernels that were already loaded.
    """
    with tempfile.NamedTemporaryFile(prefix="tedsl-", suffix=".so") as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy, 2**20)
        copy.flush()
        try:
            return ctypes.CDLL(copy.name)
        except OSError as error:
            raise _refusal(
                path, str(error), "check the file, and that TMPDIR is not mounted noexec"
            ) from None
