"""What TVM's operators have in common, and tedsl's do not."""

from typing import Any

from tedsl import ops, te
from tedsl.ops.declaring.checks import check_tensor
from tedsl.te import Tensor


def converted(tensor: Tensor, dtype: Any) -> Tensor:
    """The tensor in another type, if one is given."""
    if not dtype or tensor.dtype == dtype:
        return tensor
    name = f"{tensor.name}_{dtype}"
    result: Tensor = te.compute(tensor.shape, lambda *at: tensor(*at).astype(dtype), name)
    return result


def factors(operator: str, a: Tensor, b: Tensor, out_dtype: Any) -> tuple[Tensor, Tensor]:
    """The operands of a product, which TVM converts to `out_dtype` before it multiplies them."""
    for each in (a, b):
        check_tensor(operator, "operand", each)
    dtype = out_dtype or a.dtype
    if dtype == "int32" and {a.dtype, b.dtype} <= {"int8", "uint8"}:
        return a, b
    return converted(a, dtype), converted(b, dtype)


def along(data: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, TVM works on the flattened tensor."""
    return (ops.reshape(data, [-1]), 0) if axis is None else (data, axis)
