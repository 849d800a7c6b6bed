"""Makes sure that Ctrl-C stops long work."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RETRY_SECONDS = 0.05


@contextmanager
def interruptible() -> Iterator[None]:
    """After Ctrl-C, the block ends with KeyboardInterrupt. It also serves as a decorator.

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
