"""Makes it safe for a donated output to share its input's array.

An update runs in place if every other reader of the input can go first and the update itself
reads nothing that it has overwritten. Otherwise it is computed aside, and copied in afterwards.
What an extern does not write keeps the input's values either way.
"""

import graphlib
from dataclasses import replace

from tedsl.ir import index
from tedsl.ir import stmt as s
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Load
from tedsl.ir.rewrite import loop
from tedsl.lower.memory.in_place import can_overwrite
from tedsl.lower.memory.liveness import partly_written, predecessors, shared_arrays
from tedsl.lower.models import with_models
from tedsl.lower.program import Nest, Program


def honour_donations(program: Program) -> Program:
    direct: dict[Buffer, Buffer] = {}
    for output, source in shared_arrays(program).items():
        footprints = [program.footprint(nest) for nest in program.nests]
        writers = [
            nest
            for nest, each in zip(program.nests, footprints, strict=True)
            if output in each.writes
        ]
        before = predecessors(footprints, {**direct, output: source})
        readers = [nest for nest in writers if source in program.footprint(nest).reads]
        if _is_acyclic(before) and (
            not readers or (len(writers) == 1 and _is_safe(program, writers[0], output, source))
        ):
            direct[output] = source
        else:
            program = _computed_aside(program, output, source)
    return program


def _is_safe(program: Program, writer: Nest, output: Buffer, source: Buffer) -> bool:
    alone = with_models(replace(program, nests=(writer,), setup=()))
    return can_overwrite(alone, alone.nests[0], output, source)


def _is_acyclic(before: list[set[int]]) -> bool:
    try:
        graphlib.TopologicalSorter(dict(enumerate(before))).prepare()
    except graphlib.CycleError:
        return False
    return True


def _computed_aside(program: Program, output: Buffer, source: Buffer) -> Program:
    aside = replace(output, name=f"{output.name}.aside")
    storage = {}
    for op, each in program.storage.items():
        window = each.window
        if window is not None and window.base is output:
            window = replace(window, base=aside)
        buffers = tuple(aside if buffer is output else buffer for buffer in each.buffers)
        storage[op] = replace(each, buffers=buffers, window=window)

    def copy(to: Buffer, origin: Buffer) -> Nest:
        store = lambda at: s.Store(to, at, Load(origin, at, None))
        return Nest(to.name, body=loop("i", index.ZERO, output.elements, "vectorized", store))

    first = [copy(aside, source)] if output in partly_written(program) else []
    return replace(program, storage=storage, nests=(*first, *program.nests, copy(output, aside)))
