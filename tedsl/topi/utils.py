"""TVM's `topi.utils`, and its ways of writing a convolution's padding."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from tedsl.ir.expr import Const
from tedsl.ops.checks import integers

__all__ = ["get_const_tuple", "get_pad_tuple"]


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """A shape with its constants as plain integers. Symbolic extents stay as they are."""
    return tuple(
        int(each) if isinstance(each, numbers.Integral | Const) else each for each in in_tuple
    )


def get_pad_tuple(padding: Any, kernel: Sequence[int]) -> tuple[int, ...]:
    """(top, left, bottom, right) from one, two or four numbers, `"VALID"` or `"SAME"`.

    As in TVM, `"SAME"` ignores the stride, and puts an odd row or column first.
    """
    if padding == "SAME":
        return (*(size // 2 for size in kernel), *((size - 1) // 2 for size in kernel))
    return integers("get_pad_tuple", "padding", 0 if padding == "VALID" else padding, 4, 0)
