"""Finds the units that differ only in their names and their weights, and compiles one of each."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from tedsl.compute.tensor import ConstantOp, Tensor
from tedsl.driver.artifact import Recipe
from tedsl.driver.cache.flat import Flat, Hide, Opaque, flatten
from tedsl.driver.cache.storing import mover
from tedsl.driver.graph.steps import Run
from tedsl.driver.graph.unit import Unit
from tedsl.ir.buffer import Buffer
from tedsl.ir.expr import Var
from tedsl.lower.memory.report import MemoryPlan

# Waits for a unit that is being compiled.
Pending = Callable[[], Unit]


class Twins:
    """Units' schedules must follow from their declarations. `declared` numbers the constants."""

    def __init__(self, declared: Sequence[ConstantOp]) -> None:
        self._numbers = {op: at for at, op in enumerate(declared)}
        self._firsts: dict[Hashable, tuple[Flat, Pending]] = {}

    def unit(
        self, run: Run, donated: Mapping[Tensor, Tensor], begin: Callable[[], Pending]
    ) -> Pending:
        """What `begin` returns, which is not called if an earlier unit was like this one."""
        try:
            flat = flatten((run.arguments, donated), Hide.NAMES, has_ages=False)
        except Opaque:
            return begin()
        key = flat.data, *(id(x) for x in flat.objects if isinstance(x, Var) and x.is_parameter)
        if key not in self._firsts:
            self._firsts[key] = flat, begin()
            return self._firsts[key][1]
        first, pending = self._firsts[key]
        pairs = zip(first.objects, flat.objects, strict=True)
        numbers = {
            self._numbers[x]: self._numbers[y]
            for x, y in pairs
            if isinstance(x, ConstantOp) and x in self._numbers
        }
        rename = mover(dict(zip(first.texts, flat.texts, strict=True)))
        return lambda: _twin(pending(), numbers, rename)


def _twin(unit: Unit, numbers: Mapping[int, int], rename: Callable[[str], str]) -> Unit:
    remarks = [
        replace(x, stage=rename(x.stage), location=rename(x.location), message=rename(x.message))
        for x in unit.remarks
    ]
    messages, stages = ([*map(rename, x)] for x in (unit.signature.messages, unit.signature.stages))
    return replace(
        unit,
        recipe=_renumbered(unit.recipe, numbers, rename),
        signature=replace(unit.signature, messages=messages, stages=stages),
        memory=_renamed(unit.memory, rename),
        remarks=remarks,
    )


def _renumbered(recipe: Recipe, numbers: Mapping[int, int], rename: Callable[[str], str]) -> Recipe:
    return replace(
        recipe,
        copies=[(numbers[number], offset) for number, offset in recipe.copies],
        pointers=[(kind, numbers[x] if kind == "declared" else x) for kind, x in recipe.pointers],
        messages=[*map(rename, recipe.messages)],
    )


def _renamed(plan: MemoryPlan, rename: Callable[[str], str]) -> MemoryPlan:
    own = functools.cache(lambda x: replace(x, name=rename(x.name)) if isinstance(x, Buffer) else x)
    return replace(
        plan,
        buffers=tuple(replace(x, buffer=own(x.buffer), place=own(x.place)) for x in plan.buffers),
        stage_names=tuple(map(rename, plan.stage_names)),
        views=tuple((own(view), own(base)) for view, base in plan.views),
        arguments=tuple(map(own, plan.arguments)),
        constants=tuple(map(own, plan.constants)),
    )
