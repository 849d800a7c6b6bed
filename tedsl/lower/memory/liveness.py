"""When each buffer is in use, and which nests must run before which."""

from collections.abc import Sequence

from tedsl.compute.tensor import Tensor
from tedsl.ir.buffer import Buffer
from tedsl.lower.program import Footprint, Program


def lifetimes(footprints: Sequence[Footprint]) -> dict[Buffer, tuple[int, int]]:
    """The first and last position at which each buffer is touched."""
    live: dict[Buffer, tuple[int, int]] = {}
    for position, footprint in enumerate(footprints):
        for buffer in (*footprint.reads, *footprint.writes):
            live[buffer] = live.get(buffer, (position,))[0], position
    return live


def shared_arrays(program: Program) -> dict[Buffer, Buffer]:
    """For each donated output, the input whose array it is."""
    buffers = program.arguments
    return {
        buffers[output]: buffers[source] for output, source in program.interface.donated.items()
    }


def partly_written(program: Program) -> set[Buffer]:
    """The donated outputs of externs. Any element of one may be left as the input had it."""
    return {program.arguments[each] for each in program.interface.donated if each.op.is_opaque}


def kept_until_written(program: Program) -> set[Buffer]:
    """Those, and the ones computed from their donors, whose code may skip what stays the same."""
    found = partly_written(program)
    for output, donor in program.interface.donated.items():
        read, pending = set[Tensor](), list(output.op.input_tensors)
        while pending:
            if (tensor := pending.pop()) not in read:
                read.add(tensor)
                stored = program.storage.get(tensor.op)
                pending += tensor.op.input_tensors if stored is None or stored.window else ()
        found |= {program.arguments[output]} if donor in read else set()
    return found


def predecessors(footprints: Sequence[Footprint], shared: dict[Buffer, Buffer]) -> list[set[int]]:
    """The positions that each must follow: those that it shares a buffer with, where one writes.

    Whoever writes a buffer in `shared` must also follow every reader of the input that it replaces.
    """
    before: list[set[int]] = [set() for _ in footprints]
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = {}
    for position, footprint in enumerate(footprints):
        before[position].update(
            writer[each] for each in (*footprint.reads, *footprint.writes) if each in writer
        )
        for buffer in footprint.reads:
            readers.setdefault(buffer, []).append(position)
        writer.update(dict.fromkeys(footprint.writes, position))
    for position, footprint in enumerate(footprints):
        for buffer in footprint.writes:
            if buffer in shared:
                before[position].update(set(readers.get(shared[buffer], ())) - {position})
    return before
