"""Where a scheduling call was made, and why."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tedsl.errors import TedslError, user_location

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
