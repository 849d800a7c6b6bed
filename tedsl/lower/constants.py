"""Moves stages that depend on constants alone, such as weight packing, to a set-up run once."""

from dataclasses import replace

from tedsl.ir.buffer import Buffer
from tedsl.lower.program import Nest, Program
from tedsl.schedule.sets import polyhedra as poly
from tedsl.schedule.state import Split


def hoist_constants(program: Program) -> Program:
    footprints = {nest: program.footprint(nest) for nest in program.nests}
    variable = {*program.arguments.values()}
    from_data = set(program.constants)
    for nest, footprint in footprints.items():
        if _has_parameters(nest) or variable.intersection([*footprint.reads, *footprint.writes]):
            variable.update(footprint.writes)
        elif from_data.intersection(footprint.reads):
            from_data.update(footprint.writes)
    # A stage that reads nothing, such as a ramp, is as cheap to compute as to load. It moves only
    # if a stage that moves reads it.
    hoisted: set[Buffer] = from_data - variable
    for footprint in reversed(footprints.values()):
        if hoisted.intersection(footprint.writes):
            hoisted.update(footprint.reads)
    setup = [nest for nest in program.nests if hoisted.intersection(footprints[nest].writes)]
    nests = [nest for nest in program.nests if not hoisted.intersection(footprints[nest].writes)]
    read = dict.fromkeys(each for nest in nests for each in footprints[nest].reads)
    precomputed = tuple(each for each in read if each in hoisted and each not in program.constants)
    return replace(program, nests=tuple(nests), setup=tuple(setup), precomputed=precomputed)


def _has_parameters(nest: Nest) -> bool:
    assert nest.cluster is not None
    for stage, needed in nest.cluster.parts:
        splits = (each for each in stage.relations if isinstance(each, Split))
        factors = (x.stop for each in splits for x in (each.outer, each.inner))
        parts = *stage.op.expressions, *stage.op.extents, *factors
        if any(variable.is_parameter for part in parts for variable in part.free):
            return True
        if any(x.is_parameter for part in poly.mentioned(needed) for x in part.free):
            return True
    return False
