"""A kernel's checks for the usual call, written out as straight-line Python.

Looping over the signature costs a hundred times a small NumPy call. This accepts only
contiguous, separate NumPy arrays in shapes that the full checks have already passed, and leaves
everything else, errors included, to them.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tedsl.backend.abi import TRAILER
from tedsl.backend.native import NativeMachine
from tedsl.backend.threads import setting
from tedsl.driver.signature import Signature
from tedsl.target.cpus import CACHE_LINE

# Overlap is tested pair by pair.
_MAX_PAIRS = 1024
# In NumPy's C ABI an array's data pointer follows the object header, so `_DATA[id(a) // _WORD]`
# is `a.ctypes.data` at a twentieth of the cost. The flags are that ABI's too.
_WORD = ctypes.sizeof(ctypes.c_size_t)
_DATA = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400

# Returns what the call would, or DECLINED.
Shortcut = Callable[..., Any]
DECLINED = object()
# Arenas that no call is using, each with its address.
Spares = list[tuple[np.ndarray, int]]


class Pattern(NamedTuple):
    """What a shortcut is written for: each parameter's shape, and each given argument's class."""

    shapes: tuple[tuple[int, ...], ...]
    classes: tuple[type, ...]
    threads: int


def decline(*arguments: Any) -> Any:
    return DECLINED


def make_shortcut(
    signature: Signature,
    machine: NativeMachine,
    pattern: Pattern,
    sizes: Sequence[int],
    spares: Spares,
) -> Shortcut:
    """`sizes` are the values of the size variables that the pattern's shapes imply."""
    parameters = signature.parameters
    roles = [each.role for each in parameters]
    can_fail = len(signature.messages) > signature.preconditions
    # The full checks explain a failure by running again, which needs the inputs as they were.
    unrepeatable = can_fail and any(each.donor is not None for each in parameters)
    is_plain = "scalar" not in roles and all(issubclass(t, np.ndarray) for t in pattern.classes)
    if not is_plain or len(roles) * roles.count("output") > _MAX_PAIRS or unrepeatable:
        return decline
    count = len(parameters) + len(sizes) + len(TRAILER)
    names: dict[str, Any] = {f"d{at}": np.dtype(each.dtype) for at, each in enumerate(parameters)}
    names |= {f"t{place}": each for place, each in enumerate(pattern.classes)}
    names |= {"ndarray": np.ndarray, "empty": np.empty, "byte": np.dtype(np.uint8)}
    names |= {"data": _DATA, "setting": setting, "spares": spares, "DECLINED": DECLINED}
    names |= {"machine": machine, "entry": machine.entry}
    # Bytes are the cheapest to make, but a run-time check needs slots that it can write.
    names["slots"] = ctypes.c_uint64 * count if can_fail else struct.Struct(f"{count}Q").pack
    # Only numbers are written into the source: no text of the user's is.
    exec(_source(signature, pattern, sizes, machine.constants), names)
    function: Shortcut = names.pop("call")
    return function


def _source(signature: Signature, pattern: Pattern, sizes: Sequence[int], constants: int) -> str:
    """In it, the parameter at position 3 is `a3`, with the dtype `d3` and the address `p3`."""
    parameters, (shapes, classes, threads) = signature.parameters, pattern
    allocates = len(classes) < len(parameters)
    widths = [np.dtype(each.dtype).itemsize for each in parameters]
    lengths = [math.prod(shape) * width for shape, width in zip(shapes, widths, strict=True)]
    outputs = [at for at, each in enumerate(parameters) if each.role == "output"]
    donors = {at: each.donor for at, each in enumerate(parameters) if each.donor is not None}
    given = [at for at in range(len(parameters)) if not (allocates and at in outputs)]
    own = [at for at in given if at not in donors]
    fresh = [at for at in outputs if at not in given and at not in donors]
    written = [donors.get(at, at) for at in outputs if at not in fresh]

    alike = ["not extra", f"setting[0] == {threads}"]
    for at in own:
        flags = _CONTIGUOUS | _ALIGNED | (_WRITEABLE if at in written else 0)
        alike += [f"type(a{at}) is t{given.index(at)}", f"a{at}.dtype is d{at}"]
        alike += [f"a{at}.shape == {shapes[at]}", f"a{at}.flags.num & {flags} == {flags}"]
    alike += [f"a{at} is a{donor}" for at, donor in donors.items() if at in given]
    overlaps = [
        f"-{lengths[a]} < p{a} - p{b} < {lengths[b]}"
        for a in written
        for b in own
        if b not in written or b < a
    ]
    attempt = [f"p{at} = data[id(a{at}) // {_WORD}]" for at in own]
    attempt.append(f"if {' or '.join(overlaps) or False}: return DECLINED")
    for at in fresh:
        attempt += [
            f"block = empty({lengths[at] + CACHE_LINE}, byte)",
            f"start = data[id(block) // {_WORD}]; skip = -start % {CACHE_LINE}",
            f"a{at} = ndarray({shapes[at]}, d{at}, block, skip); p{at} = start + skip",
        ]
    needed = signature.workspace_bytes(sizes, threads)
    if needed:
        attempt += ["spare = spares.pop()", f"if spare[0].size < {needed}: return DECLINED"]
    pointers = (f"p{donors.get(at, at)}" for at in range(len(parameters)))
    words = [*pointers, *sizes, constants, "spare[1]" if needed else 0, threads, 0, 0, 0]
    results = ", ".join(f"a{donors.get(at, at)}" for at in outputs)
    lines = [
        f"def call({', '.join([*(f'a{at}=None' for at in given), '*extra'])}):",
        f"  if not ({' and '.join(alike)}): return DECLINED",
        "  try:",
        *(f"    {line}" for line in attempt),
        "  except (IndexError, MemoryError): return DECLINED",
        f"  if entry(slots({', '.join(map(str, words))})): return DECLINED",
        "  spares[:] = [spare]" if needed else "",
        f"  return {results}" if allocates else "",
    ]
    return "\n".join(lines)
