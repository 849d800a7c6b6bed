"""Runs an ARM library's own machine code in the emulator.

The library is placed at address 0, so nothing in it needs relocating. On one thread, a kernel calls
nothing in the C library.
"""

from typing import BinaryIO

import numpy as np

from tedsl.backend.objects import elf, macho
from tedsl.backend.objects.image import Reader
from tedsl.backend.run.emulator import Executable, Region
from tedsl.driver.kernel.emulation import EmulatedMachine
from tedsl.driver.library.manifest import (
    CONSTANTS_SUFFIX,
    ENTRY_SUFFIX,
    EXPAND_SUFFIX,
    Manifest,
    Unreadable,
)
from tedsl.target import Target


def emulated_library(file: BinaryIO, manifest: Manifest) -> EmulatedMachine:
    signature, reader = manifest.signature, Reader(file)
    target = Target(signature.target)
    kind = elf if target.system.object_format == "elf" else macho
    executable = Executable(target.architecture.pointer_bits, kind.read_loaded(reader))
    symbols = kind.read_exports(reader)

    def address(suffix: str) -> int:
        if (name := target.system.symbol_prefix + signature.name + suffix) not in symbols:
            raise Unreadable(f"it lacks the function `{signature.name}`", "export it again")
        return symbols[name]

    size = manifest.scratch + -manifest.scratch % 64
    scratch = [Region("the workspace", np.empty(size or 64, np.uint8), True)]
    if manifest.scratch:
        executable.run(address(EXPAND_SUFFIX), scratch)
    constants = executable.run(address(CONSTANTS_SUFFIX), scratch)
    return EmulatedMachine(signature, executable, address(ENTRY_SUFFIX), constants)
