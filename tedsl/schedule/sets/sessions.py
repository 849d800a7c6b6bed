"""The isl context that sets live in, its budgets of work, and the names of its parameters.

isl sees only serial numbers, never a user's name.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import islpy as isl

from tedsl.errors import LimitError
from tedsl.ir.expr import Expr
from tedsl.support.limits import (
    ISL_OPERATIONS,
    ISL_OPTIONAL_OPERATIONS,
)

Key = TypeVar("Key", bound=Hashable)


class Row(NamedTuple):
    """The parameters times their factors, plus the constant, is zero or is at least zero."""

    factors: dict[str, int]
    constant: int
    is_equality: bool


@dataclass
class Session:
    """An isl context, which one thread may use, and the meaning of its parameters."""

    context: isl.Context
    parameters: dict[str, Expr] = field(default_factory=dict)
    texts: dict[Expr, tuple[str, frozenset[str]] | None] = field(default_factory=dict)
    rows: dict[Expr, Row | None] = field(default_factory=dict)
    sets: dict[Hashable, isl.Set] = field(default_factory=dict)
    # The loops that isl has written, by the text of what it was asked for.
    trees: dict[str, isl.AstNode] = field(default_factory=dict)


_SESSION: ContextVar[Session] = ContextVar("isl")
# islpy never frees a context that has been used, so each thread keeps one for all its sessions.
_THREAD = threading.local()


@contextmanager
def session() -> Iterator[None]:
    """Sets may be made and used only inside this."""
    if not hasattr(_THREAD, "context"):
        _THREAD.context = isl.Context()
    context = _THREAD.context
    context.reset_operations()
    context.set_on_error(isl.on_error.CONTINUE)
    context.set_max_operations(ISL_OPERATIONS)
    context.set_ast_build_scale_strides(0)
    token = _SESSION.set(Session(context))
    try:
        yield
    finally:
        _SESSION.reset(token)


@contextmanager
def budget(subject: str) -> Iterator[None]:
    """Allows isl a fresh number of operations for the work on one subject."""
    context().reset_operations()
    try:
        yield
    except (isl.Error, TypeError) as error:
        # When isl runs out while it prints, islpy gives None for the text and raises nothing.
        if isinstance(error, TypeError) and not _is_exhausted():
            raise
        raise LimitError(
            f"the index arithmetic of {subject} is too intricate for isl to analyse",
            "use fewer nested divisions, fuses and splits, or compute its producers at the root",
        ) from error
    finally:
        context().reset_operations()


@contextmanager
def optional() -> Iterator[None]:
    """For work that only saves time or memory. If isl soon finds no answer, the block is left."""
    before = context().get_max_operations()
    context().set_max_operations(ISL_OPTIONAL_OPERATIONS)
    try:
        with suppress(LimitError), budget("an optional step"):
            yield
    finally:
        context().set_max_operations(before)


def _is_exhausted() -> bool:
    try:
        isl.Val.zero(context())
    except isl.Error:
        return True
    return False


def current() -> Session:
    return _SESSION.get()


def context() -> isl.Context:
    return _SESSION.get().context


def name_of(parameter: Expr) -> str:
    name = f"p{parameter.serial}"
    _SESSION.get().parameters[name] = parameter
    return name


def parameter_named(name: str) -> Expr:
    return _SESSION.get().parameters[name]


def remembered(key: Key, make: Callable[[Key], isl.Set]) -> isl.Set:
    """`make(key)`, which is made once in a session."""
    sets = _SESSION.get().sets
    if (found := sets.get(key)) is None:
        found = sets[key] = make(key)
    return found
