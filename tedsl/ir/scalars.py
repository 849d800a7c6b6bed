"""The meaning of each operator on constants. The back end implements the same meaning."""

import math
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from tedsl.ir.dtypes import DType

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}


def represent(value: Any, dtype: DType) -> Any:
    """`value` converted to `dtype`: integers wrap, floats round, float to integer saturates."""
    if dtype.kind == "bool":
        return bool(value)
    if dtype.is_float:
        if isinstance(value, int):
            # Through a 64-bit integer, so that it is rounded once. Decimal overflows to infinity.
            narrow = -(2**63) <= value < 2**64
            value = np.array(value) if narrow else float(Decimal(value))
        with np.errstate(over="ignore"):
            value = np.asarray(value).astype("float32" if dtype.kind == "bfloat" else dtype.scalar)
            return float(value.astype(dtype.scalar))
    low, high = dtype.range
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(min(max(value, low), high))
    return int(value) if dtype.kind == "index" else (int(value) - low) % (high - low + 1) + low


def _truncdiv(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_INTEGER: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "truncdiv": lambda a, b: _truncdiv(a, b) if b else 0,
    "truncmod": lambda a, b: a - _truncdiv(a, b) * b if b else 0,
    # A negative count is a huge unsigned one, and shifts everything out as well.
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
_FLOAT: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}


def evaluate(op: str, a: Any, b: Any, dtype: DType) -> Any:
    """The value of a Binary node whose operands are constants."""
    if not dtype.is_float:
        return represent(_INTEGER[op](int(a), int(b)), dtype)
    if op in ("min", "max"):
        # Of two zeros the first is kept, whatever their signs.
        return b if math.isnan(b) or (b < a if op == "min" else a < b) else a
    with np.errstate(all="ignore"):
        return float(_FLOAT[op](a, b, dtype=str(dtype.scalar)))
