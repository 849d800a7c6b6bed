"""What an operator needs of its operands' sizes.

What can never hold is refused at once. What depends on symbolic sizes is checked at each call.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import ParamSpec, TypeVar, cast

from tedsl import te
from tedsl.errors import DeclarationError, user_location
from tedsl.ir import index
from tedsl.ir.expr import Binary, Expr, postorder
from tedsl.ops.declaring.checks import Refused, refusal
from tedsl.ops.declaring.sizes import Size, as_index, same, simplified
from tedsl.te import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FOUND: ContextVar[list[Expr] | None] = ContextVar("requirements", default=None)
_FACTS: ContextVar[frozenset[Expr]] = ContextVar("facts", default=frozenset())


class Misfit(Refused):
    """Shapes that an operator cannot take. The message does not yet say which operator."""


class NotFixed(DeclarationError):
    """An operator can be declared only for one size, and it was given a symbolic one."""


def operator(declare: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes what a public operator requires part of its result, unless a caller is `collecting`."""
    name = declare.__name__.rstrip("_")

    @functools.wraps(declare)
    def checked(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        if _FOUND.get() is not None:
            return declare(*args, **named)
        try:
            with collecting() as conditions:
                result = declare(*args, **named)
        except (Misfit, NotFixed) as error:
            raise refusal(name, str(error), "check the operands' shapes") from None
        needs = [(x, f"{name} needs {x} ({user_location()})") for x in conditions]

        def requiring(tensor: Tensor) -> Tensor:
            copy = te.compute(tensor.shape, lambda *i: tensor(*i), name)
            copy.op.requires = needs
            return copy

        if needs and isinstance(result, tuple):
            return cast(Result, tuple(map(requiring, result)))
        return cast(Result, requiring(cast(Tensor, result))) if needs else result

    checked.__name__ = name
    return checked


@contextlib.contextmanager
def given(facts: Collection[Expr]) -> Iterator[None]:
    """These conditions are known to hold inside the block, as that a loop's step is in range."""
    token = _FACTS.set(_FACTS.get() | frozenset(facts))
    try:
        yield
    finally:
        _FACTS.reset(token)


@contextlib.contextmanager
def collecting() -> Iterator[list[Expr]]:
    """Gathers the conditions that are required inside the block."""
    found: list[Expr] = []
    token = _FOUND.set(found)
    try:
        yield found
    finally:
        _FOUND.reset(token)


def require_condition(condition: Expr, problem: str) -> None:
    if condition is index.FALSE:
        raise Misfit(problem)
    if condition is not index.TRUE and condition not in _FACTS.get():
        found = _FOUND.get()
        assert found is not None, "only an `operator` or a front end may require anything"
        found.append(condition)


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
    if condition is index.TRUE or condition in _FACTS.get():
        return True
    return False if condition is index.FALSE else None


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
        raise Misfit(problem)
    for a, b in zip(shape, wanted, strict=True):
        equated(a, b, problem)


def fixed(size: Size, what: str) -> int:
    value = simplified(size)
    if not isinstance(value, int):
        raise NotFixed(f"{what} must be a constant, and it is {value}")
    return value
