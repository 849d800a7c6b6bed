"""What a model needs of its free dimensions: each call checks it, and refuses other sizes."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from tedsl.errors import ModelError
from tedsl.ir import index
from tedsl.ir.expr import Binary, Expr, postorder
from tedsl.ops.sizes import Size, as_index, same, simplified

_FOUND: ContextVar[list[Expr]] = ContextVar("requirements")


class SizeNeeded(ModelError):
    """An operator can be declared only for one size, and it was given a free dimension."""


@contextlib.contextmanager
def collecting() -> Iterator[list[Expr]]:
    """Gathers the conditions that are required inside the block."""
    token = _FOUND.set([])
    try:
        yield _FOUND.get()
    finally:
        _FOUND.reset(token)


def require_condition(condition: Expr, problem: str) -> None:
    if condition is index.FALSE:
        raise ModelError(problem)
    if condition is not index.TRUE:
        _FOUND.get().append(condition)


def require(a: Size, op: str, b: Size, problem: str) -> None:
    """Needs `a op b`, for `op` such as `eq` or `le`. If it never holds, raises `problem`."""
    left, right = as_index(a), as_index(b)
    for whole, part in ((left, right), (right, left)):
        if (
            op == "eq"
            and isinstance(whole, Binary)
            and whole.op == "min"
            and part in {whole.a, whole.b}
        ):
            # `min(length, 512) == length` is how a table of positions says `length <= 512`.
            op, left, right = "le", part, whole.b if part is whole.a else whole.a
    require_condition(index.compare(op, left, right), problem)


def decide(a: Size, op: str, b: Size) -> bool | None:
    """Whether `a op b` holds, or None if that depends on the call."""
    condition = index.compare(op, as_index(a), as_index(b))
    return True if condition is index.TRUE else False if condition is index.FALSE else None


def equated(a: Size, b: Size, problem: str) -> Size:
    """Requires two sizes to be equal, and returns the simpler."""
    if same(a, b):
        return simplified(a)
    require(a, "eq", b, problem)

    def complexity(size: Size) -> tuple[int, int, int]:
        value = as_index(size)
        return bool(value.free), sum(1 for _ in postorder(value)), value.serial

    return simplified(min(a, b, key=complexity))


def require_shape(shape: Sequence[Size], wanted: Sequence[Size], what: str) -> None:
    problem = f"{what} has the shape {list(shape)}, and needs {list(wanted)}"
    if len(shape) != len(wanted):
        raise ModelError(problem)
    for a, b in zip(shape, wanted, strict=True):
        equated(a, b, problem)


def fixed(size: Size, what: str) -> int:
    value = simplified(size)
    if not isinstance(value, int):
        raise SizeNeeded(f"{what} must be a constant, and it is {value}")
    return value


def broadcast_shape(*shapes: Sequence[Size]) -> list[Size]:
    """NumPy's rule. A free dimension is never taken to be 1: it must equal the one it meets."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for at, size in enumerate(shape, len(result) - len(shape)):
            if same(result[at], 1):
                result[at] = simplified(size)
            elif not same(size, 1) and not same(size, result[at]):
                problem = f"the shapes {', '.join(str(list(x)) for x in shapes)} do not broadcast"
                result[at] = equated(result[at], size, problem)
    return result
