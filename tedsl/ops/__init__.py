"""Operators, written in the DSL. Each returns a tensor; `schedule` schedules a graph of them."""

from tedsl.ops.bitserial.operators import bitserial_conv2d, bitserial_dense
from tedsl.ops.conv.choose import conv2d
from tedsl.ops.elementwise import dequantize, quantize, relu
from tedsl.ops.matmul import dense, matmul
from tedsl.ops.movement import concatenate, pad, reshape, transpose
from tedsl.ops.normalization import batch_norm, layer_norm, softmax
from tedsl.ops.pooling import avg_pool2d, max_pool2d
from tedsl.ops.scheduling import schedule

__all__ = [
    "avg_pool2d", "batch_norm", "bitserial_conv2d", "bitserial_dense", "concatenate", "conv2d",
    "dense", "dequantize", "layer_norm", "matmul", "max_pool2d", "pad", "quantize", "relu",
    "reshape", "schedule", "softmax", "transpose",
]  # fmt: skip
