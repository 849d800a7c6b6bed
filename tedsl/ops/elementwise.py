"""Operators on one element at a time. `ops.schedule` fuses them onto whatever comes before."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from tedsl import te
from tedsl.ir.dtypes import as_dtype
from tedsl.ir.expr import Const
from tedsl.ops.declaring.axes import checked_axis, widened
from tedsl.ops.declaring.checks import check_tensor, refusal, same_extent
from tedsl.te import Tensor


def relu(data: Tensor) -> Tensor:
    """`max(data, 0)`."""
    check_tensor("relu", "data", data)
    return te.compute(data.shape, lambda *i: te.max(data(*i), te.const(0, data.dtype)), "relu")


def quantize(
    data: Tensor, scale: Any, zero_point: Any = 0, dtype: str = "uint8", axis: int = 1
) -> Tensor:
    """`round(data / scale) + zero_point`, with ties to even, saturated to `dtype`.

    The scale and the zero point are numbers, or tensors of one value or of one for each of `axis`.
    """
    step, zero = _parameters("quantize", data, scale, zero_point, axis)
    if not as_dtype(dtype).is_integer:
        raise refusal("quantize", f"the dtype is {dtype}", "give an integer type, such as uint8")
    element = lambda *i: to_level(widened(data(*i)) / step(i), zero(i), dtype)
    return te.compute(data.shape, element, "quantize")


def dequantize(data: Tensor, scale: Any, zero_point: Any = 0, axis: int = 1) -> Tensor:
    """`(data - zero_point) * scale`, as float32. The parameters are as for `quantize`."""
    step, zero = _parameters("dequantize", data, scale, zero_point, axis)
    element = lambda *i: (from_level(data(*i), zero(i)) * step(i)).astype("float32")
    return te.compute(data.shape, element, "dequantize")


def to_level(steps: Any, zero_point: Any, dtype: str) -> Any:
    """The integer nearest to a number of steps from the zero point."""
    nearest = te.nearbyint(steps)
    # float32 would round the sum once it passes 2**24.
    is_wide = as_dtype(dtype).bits >= 32
    return ((nearest.astype("float64") if is_wide else nearest) + zero_point).astype(dtype)


def from_level(level: Any, zero_point: Any) -> Any:
    """How many steps a level lies from the zero point, as a float."""
    origin = te.const(zero_point)
    if level.dtype.is_float or (isinstance(origin, Const) and origin.value == 0):
        return (level - origin if level.dtype.is_float else level).astype("float32")
    wide = "int32" if level.dtype.bits < 32 else "int64"
    origin = origin if origin.dtype.is_float else origin.astype(wide)
    return (level.astype(wide) - origin).astype("float32")


def _parameters(
    name: str, data: Tensor, scale: Any, zero_point: Any, axis: int
) -> list[Callable[[Sequence[Any]], Any]]:
    """The scale and the zero point, as functions of the data's indices."""
    check_tensor(name, "data", data)

    def reader(role: str, value: Any, kind: type, convert: type) -> Callable[[Sequence[Any]], Any]:
        if isinstance(value, kind):
            return lambda _: convert(value)
        check_tensor(name, role, value)
        if value.ndim == 0:
            return lambda _: value()
        at = checked_axis(name, axis, data.ndim)
        if value.ndim > 1 or not same_extent(value.shape[0], data.shape[at]):
            raise refusal(
                name, f"the {role} has the shape {value.shape}", f"it needs ({data.shape[at]},)"
            )
        return lambda i: value[i[at]]

    if isinstance(scale, numbers.Real) and not 0 < float(scale) < math.inf:
        raise refusal(name, f"the scale is {scale}", "give a positive, finite number")
    return [
        reader("scale", scale, numbers.Real, float),
        reader("zero point", zero_point, numbers.Integral, int),
    ]
