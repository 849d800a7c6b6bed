"""`bitserial_conv2d` and `bitserial_dense`: their arguments, checked."""

import math
from typing import Any

from tedsl.ir.dtypes import DType, as_dtype
from tedsl.ops.bitserial.product import Product, declare
from tedsl.ops.declaring.checks import check_tensor, integers, refusal
from tedsl.target.target import as_target
from tedsl.te import Tensor

_PACK_DTYPES = ("uint8", "uint16", "uint32", "uint64")


def bitserial_conv2d(
    data: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    activation_bits: int,
    weight_bits: int,
    pack_dtype: str = "uint8",
    out_dtype: str = "int16",
    unipolar: bool = True,
) -> Tensor:
    """The exact convolution of NHWC data and HWIO weights, of which only the low bits count.

    With `unipolar` each weight bit is +1 or -1, so `w` counts as `2*w - (2**weight_bits - 1)`.
    `padding` is one number, (rows, columns) or (top, left, bottom, right), of zero activations.
    The bit planes are stored as `pack_dtype`. Bytes are the fastest to pack.
    """
    name = "bitserial_conv2d"
    check_tensor(name, "data", data, "NHWC")
    check_tensor(name, "weight", weight, "HWIO")
    _check_channels(name, data, weight, 2)
    product = Product(
        name,
        data,
        data.shape,
        weight,
        weight.shape,
        integers(name, "stride", stride, 2, 1),
        integers(name, "padding", padding, 4, 0),
        _bits(name, "activation_bits", activation_bits, data),
        _bits(name, "weight_bits", weight_bits, weight),
        bool(unipolar),
        _packing(name, pack_dtype),
        as_dtype(out_dtype),
    )
    if any(isinstance(each, int) and each < 1 for each in product.shape[1:3]):
        raise refusal(
            name,
            f"the kernel {weight.shape[:2]} is larger than the padded data {product.padded_size}",
            "pad the data more",
        )
    return _declared(product)


def bitserial_dense(
    data: Tensor,
    weight: Tensor,
    data_bits: int,
    weight_bits: int,
    pack_dtype: str = "uint8",
    out_dtype: str = "int16",
    unipolar: bool = True,
) -> Tensor:
    """`data @ weight.T` for (batch, in) and (out, in), with values as in `bitserial_conv2d`."""
    name = "bitserial_dense"
    check_tensor(name, "data", data, "NI")
    check_tensor(name, "weight", weight, "OI")
    _check_channels(name, data, weight, 1)
    product = Product(
        name,
        lambda _n, _h, row, channel: data[row, channel],
        (1, 1, *data.shape),
        lambda _kh, _kw, channel, out: weight[out, channel],
        (1, 1, *reversed(weight.shape)),
        (1, 1),
        (0, 0, 0, 0),
        _bits(name, "data_bits", data_bits, data),
        _bits(name, "weight_bits", weight_bits, weight),
        bool(unipolar),
        _packing(name, pack_dtype),
        as_dtype(out_dtype),
        is_dense=True,
    )
    return _declared(product)


def _check_channels(name: str, data: Tensor, weight: Tensor, axis: int) -> None:
    shapes = f"the weight's shape is {weight.shape}, and the data's {data.shape}"
    if not all(isinstance(each, int) and each > 0 for each in (*weight.shape, data.shape[-1])):
        raise refusal(name, shapes, "channels and kernel sizes must be positive constants")
    if data.shape[-1] != weight.shape[axis]:
        raise refusal(name, shapes, f"the weight's axis {axis} must match the data's last")


def _bits(name: str, role: str, value: Any, tensor: Tensor) -> int:
    (count,) = integers(name, role, value, 1, 1)
    if tensor.dtype.is_float or count > (1 if tensor.dtype == "bool" else tensor.dtype.bits):
        raise refusal(
            name,
            f"{role} is {count}, and `{tensor.name}` holds {tensor.dtype}",
            "pass integers with at least that many bits",
        )
    return count


def _packing(name: str, pack_dtype: str) -> DType:
    if as_dtype(pack_dtype) not in _PACK_DTYPES:
        raise refusal(name, f"pack_dtype is {pack_dtype!r}", f"use {', '.join(_PACK_DTYPES)}")
    return as_dtype(pack_dtype)


def _declared(product: Product) -> Tensor:
    name, dtype = product.name, as_dtype(product.out_dtype)
    if not dtype.is_integer or dtype.lanes > 1:
        raise refusal(name, f"out_dtype is {dtype}", 'use an integer type, such as "int32"')
    terms = math.prod(product.weight_shape[:3])
    greatest = terms * (2**product.activation_bits - 1) * (2**product.weight_bits - 1)
    least = -greatest if product.unipolar else 0
    reach = f"a sum of {terms} products can be anything from {least} to {greatest}"
    if greatest >= 2**31:
        raise refusal(name, f"{reach}, past int32", "use fewer bits, or sum the channels in parts")
    if least < dtype.range[0] or greatest > dtype.range[1]:
        raise refusal(name, f"{reach}, which {dtype} cannot hold", 'pass out_dtype="int32"')
    return declare(product, as_target())
