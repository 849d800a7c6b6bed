"""Loads object code into this process.

LLVM's older linker, RuntimeDyld, puts an object's sections wherever there is room, and aborts if
they end up too far apart. JITLink keeps them together, and calls what is far away through stubs.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from tedsl.backend.compiler import target_machine
from tedsl.target import Target

# A JIT takes 150 KB, and keeps a little of every library that it has held. So each takes only this
# many libraries, and is freed with the last of them.
_LIBRARIES_IN_A_JIT = 32
_NUMBERS = itertools.count()


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> llvm.LLJIT:
    machine = target_machine(Target("llvm"))
    return llvm.create_lljit_compiler(machine, use_jit_link=True, suppress_errors=True)


def load_objects(
    objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]
) -> llvm.ResourceTracker:
    """Links the objects. The result gives each export's address, and frees the code when dropped.

    They may use `imports`, and the libraries of this process. Anything else is a RuntimeError.
    """
    library = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        library.add_object_img(code)
    for name in exports:
        library.export_symbol(name)
    for name, address in imports.items():
        library.import_symbol(name, address)
    number = next(_NUMBERS)
    return library.link(_jit(number // _LIBRARIES_IN_A_JIT), f"tedsl{number}")
