"""Lays out a kernel's constants in one block, running its set-up on this machine to fill it."""

from dataclasses import replace

import numpy as np

from tedsl.backend.abi import Frame, aligned_bytes
from tedsl.backend.compiler import Effort, compile_text
from tedsl.backend.module import emit_module
from tedsl.backend.native import load_by_jit
from tedsl.backend.threads import get_num_threads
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


def constant_offsets(program: Program) -> tuple[dict[Buffer, int], int]:
    """Where each constant that the kernel reads lies in the block, and the block's size."""
    offsets, size = {}, 0
    for buffer in program.memory.constants:
        offsets[buffer] = size
        size += typical_size(aligned(buffer.bytes))
    return offsets, size


def constant_block(program: Program) -> np.ndarray:
    offsets, size = constant_offsets(program)
    block = _allocated(size)
    block[:] = 0
    arrays = dict(program.constants)
    for buffer in (*program.constants, *program.precomputed):
        start, count = offsets.get(buffer), typical_size(buffer.bytes)
        if buffer not in arrays:
            arrays[buffer] = _allocated(count) if start is None else block[start : start + count]
        elif start is not None:
            block[start : start + count] = arrays[buffer].reshape(-1).view(np.uint8)
    if program.setup:
        _run_setup(program, arrays)
    return block


def _allocated(count: int) -> np.ndarray:
    try:
        return aligned_bytes(count)
    except MemoryError:
        raise LimitError(
            f"the stages that depend on constants alone need {count:,} bytes",
            "inline the largest, or attach it inside its consumer",
        ) from None


def _run_setup(program: Program, arrays: dict[Buffer, np.ndarray]) -> None:
    alone = replace(
        program,
        target=Target("llvm"),
        interface=Interface((), {}),
        nests=program.setup,
        setup=(),
        arguments={},
        preconditions=(),
        overwrites={},
    )
    alone = plan_memory(alone)
    module = emit_module(alone, list(arrays), {}, stands_in_for=program.target)
    longest = max(each.count("\n") for each in module.text.split("\ndefine "))
    effort = Effort.LEAST if longest < _UNOPTIMISED_LINES else Effort.SUPPORT
    code = compile_text(module.text, alone.target, effort=effort).objects()
    machine = load_by_jit(code, aligned_bytes(0))
    threads, plan = get_num_threads(), alone.memory
    workspace = _allocated(
        typical_size(index.add(aligned(plan.arena), index.mul(plan.worker, threads)))
    )
    status, position = machine.run(Frame(list(arrays.values()), [], workspace, threads))
    if status:
        raise BoundsError(
            module.messages[status - 1], f"the index was {position}", "correct the constant"
        )
