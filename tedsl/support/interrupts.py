"""Makes sure that Ctrl-C stops long work."""

import _thread
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, Self, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_RETRY_SECONDS = 0.05


class interruptible(ExitStack):
    """After Ctrl-C, the block or the decorated function ends with KeyboardInterrupt."""

    def __enter__(self) -> Self:
        self.enter_context(_listening())
        return self

    # contextlib's decorator would put a frame of its own where errors look for the user's line.
    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
            with _listening():
                return function(*args, **named)

        return call


@contextmanager
def _listening() -> Iterator[None]:
    """Raises KeyboardInterrupt again if it gets lost.

    Python raises that wherever it happens to be. A compiler frees objects all the time, so that is
    often in a finaliser, where it is only printed, or in a library that makes another error of it.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    heard, report = False, sys.unraisablehook
    retries: list[threading.Timer] = []

    def on_signal(*_: object) -> None:
        nonlocal heard
        heard = True
        raise KeyboardInterrupt

    def on_unraisable(event: Any) -> None:
        if not heard or event.exc_type is not KeyboardInterrupt:
            report(event)
            return
        # Raised from here, it would be lost again.
        retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
        retries[-1].start()

    try:
        sys.unraisablehook = on_unraisable
        signal.signal(signal.SIGINT, on_signal)
        yield
    except Exception:
        if not heard:
            raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = report
        for each in retries:
            each.cancel()
    if heard:
        raise KeyboardInterrupt
