"""Runs machine code on this processor: links it by JIT, and calls its entry."""

import ctypes
import functools
import itertools
import threading

import llvmlite.binding as llvm
import numpy as np

from tedsl.backend.abi import ENTRY, Frame
from tedsl.backend.compiler import Compiled, compile_text, target_machine
from tedsl.backend.pool import pool_source
from tedsl.errors import IntrinsicError
from tedsl.target import Target

# A CFUNCTYPE call releases the GIL.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_Tick = ctypes.CFUNCTYPE(None, ctypes.c_int32)
_LINKING = threading.RLock()
_LIBRARY_NUMBERS = itertools.count()


class NativeMachine:
    """`owner` is whatever keeps the code and the constants at these addresses alive."""

    def __init__(self, entry: int, constants: int, owner: object) -> None:
        self.entry, self.constants, self._owner = _Entry(entry), constants, owner

    def slots(self, frame: Frame, tick: int = 0) -> "ctypes.Array[ctypes.c_uint64]":
        pointers = [each.ctypes.data for each in frame.arrays]
        trailer = [self.constants, frame.workspace.ctypes.data, frame.threads, tick, 0, 0]
        words = [*pointers, *frame.words, *trailer]
        return (ctypes.c_uint64 * len(words))(*words)

    def run(self, frame: Frame) -> tuple[int, int]:
        tick = frame.tick and _Tick(frame.tick)
        slots = self.slots(frame, ctypes.cast(tick, ctypes.c_void_p).value or 0 if tick else 0)
        return self.entry(slots), ctypes.c_int64(slots[-1]).value


@functools.cache
def _jit() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(target_machine(Target("llvm")), suppress_errors=True)


def _link(code: bytes, symbol: str, imports: dict[str, int]) -> llvm.ResourceTracker:
    library = (
        llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
    )
    for name, address in imports.items():
        library.import_symbol(name, address)
    return library.link(_jit(), f"tedsl{next(_LIBRARY_NUMBERS)}")


@functools.cache
def _pool() -> int:
    """The address of `tedsl_parallel`. Its threads never end, so its code is never unloaded."""
    target = Target("llvm")
    tracker = _link(
        compile_text(pool_source(target), target, optimise=False).object_code(),
        "tedsl_parallel",
        {},
    )
    address: int = tracker["tedsl_parallel"]
    tracker.detach()
    return address


def load_by_jit(compiled: Compiled, constants: np.ndarray) -> NativeMachine:
    code = compiled.object_code()
    with _LINKING:
        imports = {"tedsl_parallel": _pool()} if b"tedsl_parallel" in code else {}
        try:
            tracker = _link(code, ENTRY, imports)
        except RuntimeError as error:
            raise IntrinsicError(
                "the kernel calls a function that nothing defines",
                str(error).strip(),
                'define it with pragma(axis, "import_llvm", text)',
            ) from None
    return NativeMachine(tracker[ENTRY], constants.ctypes.data, (tracker, constants))
