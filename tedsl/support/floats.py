"""Keeps a build's arithmetic the same, whatever the caller has told the processor."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)
# `FE_DFL_ENV` is the address of this variable on macOS, and -1 in glibc.
_DEFAULT = getattr(_LIBC, "_FE_DFL_ENV", ctypes.c_void_p(-1))
# More than any system's `fenv_t`.
_ENVIRONMENT_BYTES = 64


@contextmanager
def default_float_mode() -> Iterator[None]:
    """This thread rounds to nearest and keeps subnormals, even after `torch.set_flush_denormal`.

    What a build folds or precomputes is cached for other processes, so it must not depend on that.
    """
    saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _LIBC.fegetenv(saved)
    try:
        _LIBC.fesetenv(_DEFAULT)
        yield
    finally:
        _LIBC.fesetenv(saved)
