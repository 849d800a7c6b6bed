"""Brings operands to one shape, by NumPy's rule or because they are required to have it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tedsl import te
from tedsl.compute.tensor import ConstantOp
from tedsl.ops.declaring.requirements import equated, require_shape
from tedsl.ops.declaring.sizes import Size, same, same_shape, simplified
from tedsl.te import Tensor


class Indexed(Protocol):
    """A tensor, or something that reads like one without being a stage."""

    @property
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def ndim(self) -> int: ...

    def __call__(self, *indices: Any) -> Any: ...


def broadcast_shape(*shapes: Sequence[Size]) -> list[Size]:
    """NumPy's rule. A symbolic size is never taken to be 1: it must equal the one it meets."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for at, size in enumerate(shape, len(result) - len(shape)):
            if same(result[at], 1):
                result[at] = simplified(size)
            elif not same(size, 1) and not same(size, result[at]):
                problem = f"the shapes {', '.join(str(list(x)) for x in shapes)} do not broadcast"
                result[at] = equated(result[at], size, problem)
    return result


def conformed(x: Tensor, shape: Sequence[Size], what: str) -> Tensor:
    """`x`, which is required to have this shape, with its extents written the same way."""
    require_shape(x.shape, shape, what)
    return x if same_shape(x.shape, shape) else te.compute(shape, lambda *i: x(*i), "checked")


def broadcast_read(value: Indexed, indices: Sequence[Any]) -> Any:
    """The element that NumPy's broadcasting would put at these indices."""
    if isinstance(value, Tensor) and isinstance(value.op, ConstantOp) and value.op.array.size == 1:
        return te.const(value.op.array.item(), value.dtype)
    own = zip(indices[len(indices) - value.ndim :], value.shape, strict=True)
    return value(*(0 if same(extent, 1) else position for position, extent in own))


def elementwise(function: Callable[..., Any], *operands: Indexed) -> Tensor:
    """`function` of an element of each operand, after broadcasting."""
    shape = broadcast_shape(*(each.shape for each in operands))
    element = lambda *i: function(*(broadcast_read(each, i) for each in operands))
    return te.compute(shape, element, "result")
