"""What the integer operators share: an instruction, its operands' form, and its register tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ConstantOp
from tedsl.ops.checks import refusal
from tedsl.ops.int8.instructions import Instruction, available, intrinsic
from tedsl.ops.tiling import ceil_div, estimate, largest_divisor, unroll
from tedsl.target import Target
from tedsl.te import Schedule, Stage, Tensor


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


def _pairs_fit_int16(weight: Tensor, axis: int, data_dtype: str) -> bool:
    """Whether the weights are known, and no data can take two neighbours' products past int16."""
    if not isinstance(weight.op, ConstantOp):
        return False
    values = np.moveaxis(weight.op.array, axis, 0).astype(np.int32)
    limits = np.iinfo(data_dtype)
    ends = values * limits.min, values * limits.max
    for worst in (np.minimum(*ends), np.maximum(*ends)):
        pairs = worst[:-1:2] + worst[1::2]
        if not -(2**15) <= pairs.min(initial=0) <= pairs.max(initial=0) < 2**15:
            return False
    return True


@dataclass(frozen=True)
class Product:
    """An instruction, with the type of the weights that it will be given."""

    instruction: Instruction
    weight_dtype: str
    target: Target

    @staticmethod
    def choose(target: Target, weight: Tensor, axis: int, channels: int, pixels: Any) -> "Product":
        """The fastest exact instruction, for sums whose neighbouring terms lie along `axis`.

        Whatever does not fill an instruction is computed one element at a time.
        """
        dtype = str(weight.dtype)
        options = [each for each in available(target) if dtype in each.operands]
        risky = next((each for each in options if each.saturates), None)
        if risky and not _pairs_fit_int16(weight, axis, risky.operands[dtype][0]):
            options = [each for each in options if not each.saturates]

        def cost(each: Instruction) -> float:
            whole = channels // each.lanes * (estimate(pixels) // each.rows)
            left = channels * estimate(pixels) - whole * each.lanes * each.rows
            # An unknown number of pixels may be odd.
            left += channels * (each.rows > 1 and not isinstance(pixels, int))
            return whole / each.depth * (1.5 if each.saturates else 1) + left

        return Product(min(options, key=cost), dtype, target)

    @property
    def data_type(self) -> str:
        return self.instruction.operands[self.weight_dtype][0]

    @property
    def weight_type(self) -> str:
        return self.instruction.operands[self.weight_dtype][1]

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

    def tiles(self, pixels: Any, channels: int, block: int) -> list[tuple[int, int]]:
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
            needed = vectors * (count * sum_registers + each.steps) + each.spare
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

    def multiply(self, data: Any, weight: Any, axes: Sequence[Any]) -> Any:
        return te.sum(data.astype("int32") * weight.astype("int32"), axis=list(axes))

    def tensorize(self, stage: Stage, pixels: Any, run: int, unrolled: int = 1) -> None:
        """Sums a tile in registers. The stage's axes end `channel, row`, and `step, k`."""
        *_, channel, row = stage.op.axis
        *outer, step, k = stage.op.reduce_axis
        steps = self.steps(run)
        vector, lane = stage.split(channel, self.instruction.lanes)
        load, step = stage.split(step, steps)
        loads = run // self.instruction.depth // steps
        trips, load = stage.split(load, largest_divisor(loads, unrolled))
        stage.reorder(*outer, trips, load, pixels, vector, lane, row, step, k)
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


def schedule_offsets(s: Schedule, stages: Sequence[Tensor]) -> None:
    for each in stages[1:]:
        s[each].vectorize(each.op.axis[0])
