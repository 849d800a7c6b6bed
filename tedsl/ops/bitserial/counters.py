"""How each instruction set counts the bits that two vectors have in common.

A vector holds one word for each output channel. Counts gather in lanes as narrow as the
instructions like, and are widened to one for each word before those can overflow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tedsl import te, tir
from tedsl.target import Target


@dataclass(frozen=True)
class Counter:
    """`add(partial, data, weights)` takes vectors of bytes; `total(partial)` counts by 32 bits.

    `partial` has lanes of `lane_bits`, and `spare` is the registers that `add` needs for itself.
    `cost` is the instructions in `add`: for each pair of vectors, and once for the data.
    A loop takes up to `unroll` words a trip.
    """

    name: str
    architecture: str
    feature: str
    vector_bytes: int
    lane_bits: int
    add: Callable[[Any, Any, Any], Any]
    total: Callable[[Any], Any]
    spare: int
    cost: tuple[int, int] = (3, 0)
    unroll: int = 1

    def totals(self, partial: Any, word_bytes: int) -> Any:
        """One count for each word."""
        return self.total(partial) if word_bytes == 4 else _pair_sums(self.total(partial))

    @property
    def partial_dtype(self) -> str:
        return f"uint{self.lane_bits}x{self.vector_bytes * 8 // self.lane_bits}"

    @property
    def steps(self) -> int:
        """How many additions of all ones the lanes hold, with room left to add two of 16 bits."""
        return {8: 255 // 8, 16: 65535 // 32, 32: 2**26}[self.lane_bits]


def _view(value: Any, bits: int, kind: str = "uint") -> Any:
    return tir.reinterpret(f"{kind}{bits}x{value.dtype.bytes * 8 // bits}", value)


def _call(name: str, dtype: str, *operands: Any) -> Any:
    return tir.call_llvm_pure_intrin(dtype, name, tir.const(len(operands), "uint32"), *operands)


def _shifted(value: Any, count: int) -> Any:
    return value >> tir.const(count, value.dtype)


def _pair_sums(value: Any) -> Any:
    """Neighbouring lanes, added in lanes of twice the width."""
    bits = value.dtype.scalar.bits
    wide = _view(value, 2 * bits)
    return (wide & tir.const(2**bits - 1, wide.dtype)) + _shifted(wide, bits)


def _add_bytes(partial: Any, data: Any, weights: Any) -> Any:
    return partial + te.popcount(data & weights)


def _add_words(partial: Any, data: Any, weights: Any) -> Any:
    return partial + te.popcount(_view(data, 32) & _view(weights, 32))


def _vpadal(partial: Any, data: Any, weights: Any) -> Any:
    return _call("llvm.arm.neon.vpadalu", "uint16x8", partial, te.popcount(data & weights))


def _vpadd(partial: Any) -> Any:
    halves = (tir.call_intrin("uint16x4", f"tir.vector{half}", partial) for half in ("low", "high"))
    return _call("llvm.arm.neon.vpadd", "uint16x4", *halves).astype("uint32x4")


def _uadalp(partial: Any, data: Any, weights: Any) -> Any:
    """LLVM has no intrinsic for `uadalp`, and makes it from `uaddlp` and an addition."""
    return partial + _call("llvm.aarch64.neon.uaddlp", "uint16x8", te.popcount(data & weights))


def _uaddlp(partial: Any) -> Any:
    return _call("llvm.aarch64.neon.uaddlp", "uint32x4", partial)


def _udot(partial: Any, data: Any, weights: Any) -> Any:
    ones = tir.const(1, "uint8x16")
    return _call("llvm.aarch64.neon.udot", "uint32x4", partial, te.popcount(data & weights), ones)


def _nibble_lookup(feature: str, width: int, pshufb: str, pmaddubsw: str, pmaddwd: str) -> Counter:
    """`pshufb` looks up the count of each half of a byte (Muła, Kurz and Lemire, 2018)."""

    def add(partial: Any, data: Any, weights: Any) -> Any:
        counts = [tir.const((at % 16).bit_count(), "uint8") for at in range(width)]
        table = tir.Shuffle(counts, range(width))
        # Masking the data alone serves every vector of weights that it meets.
        lower, upper = (data & tir.const(mask, data.dtype) & weights for mask in (0x0F, 0xF0))
        for nibbles in (lower, _view(_shifted(_view(upper, 16), 4), 8)):
            partial += _call(f"llvm.x86.{pshufb}", partial.dtype, table, nibbles)
        return partial

    def total(partial: Any) -> Any:
        for name, bits in ((pmaddubsw, 16), (pmaddwd, 32)):
            dtype = f"uint{bits}x{width * 8 // bits}"
            partial = _call(f"llvm.x86.{name}", dtype, partial, tir.const(1, partial.dtype))
        return partial

    return Counter(f"pshufb_{feature}", "x86_64", feature, width, 8, add, total, 4, (7, 2))


def _same(partial: Any) -> Any:
    return partial


def _byte_sums(partial: Any) -> Any:
    return _pair_sums(_pair_sums(partial))


# The first that a target can run is its best.
COUNTERS = (
    Counter("vpadal", "armv7", "neon", 16, 16, _vpadal, _vpadd, 5, unroll=2),
    Counter("udot", "aarch64", "dotprod", 16, 32, _udot, _same, 6),
    Counter("uadalp", "aarch64", "neon", 16, 16, _uadalp, _uaddlp, 6),
    Counter("vpopcnt", "x86_64", "avx512vpopcntdq", 64, 32, _add_words, _same, 4),
    _nibble_lookup(
        "avx512bw", 64, "avx512.pshuf.b.512", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
    ),
    _nibble_lookup("avx2", 32, "avx2.pshuf.b", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    _nibble_lookup("ssse3", 16, "ssse3.pshuf.b.128", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    Counter("shifts", "x86_64", "sse2", 16, 8, _add_bytes, _byte_sums, 7, (14, 0)),
)


def counter_for(target: Target) -> Counter:
    return next(
        each
        for each in COUNTERS
        if each.architecture == target.architecture.name and each.feature in target.features
    )
