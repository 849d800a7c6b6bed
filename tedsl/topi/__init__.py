"""TVM's operator inventory, as forwards to `tedsl.ops`."""

from tedsl.topi import arm_cpu, nn, testing, utils
from tedsl.topi.reduction import argmax, argmin, cumprod, cumsum, max, min, prod, sum
from tedsl.topi.sorting import argsort, sort, topk
from tedsl.topi.transform import (
    broadcast_to,
    concatenate,
    einsum,
    gather,
    matmul,
    one_hot,
    reshape,
    scatter_elements,
    take,
    tile,
    transpose,
)

__all__ = [
    "argmax", "argmin", "argsort", "arm_cpu", "broadcast_to", "concatenate", "cumprod", "cumsum",
    "einsum", "gather", "matmul", "max", "min", "nn", "one_hot", "prod", "reshape",
    "scatter_elements", "sort", "sum", "take", "testing", "tile", "topk", "transpose", "utils",
]  # fmt: skip
