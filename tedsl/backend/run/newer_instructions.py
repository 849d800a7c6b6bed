"""The instructions of AArch64's i8mm and bf16, which are newer than Unicorn's processor.

Each multiplies groups of narrow lanes, and adds their sums to 32-bit lanes. The emulator stops at
one, and has it carried out here, as the Arm Architecture Reference Manual defines it.
"""

from collections.abc import Callable

import numpy as np

_VECTOR, _ELEMENT, _MATRIX = 0xBFE0FC00, 0xBFC0F400, 0xFFE0FC00
# By the mask of its form and the bits under that: the types of the two operands.
_ENCODINGS = {
    (_VECTOR, 0x2E40FC00): ("bfloat16", "bfloat16"),  # bfdot
    (_ELEMENT, 0x0F40F000): ("bfloat16", "bfloat16"),
    (_MATRIX, 0x6E40EC00): ("bfloat16", "bfloat16"),  # bfmmla
    (_VECTOR, 0x0E809C00): ("uint8", "int8"),  # usdot
    (_ELEMENT, 0x0F80F000): ("uint8", "int8"),
    (_ELEMENT, 0x0F00F000): ("int8", "uint8"),  # sudot
    (_MATRIX, 0x4E80A400): ("int8", "int8"),  # smmla
    (_MATRIX, 0x6E80A400): ("uint8", "uint8"),  # ummla
    (_MATRIX, 0x4E80AC00): ("uint8", "int8"),  # usmmla
}


def carried_out(encoding: int, register: Callable[[int], bytes]) -> tuple[int, bytes] | None:
    """The vector register that the instruction writes, and its new bytes, if it is one of these."""
    key = next((each for each in _ENCODINGS if encoding & each[0] == each[1]), None)
    if key is None:
        return None
    written, first, second = (encoding >> shift & 31 for shift in (0, 5, 16))
    a, b = map(np.frombuffer, map(register, (first, second)), _ENCODINGS[key])
    if key[0] == _MATRIX:
        a, b = a.reshape(2, -1)[[0, 0, 1, 1]], b.reshape(2, -1)[[0, 1, 0, 1]]
    else:
        lane = encoding >> 10 & 2 | encoding >> 21 & 1
        a, b = a.reshape(4, -1), b.reshape(4, -1)[[lane] if key[0] == _ELEMENT else slice(None)]
    if a.itemsize == 1:
        sums = np.frombuffer(register(written), "int32") + (a.astype("int32") * b).sum(1, "int32")
    else:
        sums = _added_pairs(np.frombuffer(register(written), "float32"), a, b)
    is_whole = encoding >> 30 & 1
    return written, sums.tobytes()[: 16 if is_whole else 8].ljust(16, b"\0")


def _added_pairs(sums: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        products = _sum(_flushed(a) * _flushed(b), np.array(-0.0))
        for pair in _sum(products[:, ::2], products[:, 1::2]).T:
            sums = _sum(_flushed(sums), pair)
        return sums.astype("float32")


def _flushed(values: np.ndarray) -> np.ndarray:
    wide = values.astype("float64")
    return np.where(np.abs(wide) < np.finfo("float32").tiny, np.copysign(0, wide), wide)


def _sum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Truncated to float32, with the last bit set if that lost anything."""
    total = x + y
    lost = np.where(np.abs(x) > np.abs(y), y - (total - x), x - (total - y))
    nearest = total.astype("float32")
    excess = (nearest - total) - lost
    bits = nearest.view("uint32") - (excess * total > 0)
    odd = (bits | (excess != 0)).view("float32")
    return _flushed(np.where(np.abs(total) < 2.0**128, np.where(total, odd, total), nearest))
