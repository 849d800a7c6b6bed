"""Gives every intermediate a home and an offset: in an output not yet written, or in the arena."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tedsl.ir import index
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Expr
from tedsl.lower.memory.check import check_plan
from tedsl.lower.memory.liveness import kept_until_written, lifetimes, shared_arrays
from tedsl.lower.memory.packing import (
    Block,
    Chain,
    Home,
    aligned,
    is_at_most,
    largest,
    live_bytes,
    pack_arena,
    typical_size,
)
from tedsl.lower.memory.report import MemoryPlan, Placement
from tedsl.lower.program import Nest, Program
from tedsl.support.limits import STACK_BUFFER_BYTES, STACK_BYTES


@dataclass(frozen=True)
class Temporaries:
    placements: list[Placement]
    arena: Expr
    in_arena: list[Chain]
    overwrites: dict[Buffer, tuple[Buffer, ...]]


@dataclass
class Scratch:
    """The buffers that one nest allocates: a thread's own, and those that go in the arena."""

    placements: list[Placement] = field(default_factory=list)
    shared: list[Buffer] = field(default_factory=list)
    stack: int = 0
    worker: Expr = index.ZERO


def plan_memory(program: Program) -> Program:
    scratch = [scratch_of(nest, position) for position, nest in enumerate(program.nests)]
    inner = {buffer: position for position, each in enumerate(scratch) for buffer in each.shared}
    temporaries = place_temporaries(program, inner, thorough=True)
    read = {each for nest in program.nests for each in nest.summary.reads}
    views = [each for each in program.storage.values() if each.window is not None]
    shared = shared_arrays(program)
    plan = MemoryPlan(
        buffers=(*temporaries.placements, *(own for each in scratch for own in each.placements)),
        stage_names=tuple(nest.name for nest in program.nests),
        views=tuple((each.buffers[0], each.home().base) for each in views),
        arguments=tuple(each for each in program.arguments.values() if each not in shared),
        constants=tuple(
            each for each in (*program.constants, *program.precomputed) if each in read
        ),
        arena=temporaries.arena,
        worker=largest(each.worker for each in scratch),
        thread=largest(index.add(each.worker, each.stack) for each in scratch),
        live=tuple(live_bytes(temporaries.in_arena, lambda block: block.size)),
    )
    # A permission that went unused is dropped, so that the back end can call the two `noalias`.
    planned = replace(program, plan=plan, overwrites=temporaries.overwrites)
    check_plan(planned)
    return planned


def scratch_of(nest: Nest, position: int) -> Scratch:
    allocations = nest.summary.allocations
    # Unrolling and tile tests repeat an allocation, and each copy may get its own part of a frame.
    copies = Counter(each.buffer for each in allocations)
    threaded = {each.buffer for each in allocations if each.is_in_parallel}
    found, frame = Scratch(), 0
    for buffer in sorted(copies, key=lambda each: typical_size(each.bytes)):
        size = index.constant(buffer.bytes)
        is_small = size is not None and size <= STACK_BUFFER_BYTES
        if size is not None and is_small and frame + size * copies[buffer] <= STACK_BYTES:
            offset = index.lift(found.stack)
            found.placements.append(Placement(buffer, "stack", offset, position, position))
            frame, found.stack = frame + size * copies[buffer], found.stack + size
        elif buffer in threaded:
            found.placements.append(Placement(buffer, "worker", found.worker, position, position))
            found.worker = aligned(index.add(found.worker, index.maximum(buffer.bytes, 0)))
        else:
            found.shared.append(buffer)
    return found


def place_temporaries(
    program: Program, inner: Mapping[Buffer, int], thorough: bool = False
) -> Temporaries:
    """Places the buffers that nests share, and those in `inner` that live within one nest."""
    live = lifetimes([program.footprint(nest) for nest in program.nests])
    live |= {buffer: (position, position) for buffer, position in inner.items()}
    end, shared = len(program.nests), shared_arrays(program)
    outputs = [program.arguments[each] for each in program.interface.outputs]
    outputs = [each for each in outputs if each in live]
    fixed, kept = program.fixed, kept_until_written(program)
    blocks = {each: Block(each, each.bytes, *live[each]) for each in live if each not in fixed}
    homes = {each: Home(each.bytes, each.dtype.bytes) for each in outputs}
    for output in outputs:
        if output in shared:
            last = live.get(shared[output], (0, -1))[1]
            last = max(last, live[output][0] - 1) if output in kept else last
            homes[output].admit([Block(output, output.bytes, -1, last)], 0)
        blocks[output] = Block(output, output.bytes, live[output][0], end)

    placements: list[Placement] = []

    def settle(chain: Chain, home: Buffer, offset: index.Index) -> None:
        homes[home].admit(chain, offset)
        moved = (block for block in chain if block.buffer is not home)
        placements.extend(
            Placement(each.buffer, home, index.lift(offset), each.first, each.last)
            for each in moved
        )

    chains = _chains(blocks, program.overwrites)
    free: list[Chain] = []
    for chain in chains:
        if chain[-1].buffer in homes:
            # As much of the chain as fits runs in the output itself.
            home, count = chain[-1].buffer, 1
            while count < len(chain) and homes[home].room_for([chain[-count - 1]]) == 0:
                count += 1
            settle(chain[-count:], home, 0)
            chain = chain[:-count]
        if chain:
            free.append(chain)
    in_arena: list[Chain] = []
    smallest_first = sorted(outputs, key=lambda each: typical_size(each.bytes))
    for chain in sorted(free, key=lambda each: -max(typical_size(block.size) for block in each)):
        early = (each for each in smallest_first if chain[-1].last < live[each][0])
        rooms = ((home, _room_in(homes[home], chain)) for home in early)
        home_and_offset = next(
            ((home, offset) for home, offset in rooms if offset is not None), None
        )
        if home_and_offset is None:
            in_arena.append(chain)
        else:
            settle(chain, *home_and_offset)
    offsets, arena = pack_arena(in_arena, thorough)
    placements += [
        Placement(block.buffer, "workspace", offsets[block.buffer], block.first, block.last)
        for chain in in_arena
        for block in chain
    ]
    links = (pair for chain in chains for pair in itertools.pairwise(chain))
    return Temporaries(placements, arena, in_arena, {b.buffer: (a.buffer,) for a, b in links})


def _room_in(home: Home, chain: Chain) -> index.Index | None:
    offset = home.room_for(chain)
    is_symbolic = home.capacity is not None and home.capacity.free
    return home.symbolic_room_for(chain) if offset is None and is_symbolic else offset


def _chains(
    blocks: Mapping[Buffer, Block], overwrites: Mapping[Buffer, tuple[Buffer, ...]]
) -> list[Chain]:
    """Links each block to one that it may overwrite: one of its own size if there is one."""
    ending_in: dict[Buffer, list[Block]] = {}
    for block in sorted(blocks.values(), key=lambda each: each.first):
        sources = [
            each
            for each in overwrites.get(block.buffer, ())
            if each in ending_in and blocks[each].first < blocks[each].last == block.first
        ]
        sources.sort(
            key=lambda each: (not is_at_most(each.bytes, block.size), -typical_size(each.bytes))
        )
        chain = ending_in.pop(sources[0]) if sources else []
        chain.append(block)
        ending_in[block.buffer] = chain
    return list(ending_in.values())
