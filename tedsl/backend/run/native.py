"""Runs machine code on this processor: links it by JIT, and calls its entry."""

import ctypes
from collections.abc import Sequence

import numpy as np

from tedsl.backend.abi import ENTRY, INDEX_SLOT, Frame
from tedsl.backend.run.jit import address_of, load_objects
from tedsl.backend.run.pool import PARALLEL, process_pool
from tedsl.errors import IntrinsicError

# A CFUNCTYPE call releases the GIL.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_Tick = ctypes.CFUNCTYPE(None, ctypes.c_int32)


class NativeMachine:
    """`owner` is whatever keeps the code and the constants at these addresses alive."""

    def __init__(self, entry: int, constants: int, owner: object) -> None:
        self.entry, self.constants, self._owner = _Entry(entry), constants, owner

    def slots(self, frame: Frame, tick: int = 0) -> "ctypes.Array[ctypes.c_uint64]":
        pointers = [each.ctypes.data for each in frame.arrays]
        trailer = [self.constants, frame.workspace.ctypes.data, frame.threads, tick, 0, 0, 0]
        words = [*pointers, *frame.words, *trailer]
        return (ctypes.c_uint64 * len(words))(*words)

    def run(self, frame: Frame) -> tuple[int, int]:
        tick = frame.tick and _Tick(frame.tick)
        slots = self.slots(frame, address_of(tick) if tick else 0)
        if frame.tick:
            frame.tick(~0)
        return self.entry(slots), ctypes.c_int64(slots[INDEX_SLOT]).value


def load_by_jit(objects: Sequence[bytes], constants: np.ndarray) -> NativeMachine:
    is_parallel = any(PARALLEL.encode() in code for code in objects)
    imports = {PARALLEL: process_pool()} if is_parallel else {}
    try:
        addresses, library = load_objects(objects, [ENTRY], imports)
    except RuntimeError as error:
        raise IntrinsicError(
            "the kernel calls a function that nothing defines",
            str(error).strip(),
            'define it with pragma(axis, "import_llvm", text)',
        ) from None
    return NativeMachine(addresses[ENTRY], constants.ctypes.data, (library, constants))
