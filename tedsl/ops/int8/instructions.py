"""The instructions that multiply small integers and add into int32, as a table by target."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tedsl import te, tir
from tedsl.target import Target

# (sums, data, weights) -> new sums. The data is already repeated for every output channel.
MultiplyAdd = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class Instruction:
    """Adds `depth` products to each int32 sum of `rows` pixels by `lanes` output channels.

    `operands` gives, for a type of weights, the types in which data and weights are packed.
    """

    name: str
    architecture: str
    features: str
    operands: dict[str, tuple[str, str]]
    multiply_add: MultiplyAdd
    lanes: int
    depth: int
    # The registers that a tile must leave free, beside those of its sums and weights.
    spare: int
    # The independent sums that hide its latency.
    in_flight: int
    # The machine instructions that it takes.
    length: int = 1
    # How many of it one load of data can feed, each picking its own part.
    steps: int = 1
    # How many loads of data an inner loop should hold.
    unrolled: int = 1
    rows: int = 1
    # Whether each pair of products is first summed in int16, with saturation.
    saturates: bool = False

    def total(self, factors: Callable[[Any], tuple[Any, Any]], axes: Sequence[Any]) -> Any:
        """Its sum over these axes. `factors` gives the data and weight of each of its terms."""

        def term(at: Any) -> Any:
            data, weight = factors(at)
            return data.astype("int32") * weight.astype("int32")

        k = te.reduce_axis((0, self.depth // 2 if self.saturates else self.depth), "k")
        if not self.saturates:
            return te.sum(term(k), axis=[*axes, k])
        pair = term(2 * k) + term(2 * k + 1)
        return te.sum(te.max(te.min(pair, 2**15 - 1), -(2**15)), axis=[*axes, k])


def _call(dtype: Any, name: str, *operands: Any) -> Any:
    return tir.call_llvm_pure_intrin(dtype, name, tir.const(len(operands), "uint32"), *operands)


def _unsigned_first(data: Any, weights: Any) -> tuple[Any, Any]:
    return (weights, data) if data.dtype.is_signed else (data, weights)


def _vpdpbusd(bits: int) -> MultiplyAdd:
    """Since LLVM 22 it takes vectors of bytes, where it took vectors of int32."""
    name = f"llvm.x86.avx512.vpdpbusd.{bits}"
    return lambda sums, a, b: _call(sums.dtype, name, sums, *_unsigned_first(a, b))


def _pmaddwd(bits: int) -> MultiplyAdd:
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
    return lambda sums, a, b: sums + _call(sums.dtype, f"llvm.x86.{name}", a, b)


def _pmaddubsw(bits: int) -> MultiplyAdd:
    names = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}

    def multiply_add(sums: Any, data: Any, weights: Any) -> Any:
        words = bits // 16
        pairs = _call(f"int16x{words}", f"llvm.x86.{names[bits]}", *_unsigned_first(data, weights))
        return _pmaddwd(bits)(sums, pairs, tir.Broadcast(tir.const(1, "int16"), words))

    return multiply_add


def _neon(stem: str) -> MultiplyAdd:
    """The weights come first: they are the rows of `mmla`, whose sums alternate the two pixels."""

    def multiply_add(sums: Any, data: Any, weights: Any) -> Any:
        sign = "s" if data.dtype.is_signed else "u"
        return _call(sums.dtype, f"llvm.aarch64.neon.{sign}{stem}", sums, weights, data)

    return multiply_add


def _widening(name: str) -> MultiplyAdd:
    """LLVM fuses each long multiplication with its addition."""

    def multiply_add(sums: Any, data: Any, weights: Any) -> Any:
        lanes = range(sums.dtype.lanes)
        totals = [
            tir.Shuffle([sums], part)
            + _call("int32x4", name, tir.Shuffle([weights], part), tir.Shuffle([data], part))
            for part in (lanes[at : at + 4] for at in lanes[::4])
        ]
        return tir.Shuffle(totals, lanes)

    return multiply_add


_MIXED = {"int8": ("uint8", "int8"), "uint8": ("int8", "uint8")}
_ALIKE = {"int8": ("int8", "int8"), "uint8": ("uint8", "uint8")}
_WORDS = dict.fromkeys(("int8", "uint8", "int16"), ("int16", "int16"))

# Of two that take equally many instructions, the earlier is chosen.
INSTRUCTIONS = (
    *(
        Instruction(
            "vpdpbusd", "x86_64", features, _MIXED, _vpdpbusd(bits),
            lanes=bits // 32, depth=4, spare=spare, in_flight=10, unrolled=4,
        )
        for bits, features, spare in [
            (512, "avx512vnni", 6),
            (256, "avx512vnni avx512vl", 6),
            (128, "avx512vnni avx512vl", 6),
            (256, "avxvnni", 3),
            (128, "avxvnni", 3),
        ]
    ),
    *(
        Instruction(
            "pmaddubsw", "x86_64", features, _MIXED, _pmaddubsw(bits),
            lanes=bits // 32, depth=4, spare=spare, in_flight=2, length=3, unrolled=4,
            saturates=True,
        )
        for bits, features, spare in [(512, "avx512bw", 9), (256, "avx2", 4), (128, "ssse3", 7)]
    ),
    *(
        Instruction(
            "pmaddwd", "x86_64", features, _WORDS, _pmaddwd(bits),
            lanes=bits // 32, depth=2, spare=spare, in_flight=2, length=2,
        )
        for bits, features, spare in [(512, "avx512bw", 8), (256, "avx2", 4), (128, "sse2", 7)]
    ),
    Instruction(
        "mmla", "aarch64", "i8mm", _ALIKE, _neon("mmla"),
        lanes=2, depth=8, spare=3, in_flight=12, rows=2,
    ),
    Instruction(
        "dot", "aarch64", "dotprod", _ALIKE, _neon("dot"),
        lanes=4, depth=4, spare=3, in_flight=8, steps=2,
    ),
    *(
        Instruction(
            name, architecture, "neon", _WORDS, _widening(call),
            lanes=lanes, depth=1, spare=spare, in_flight=4, length=lanes // 4, steps=4, unrolled=2,
        )
        for name, architecture, call, spare in [
            ("smlal", "aarch64", "llvm.aarch64.neon.smull", 4),
            ("vmlal", "armv7", "llvm.arm.neon.vmulls", 3),
        ]
        for lanes in (8, 4)
    ),
)  # fmt: skip


def available(target: Target) -> Iterator[Instruction]:
    for each in INSTRUCTIONS:
        is_own = each.architecture == target.architecture.name
        if is_own and target.features.issuperset(each.features.split()):
            yield each


def intrinsic(instruction: Instruction, weight_dtype: str, steps: int) -> Any:
    """`sums[lane, row] += data[row, step, k] * weights[step, lane, k]`, over `step` and `k`."""
    lanes, depth, rows = instruction.lanes, instruction.depth, instruction.rows
    data_type, weight_type = instruction.operands[weight_dtype]
    data = te.placeholder((rows, steps, depth), data_type, "data")
    weights = te.placeholder((steps, lanes, depth), weight_type, "weights")
    step = te.reduce_axis((0, steps), "step")

    def element(lane: Any, row: Any) -> Any:
        return instruction.total(lambda k: (data[row, step, k], weights[step, lane, k]), [step])

    sums = te.compute((lanes, rows), element, "sums")
    strides: dict[te.Tensor, list[Any]] = {
        data: [te.var("row_stride"), depth, 1],
        weights: [te.var("step_stride"), depth, 1],
        sums: [rows, 1],
    }
    binds = {
        each: tir.decl_buffer(each.shape, each.dtype, each.name, strides=given, offset_factor=1)
        for each, given in strides.items()
    }

    def repeated(buffer: Any, at: int) -> Any:
        """One step's data: as whole int32 lanes where it can be, which is what a broadcast is."""
        run = f"{data_type}x{steps * depth}"
        loaded = [buffer.vload([row, 0, 0], run) for row in range(rows)]
        if rows > 1:
            picks = [(row * steps + at) * depth + k for row in range(rows) for k in range(depth)]
            return tir.Shuffle(loaded, picks)
        if depth == 1:
            return tir.Shuffle(loaded, [at] * lanes)
        words = tir.reinterpret(f"int32x{steps}", loaded[0])
        spread = tir.Broadcast(words, lanes) if steps == 1 else tir.Shuffle([words], [at] * lanes)
        return tir.reinterpret(f"{data_type}x{lanes * depth}", spread)

    def statements(ins: Any, outs: Any) -> tuple[Any, Any, Any]:
        def added_to(total: Any) -> Any:
            for at in range(steps):
                vector = ins[1].vload([at, 0, 0], f"{weight_type}x{lanes * depth}")
                total = instruction.multiply_add(total, repeated(ins[0], at), vector)
            return total

        zero = tir.Broadcast(tir.const(0, "int32"), lanes * rows)
        running = outs[0].vload([0, 0], zero.dtype)
        body, reset, update = (
            outs[0].vstore([0, 0], each) for each in (added_to(zero), zero, added_to(running))
        )
        return body, reset, update

    return te.decl_tensor_intrin(sums.op, statements, instruction.name, binds)
