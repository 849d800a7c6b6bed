"""ONNX's element types, and how the narrow ones are carried in types that kernels have.

An 8-bit, 6-bit or 4-bit float is carried as the float32 of the same value, and a 4-bit or
2-bit integer as a byte. So only a conversion to such a type has anything to do: it rounds.

A 16-bit float is carried as float32 too, but is *stored* as itself: in arguments and in constants.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from tedsl import te, tir
from tedsl.errors import ModelError
from tedsl.ir.dtypes import SCALAR_NAMES

_NARROW_INTEGERS = {"int4": "int8", "uint4": "uint8", "int2": "int8", "uint2": "uint8"}
# What each narrow float makes of a value beyond its range. None: it has only its greatest number.
_OVERFLOWS = {
    "float8_e5m2": math.inf,
    "float8_e5m2fnuz": math.nan,
    "float8_e4m3fn": math.nan,
    "float8_e4m3fnuz": math.nan,
    "float6_e2m3fn": None,
    "float6_e3m2fn": None,
    "float4_e2m1fn": None,
}
_CARRIERS = {
    **{name: name for name in SCALAR_NAMES},
    **_NARROW_INTEGERS,
    **dict.fromkeys(_OVERFLOWS, "float32"),
    "float16": "float32",
    "bfloat16": "float32",
}


def element_type(code: int, owner: str) -> str:
    """NumPy's name for a `TensorProto.DataType`."""
    if code in onnx.helper.get_all_tensor_dtypes():
        name = onnx.helper.tensor_dtype_to_np_dtype(code).name
        if name in _CARRIERS:
            return str(name)
    known = {value: key for key, value in onnx.TensorProto.DataType.items()}
    raise ModelError(
        f"{owner} has elements of type {known.get(code, code)}, which tedsl cannot compute with",
        "export the model with floats, integers and bools alone",
    )


def type_code(name: str) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)))


def carrier(name: str) -> str:
    return _CARRIERS[name]


def stored(name: str) -> str:
    return name if name in SCALAR_NAMES else carrier(name)


def as_array(tensor: onnx.TensorProto) -> np.ndarray:
    """A tensor's contents, in the type that stores them."""
    name = element_type(tensor.data_type, f"the tensor `{tensor.name}`")
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(
            f"the data of `{tensor.name}` is in an external file that has not been loaded",
            "pass the model's path instead",
        )
    try:
        return onnx.numpy_helper.to_array(tensor).astype(stored(name), copy=False)
    except ValueError as error:
        raise ModelError(
            f"the data of the tensor `{tensor.name}` does not fit its shape: {error}",
            "if it is in an external file, that was cut short: copy or export it again",
        ) from None


def dense_array(sparse: onnx.SparseTensorProto) -> np.ndarray:
    values, indices = as_array(sparse.values), as_array(sparse.indices)
    try:
        array = np.zeros(sparse.dims, values.dtype)
        place = np.unravel_index(indices, array.shape) if indices.ndim == 1 else tuple(indices.T)
        array[place] = values
    except (ValueError, IndexError, TypeError, MemoryError) as error:
        raise ModelError(
            f"cannot expand the sparse tensor `{sparse.values.name}` to {list(sparse.dims)}",
            str(error),
        ) from None
    return array


def converted(value: Any, name: str, saturate: bool) -> Any:
    """A value as Cast converts it. Only 8-bit floats heed `saturate`."""
    if name in _NARROW_INTEGERS:
        limits = ml_dtypes.iinfo(name)
        wrapped = (value.astype("int32") - int(limits.min)) % 2**limits.bits + int(limits.min)
        if value.dtype.is_float:
            # ONNX leaves a float out of range undefined. Its reference implementation gives 0.
            wrapped = te.if_then_else(wrapped.equal(te.trunc(value)), wrapped, 0)
        return wrapped.astype(carrier(name))
    return _rounded(value, name, saturate) if name in _OVERFLOWS else value.astype(name)


def quantized(steps: Any, zero_point: Any, name: str, saturate: bool) -> Any:
    """The level nearest to a number of steps from the zero point, as QuantizeLinear finds it."""
    if name in _OVERFLOWS:
        return _rounded(steps + zero_point, name, saturate)
    level = te.nearbyint(steps).astype("float64" if "32" in name else "float32") + zero_point
    if name in _NARROW_INTEGERS:
        limits = ml_dtypes.iinfo(name)
        level = te.max(te.min(level, int(limits.max)), int(limits.min))
    return level.astype(carrier(name))


def _rounded(value: Any, name: str, saturate: bool) -> Any:
    """The nearest number that a narrow float has, with ties to even."""
    limits, overflow = ml_dtypes.finfo(name), _OVERFLOWS[name]
    largest = float(limits.max)
    value = value.astype("float64")
    if overflow is None or (saturate and limits.bits == 8):
        value = te.max(te.min(value, largest), -largest)
    # A float's exponent bits alone are the power of two at or below it.
    binade = tir.reinterpret("float64", tir.reinterpret("uint64", value) & (0x7FF << 52))
    spacing = te.max(te.min(binade, 2.0**limits.maxexp), float(limits.tiny)) * float(limits.eps)
    nearest = te.nearbyint(value / spacing) * spacing
    if overflow is not None:
        nearest = te.if_then_else(te.abs(nearest) > largest, nearest * overflow, nearest)
    return nearest.astype("float32")
