"""What the integer operators share: an instruction, its operands' form, and its register tile."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ConstantOp
from tedsl.ops.checks import refusal
from tedsl.ops.int8.instructions import Instruction, available, intrinsic
from tedsl.ops.tiling import ceil_div, estimate, largest_divisor, unroll
from tedsl.target import Target
from tedsl.te import Stage, Tensor

# The vector instructions that a core runs while one byte arrives from beyond its own caches.
FETCH_COST = 0.6


def channel_block(target: Target) -> int:
    """The channels that lie together in 8-bit tensors between layers."""
    return max(8, target.lanes(32))


def check_operands(operator: str, data: Tensor, bias: Tensor | None, zero_point: Any) -> None:
    limits = np.iinfo(str(data.dtype))
    if not isinstance(zero_point, int | np.integer) or not limits.min <= zero_point <= limits.max:
        raise refusal(
            operator, f"the zero point is {zero_point!r}", f"give one value of {data.dtype}"
        )
    if bias is not None and bias.dtype != "int32":
        raise refusal(operator, f"the bias is {bias.dtype}", "8-bit operands take an int32 bias")


def extreme_products(weight: Tensor, data_dtype: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The least and the greatest product of each weight with any data, if the weights are known."""
    if not isinstance(weight.op, ConstantOp):
        return None
    values, limits = weight.op.array.astype(np.int32), np.iinfo(data_dtype)
    ends = values * limits.min, values * limits.max
    return np.minimum(*ends), np.maximum(*ends)


def _pairs_fit_int16(weight: Tensor, axis: int, data_dtype: str) -> bool:
    """Whether no data can take the sum of two neighbouring weights' products past int16."""
    extremes = extreme_products(weight, data_dtype)
    if extremes is None:
        return False
    least, greatest = (
        np.add.reduceat(each, range(0, each.shape[axis], 2), axis) for each in extremes
    )
    return bool(least.min(initial=0) >= -(2**15) and greatest.max(initial=0) < 2**15)


