"""The shapes of a function's results, in terms of PyTorch's symbolic sizes."""

import functools
import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from tedsl.driver.signature import Formula
from tedsl.driver.units.describe import formula
from tedsl.frontend.functions.family import Family, Kind
from tedsl.frontend.functions.plans import Plan
from tedsl.ir.expr import Var

_OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv")},
    "floormod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def output_shapes(
    thing: Plan | Family, kinds: Sequence[Kind], sizes: Sequence[Any]
) -> list[tuple[list[Any], str]]:
    """Each output's shape and type, for inputs with these sizes in turn."""
    if isinstance(thing, Plan):
        return _shapes(thing, sizes)
    with suppress(Exception):
        return _shapes(
            thing.declared(kinds, tuple(x if type(x) is int else str(x) for x in sizes)), sizes
        )
    # The function needs numbers. Asking for them has PyTorch trace again for other sizes.
    numbers = tuple(map(int, sizes))
    return _shapes(thing.declared(kinds, numbers), numbers)


def _shapes(plan: Plan, sizes: Sequence[Any]) -> list[tuple[list[Any], str]]:
    extents = (extent for each in plan.inputs for extent in each.op.extents)
    known = {x: size for x, size in zip(extents, sizes, strict=True) if isinstance(x, Var)}

    def value(rule: Formula) -> Any:
        if isinstance(rule, int):
            return rule
        if rule[0] == "word":
            return [*known.values()][rule[1]]
        return functools.reduce(_OPERATORS[rule[0]], map(value, rule[1:]))

    return [
        ([value(formula(n, [*known])) for n in x.op.extents], str(x.dtype)) for x in plan.outputs
    ]
