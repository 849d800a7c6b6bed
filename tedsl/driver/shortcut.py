"""A kernel's checks for the usual call, written out as straight-line Python.

Looping over the signature costs over twenty times a small NumPy call; this costs about six. It
accepts only plain, writable, contiguous, separate arrays in shapes that the full checks have
already passed, and leaves everything else, errors included, to them.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tedsl.backend.native import NativeMachine
from tedsl.backend.threads import setting
from tedsl.driver.signature import Signature

# Overlap is tested pair by pair.
_MAX_PAIRS = 256

Shortcut = Callable[..., bool]


def decline(*arguments: Any) -> bool:
    return False


def make_shortcut(
    signature: Signature,
    machine: NativeMachine,
    shapes: Sequence[tuple[int, ...]],
    words: Sequence[int],
    threads: int,
    spares: list[tuple[np.ndarray, int]],
) -> Shortcut:
    """A function that makes a call with these shapes and returns True, or does nothing."""
    parameters = signature.parameters
    count = len(parameters)
    outputs = [at for at, each in enumerate(parameters) if each.role == "output"]
    is_plain = all(each.role != "scalar" and each.donor is None for each in parameters)
    # A run-time check needs slots that it can write.
    if (
        not is_plain
        or count * len(outputs) > _MAX_PAIRS
        or len(signature.messages) > signature.preconditions
    ):
        return decline
    dtypes = [np.dtype(each.dtype) for each in parameters]
    sizes = [
        int(np.prod(shape)) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    needed = signature.workspace_bytes(words, threads)
    each = range(count)
    alike = (
        f"type(a{at}) is ndarray and a{at}.dtype is d{at} and a{at}.shape == {shapes[at]}"
        for at in each
    )
    faults = [f"p{at} & {dtypes[at].itemsize - 1}" for at in each]
    faults += [
        f"-{sizes[a]} < p{a} - p{b} < {sizes[b]}"
        for a in outputs
        for b in each
        if b not in outputs or b < a
    ]
    slots = ", ".join([*(f"p{at}" for at in each), *map(str, words), str(machine.constants)])
    source = f"""
def call({", ".join(f"a{at}=None" for at in each)}, *extra):
    if extra or setting[0] != {threads} or not ({" and ".join(alike)}):
        return False
    try:
        {"; ".join(f"p{at} = addressof(from_buffer(a{at}))" for at in each)}
        if {" or ".join(faults)}:
            return False
        {"spare = spares.pop()" if needed else "pass"}
    except (TypeError, ValueError, IndexError):
        return False
    if {f"spare[0].size < {needed}" if needed else "False"}:
        return False
    entry(pack({slots}, {"spare[1]" if needed else "0"}, {threads}, 0, 0, 0))
    {"spares[:] = [spare]" if needed else "pass"}
    return True
"""
    names: dict[str, Any] = {f"d{at}": dtype for at, dtype in enumerate(dtypes)}
    names |= {"ndarray": np.ndarray, "setting": setting, "spares": spares, "machine": machine}
    names |= {"addressof": ctypes.addressof, "from_buffer": ctypes.c_char.from_buffer}
    names |= {"entry": machine.entry, "pack": struct.Struct(f"{count + len(words) + 6}Q").pack}
    # Only numbers are written into the source: no text of the user's is.
    exec(source, names)
    function: Shortcut = names.pop("call")
    return function
