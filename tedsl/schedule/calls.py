"""The record of a scheduling call: what was asked, from where, and why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tedsl.compute.tensor import Operation
from tedsl.errors import user_location

if TYPE_CHECKING:
    from tedsl.schedule.state import State


class CallSite(str):
    """The user's line, as `file.py:12`. Each call has its own, so `is` tells calls apart.

    `reason` says why an automatic call was made. It is None for a user's own call.
    """

    reason: str | None = None


_CURRENT: ContextVar[CallSite | None] = ContextVar("call", default=None)


@contextmanager
def calling(location: str, reason: str | None) -> Iterator[CallSite]:
    """Makes one site for all that a primitive records inside the block."""
    site = CallSite(location)
    site.reason = reason
    token = _CURRENT.set(site)
    try:
        yield site
    finally:
        _CURRENT.reset(token)


def call_site() -> CallSite:
    """The site of the scheduling call in progress, or else the user's present line."""
    return _CURRENT.get() or CallSite(user_location())


def is_automatic(location: str | None) -> bool:
    """Whether a recorded location, such as a mark's, is that of a call that tedsl chose."""
    return isinstance(location, CallSite) and location.reason is not None


@dataclass(frozen=True, eq=False)
class Event:
    """A call that succeeded, and the state after it.

    `name` is a method of the stage `target`, or of the schedule if that is None.
    """

    name: str
    target: Operation | None
    arguments: tuple[Any, ...]
    named: Mapping[str, Any]
    result: Any
    location: CallSite
    state: State

    @property
    def call(self) -> str:
        """The call, shortened for a heading."""
        words = [*map(_written, self.arguments)]
        words += [f"{key}={_written(value)}" for key, value in self.named.items()]
        owner = "s" if self.target is None else f"s[{self.target.name}]"
        return f"{owner}.{self.name}({', '.join(words)})"


def _written(argument: Any) -> str:
    if isinstance(getattr(argument, "key", None), Operation):
        return f"s[{argument.name}]"
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_written, argument))}]"
    text = getattr(argument, "name", None) or getattr(argument, "__name__", None) or repr(argument)
    return text if len(text) < 60 else "..."
