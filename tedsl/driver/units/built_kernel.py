"""The kernel that `build` returns."""

import functools
import os
from typing import Any

import numpy as np

from tedsl.backend.abi import Machine
from tedsl.backend.run.native import load_by_jit
from tedsl.driver import export
from tedsl.driver.artifact import Artifact
from tedsl.driver.cache.storing import pack, unpack
from tedsl.driver.kernel import Kernel
from tedsl.driver.kernel.emulation import emulate
from tedsl.errors import CallError


def _machine(artifact: Artifact) -> Machine:
    if artifact.compiled.target.is_foreign:
        return emulate(artifact)
    return load_by_jit(artifact.objects or artifact.compiled.objects(), artifact.constants)


class BuiltKernel(Kernel):
    """A kernel that still has its source, its memory plan and its remarks."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact.signature, functools.partial(_machine, artifact))
        self._artifact = artifact
        self.memory, self.remarks = artifact.memory, artifact.remarks
        if not self.target.is_foreign:
            self._ready_machine()

    def get_source(self, fmt: str = "ll") -> str:
        """The optimised LLVM IR (`ll`) or the assembly (`asm`)."""
        if isinstance(fmt, str) and fmt in ("ll", ""):
            return self._artifact.compiled.source()
        if isinstance(fmt, str) and fmt in ("asm", "s"):
            return self._artifact.compiled.assembly()
        raise CallError(f"there is no source in the format {fmt!r:.60}", 'ask for "ll" or "asm"')

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """Writes the kernel as an object (`.o`), assembly (`.s`) or LLVM IR (`.ll`)."""
        export.save(self._artifact, file_name, fmt)

    def export_library(self, file_name: str | os.PathLike[str]) -> None:
        """Writes a shared library for the kernel's target, and its C header beside it."""
        export.export_library(self._artifact, file_name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pack(self._artifact), self._artifact.constants)


def _unpickle(description: bytes, constants: np.ndarray) -> BuiltKernel:
    return BuiltKernel(unpack(description, constants))


def artifact_of(kernel: object) -> Artifact:
    if not isinstance(kernel, BuiltKernel):
        raise CallError(f"{kernel!r:.60} has no source", "pass a kernel that tedsl.build returned")
    return kernel._artifact
