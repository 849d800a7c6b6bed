"""Loads object code into this process.

LLVM's older linker, RuntimeDyld, puts an object's sections wherever there is room, and aborts if
they end up too far apart. JITLink keeps them together, and calls what is far away through stubs.
"""

import ctypes
import functools
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from tedsl.backend.compile.llvm import target_machine
from tedsl.backend.objects import macho
from tedsl.backend.objects.image import Reader
from tedsl.target import Target
from tedsl.target.host import host
from tedsl.target.systems import LINUX

# A JIT takes 150 KB, and keeps a little of every library that it has held. So each takes only this
# many libraries, and is freed with the last of them.
_LIBRARIES_IN_A_JIT = 32
_NUMBERS = itertools.count()


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> llvm.LLJIT:
    """It links objects of either format, and is always told that it is on Linux.

    Told macOS, LLVM would insist on a way to register unwind tables, which kernels do not need.
    """
    machine = target_machine(Target("llvm").on(LINUX))
    return llvm.create_lljit_compiler(machine, use_jit_link=True, suppress_errors=True)


def load_objects(
    objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]
) -> tuple[dict[str, int], llvm.ResourceTracker]:
    """Links the objects. Returns each export's address, and what frees the code when it is dropped.

    They may use `imports`, and the libraries of this process. Anything else is a RuntimeError.
    """
    library, prefix = llvm.JITLibraryBuilder().add_current_process(), host().system.symbol_prefix
    for code in objects:
        library.add_object_img(code)
    for name in exports:
        library.export_symbol(prefix + name)
    for name, address in {**(_from_process(objects) if prefix else {}), **imports}.items():
        library.import_symbol(prefix + name, address)
    number = next(_NUMBERS)
    tracker = library.link(_jit(number // _LIBRARIES_IN_A_JIT), f"tedsl{number}")
    return {name: tracker[prefix + name] for name in exports}, tracker


def _from_process(objects: Sequence[bytes]) -> dict[str, int]:
    """What Mach-O objects need of this process. The JIT would not take the underscore off."""
    symbols = [each for code in objects for each in macho.read_symbols(Reader(io.BytesIO(code)))]
    names = {name for name, _ in symbols} - {name for name, at in symbols if at is not None}
    process = ctypes.CDLL(None)
    found = {name[1:]: getattr(process, name[1:], None) for name in names}
    return {name: address_of(function) for name, function in found.items() if function}


def address_of(function: Any) -> int:
    """Where a ctypes function is."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0
