"""The type that float32 operands of products are rounded to, if a model allows any."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tedsl.ops.declaring.operands import converted
from tedsl.target.instructions import multiplies
from tedsl.target.target import as_target
from tedsl.te import Tensor

PRECISIONS = ("float32", "bfloat16", "float16")
_PRECISION = ContextVar("precision", default="float32")


@contextmanager
def multiplying_in(precision: str) -> Iterator[None]:
    token = _PRECISION.set(precision)
    try:
        yield
    finally:
        _PRECISION.reset(token)


def factor(tensor: Tensor) -> Tensor:
    """An operand of a sum of products, in 16 bits where allowed and an instruction takes it."""
    dtype = _PRECISION.get() if tensor.dtype == "float32" else tensor.dtype
    is_narrow = "float16" in dtype and multiplies(as_target(), dtype)
    return converted(tensor, dtype if is_narrow else tensor.dtype.widened)
