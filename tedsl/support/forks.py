"""Makes it safe to fork while other threads are in tedsl.

A child has only the thread that forked, so a lock that another thread held would stay held. A fork
therefore waits for work that cannot be abandoned half done, and the child gets new Python locks.
"""

import functools

# Hooks run in the reverse of the order in which they were added. This one's takes a lock that an
# import may need, so it must be added first.
import logging  # noqa: F401
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))


class _Gate:
    """Counts, by thread, the blocks that a fork must wait for."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.inside: Counter[int] = Counter()
        self.waiting_forks = 0


_GATE = _Gate()


@contextmanager
def held_off() -> Iterator[None]:
    """No other thread forks during the block. It must not wait for another thread's such block."""
    thread = threading.get_ident()
    with _GATE.changed:
        _GATE.changed.wait_for(lambda: not _GATE.waiting_forks or thread in _GATE.inside)
        _GATE.inside[thread] += 1
    try:
        yield
    finally:
        with _GATE.changed:
            _GATE.inside -= Counter([thread])
            _GATE.changed.notify_all()


def _llvm_lock() -> "threading.RLock | None":
    """llvmlite holds this during each call into LLVM."""
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    return library and library._lock._lock


_HELD_LLVM = threading.local()


def _before_fork() -> None:
    with _GATE.changed:
        _GATE.waiting_forks += 1
        _GATE.changed.wait_for(lambda: _GATE.inside.keys() <= {threading.get_ident()})
    if lock := _llvm_lock():
        lock.acquire()
    _HELD_LLVM.lock = lock


def _after_fork() -> None:
    if lock := vars(_HELD_LLVM).pop("lock", None):
        lock.release()
    with _GATE.changed:
        _GATE.waiting_forks = max(0, _GATE.waiting_forks - 1)
        _GATE.changed.notify_all()


def _in_child() -> None:
    _GATE.changed, _GATE.waiting_forks = threading.Condition(), 0
    _after_fork()
    modules = [each for name, each in sys.modules.items() if each and name.startswith("tedsl.")]
    for value in (value for module in modules for value in vars(module).values()):
        if type(value) in _LOCK_TYPES:
            value._at_fork_reinit()
        # Before Python 3.12, all the instances of a class share each cached property's lock.
        for member in vars(value).values() if isinstance(value, type) else ():
            if type(member) is functools.cached_property and hasattr(member, "lock"):
                member.lock._at_fork_reinit()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
