"""Element types. A DType is the string that users write, with its parts worked out."""

from __future__ import annotations

import functools
import re

import numpy as np

from tedsl.errors import DeclarationError, suggestion, user_location

SCALAR_NAMES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
    "bfloat16",
)
_PARTS = re.compile(r"([a-z]+?)(\d*)(?:x([1-9]\d{0,3}))?")


class DType(str):
    """A scalar or vector type such as `float32` or `uint8x8`.

    Two kinds are internal: `index`, a pointer-wide integer that is taken never to overflow,
    and `handle`, a pointer.
    """

    kind: str
    bits: int
    lanes: int
    scalar: DType

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "bfloat")

    @property
    def is_half(self) -> bool:
        """Whether it is one of the two floats of 16 bits."""
        return self.bits == 16 and self.is_float

    @property
    def widened(self) -> DType:
        """float32 for a float of 16 bits, so that a long sum keeps its precision."""
        return FLOAT32.with_lanes(self.lanes) if self.is_half else self

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint", "index")

    @property
    def is_signed(self) -> bool:
        return self.kind in ("int", "index")

    @property
    def largest(self) -> float:
        """The greatest finite value of a float type. A bfloat16 has float32's exponents."""
        return (2 - self.epsilon) * 2.0 ** (
            np.finfo(self.scalar if self.kind == "float" else "f").maxexp - 1
        )

    @property
    def epsilon(self) -> float:
        """The distance from 1 to the next value of a float type."""
        return float(np.finfo(self.scalar).eps) if self.kind == "float" else 2.0**-7

    @property
    def range(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        if self.kind == "bool":
            return 0, 1
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def with_lanes(self, lanes: int) -> DType:
        return make_dtype(self.kind, self.bits, lanes)

    def __reduce__(self) -> tuple[object, tuple[str, int, int]]:
        return make_dtype, (self.kind, self.bits, self.lanes)


@functools.cache
def make_dtype(kind: str, bits: int, lanes: int) -> DType:
    if kind == "bfloat":
        # It teaches NumPy this type's name, and may take as long to import as all the compiler.
        import ml_dtypes  # noqa: F401
    name = kind if kind in ("bool", "index", "handle") else f"{kind}{bits}"
    result = DType(name if lanes == 1 else f"{name}x{lanes}")
    result.kind, result.bits, result.lanes = kind, bits, lanes
    result.scalar = result if lanes == 1 else make_dtype(kind, bits, 1)
    return result


BOOL = make_dtype("bool", 8, 1)
INT32 = make_dtype("int", 32, 1)
INT64 = make_dtype("int", 64, 1)
UINT16 = make_dtype("uint", 16, 1)
UINT32 = make_dtype("uint", 32, 1)
UINT64 = make_dtype("uint", 64, 1)
FLOAT16 = make_dtype("float", 16, 1)
FLOAT32 = make_dtype("float", 32, 1)
FLOAT64 = make_dtype("float", 64, 1)
INDEX = make_dtype("index", 64, 1)
HANDLE = make_dtype("handle", 64, 1)

_ALIASES = {"int": "int32", "uint": "uint32", "float": "float32", "uint1": "bool"}


def as_dtype(value: object) -> DType:
    """The type that a user's string or NumPy dtype names."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = np.dtype(value).name
    elif value is int or value is float or value is bool:
        value = value.__name__
    if isinstance(value, str) and value == "handle":
        return HANDLE
    parts = _PARTS.fullmatch(_ALIASES.get(value, value)) if isinstance(value, str) else None
    if parts is None or parts[1] + parts[2] not in SCALAR_NAMES:
        raise DeclarationError(
            f"unknown dtype {value!r} ({user_location()})", suggestion(value, SCALAR_NAMES)
        )
    return make_dtype(parts[1], int(parts[2] or 8), int(parts[3] or 1))


def promoted(a: DType, b: DType) -> DType:
    """Float over integer, wider over narrower, unsigned at equal width."""
    if a.is_half and b.is_half and a.kind != b.kind:
        a = a.widened

    def rank(dtype: DType) -> tuple[bool, bool, int, bool, bool]:
        kind = dtype.kind
        return dtype.is_float, kind != "bool", dtype.bits, kind == "uint", kind != "index"

    return max(a, b, key=rank).with_lanes(max(a.lanes, b.lanes))
