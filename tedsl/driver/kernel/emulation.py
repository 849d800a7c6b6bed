"""Calls a kernel for another ARM processor by running its real machine code in an emulator."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tedsl.backend.abi import ENTRY, INDEX_SLOT, TRAILER, Frame
from tedsl.backend.compile.linker import link_executable, object_from
from tedsl.backend.objects import elf
from tedsl.backend.objects.image import Reader
from tedsl.backend.run.emulator import Executable, Region, UnknownInstruction
from tedsl.driver.artifact import Artifact
from tedsl.driver.signature import Refusal, Signature
from tedsl.errors import TargetError
from tedsl.support.files import scratch
from tedsl.target import Target
from tedsl.target.systems import LINUX

_RUN_TIME = """
define i32 @tedsl_parallel(ptr %task, ptr %closure, WORD %begin, WORD %end, WORD %threads) #0 {
  %status = call i32 %task(ptr %closure, WORD %begin, WORD %end, WORD 0)
  ret i32 %status
}

; Never called, since a kernel that is lent a heap allocates from that.
define weak i32 @posix_memalign(ptr %place, WORD %alignment, WORD %bytes) #0 {
  ret i32 12
}
define weak void @free(ptr %memory) #0 {
  ret void
}
"""
# The heaps that a call is tried with, until one is large enough.
_HEAP_BYTES = (2**12, 2**22, 2**26, 2**30)


def emulate(artifact: Artifact, on_block: Callable[[int], None] | None = None) -> "EmulatedMachine":
    """`on_block` is told the length of each block of instructions that runs."""
    # The linker makes executables only for Linux, so a Mac's code is generated again from its IR.
    compiled = replace(artifact.compiled, target=artifact.compiled.target.on(LINUX))
    objects = [*compiled.objects(), object_from(_RUN_TIME, compiled.target)]
    with scratch() as folder:
        reader = Reader(io.BytesIO(link_executable(folder, objects, ENTRY, compiled.target)))
    header = elf.read_header(reader)
    executable = Executable(header.bits, elf.read_loaded(reader))
    parts = artifact.signature, executable, header.entry, artifact.constants
    return EmulatedMachine(*parts, on_block)


@dataclass(frozen=True, eq=False)
class EmulatedMachine:
    """Runs each parallel loop serially. `constants` is the block, or its address."""

    signature: Signature
    executable: Executable
    entry: int
    constants: np.ndarray | int
    on_block: Callable[[int], None] | None = None

    def run(self, frame: Frame) -> tuple[int, int]:
        for size in _HEAP_BYTES:
            status, position = self._run(frame, np.empty(size, np.uint8))
            if status != Refusal.NO_MEMORY:
                break
        return status, position

    def _run(self, frame: Frame, heap: np.ndarray) -> tuple[int, int]:
        parameters = self.signature.parameters
        tensors = [at for at, each in enumerate(parameters) if each.role != "scalar"]
        # A donated input is its output's memory.
        owners = {each.donor: at for at, each in enumerate(parameters)}
        arguments = {
            at: Region(
                f"`{parameters[at].name}`",
                array.reshape(-1).view(np.uint8),
                parameters[at].role == "output",
            )
            for at, array in zip(tensors, frame.arrays, strict=True)
            if at not in owners
        }
        slots = np.zeros(len(tensors) + len(frame.words) + len(TRAILER), np.uint64)
        block = np.empty(0, np.uint8) if isinstance(self.constants, int) else self.constants
        regions = [
            *arguments.values(),
            Region("the constants", block, False),
            Region("the workspace", _padded(frame.workspace), True),
            Region("the heap", heap, True),
            Region("the list of arguments", slots.view(np.uint8), True),
        ]
        *starts, constants, workspace, lent, _ = self.executable.addresses(regions)
        constants = self.constants if isinstance(self.constants, int) else constants
        addresses = dict(zip(arguments, starts, strict=True))
        pointers = [addresses[owners.get(at, at)] for at in tensors]
        slots[:] = [*pointers, *frame.words, constants, workspace, 1, 0, 0, 0, lent]
        word = f"u{Target(self.signature.target).architecture.pointer_bits // 8}"
        heap.view(word)[:2] = lent + 16, lent + heap.size
        try:
            status = self.executable.run(self.entry, regions, self.on_block)
        except UnknownInstruction as encoding:
            raise self._lacks(str(encoding)) from None
        return (status + 2**31) % 2**32 - 2**31, int(slots.view(np.int64)[INDEX_SLOT])

    def _lacks(self, encoding: str) -> TargetError:
        return TargetError(
            f"cannot emulate `{self.signature.name}`: it stopped at the instruction {encoding}",
            "that is a trap, a misaligned access or an instruction that it lacks",
            "to run this very code, export_library it and use the device or `qemu -cpu max`",
        )


def _padded(workspace: np.ndarray) -> np.ndarray:
    """A region ends at a page, so its start is only as aligned as its size."""
    return np.pad(workspace, (0, -workspace.size % 8))
