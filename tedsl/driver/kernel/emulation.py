"""Calls a kernel for another ARM processor by running its real machine code in an emulator."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tedsl.backend.abi import ENTRY, TRAILER, Frame
from tedsl.backend.emulator import Executable, Region, UnknownInstruction
from tedsl.backend.linker import link_executable, object_from
from tedsl.driver.artifact import Artifact
from tedsl.errors import TargetError
from tedsl.files import scratch
from tedsl.target.systems import LINUX

_SERIAL_POOL = """
define i32 @tedsl_parallel(ptr %task, ptr %closure, WORD %begin, WORD %end, WORD %threads) #0 {
  %status = call i32 %task(ptr %closure, WORD %begin, WORD %end, WORD 0)
  ret i32 %status
}
"""
# The instructions of i8mm and bf16, which are newer than Unicorn's processor.
_TOO_NEW = re.compile(r"^\s+((?:s|u|us)mmla|usdot|sudot|bf(?:dot|mmla|mlal[bt]|cvtn?2?))\s", re.M)


class EmulatedMachine:
    """Runs each parallel loop serially. `on_block` is told the length of each block that runs."""

    def __init__(self, artifact: Artifact, on_block: Callable[[int], None] | None = None) -> None:
        compiled = self._compiled = artifact.compiled
        self._constants, self._signature = artifact.constants, artifact.signature
        self._on_block = on_block
        # The emulator loads ELF files, so code for a Mac is generated again from the same IR.
        target = compiled.target.on(LINUX)
        objects = [
            replace(compiled, target=target).object_code(),
            object_from(_SERIAL_POOL, target),
        ]
        with scratch() as folder:
            self._executable = Executable(link_executable(folder, objects, ENTRY, target))

    def run(self, frame: Frame) -> tuple[int, int]:
        parameters = self._signature.parameters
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
        regions = [
            *arguments.values(),
            Region("the constants", self._constants, False),
            Region("the workspace", _padded(frame.workspace), True),
            Region("the list of arguments", slots.view(np.uint8), True),
        ]
        *starts, constants, workspace, _ = self._executable.addresses(regions)
        addresses = dict(zip(arguments, starts, strict=True))
        pointers = [addresses[owners.get(at, at)] for at in tensors]
        slots[:] = [*pointers, *frame.words, constants, workspace, 1, 0, 0, 0]
        try:
            status = self._executable.run(regions, self._on_block)
        except UnknownInstruction as encoding:
            raise self._lacks(str(encoding)) from None
        return status, int(slots.view(np.int64)[-1])

    def _lacks(self, encoding: str) -> TargetError:
        names = sorted(set(_TOO_NEW.findall(self._compiled.assembly())))
        lacking = " and ".join(f"`{name}`" for name in names) or f"the instruction {encoding}"
        return TargetError(
            f"the emulator cannot run `{self._signature.name}`: it stopped at {lacking}",
            "it has neither i8mm nor bf16, so build for a CPU without them (-mcpu=cortex-a76)"
            if names
            else "that is a trap, a misaligned access or an instruction that it lacks",
            "to run this very code, export_library it and use the device or `qemu -cpu max`",
        )


def _padded(workspace: np.ndarray) -> np.ndarray:
    """A region ends at a page, so its start is only as aligned as its size."""
    return np.pad(workspace, (0, -workspace.size % 8))
