"""The pass that gives each nest its loops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace

from tedsl.compute.tensor import Operation
from tedsl.ir.stmt import Stmt
from tedsl.lower.generation.scopes import BandCount, Nested, Scope
from tedsl.lower.generation.shared_loops import Partners
from tedsl.lower.generation.stage_loops import Generator
from tedsl.lower.passes.annotations import note_annotations
from tedsl.lower.passes.stored_spans import record_stored_spans
from tedsl.lower.program import Nest, Program
from tedsl.lower.remarks import collecting
from tedsl.schedule.analysis.model import StageModel, tile_axes
from tedsl.schedule.analysis.storage import Storage
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.sets import sessions
from tedsl.target import Target


def generate_loops(program: Program) -> Program:
    def generated(nest: Nest, use_intrinsics: bool) -> Nest:
        if nest.model is None:
            return nest
        with sessions.budget(f"`{nest.name}` ({nest.model.op.location})"):
            direct = {x.stage.key: x.stored_in for x in nest.model.family() if x.stored_in}
            storage = ChainMap({x: program.storage[y] for x, y in direct.items()}, program.storage)  # type: ignore[arg-type]
            body = _loops(nest.model, storage, program.target, use_intrinsics)
        spelt_out = None
        if use_intrinsics and any(tile_axes(each.stage) for each in nest.model.family()):
            with sessions.optional(), collecting():
                spelt_out = _loops(nest.model, storage, program.target, use_intrinsics=False)
        return replace(nest, body=body, spelt_out=spelt_out)

    # The set-up runs on this machine, which may lack the target's instructions.
    setup = tuple(generated(nest, use_intrinsics=False) for nest in program.setup)
    nests = tuple(generated(nest, use_intrinsics=True) for nest in program.nests)
    program = replace(program, nests=nests, setup=setup).each_nest(note_annotations)
    return record_stored_spans(program)


def _loops(
    model: StageModel, storage: Mapping[Operation, Storage], target: Target, use_intrinsics: bool
) -> Stmt:
    def generator(model: StageModel) -> Nested:
        members = [Generator(x, storage, target, use_intrinsics, generator) for x in model.members]
        return Partners(members) if model.partners else members[0]

    return generator(model).run(Scope(poly.sizes_of(model.domain), {}, BandCount()))
