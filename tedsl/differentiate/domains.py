"""Where each stage may be differentiated.

A stage is proved in bounds only on what its readers need. Its derivative repeats its reads, so it
must stay there too. A scan's update, for one, is never computed for the first step.
"""

from collections.abc import Collection, Sequence

from tedsl.compute.tensor import ComputeOp, Operation
from tedsl.ir import index
from tedsl.ir.expr import Expr
from tedsl.schedule.analysis.accesses import declared_set, definition_accesses
from tedsl.schedule.analysis.bounds import elements_read
from tedsl.schedule.analysis.plain_reads import is_surely_inside
from tedsl.schedule.sets import affine, ast_build, sessions
from tedsl.schedule.sets import polyhedra as poly


def partial_stages(ops: Sequence[Operation]) -> set[Operation]:
    """Those that might read out of bounds if they were computed whole. It needs an isl session."""
    found: set[Operation] = set()
    for op in (x for x in ops if isinstance(x, ComputeOp) and not (x.carry or x.is_opaque)):
        if any(each.op in found for each in op.input_tensors) or not _is_inside(op):
            found.add(op)
    return found


def _is_inside(op: ComputeOp) -> bool:
    with sessions.budget(f"`{op.name}` ({op.location})"):
        for access in (x for x in definition_accesses(op) if not is_surely_inside(x.read)):
            pairs = zip(access.read.indices, access.read.tensor.op.extents, strict=True)
            inside = poly.where(
                test for at, n in pairs if affine.is_affine(at) for test in affine.within(at, 0, n)
            )
            if not (declared_set(op) & poly.where(access.guard.conditions)).is_subset(inside):
                return False
    return True


def domains(ops: Sequence[Operation], whole: Collection[Operation]) -> dict[Operation, Expr]:
    """For each partial stage, the test that an element is needed for these `whole` ones."""
    partial, found = partial_stages(ops), dict[Operation, Expr]()
    requests: dict[Operation, list[poly.Set]] = {}
    for op in (x for x in reversed(ops if partial else []) if isinstance(x, ComputeOp)):
        with sessions.budget(f"`{op.name}` ({op.location})"):
            needed = declared = declared_set(op)
            if op in partial and op not in whole:
                needed = poly.union([poly.where([index.FALSE]), *requests.get(op, ())]) & declared
                found[op] = ast_build.condition(needed, declared)
            for access in definition_accesses(op):
                if (source := access.read.tensor.op) in partial:
                    read = elements_read(needed, access, source)
                    axes = [each.index for each in source.axis]
                    requests.setdefault(source, []).append(poly.keep(read, axes))
    return found
