"""The errors that tedsl raises, and the source locations that they point at."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class TedslError(Exception):
    """Base of every error. The first line says what and where; the rest why and what to do."""

    def __init__(self, summary: str, *details: str) -> None:
        super().__init__("\n  ".join((summary, *filter(None, details))))


class DeclarationError(TedslError):
    """A tensor expression or an argument list that has no meaning."""


class ScheduleError(TedslError):
    """A loop transformation that is malformed or could change the answer."""


class BoundsError(TedslError):
    """A read outside a tensor."""


class IntrinsicError(TedslError):
    """A tensor intrinsic that is malformed, wrong, or unlike the loops that it should replace."""


class TargetError(TedslError):
    """A target that is unknown, or that cannot do what was asked of it."""


class CallError(TedslError):
    """Arguments that do not fit a kernel. Nothing has been written."""


class ModelError(TedslError):
    """A network that cannot be read or compiled."""


class LimitError(TedslError):
    """A program past one of the documented limits."""


class PreconditionError(CallError, BoundsError):
    """Sizes for which the kernel would read out of bounds, refused before it starts.

    A model's kernel refuses a size that its data decide when it gets there. `status` is what the C
    function would return, and `index` the size that a model's kernel holds to blame, if any.
    """

    status = index = 0


class NotANumberError(DeclarationError, TypeError):
    """An expression where Python needs a number. NumPy probes for one by catching TypeError."""


class ScheduleWarning(UserWarning):
    """A scheduling call that has no effect."""


def warn(warning: Warning) -> None:
    """Issues a warning at the user's line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def user_location() -> str:
    """The innermost line on the stack that is not tedsl's own, as `file.py:12`."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def suggestion(word: object, known: Iterable[str]) -> str:
    """A remedy for a misspelt name: the nearest known names, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(word), names, n=3)
    if nearest:
        return "did you mean " + " or ".join(f"`{name}`" for name in nearest) + "?"
    return "choose from: " + ", ".join(names)
