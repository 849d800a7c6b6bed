"""Checks that operators make of their arguments."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from tedsl.compute.shapes import as_bound
from tedsl.compute.tensor import ComputeOp, ConstantOp, PlaceholderOp
from tedsl.errors import DeclarationError, suggestion, user_location
from tedsl.ir.expr import Cast, Read
from tedsl.te import Tensor


class Refused(DeclarationError):
    """Operands or options that an operator cannot take."""


def refusal(operator: str, summary: str, remedy: str) -> Refused:
    return Refused(f"{operator}: {summary} ({user_location()})", remedy)


def check_tensor(operator: str, role: str, value: Any, layout: str | None = None) -> None:
    """`layout` has a letter for each dimension, such as `NCHW`."""
    if not isinstance(value, Tensor):
        raise refusal(
            operator,
            f"the {role} is a {type(value).__name__}",
            "pass a tensor; wrap an array in te.constant",
        )
    if layout is not None and value.ndim != len(layout):
        raise refusal(
            operator, f"the {role} has the shape {value.shape}", f"its layout must be {layout}"
        )


def check_bias(operator: str, bias: Any, weight: Tensor) -> None:
    """A bias, if there is one, has a value for each of the weight's outputs."""
    if bias is not None:
        check_tensor(operator, "bias", bias, "O")
        if not same_extent(bias.shape[0], weight.shape[0]):
            raise refusal(
                operator, f"the bias has the shape {bias.shape}", f"it needs {weight.shape[:1]}"
            )


def same_extent(a: Any, b: Any) -> bool:
    """Whether two extents are known to be equal."""
    return as_bound(a, "an extent") is as_bound(b, "an extent")


def integers(operator: str, name: str, value: Any, count: int, least: int) -> tuple[int, ...]:
    """`count` integers from one, or from a sequence that repeats to that length."""
    given = list(value) if isinstance(value, tuple | list) else [value]
    valid = all(isinstance(each, numbers.Integral) and least <= int(each) < 2**31 for each in given)
    if not valid or not given or count % len(given):
        raise refusal(
            operator,
            f"{name} is {value!r}",
            f"give one integer or {count}, each from {least} to 2**31",
        )
    return tuple(int(each) for each in given) * (count // len(given))


def reads_inputs(tensor: Tensor) -> bool:
    """If not, it depends on constants alone, and packing it costs a call nothing."""
    pending, seen = [tensor.op], {tensor.op}
    while pending:
        op = pending.pop()
        if isinstance(op, PlaceholderOp):
            return True
        fresh = {each.op for each in op.input_tensors} - seen
        seen |= fresh
        pending += fresh
    return False


def known_contents(tensor: Tensor) -> np.ndarray | None:
    """What a `te.constant` holds, or a stage that only widens one."""
    op = tensor.op
    if isinstance(op, ConstantOp):
        return op.array
    match op.body if isinstance(op, ComputeOp) and op.reduction is None else None:
        case [Cast(dtype, Read(Tensor(op=ConstantOp() as source), indices))]:
            pairs = zip(
                (*indices, *source.extents),
                (*(x.index for x in op.axis), *op.extents),
                strict=False,
            )
            is_whole = len(indices) == tensor.ndim and all(a is b for a, b in pairs)
            if is_whole and np.can_cast(source.array.dtype, str(dtype)):
                return source.array.astype(str(dtype))
    return None


def check_floats(operator: str, data: Any, role: str = "data") -> None:
    check_tensor(operator, role, data)
    if not data.dtype.is_float:
        raise refusal(operator, f"the {role} is {data.dtype}", "convert it to a float type first")


def check_integers(operator: str, role: str, value: Any) -> None:
    check_tensor(operator, role, value)
    if not value.dtype.is_integer:
        raise refusal(operator, f"the {role} are {value.dtype}", "give a tensor of integers")


def check_rank(operator: str, role: str, value: Any, least: int) -> None:
    check_tensor(operator, role, value)
    if value.ndim < least:
        raise refusal(
            operator,
            f"the {role} has the shape {value.shape}",
            f"it needs {least} dimensions or more",
        )


def one_of(operator: str, name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise refusal(operator, f"unknown {name} {value!r}", suggestion(value, options))
    return value
