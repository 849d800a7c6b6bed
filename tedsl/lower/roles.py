"""Tells each nest what the others ask of it, so that it can be lowered without them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tedsl.ir.buffer import Buffer
from tedsl.lower.memory.liveness import predecessors, shared_arrays
from tedsl.lower.program import Nest, Program, Role


def assign_roles(program: Program) -> Program:
    footprints = [program.footprint(each) for each in program.all_nests]
    # Sets of nests are the bits of integers.
    readers: dict[Buffer, int] = defaultdict(int)
    writers: dict[Buffer, int] = defaultdict(int)
    for at, footprint in enumerate(footprints):
        for users, buffers in ((readers, footprint.reads), (writers, footprint.writes)):
            for buffer in buffers:
                users[buffer] |= 1 << at
    earlier, later = _closures(predecessors(footprints, {}))
    fixed, donated = program.fixed, shared_arrays(program)
    arguments, has_outputs = set(program.arguments.values()), bool(program.interface.outputs)

    def with_role(at: int, nest: Nest) -> Nest:
        writes = list(dict.fromkeys(footprints[at].writes))
        firsts = [x for x in writes if not writers[x] & earlier[at] and at >= len(program.setup)]
        lasts = [x for x in footprints[at].reads if x not in fixed and not readers[x] & later[at]]
        role = Role(
            unread=tuple(x for x in writes if has_outputs and not (readers[x] or x in fixed)),
            shared=tuple(x for x in writes if x in arguments or writers[x] != 1 << at),
            donated=tuple((x, donated[x]) for x in writes if x in donated),
            questions=tuple((written, source) for written in firsts for source in lasts),
        )
        return replace(nest, role=role)

    nests = tuple(with_role(at, nest) for at, nest in enumerate(program.all_nests))
    return replace(program, setup=nests[: len(program.setup)], nests=nests[len(program.setup) :])


def _closures(before: Sequence[set[int]]) -> tuple[list[int], list[int]]:
    """For each nest, all that must run before it, and all that must run after."""
    earlier, later = [0] * len(before), [0] * len(before)
    for at, direct in enumerate(before):
        for each in direct:
            earlier[at] |= earlier[each] | 1 << each
    for at in reversed(range(len(before))):
        for each in before[at]:
            later[each] |= later[at] | 1 << at
    return earlier, later
