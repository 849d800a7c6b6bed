"""The intrinsic: a tile of pixels by output channels, summed over every bit plane and word."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tedsl import te, tir
from tedsl.ir.dtypes import DType
from tedsl.ops.bitserial.counters import Counter
from tedsl.ops.declaring.operands import ceil_div

# The instructions with which the declaration, which partial tiles run, does one word.
_SCALAR_COST = 20


def word_bytes(dtype: DType) -> int:
    return max(4, dtype.bytes)


@dataclass(frozen=True)
class Depth:
    """What one result sums over: `rows` runs of `run` words, for each pair of bit planes.

    Planes hold elements of `dtype`. A word is one of those, or as many as make 32 bits.
    """

    data_bits: int
    weight_bits: int
    rows: int
    run: int
    dtype: DType

    @property
    def word_bytes(self) -> int:
        return word_bytes(self.dtype)

    @property
    def parts(self) -> int:
        """The elements in a word."""
        return self.word_bytes // self.dtype.bytes

    def sum(self, data: Callable[..., Any], weight: Callable[..., Any]) -> Any:
        """The reduction. Both functions take a bit plane, a row, a word and a part of it."""
        extents = (self.data_bits, self.weight_bits, self.rows, self.run, self.parts)
        names = ("data_bit", "weight_bit", "kh", "word", "part")
        axes = [
            te.reduce_axis((0, extent), name) for extent, name in zip(extents, names, strict=True)
        ]
        data_bit, weight_bit, *place = axes
        common = data(data_bit, *place) & weight(weight_bit, *place)
        return te.sum(te.popcount(common).astype("int32") << (data_bit + weight_bit), axis=axes)


def tiles(
    counter: Counter, depth: Depth, registers: int, width: Any, filters: int
) -> list[tuple[int, int]]:
    """Tiles `(pixels, channels)` that fit the registers, those with fewest instructions first."""
    (pair, for_data), words = counter.cost, counter.vector_bytes // depth.word_bytes

    def fits(pixels: int, vectors: int) -> bool:
        # One side is held while the other streams past; splitting nibbles doubles a side.
        held = pixels * (2 if for_data else 1)
        return pixels * vectors + held + 1 + counter.spare <= registers

    def cost(tile: tuple[int, int]) -> float:
        pixels, channels = tile
        vectors = ceil_div(channels, words)
        step = pixels * vectors * pair + pixels * (1 + for_data) + vectors + 3
        step += 2 * (channels % words > 0)
        return float(filters // channels * step / pixels + filters % channels * _SCALAR_COST)

    options = [
        (pixels, channels)
        for pixels in range(1, 9)
        if pixels == 1 or (isinstance(width, int) and width % pixels == 0)
        for channels in range(1, min(filters, 8 * words) + 1)
        if fits(pixels, ceil_div(channels, words))
    ]
    return sorted(options, key=cost)[:8]


def tile_intrinsic(counter: Counter, depth: Depth, pixels: int, channels: int) -> Any:
    """The intrinsic for `pixels` by `channels` sums. The strides of the data are free."""
    words = (depth.rows, depth.run)
    data = te.placeholder((pixels, depth.data_bits, *words, depth.parts), depth.dtype, "data")
    weight = te.placeholder(
        (depth.weight_bits, *words, channels, depth.parts), depth.dtype, "weight"
    )

    def element(pixel: Any, channel: Any) -> Any:
        return depth.sum(
            lambda *place: data(pixel, *place),
            lambda bit, row, word, part: weight[bit, row, word, channel, part],
        )

    sums = te.compute((pixels, channels), element, "sums")
    strides = [*(te.var(name) for name in ("pixel", "plane", "row")), depth.parts, 1]
    binds = {data: tir.decl_buffer(data.shape, data.dtype, "data", strides=strides)}

    def body(ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        return _Body(counter, depth, *ins, *outs).statement()

    return te.decl_tensor_intrin(sums.op, body, f"popcount_{counter.name}", binds)


class _Body:
    """Writes the intrinsic's loops, cut into segments too short for a partial count to overflow."""

    def __init__(self, counter: Counter, depth: Depth, data: Any, weight: Any, sums: Any) -> None:
        self._counter, self._depth = counter, depth
        self._data, self._weight, self._sums = data, weight, sums
        self._code = tir.ir_builder.create()
        self._pixels, channels = sums.shape
        # Each vector's first channel, and how many it has.
        words = counter.vector_bytes // depth.word_bytes
        self._vectors = [(at, min(words, channels - at)) for at in range(0, channels, words)]

    def statement(self) -> Any:
        depth, code, limit = self._depth, self._code, self._counter.steps
        for pixel in range(self._pixels):
            for first, count in self._vectors:
                code.emit(self._sums.vstore([pixel, first], tir.const(0, f"int32x{count}")))
        with ExitStack() as loops:
            bits = [
                loops.enter_context(code.for_range(0, count, name))
                for name, count in (
                    ("data_bit", depth.data_bits),
                    ("weight_bit", depth.weight_bits),
                )
            ]
            if depth.rows * depth.run <= limit:
                self._segment(bits, (0, depth.rows), 0, depth.run)
            else:
                row = loops.enter_context(code.for_range(0, depth.rows, "row"))
                length = ceil_div(depth.run, ceil_div(depth.run, limit))
                whole, rest = divmod(depth.run, length)
                with code.for_range(0, whole, "segment") as segment:
                    self._segment(bits, (row, row + 1), segment * length, length)
                if rest:
                    self._segment(bits, (row, row + 1), whole * length, rest)
        return code.get()

    def _segment(self, bits: Sequence[Any], rows: tuple[Any, Any], start: Any, length: int) -> None:
        code, counter = self._code, self._counter
        partial = code.allocate(
            counter.partial_dtype, (self._pixels, len(self._vectors)), "partial"
        )
        places = [(pixel, at) for at in range(len(self._vectors)) for pixel in range(self._pixels)]
        for place in places:
            partial[place] = 0
        unrolled = math.gcd(length, counter.unroll)
        with (
            code.for_range(*rows, "kh") as row,
            code.for_range(0, length // unrolled, "word") as step,
        ):
            for within in range(unrolled):
                word = (row, start + step * unrolled + within)
                for place in places:
                    partial[place] = counter.add(
                        partial[place], *self._operands(bits, word, *place)
                    )
        for pixel, at in places:
            first, count = self._vectors[at]
            dtype = f"int32x{count}"
            totals = counter.totals(partial[pixel, at], self._depth.word_bytes)
            counts = tir.Shuffle([totals], range(count)).astype(dtype)
            total = self._sums.vload([pixel, first], dtype) + (counts << (bits[0] + bits[1]))
            code.emit(self._sums.vstore([pixel, first], total))

    def _operands(self, bits: Sequence[Any], word: Sequence[Any], pixel: int, at: int) -> list[Any]:
        """A word of data in every lane, and a vector of weights, filled up with zeros."""
        size, (first, count) = self._counter.vector_bytes, self._vectors[at]
        lanes, whole = size // self._depth.word_bytes, f"uint{8 * self._depth.word_bytes}"
        data = self._data.vload([pixel, bits[0], *word, 0], whole)
        weights = self._weight.vload([bits[1], *word, first, 0], f"{whole}x{count}")
        picks = [min(lane, count) for lane in range(lanes)]
        vectors = tir.Broadcast(data, lanes), tir.Shuffle([weights, tir.const(0, whole)], picks)
        return [tir.reinterpret(f"uint8x{size}", each) for each in vectors]
