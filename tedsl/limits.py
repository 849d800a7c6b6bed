"""Sizes past which a program is refused with a LimitError instead of compiling for hours."""

from collections.abc import Iterator
from contextlib import contextmanager

from tedsl.errors import LimitError

EXPRESSION_NODES = 100_000
UNROLLED_STATEMENTS = 16_384
UNROLLED_NODES = 400_000
EXTENT_NODES = 1_000
LOOP_DEPTH = 64
ISL_OPERATIONS = 2_000_000
SYMBOLIC_TILE = 2**30
TENSOR_RANK = 32
TENSOR_BYTES = 2**56


@contextmanager
def bounded_nesting() -> Iterator[None]:
    """Operator chains are walked without recursion; nested branches and loops are not."""
    try:
        yield
    except RecursionError:
        raise LimitError(
            "conditions or attached stages are nested too deeply to compile",
            "split the expression over several stages, or compute some stages at the root",
        ) from None
