"""Operators, written in the DSL. Each returns tensors; `schedule` schedules a graph of them."""

from tedsl.ops.activations import elu, gelu, leaky_relu, silu, softplus
from tedsl.ops.bitserial.operators import bitserial_conv2d, bitserial_dense
from tedsl.ops.blockwise import blockwise_dense
from tedsl.ops.convolution.any_rank import conv
from tedsl.ops.convolution.choose import conv2d
from tedsl.ops.convolution.transposed import conv_transpose
from tedsl.ops.cumulative import cumprod, cumsum
from tedsl.ops.determinant import det
from tedsl.ops.einsum import einsum
from tedsl.ops.elementwise import dequantize, quantize, relu
from tedsl.ops.fourier import dft, stft
from tedsl.ops.images.patches import col2im
from tedsl.ops.images.pooling import avg_pool, avg_pool2d, max_pool, max_pool2d
from tedsl.ops.images.resizing import resize
from tedsl.ops.images.sampling import deform_conv, grid_sample, roi_align
from tedsl.ops.matmul import dense, matmul
from tedsl.ops.moving.indexing import gather_nd, one_hot, reverse_sequence, take, take_along_axis
from tedsl.ops.moving.movement import concatenate, pad, reshape, transpose
from tedsl.ops.moving.rearranging import (
    broadcast_to,
    depth_to_space,
    space_to_depth,
    tile,
    tril,
    triu,
)
from tedsl.ops.moving.scattering import max_unpool, scatter, scatter_nd, scatter_slices
from tedsl.ops.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    normalize,
    rms_norm,
)
from tedsl.ops.random import random_choice, random_normal, random_uniform
from tedsl.ops.recurrent import gru, lstm, rnn
from tedsl.ops.reductions import argmax, argmin, logsumexp, mean, norm, prod
from tedsl.ops.reductions import max_ as max
from tedsl.ops.reductions import min_ as min
from tedsl.ops.reductions import sum_ as sum
from tedsl.ops.scheduling import schedule
from tedsl.ops.softmax import log_softmax, softmax
from tedsl.ops.sorting.ordering import argsort, sort, topk
from tedsl.ops.sorting.selection import flatnonzero, unique
from tedsl.ops.sorting.suppression import non_max_suppression

__all__ = [
    "argmax", "argmin", "argsort", "avg_pool", "avg_pool2d", "batch_norm", "bitserial_conv2d",
    "bitserial_dense", "blockwise_dense", "broadcast_to", "col2im", "concatenate", "conv", "conv2d",
    "conv_transpose",
    "cumprod", "cumsum", "deform_conv", "dense", "depth_to_space", "dequantize", "det", "dft",
    "einsum", "elu", "flatnonzero", "gather_nd", "gelu", "grid_sample", "group_norm", "gru",
    "instance_norm", "layer_norm", "leaky_relu", "local_response_norm", "log_softmax", "logsumexp",
    "lstm", "matmul", "max", "max_pool", "max_pool2d", "max_unpool", "mean", "min",
    "non_max_suppression", "norm", "normalize", "one_hot", "pad", "prod", "quantize",
    "random_choice", "random_normal", "random_uniform", "relu",
    "reshape", "resize", "reverse_sequence", "rms_norm", "rnn", "roi_align", "scatter",
    "scatter_nd", "scatter_slices", "schedule", "silu", "softmax", "softplus", "sort",
    "space_to_depth", "stft", "sum", "take", "take_along_axis", "tile", "topk", "transpose", "tril",
    "triu", "unique",
]  # fmt: skip
