"""Runs an ARMv7 or AArch64 executable in Unicorn.

Each call gets a processor and an address space of its own, and shares only the executable. There,
every region ends at an unmapped gap, so that a stray access stops the call and can be named.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl.backend.abi import aligned_bytes
from tedsl.backend.compile.background import in_background
from tedsl.backend.compile.linker import from_extra
from tedsl.backend.objects.image import Loaded
from tedsl.backend.run.newer_instructions import carried_out
from tedsl.errors import CallError, IntrinsicError

_PURPOSE = "running ARM code on this machine"
_PAGE = 4096
_STACK_BYTES = 2**23
_WIDEST_GAP = 2**26
# Fills a region's first page up to its first byte. No gap can catch a write there; this does.
_CANARY = 0xA5
_INSTRUCTION_BYTES = 4


@dataclass(frozen=True)
class Region:
    """Bytes that the code may use. Those of a writable one are updated when the call succeeds."""

    name: str
    data: np.ndarray
    writable: bool


class UnknownInstruction(Exception):
    """The processor stopped at an instruction with this encoding."""

    def __init__(self, encoding: int) -> None:
        super().__init__(f"{encoding:#010x}")


class Executable:
    """Code at the addresses that it was linked for. Its own variables last from call to call."""

    def __init__(self, bits: int, segments: Sequence[Loaded]) -> None:
        self._unicorn, self._bits = from_extra("unicorn", _PURPOSE), bits
        self._segments: list[tuple[int, int, np.ndarray]] = []
        for each in (each for each in segments if each.size):
            skip, access = each.address % _PAGE, self._unicorn.UC_PROT_READ
            pages = aligned_bytes(_whole_pages(skip + each.size), _PAGE)
            pages[:] = 0
            pages[skip : skip + len(each.data)] = np.frombuffer(each.data, np.uint8)
            access |= self._unicorn.UC_PROT_EXEC * each.is_executable
            access |= self._unicorn.UC_PROT_WRITE * each.is_writable
            self._segments.append((each.address - skip, access, pages))
        # The regions lie above this address, and a call returns to it.
        self._end = _whole_pages(max(each.address + each.size for each in segments)) + _WIDEST_GAP

    def addresses(self, regions: Sequence[Region]) -> list[int]:
        """Where `run` puts each region. That depends only on the sizes of it and those before."""
        return self._layout([each.data.size for each in regions], len(regions))

    def _layout(self, sizes: Sequence[int], count: int) -> list[int]:
        top = 2**32 if self._bits == 32 else 2**40
        # On ARMv7 the gaps together take at most a quarter of the address space.
        gap = min(_WIDEST_GAP, _whole_pages(top // 4 // (count + 1)))
        starts, end = [], self._end
        for size in sizes:
            end += gap + _whole_pages(size)
            starts.append(end - size)
        if end >= top:
            raise CallError(
                f"the call's {sum(sizes):,} bytes do not fit a {self._bits}-bit address space",
                "use smaller sizes",
            )
        return starts

    def run(
        self, entry: int, regions: Sequence[Region], on_block: Callable[[int], None] | None = None
    ) -> int:
        """Calls the function at `entry` with the last region's address, and returns its result.

        `on_block` is told the number of instructions in each straight run of them.
        """
        unicorn, processor = self._unicorn, self._processor()
        stack = Region("the stack", np.empty(_STACK_BYTES, np.uint8), True)
        everything = [*regions, stack]
        starts = self._layout([each.data.size for each in everything], len(regions))
        pages = [_pages(each.data) for each in regions] + [aligned_bytes(_STACK_BYTES, _PAGE)]
        for region, start, block in zip(everything, starts, pages, strict=True):
            access = unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE * region.writable
            if block.size:
                processor.mem_map_ptr(start - start % _PAGE, block.size, access, block.ctypes.data)
        argument, pointer, link, counter = self._registers()
        processor.reg_write(argument, starts[-2])
        processor.reg_write(pointer, starts[-1] + _STACK_BYTES)
        processor.reg_write(link, self._end)
        strays: list[tuple[int, int]] = []
        # A hook refers to its processor, which would then wait for the cycle collector.
        with ExitStack() as hooks:
            note = lambda _, access, address, *rest: strays.append((access, address))
            hooks.callback(
                processor.hook_del, processor.hook_add(unicorn.UC_HOOK_MEM_INVALID, note)
            )
            if on_block:
                count = lambda _, address, size, data: on_block(size // _INSTRUCTION_BYTES)
                hooks.callback(processor.hook_del, processor.hook_add(unicorn.UC_HOOK_BLOCK, count))
            trap = lambda *_: self._step_over(processor) or processor.emu_stop()
            if self._bits == 64:
                hooks.callback(processor.hook_del, processor.hook_add(unicorn.UC_HOOK_INTR, trap))
            with suppress(unicorn.UcError):
                _run_interruptibly(processor, entry, self._end)
            if not strays and processor.reg_read(counter) != self._end:
                raise UnknownInstruction(self._next_instruction(processor))
        for region, start, block in zip(regions, starts, pages, strict=False):
            spoilt = np.flatnonzero(block[: block.size - region.data.size] != _CANARY)
            if spoilt.size:
                strays.append((unicorn.UC_MEM_WRITE_PROT, start - start % _PAGE + int(spoilt[0])))
        if strays:
            raise self._stray(*strays[0], everything, starts)
        for region, block in zip(regions, pages, strict=False):
            if region.writable:
                region.data[:] = block[block.size - region.data.size :]
        return int(processor.reg_read(argument))

    def _next_instruction(self, processor: Any) -> int:
        place = processor.reg_read(self._registers()[-1])
        return int.from_bytes(processor.mem_read(place, _INSTRUCTION_BYTES), "little")

    def _step_over(self, processor: Any) -> bool:
        """Carries out the instruction that Unicorn has stopped at, if it is only too new."""
        first, counter = self._unicorn.arm64_const.UC_ARM64_REG_Q0, self._registers()[-1]
        read = lambda number: processor.reg_read(first + number).to_bytes(16, "little")
        if outcome := carried_out(self._next_instruction(processor), read):
            processor.reg_write(first + outcome[0], int.from_bytes(outcome[1], "little"))
            processor.reg_write(counter, processor.reg_read(counter) + _INSTRUCTION_BYTES)
        return outcome is not None

    def _registers(self) -> list[int]:
        """The first argument and result, the stack pointer, the return address, the counter."""
        if self._bits == 32:
            names = ("R0", "SP", "LR", "PC")
            return [getattr(self._unicorn.arm_const, f"UC_ARM_REG_{name}") for name in names]
        names = ("X0", "SP", "LR", "PC")
        return [getattr(self._unicorn.arm64_const, f"UC_ARM64_REG_{name}") for name in names]

    def _processor(self) -> Any:
        """One with its vector unit switched on and the executable loaded."""
        unicorn = self._unicorn
        if self._bits == 32:
            names = unicorn.arm_const
            processor = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_ARM, names.UC_CPU_ARM_MAX)
            switches = {names.UC_ARM_REG_C1_C0_2: 0xF << 20, names.UC_ARM_REG_FPEXC: 1 << 30}
        else:
            names = unicorn.arm64_const
            model = names.UC_CPU_ARM64_MAX
            processor = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM, model)
            switches = {names.UC_ARM64_REG_CPACR_EL1: 3 << 20}
        # By default each processor reserves a gigabyte for translated code.
        processor.ctl_set_tcg_buffer_size(2**26)
        for register, value in switches.items():
            processor.reg_write(register, value)
        for address, access, pages in self._segments:
            processor.mem_map_ptr(address, pages.size, access, pages.ctypes.data)
        return processor

    def _stray(
        self, access: int, address: int, regions: Sequence[Region], starts: Sequence[int]
    ) -> IntrinsicError:
        unicorn = self._unicorn
        verb = "jumped to"
        if access in (unicorn.UC_MEM_WRITE_UNMAPPED, unicorn.UC_MEM_WRITE_PROT):
            verb = "wrote"
        elif access in (unicorn.UC_MEM_READ_UNMAPPED, unicorn.UC_MEM_READ_PROT):
            verb = "read"
        region, offset = min(
            ((each, address - start) for each, start in zip(regions, starts, strict=True)),
            key=lambda pair: max(-pair[1], pair[1] - pair[0].data.size),
        )
        size = region.data.size
        why = "which is read-only" if 0 <= offset < size else f"which has {size:,} bytes"
        return IntrinsicError(
            f"the kernel {verb} byte {offset:,} of {region.name}, {why}",
            "check the offsets, strides and vector widths in its intrinsics' bodies",
        )


def _run_interruptibly(processor: Any, entry: int, end: int) -> None:
    """Python handles Ctrl-C only between its own instructions, so another thread does the work."""
    with in_background([lambda: processor.emu_start(entry, end)], 1) as (running,):
        try:
            running.result()
        finally:
            # A processor that has not started yet does not hear the first request to stop.
            while not running.cancel() and not running.done():
                processor.emu_stop()
                wait([running], timeout=0.01)


def _whole_pages(size: int) -> int:
    return size + -size % _PAGE


def _pages(data: np.ndarray) -> np.ndarray:
    """A copy that ends where a page does."""
    block = aligned_bytes(_whole_pages(data.size), _PAGE)
    block[: block.size - data.size] = _CANARY
    block[block.size - data.size :] = data
    return block
