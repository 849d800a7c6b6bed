"""Arithmetic on whole tensors, such as `A + B` or `A * 2`, which broadcasts as in NumPy."""

from collections.abc import Callable
from typing import Any

from tedsl.compute.declare import compute
from tedsl.compute.tensor import Tensor
from tedsl.ir import index
from tedsl.ir.promote import invalid


def elementwise(name: str, function: Callable[..., Any], *operands: Any) -> Tensor:
    """A stage that applies `function` to an element of each tensor, and to each scalar."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    shape: list[Any] = []
    for back in reversed(range(max(each.ndim for each in tensors))):
        extents = {
            each.op.extents[-1 - back]: each.shape[-1 - back]
            for each in tensors
            if back < each.ndim
        }
        if len(extents) > 1:
            extents.pop(index.ONE, None)
        if len(extents) > 1:
            raise invalid(
                f"cannot broadcast the shapes {' and '.join(str(each.shape) for each in tensors)}",
                "from the last dimension back, extents must be the same or 1",
            )
        shape += extents.values()

    def element(operand: Any, at: tuple[Any, ...]) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        pairs = zip(at[len(at) - operand.ndim :], operand.op.extents, strict=True)
        return operand(*(0 if extent is index.ONE else axis for axis, extent in pairs))

    return compute(
        shape, lambda *at: function(*(element(each, at) for each in operands)), f"T_{name}"
    )
