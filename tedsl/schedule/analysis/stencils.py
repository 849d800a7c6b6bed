"""Widens the reads of a stencil to the box around them.

A five-point stencil leaves out the corners, so a chain of them demands an octagon. Vectors need
rows of one length, and for them the few corners cost far less than leaving those out.
"""

from collections.abc import Iterable

from tedsl.ir import index
from tedsl.ir.expr import Read, Var
from tedsl.schedule.analysis.accesses import Access, Guard
from tedsl.schedule.sets.polyhedra import is_affine, within
from tedsl.schedule.state import StageState
from tedsl.support.limits import STENCIL_REACH


def wants_boxes(producer: StageState) -> bool:
    return any(mark.kind == "vectorized" for mark in producer.marks.values())


def boxed(accesses: Iterable[Access]) -> list[Access]:
    """Reads that cover these, with one in place of each group that differs by small constants."""
    groups: dict[tuple[object, ...], list[Access]] = {}
    for each in accesses:
        varying = (index.from_terms({**index.terms(at), (): 0}) for at in each.read.indices)
        groups.setdefault((each.read.tensor, each.guard, *varying), []).append(each)
    return [each for group in groups.values() for each in _box(group) or group]


def _box(group: list[Access]) -> list[Access]:
    first, guard = group[0].read, group[0].guard
    if len(group) < 2 or not all(map(is_affine, first.indices)):
        return []
    offsets = ([index.terms(at).get((), 0) for at in each.read.indices] for each in group)
    sides = list(zip(*offsets, strict=True))
    spreads = [max(each) - min(each) for each in sides]
    if sum(map(bool, spreads)) < 2 or max(spreads) > STENCIL_REACH:
        return []
    indices, conditions = [], list(guard.conditions)
    for position, side in zip(first.indices, sides, strict=True):
        offset = Var("offset")
        indices.append(index.add(position, offset, -side[0]))
        conditions += within(offset, min(side), max(side) + 1)
    return [Access(Read(first.tensor, tuple(indices)), Guard(tuple(conditions), guard.exact))]