@dataclass(frozen=True)
class Product:
    """An instruction, with the type of the weights that it will be given."""

    instruction: Instruction
    weight_dtype: str
    target: Target

    @staticmethod
    def choose(target: Target, weight: Tensor, axis: int, channels: int, pixels: Any) -> "Product":
        """The fastest exact instruction, for sums whose neighbouring terms lie along `axis`."""
        dtype = str(weight.dtype)
        options = [Product(each, dtype, target) for each in available(target)]
        options.sort(key=lambda each: each.instructions(channels, pixels, 1))
        return next(
            each
            for each in options
            if not each.instruction.saturates or _pairs_fit_int16(weight, axis, each.data_type)
        )

    @staticmethod
    def of_words(target: Target, channels: int) -> "Product":
        """The fastest instruction for operands that need all of int16."""
        options = [each for each in available(target) if "int16" in each.operands]
        products = (Product(each, "int16", target) for each in options)
        return min(products, key=lambda each: each.instructions(channels, 1, 1))

    def instructions(self, channels: int, pixels: Any, depth: int) -> float:
        """For sums of `depth` terms. What does not fill an instruction goes element by element."""
        each, count = self.instruction, estimate(pixels)
        # An unknown number of pixels may be odd.
        count += not isinstance(pixels, int)
        whole = channels // each.lanes * (count // each.rows)
        left = channels * count - whole * each.lanes * each.rows
        return depth * (whole * each.length / each.depth + 2 * left)

    @property
    def data_type(self) -> str:
        return self.instruction.operands[self.weight_dtype][0]

    @property
    def weight_type(self) -> str:
        return self.instruction.operands[self.weight_dtype][1]

    @property
    def unrollings(self) -> list[int]:
        """How many loads of data an inner loop may hold, the likely best first."""
        return list(dict.fromkeys([self.instruction.unrolled, 1, 2, 4]))

    def packed_zero(self, data: Tensor, zero_point: int) -> int:
        """What `packed` makes of the zero point."""
        if self.data_type == "int16":
            return 0
        return int(zero_point) + int(np.iinfo(self.data_type).min - np.iinfo(str(data.dtype)).min)

    def packed(self, value: Any, zero_point: int) -> Any:
        """Data moved into the range of the instruction's type, which `offsets` makes up for."""
        if self.data_type == "int16":
            return value.astype("int16") - te.const(int(zero_point), "int16")
        if value.dtype == self.data_type:
            return value
        return (value.astype("uint8") ^ te.const(0x80, "uint8")).astype(self.data_type)

    def tiles(
        self, pixels: Any, channels: int, block: int, reserved: int = 0
    ) -> list[tuple[int, int]]:
        """Register tiles `(pixels, channels)`, the likely fastest first, in whole `block`s."""
        each, width = self.instruction, max(1, estimate(pixels))
        sum_registers = ceil_div(4 * each.lanes * each.rows, self.target.vector_bytes)
        block = max(block, each.lanes)

        def step(count: int, vectors: int) -> float:
            work, loads = count * vectors * sum_registers, count / each.steps + vectors
            return max(work, loads, each.in_flight) + 0.3 * (loads + vectors) + 0.5

        def cost(tile: tuple[int, int]) -> float:
            sides = [
                [(ceil_div(size, unit), total // size), (ceil_div(total % size, unit), 1)]
                for size, total, unit in zip(
                    tile, (width, channels), (each.rows, each.lanes), strict=True
                )
            ]
            edges = sum(side[1][0] > 0 for side in sides)
            total = sum(step(a, b) * m * n for a, m in sides[0] for b, n in sides[1] if a and b)
            return total * (1 + 0.01 * edges)

        def fits(count: int, vectors: int) -> bool:
            needed = vectors * (count * sum_registers + each.steps) + each.spare + reserved
            return needed <= self.target.vector_registers

        tiles = [
            (count * each.rows, size)
            for size in range(block, min(channels, 8 * each.lanes) + block, block)
            for count in range(1, min(ceil_div(width, each.rows), 14) + 1)
            if fits(count, size // each.lanes)
        ]
        return sorted(tiles, key=cost)[:8]

    def steps(self, run: int) -> int:
        """How many instructions share a load, where `run` terms of a sum are contiguous."""
        count = run // self.instruction.depth
        return next(
            each for each in (4, 2, 1) if each <= self.instruction.steps and count % each == 0
        )

    def tensorize(self, stage: Stage, pixels: Any, count: int, run: int, unrolled: int) -> None:
        """Sums `count` pixels at a time in registers, unrolling over up to `unrolled` loads.

        The stage's axes end with `pixels, channel, row`, and its reduce axes with `step, k`.
        """
        *_, channel, row = stage.op.axis
        *outer, step, k = stage.op.reduce_axis
        strip, pixels = stage.split(pixels, count // self.instruction.rows)
        steps = self.steps(run)
        vector, lane = stage.split(channel, self.instruction.lanes)
        load, step = stage.split(step, steps)
        loads = run // self.instruction.depth // steps
        trips, load = stage.split(load, largest_divisor(loads, unrolled))
        stage.reorder(strip, *outer, trips, load, pixels, vector, lane, row, step, k)
        unroll(stage, [load, pixels, vector])
        stage.tensorize(lane, intrinsic(self.instruction, self.weight_dtype, steps))


def offsets(weight: Tensor, bias: Tensor | None, zero: int) -> tuple[Tensor, ...]:
    """Stages, the last of which is what to add to each channel's sum: `bias - zero * sum(weight)`.

    With no zero point there are none, and the bias serves as it is.
    """
    if zero == 0:
        return ()
    axes = [te.reduce_axis((0, extent), f"r{at}") for at, extent in enumerate(weight.shape[1:])]
    totals = te.compute(
        weight.shape[:1],
        lambda c: te.sum(weight[(c, *axes)].astype("int32"), axis=axes),
        "weight_totals",
    )
    return totals, te.compute(
        totals.shape, lambda c: (0 if bias is None else bias[c]) - totals[c] * zero, "offsets"
    )
