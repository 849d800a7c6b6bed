"""TVM's `topi.utils`."""

import numbers
from collections.abc import Iterable
from typing import Any

from tedsl.ir.expr import Const

__all__ = ["get_const_tuple"]


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """A shape with its constants as plain integers. Symbolic extents stay as they are."""
    return tuple(
        int(each) if isinstance(each, numbers.Integral | Const) else each for each in in_tuple
    )
