"""Restates a product of bytes in the operand types that the target multiplies fastest.

VNNI takes one unsigned and one signed byte, `sdot` two of a kind, and older cores int16. Data is
moved into the range of that type, and what this adds to each sum is taken off again afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tedsl import te
from tedsl.compute.tensor import ConstantOp
from tedsl.ops.declaring.checks import refusal
from tedsl.ops.declaring.operands import converted
from tedsl.target import Target
from tedsl.target.instructions import rows_of
from tedsl.te import Tensor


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
    if extremes is None or not weight.shape[axis]:
        return False
    least, greatest = (
        np.add.reduceat(each, range(0, each.shape[axis], 2), axis) for each in extremes
    )
    return bool(least.min(initial=0) >= -(2**15) and greatest.max(initial=0) < 2**15)


@dataclass(frozen=True)
class Operands:
    """Data of `given_type` around `zero_point`, to be multiplied as `data_type` by `weight_type`.

    A term of the sum holds `group` products: with two, they are added in int16 with saturation.
    """

    target: Target
    given_type: str
    zero_point: int
    data_type: str = "int16"
    weight_type: str = "int16"
    group: int = 1

    @staticmethod
    def choose(target: Target, weight: Tensor, axis: int, given: str, zero: int) -> "Operands":
        """The fastest exact types, for sums whose neighbouring terms lie along `axis`."""
        own, other = str(weight.dtype), "int8" if weight.dtype == "uint8" else "uint8"
        for data_type, group in ((given, 1), (own, 1), (other, 1), (other, 2)):
            option = Operands(target, str(given), int(zero), str(data_type), own, group)
            if option.run == 4 and (group == 1 or _pairs_fit_int16(weight, axis, data_type)):
                return option
        return Operands(target, str(given), int(zero))

    @property
    def run(self) -> int:
        """How many neighbouring products one instruction sums."""
        expression = "sum(a * b)" if self.group == 1 else "sat(sum(a * b))"
        rows, types = rows_of(self.target).get(expression, ()), {self.data_type, self.weight_type}
        counts = (each.terms for each in rows if set(each.operands) == types)
        return self.group * max(counts, default=1)

    @property
    def zero(self) -> int:
        """What `data` makes of the zero point."""
        if self.data_type == "int16":
            return 0
        return self.zero_point + int(np.iinfo(self.data_type).min - np.iinfo(self.given_type).min)

    def data(self, tensor: Tensor) -> Tensor:
        def element(*at: Any) -> Any:
            if self.data_type == "int16":
                return tensor(*at).astype("int16") - te.const(self.zero_point, "int16")
            return (tensor(*at).astype("uint8") ^ te.const(0x80, "uint8")).astype(self.data_type)

        is_same = self.data_type == self.given_type
        return tensor if is_same else te.compute(tensor.shape, element, f"data_{self.data_type}")

    def weights(self, tensor: Tensor) -> Tensor:
        return converted(tensor, self.weight_type)

    def term(self, factors: Callable[[Any], tuple[Any, Any]], k: Any) -> Any:
        """Term `k` of the sum. `factors` gives the data and the weight of each product."""

        def product(at: Any) -> Any:
            data, weight = factors(at)
            return data.astype("int32") * weight.astype("int32")

        if self.group == 1:
            return product(k)
        return te.max(te.min(product(2 * k) + product(2 * k + 1), 2**15 - 1), -(2**15))

    def offsets(self, weight: Tensor, summed: Sequence[int]) -> Tensor | None:
        """What to add to each sum, `-zero * sum(weight)` over those dimensions, if anything."""
        if self.zero == 0:
            return None
        axes = {at: te.reduce_axis((0, weight.shape[at]), f"r{at}") for at in summed}
        kept = [at for at in range(weight.ndim) if at not in axes]

        def total(*indices: Any) -> Any:
            place = axes | dict(zip(kept, indices, strict=True))
            value = weight(*(place[at] for at in range(weight.ndim))).astype("int32")
            return te.sum(value * -self.zero, axis=list(axes.values()))

        return te.compute([weight.shape[at] for at in kept], total, "offsets")
