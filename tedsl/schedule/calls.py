"""The record of a scheduling call: what was asked, from where, and why."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tedsl.compute.tensor import Operation
from tedsl.errors import TedslError, user_location

if TYPE_CHECKING:
    from tedsl.schedule.state import State

Error = TypeVar("Error", bound=TedslError)


class CallSite(str):
    """The user's line, as `file.py:12`. Each call has its own, so `is` tells calls apart.

    `reason` says why an automatic call was made. It is None for a user's own call.
    """

    reason: str | None = None
    serial = -1


_SERIALS = itertools.count()
_CURRENT: ContextVar[CallSite | None] = ContextVar("call", default=None)


@contextmanager
def calling(location: str, reason: str | None) -> Iterator[CallSite]:
    """Makes one site for all that a primitive records inside the block."""
    site = CallSite(location)
    site.reason, site.serial = reason, next(_SERIALS)
    token = _CURRENT.set(site)
    try:
        yield site
    finally:
        _CURRENT.reset(token)


def call_site() -> CallSite:
    """The site of the scheduling call in progress, or else the user's present line."""
    return _CURRENT.get() or CallSite(user_location())


def current_call() -> CallSite | None:
    return _CURRENT.get()


def latest(*locations: str | None) -> str | None:
    """Of the calls at these locations, the last to be made. It turned a schedule into a bad one."""
    return max(filter(None, locations), key=lambda each: getattr(each, "serial", -1), default=None)


def blaming(error: Error, location: str | None) -> Error:
    """The error, which now knows the call at fault and not just its line."""
    error.__dict__["call_site"] = location
    return error


def blamed_call(error: TedslError | None) -> str | None:
    return getattr(error, "call_site", None)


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
    def subject(self) -> Operation:
        """The stage that the call changed, or the one that it made."""
        made = (
            self.result[0]
            if self.target is None and isinstance(self.result, list | tuple)
            else self.result
        )
        return self.target or made.op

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
