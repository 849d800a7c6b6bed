"""Lays out a kernel's constants in one block, running its set-up on this machine to fill it."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tedsl.backend.abi import Frame, aligned_bytes
from tedsl.backend.compile.compiler import Effort, compile_text
from tedsl.backend.emit.module import Module, emit_module
from tedsl.backend.run.native import load_by_jit
from tedsl.backend.run.threads import get_num_threads
from tedsl.driver.artifact import Expansion, Setup
from tedsl.errors import BoundsError, LimitError
from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.lower.interface import Interface
from tedsl.lower.memory.packing import aligned, typical_size
from tedsl.lower.memory.plan import plan_memory
from tedsl.lower.program import Program
from tedsl.target import Target

# Unoptimised code may give every value a place on the stack, which a long function would overflow.
_UNOPTIMISED_LINES = 2000
# A library holds the declared constants in place of the block, if the block is this many times
# their size and this many bytes more.
_EXPANSION_FACTOR, _EXPANSION_BYTES = 1.15, 2**17


def constant_offsets(program: Program) -> tuple[dict[Buffer, int], int]:
    """Where each constant that the kernel reads lies in the block, and the block's size."""
    return _laid_out(program.memory.constants, 0)


def _laid_out(buffers: Iterable[Buffer], end: int) -> tuple[dict[Buffer, int], int]:
    offsets = {}
    for buffer in buffers:
        offsets[buffer] = end
        end += typical_size(aligned(buffer.bytes))
    return offsets, end


def constant_block(program: Program) -> tuple[np.ndarray, Expansion | None]:
    """With an expansion, the declared constants follow those that the kernel reads."""
    offsets, size = constant_offsets(program)
    sources, whole = _laid_out(program.constants, size)
    expands = size > _EXPANSION_FACTOR * (whole - size) + _EXPANSION_BYTES
    block = _allocated(whole if expands else size)
    block[:] = 0
    arrays = dict(program.constants)
    for buffer, start in (*offsets.items(), *(sources.items() if expands else ())):
        place = block[start : start + typical_size(buffer.bytes)]
        if buffer in program.constants:
            place[:] = program.constants[buffer].reshape(-1).view(np.uint8)
        arrays.setdefault(buffer, place)
    if not program.setup:
        return block, None
    unread = [each for each in program.precomputed if each not in arrays]
    arrays |= {each: _allocated(typical_size(each.bytes)) for each in unread}
    setup = _Setup(program, list(arrays), Target("llvm"))
    setup.run(list(arrays.values()))
    if not expands:
        return block, None
    if program.target != setup.target:
        setup = _Setup(program, list(arrays), program.target)
    spare, end = _laid_out(unread, size)
    places = offsets | spare
    pointers = [(True, sources[x] - size) if x in sources else (False, places[x]) for x in arrays]
    return block, Expansion(
        [Setup(setup.module.text, pointers)],
        [
            (sources[each] - size, start, typical_size(aligned(each.bytes)))
            for each, start in offsets.items()
            if each in sources
        ],
        sources_start=size,
        block_bytes=end,
        workspace_bytes=setup.workspace_bytes(1),
    )


def _allocated(count: int) -> np.ndarray:
    try:
        return aligned_bytes(count)
    except MemoryError:
        raise LimitError(
            f"the stages that depend on constants alone need {count:,} bytes",
            "inline the largest, or attach it inside its consumer",
        ) from None


class _Setup:
    """The stages that depend on constants alone, as a kernel with a pointer for each buffer."""

    def __init__(self, program: Program, buffers: list[Buffer], target: Target) -> None:
        alone = replace(
            program,
            target=target,
            interface=Interface((), {}),
            nests=program.setup,
            setup=(),
            arguments={},
            preconditions=(),
            overwrites={},
        )
        alone = plan_memory(alone)
        self.target, self._plan = target, alone.memory
        self.module: Module = emit_module(alone, buffers, {}, stands_in_for=program.target)

    def workspace_bytes(self, threads: int) -> int:
        plan = self._plan
        return typical_size(index.add(aligned(plan.arena), index.mul(plan.worker, threads)))

    def run(self, arrays: list[np.ndarray]) -> None:
        text, threads = self.module.text, get_num_threads()
        longest = max(each.count("\n") for each in text.split("\ndefine "))
        effort = Effort.LEAST if longest < _UNOPTIMISED_LINES else Effort.SUPPORT
        code = compile_text(text, self.target, effort=effort).objects()
        frame = Frame(arrays, [], _allocated(self.workspace_bytes(threads)), threads)
        status, position = load_by_jit(code, aligned_bytes(0)).run(frame)
        if status:
            raise BoundsError(
                self.module.messages[status - 1],
                f"the index was {position}",
                "correct the constant",
            )
