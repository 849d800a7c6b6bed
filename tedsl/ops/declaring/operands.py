"""Stages and sizes that several operators' declarations begin with."""

import math
from collections.abc import Sequence
from typing import Any

from tedsl import te
from tedsl.ir import index
from tedsl.ir.promote import convert
from tedsl.ir.rewrite import substitute
from tedsl.ops.declaring.checks import same_extent
from tedsl.ops.declaring.sizes import as_index
from tedsl.records.knobs import knobs_for
from tedsl.support.limits import TYPICAL_EXTENT
from tedsl.target import Target
from tedsl.te import Tensor

BYTES = ("uint8", "int8")


def estimate(*extents: Any) -> int:
    """The product of extents, with a guess for each that is symbolic."""
    return math.prod(int(each) if isinstance(each, int) else TYPICAL_EXTENT for each in extents)


def typical(size: Any) -> int:
    """What a size is when each variable in it has its typical value."""
    extent = as_index(size)
    return (
        index.constant(substitute(extent, dict.fromkeys(extent.free, index.lift(TYPICAL_EXTENT))))
        or 1
    )


def ceil_div(a: Any, b: int) -> Any:
    return (a + b - 1) // b


def round_up(a: Any, unit: int) -> Any:
    return ceil_div(a, unit) * unit


def filed(workload: str, target: Target, constant_weights: bool | None = None) -> dict[str, Any]:
    """The `attrs` of an operator's sums: the machine that it is for, and its tuning knobs."""
    return {"target": target, "knobs": knobs_for(workload, target, constant_weights)}


def converted(tensor: Tensor, dtype: str, name: str | None = None) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    name = name or f"{tensor.name}_{dtype}"
    return te.compute(tensor.shape, lambda *at: tensor(*at).astype(dtype), name)


def padded(
    tensor: Tensor,
    before: Sequence[int],
    shape: Sequence[Any],
    fill: Any = 0,
    name: str = "data_pad",
) -> Tensor:
    """A tensor placed at `before` in a larger one, which holds `fill` elsewhere."""
    grown = [at for at, x in enumerate(shape) if before[at] or not same_extent(x, tensor.shape[at])]
    if not grown:
        return tensor

    def element(*indices: Any) -> Any:
        at = [position - offset for position, offset in zip(indices, before, strict=True)]
        inside = te.all(*(te.all(at[k] >= 0, at[k] < tensor.shape[k]) for k in grown))
        return te.if_then_else(inside, tensor(*at), convert(fill, tensor.dtype))

    return te.compute(shape, element, name)
