"""Convolutions and dense layers on 8-bit integers are exact, with every target's instructions."""

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.ops.conv.problem import checked_convolution
from tedsl.ops.int8.conv import int8_conv2d
from tedsl.ops.int8.dense import int8_dense
from tedsl.records import Knobs
from tests.support import AARCH64, ARMV7, fenced

DOT = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"
I8MM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n2"


def x86(cpu):
    return f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}"


def skip_unless_runnable(target):
    target = tedsl.Target(target)
    if target.architecture.name == "x86_64" and target.is_foreign:
        pytest.skip(f"this CPU lacks features of {target.mcpu}")


def sample(rng, shape, dtype, bound=255):
    """Random values, half of them at the ends of their range."""
    low, high = max(np.iinfo(dtype).min, -bound), min(np.iinfo(dtype).max, bound)
    spread = (high - low) // 2
    return rng.integers(low - spread, high + spread, shape).clip(low, high).astype(dtype)


def convolve(data, weight, bias, zero_point=0, stride=1, padding=0, dilation=1, groups=1):
    top, left, bottom, right = np.resize(padding, 4)
    (sh, sw), (dh, dw) = np.resize(stride, 2), np.resize(dilation, 2)
    padded = np.pad(
        data.astype("int64") - zero_point, [(0, 0), (0, 0), (top, bottom), (left, right)]
    )
    _, depth, kh, kw = weight.shape
    span = (kh - 1) * dh + 1, (kw - 1) * dw + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, (2, 3))
    windows = windows[:, :, ::sh, ::sw, ::dh, ::dw]
    windows = windows.reshape(len(data), groups, depth, *windows.shape[2:])
    sums = np.einsum("ngchwij,gocij->ngohw", windows, weight.reshape(groups, -1, depth, kh, kw))
    return sums.reshape(len(data), len(weight), *sums.shape[3:]) + bias[:, None, None]


def declare(x, weight, bias, target, zero_point=0, stride=1, padding=0, dilation=1, groups=1):
    weight = weight if isinstance(weight, te.Tensor) else te.constant(weight, "weight")
    conv = checked_convolution(
        x,
        weight,
        te.constant(bias, "bias"),
        stride,
        padding,
        dilation,
        groups,
        tedsl.Target(target),
    )
    return int8_conv2d(conv, Knobs({}), zero_point)


def build(args, target):
    return tedsl.build(ops.schedule(args[-1]), args, target)


def check_convolution(
    rng, target, shape, weight_shape, dtypes=("uint8", "int8"), bound=255, **given
):
    skip_unless_runnable(target)
    data, weight = sample(rng, shape, dtypes[0]), sample(rng, weight_shape, dtypes[1], bound)
    bias = rng.integers(-9999, 9999, len(weight), "int32")
    x = te.placeholder(shape, dtypes[0], "x")
    kernel = build([x, declare(x, weight, bias, target, **given)], target)
    np.testing.assert_array_equal(kernel(fenced(data)), convolve(data, weight, bias, **given))
    return kernel


SHAPES = {
    "plain": ((1, 16, 6, 9), (32, 16, 3, 3), {"padding": 1}),
    "first layer": ((1, 3, 13, 20), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "pointwise": ((2, 24, 7, 7), (24, 24, 1, 1), {"stride": 2}),
    "ragged": ((1, 13, 7, 11), (19, 13, 2, 3), {"padding": (0, 1, 2, 3), "dilation": (1, 2)}),
    "grouped": ((1, 18, 5, 6), (12, 6, 3, 3), {"groups": 3, "stride": (1, 2)}),
    "depthwise": ((1, 20, 6, 9), (20, 1, 3, 3), {"groups": 20, "padding": 1}),
    "multiplier": ((1, 3, 5, 5), (6, 1, 3, 3), {"groups": 3, "padding": 1}),
}


@pytest.mark.parametrize("bound", [63, 255])
@pytest.mark.parametrize("case", SHAPES)
def test_convolution_is_exact(case, bound, rng):
    shape, weight_shape, given = SHAPES[case]
    check_convolution(rng, "llvm", shape, weight_shape, bound=bound, zero_point=119, **given)


@pytest.mark.parametrize("target", ["llvm", DOT, AARCH64, ARMV7])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 64, 40), (13, 37, 21)])
def test_dense_is_exact(rows, depth, columns, target, rng):
    data, weight = sample(rng, (rows, depth), "uint8"), sample(rng, (columns, depth), "int8", 63)
    bias = rng.integers(-9999, 9999, columns, "int32")
    x = te.placeholder(data.shape, "uint8", "x")
    y = int8_dense(x, te.constant(weight), te.constant(bias), tedsl.Target(target), 7)
    expected = (data.astype("int64") - 7) @ weight.T + bias
    np.testing.assert_array_equal(build([x, y], target)(fenced(data)), expected)
