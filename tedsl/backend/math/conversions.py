"""Conversions of 16-bit floats, and between floats and 64-bit integers on 32-bit targets."""

from tedsl.backend.math.floats import (
    equal,
    from_bits,
    like,
    magnitude,
    to_bits,
    to_signed_bits,
    where,
)
from tedsl.ir import builder
from tedsl.ir.builder import cast
from tedsl.ir.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT16,
    UINT32,
    UINT64,
    DType,
    make_dtype,
)
from tedsl.ir.expr import Expr
from tedsl.target.target import Target

# The difference between the exponent biases of float32 and float16, in float32's exponent field.
_REBIAS = (127 - 15) << 23
_WORD = 2.0**32


def convert(target: Target, dtype: DType, value: Expr) -> Expr:
    """`value` as the scalar type of `dtype`. Only a bfloat16 is rounded twice, as in PyTorch."""
    source, result = value.dtype.scalar, dtype.scalar
    if source == result or builder.uniform_value(value) is not None:
        return cast(result, value)
    if source == "bfloat16":
        return convert(target, result, from_bits(cast(UINT32, to_bits(value)) << 16))
    if result == "bfloat16":
        return _to_bfloat(convert(target, FLOAT32, value))
    native_half = target.can("float16_conversion")
    if source == FLOAT16:
        return convert(target, result, cast(FLOAT32, value) if native_half else _from_half(value))
    if result == FLOAT16:
        # An integer that float32 would round is far beyond the range of float16.
        single = _round_to_odd(value) if source == FLOAT64 else convert(target, FLOAT32, value)
        return cast(FLOAT16, single) if native_half else _to_half(single)
    if not target.can("wide_integers"):
        if source in (INT64, UINT64) and result.is_float:
            return _from_wide_integer(result, value)
        if result in (INT64, UINT64) and source.is_float:
            return _to_wide_integer(result, cast(FLOAT64, value))
    return cast(result, value)


def _to_bfloat(single: Expr) -> Expr:
    """In integers, since x86's own instruction flushes subnormals."""
    bits = to_bits(single)
    nearest = bits + like(bits, 0x7FFF) + (bits >> 16 & 1)
    rounded = where(equal(single, single), nearest, bits | 0x400000)
    return builder.reinterpret(
        make_dtype("bfloat", 16, bits.dtype.lanes), cast(UINT16, rounded >> 16)
    )


def _from_half(half: Expr) -> Expr:
    """Never makes a float32 subnormal, which NEON would flush."""
    bits = cast(INT32, to_bits(half))
    size = bits & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, 2 * _REBIAS, like(size, _REBIAS))
    subnormal = to_signed_bits(cast(FLOAT32, size) * 2.0**-24)
    return from_bits(where(size < 0x0400, subnormal, normal) | (bits & 0x8000) << 16)


def _to_half(single: Expr) -> Expr:
    bits = to_signed_bits(single)
    size = bits & 0x7FFFFFFF
    normal = (size + (0xFFF - _REBIAS) + (size >> 13 & 1)) >> 13
    # Floats just above a half are spaced as float16's subnormals are, so the sum rounds for us.
    subnormal = to_signed_bits(from_bits(size) + 0.5) - (126 << 23)
    result = where(size < (127 - 14) << 23, subnormal, normal)
    result = where(size >= (127 + 16) << 23, 0x7C00, result)
    result = where(size > 0x7F800000, 0x7E00, result)
    return from_bits(cast(UINT16, result | bits >> 16 & 0x8000))


def _round_to_odd(double: Expr) -> Expr:
    """Truncates to float32 and sets the last bit if that lost anything.

    Rounding the result again to a narrower type equals rounding once (Boldo and Melquiond, 2008).
    """
    single = cast(FLOAT32, double)
    back = cast(FLOAT64, single)
    truncated = to_bits(single) - cast(UINT32, magnitude(back) > magnitude(double))
    return from_bits(truncated | cast(UINT32, builder.negate(equal(back, double))))


def _from_wide_integer(dtype: DType, value: Expr) -> Expr:
    high = cast(FLOAT64, cast(INT32 if value.dtype.is_signed else UINT32, value >> 32))
    low = cast(UINT32, value)
    if dtype == FLOAT32:
        # Round to odd where the sum below would not be exact.
        sticky = (low | (low & 0x7FF) + 0x7FF) & 0xFFFFF800
        low = where(magnitude(high) >= 2.0**21, sticky, low)
    return cast(dtype, high * _WORD + cast(FLOAT64, low))


def _to_wide_integer(dtype: DType, double: Expr) -> Expr:
    """Both words saturate, and so the whole does."""
    size = magnitude(double) if dtype.is_signed else double
    high = cast(UINT32, size * (1 / _WORD))
    low = cast(UINT32, size - cast(FLOAT64, high) * _WORD)
    whole = cast(UINT64, high) << 32 | cast(UINT64, low)
    if not dtype.is_signed:
        return whole
    signed = cast(INT64, whole)
    least, greatest = dtype.range
    return where(
        double < 0.0, where(signed < 0, least, -signed), where(signed < 0, greatest, signed)
    )
