"""Convolutions and dense layers on 8-bit integers are exact, with every target's instructions."""

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.ops.convolution.choose import int8_conv2d
from tedsl.ops.matmul import dense_around
from tedsl.records.knobs import Knobs, knobs_from
from tedsl.testing import count_instructions, inner_loops
from tests.qemu import programs, run_under_qemu
from tests.support import AARCH64, ARMV7, fenced

DOT = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"
I8MM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n2"


def x86(cpu):
    return f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}"


def skip_unless_runnable(target):
    """The emulator runs any ARM code; x86 code needs the real features."""
    target = tedsl.Target(target)
    if target.is_foreign and target.architecture.name == "x86_64":
        pytest.skip(f"this CPU cannot run `{target}`")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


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


def declare(x, weight, bias, target, zero_point=0, knobs=(), **given):
    weight = weight if isinstance(weight, te.Tensor) else te.constant(weight, "weight")
    with tedsl.Target(target), knobs_from(lambda *_: Knobs(dict(knobs))):
        return int8_conv2d(x, weight, te.constant(bias, "bias"), zero_point, **given)


def build(args, target="llvm"):
    return tedsl.build(ops.schedule(args[-1]), args, target)


def check(target, data, weight, knobs=(), run=None, **given):
    """Compares a convolution with NumPy's, and returns its kernel."""
    if run is None:
        skip_unless_runnable(target)
    bias = np.arange(len(weight), dtype="int32") * 101 - 999
    x = te.placeholder(data.shape, str(data.dtype), "x")
    kernel = build([x, declare(x, weight, bias, target, knobs=knobs, **given)], target)
    result = kernel(fenced(data)) if run is None else run(kernel, data)
    np.testing.assert_array_equal(result, convolve(data, weight, bias, **given))
    return kernel


def requantized(sums, scale):
    def element(*indices):
        return (te.nearbyint(sums[indices].astype("float32") * scale) + 128).astype("uint8")

    return te.compute(sums.shape, element, "requantized")


SHAPES = {
    "strided": ((1, 16, 6, 11), (32, 16, 3, 3), {"padding": 1, "stride": 2}),
    "first layer": ((1, 3, 13, 20), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "pointwise": ((2, 24, 7, 8), (24, 24, 1, 1), {"stride": 2, "padding": (1, 3)}),
    "ragged": ((1, 13, 7, 11), (19, 13, 2, 3), {"padding": (0, 1, 2, 3), "dilation": (1, 2)}),
    "grouped": ((1, 18, 5, 6), (12, 6, 3, 3), {"groups": 3, "stride": (1, 2)}),
    "depthwise": ((1, 20, 6, 9), (20, 1, 3, 3), {"groups": 20, "padding": 1}),
    "multiplier": ((1, 3, 5, 5), (6, 1, 3, 3), {"groups": 3, "padding": 1}),
}
OTHER_TARGETS = [x86("x86-64"), x86("haswell"), x86("skx"), DOT, AARCH64, ARMV7]


@pytest.mark.parametrize("bound", [63, slow(255)])
@pytest.mark.parametrize("case", SHAPES)
def test_convolution_is_exact(case, bound, rng):
    shape, weight_shape, given = SHAPES[case]
    data, weight = sample(rng, shape, "uint8"), sample(rng, weight_shape, "int8", bound)
    check("llvm", data, weight, zero_point=119, **given)


@pytest.mark.parametrize("target", OTHER_TARGETS)
@pytest.mark.parametrize("case", ["strided", *map(slow, ["first layer", "ragged", "depthwise"])])
def test_convolution_is_exact_on_other_targets(case, target, rng):
    shape, weight_shape, given = SHAPES[case]
    check(target, sample(rng, shape, "uint8"), sample(rng, weight_shape, "int8"), **given)


@pytest.mark.parametrize("target", ["llvm", slow(DOT)])
@pytest.mark.parametrize("dtypes", [("int8", "int8"), ("int8", "uint8"), ("uint8", "uint8")])
def test_either_operand_may_be_signed(dtypes, target, rng):
    shape, weight_shape, given = SHAPES["strided"]
    data, weight = sample(rng, shape, dtypes[0]), sample(rng, weight_shape, dtypes[1], 63)
    check(target, data, weight, zero_point=int(np.iinfo(dtypes[0]).max), **given)


@pytest.mark.needs(*programs(I8MM))
@pytest.mark.parametrize(
    ("case", "dtypes", "mnemonic"),
    [
        ("strided", ("uint8", "int8"), "usmmla"),
        slow("first layer", ("int8", "int8"), "smmla"),
        slow("strided", ("uint8", "uint8"), "ummla"),
        slow("strided", ("int8", "uint8"), "usmmla"),
    ],
)
def test_matrix_instructions_are_exact(case, dtypes, mnemonic, rng):
    shape, weight_shape, given = SHAPES[case]
    data, weight = sample(rng, shape, dtypes[0]), sample(rng, weight_shape, dtypes[1])
    kernel = check(I8MM, data, weight, run=run_under_qemu, zero_point=3, **given)
    assert f"\t{mnemonic}" in kernel.get_source("asm")


@pytest.mark.parametrize(
    ("pair", "fits"), [((127, 1), True), ((127, 2), False), ((-128, 0), True), ((-65, -64), False)]
)
@pytest.mark.parametrize("shape", [(8, 8, 1, 1), slow((8, 1, 1, 4))])
def test_saturating_instruction_is_used_only_where_it_cannot_saturate(shape, pair, fits):
    weight = np.zeros(shape, "int8")
    weight.reshape(-1)[-2:] = pair
    kernel = check(x86("haswell"), np.full((1, shape[1], 1, 4), 255, "uint8"), weight)
    assert ("pmadd.ub.sw" in kernel.get_source("ll")) == fits


def test_weights_and_batch_may_be_given_at_the_call(rng):
    x = te.placeholder((te.var("n"), 8, 5, 6), "uint8", "x")
    w = te.placeholder((16, 8, 3, 3), "int8", "w")
    weight, bias = sample(rng, w.shape, "int8"), np.arange(16, dtype="int32")
    kernel = build([x, w, declare(x, w, bias, "llvm", 9, padding=1)])
    for batch in (0, 3):
        data = sample(rng, (batch, 8, 5, 6), "uint8")
        np.testing.assert_array_equal(kernel(data, weight), convolve(data, weight, bias, 9, 1, 1))


@pytest.mark.slow
def test_height_and_width_may_be_symbolic(rng):
    x = te.placeholder((1, 8, te.var("h"), te.var("w")), "uint8", "x")
    weight, bias = sample(rng, (16, 8, 3, 3), "int8"), np.arange(16, dtype="int32")
    kernel = build([x, declare(x, weight, bias, "llvm", 9, padding=1)])
    for size in ((1, 1), (4, 21)):
        data = sample(rng, (1, 8, *size), "uint8")
        np.testing.assert_array_equal(kernel(data), convolve(data, weight, bias, 9, 1, 1))


@pytest.mark.parametrize("target", ["llvm", slow(ARMV7)])
@pytest.mark.parametrize(("outputs", "dtype"), [(2, "int8"), (4, "uint8")])
def test_winograd_is_exact(outputs, dtype, target, rng):
    data, weight = sample(rng, (2, 11, 7, 10), dtype), sample(rng, (19, 11, 3, 3), "int8")
    # These patterns take the transformed data and weights to their extremes.
    data[0, :, :6, :6] = np.where(np.outer(*[[1, 1, -1, 1, 1, 1]] * 2) > 0, data.max(), data.min())
    weight[0] = -128
    knobs = {"int8.winograd": outputs}
    kernel = check(target, data, weight, knobs, zero_point=5, padding=(0, 0, 1, 2))
    assert "data_points" in [each.name for each in kernel.memory.buffers]


@pytest.mark.parametrize(("depth", "points"), [(114, 36), (115, None)])
def test_large_winograd_tiles_are_used_only_where_the_sums_are_small_enough(depth, points):
    # 114 * 9 * 255 * 128 is just under 2**25.
    data, weight = np.full((1, depth, 6, 6), 255, "uint8"), np.full((8, depth, 3, 3), -128, "int8")
    check("llvm", data, weight, {"int8.winograd": 4})
    x = te.placeholder(data.shape, "uint8", "x")
    y = declare(x, weight, np.zeros(8, "int32"), "llvm", knobs={"int8.winograd": 4})
    shapes = {stage.op.name: stage.op.shape for stage in ops.schedule(y).stages}
    assert (tuple(shapes.get("data_points", ()))[1:3] == (6, 6)) == (points == 36)


def test_layers_pass_blocked_bytes_to_each_other(rng):
    data = sample(rng, (1, 3, 18, 18), "uint8")
    x = te.placeholder(data.shape, "uint8", "x")
    layer, expected, bias = x, data, np.arange(16, dtype="int32")
    for shape, given, knobs in [
        ((16, 3, 3, 3), {"stride": 2}, {}),
        ((16, 16, 3, 3), {}, {"int8.winograd": 4}),
        ((16, 1, 3, 3), {"groups": 16}, {}),
        ((16, 16, 1, 1), {"stride": 2}, {}),
    ]:
        weight = sample(rng, shape, "int8", 63)
        sums = declare(layer, weight, bias, "llvm", 128, knobs, padding=1, **given)
        layer = requantized(sums, 2.0**-8)
        sums = convolve(expected, weight, bias, 128, padding=1, **given)
        expected = (np.rint(sums / 256) + 128).clip(0, 255).astype("uint8")
    np.testing.assert_array_equal(build([x, layer])(data), expected)


@pytest.mark.parametrize("target", ["llvm", DOT, slow(AARCH64), slow(ARMV7)])
@pytest.mark.parametrize(("depth", "columns", "bound"), [(64, 40, 63), (37, 21, 255)])
def test_dense_is_exact_for_any_number_of_rows(depth, columns, bound, target, rng):
    weight = sample(rng, (columns, depth), "int8", bound)
    bias = rng.integers(-9999, 9999, columns, "int32")
    x = te.placeholder((te.var("rows"), depth), "uint8", "x")
    with tedsl.Target(target):
        y = dense_around(x, te.constant(weight), te.constant(bias), 7)
    kernel = build([x, y], target)
    for rows in (1, 19):
        data = sample(rng, (rows, depth), "uint8")
        expected = (data.astype("int64") - 7) @ weight.T + bias
        np.testing.assert_array_equal(kernel(fenced(data)), expected)


def test_a_zero_point_or_bias_of_the_wrong_type_is_refused():
    x, weight = te.placeholder((1, 8, 4, 4), "uint8", "x"), np.ones((8, 8, 1, 1), "int8")
    with pytest.raises(tedsl.DeclarationError, match="zero point is -1"):
        declare(x, weight, np.zeros(8, "int32"), "llvm", -1)
    with pytest.raises(tedsl.DeclarationError, match="int32 bias"):
        ops.conv2d(x, te.constant(weight), te.constant(np.zeros(8, "float32")))


@pytest.mark.parametrize(
    ("algorithm", "tile", "stage", "shape"),
    [
        ("winograd", 2, "data_points", (1, 4, 4, 16)),
        ("winograd", 4, "data_points", (1, 6, 6, 4)),
        ("spatial_pack", (2, 4, 8), "data_vec", (1, 4, 2, 8, 4, 6)),
        ("direct", None, "sums", (1, 16, 8, 8)),
    ],
)
def test_the_algorithm_and_tile_that_are_asked_for_are_used(algorithm, tile, stage, shape, rng):
    data, weight = sample(rng, (1, 8, 8, 8), "uint8"), sample(rng, (16, 8, 3, 3), "int8")
    x = te.placeholder(data.shape, "uint8")
    y = ops.conv2d(x, te.constant(weight), padding=1, algorithm=algorithm, tile=tile)
    shapes = {each.op.name: each.op.shape for each in te.create_schedule(y.op).stages}
    assert shapes[stage][: len(shape)] == shape
    expected = convolve(data, weight, np.zeros(16, "int32"), padding=1)
    np.testing.assert_array_equal(build([x, y])(data), expected)


def test_winograd_is_refused_where_it_cannot_be_exact():
    x, weight = te.placeholder((1, 8, 8, 8), "uint8"), te.placeholder((8, 8, 3, 3), "int8")
    with pytest.raises(tedsl.DeclarationError, match="would not be exact"):
        ops.conv2d(x, weight, algorithm="winograd")


@pytest.mark.parametrize(
    ("target", "mnemonic"),
    [
        (x86("haswell"), "vpmaddubsw"),
        (x86("alderlake"), "vpdpbusd"),
        (x86("cascadelake"), "vpdpbusd"),
        slow(x86("skx"), "vpmaddubsw"),
        slow(x86("x86-64"), "pmaddwd"),
        slow(I8MM, "usmmla"),
    ],
)
def test_inner_loop_uses_the_best_instruction_and_does_not_spill(target, mnemonic, rng):
    x = te.placeholder((1, 64, 28, 28), "uint8", "x")
    weight, bias = sample(rng, (64, 64, 3, 3), "int8", 63), np.zeros(64, "int32")
    kernel = build([x, declare(x, weight, bias, target, stride=2, padding=1)], target)
    loop = inner_loops(kernel)[0]
    assert loop.counts[mnemonic] >= 6
    assert loop.spills == 0


@pytest.mark.parametrize(
    ("target", "mnemonic", "width"), [(ARMV7, "vmlal", 4), (AARCH64, "smlal", 4), (DOT, "sdot", 16)]
)
def test_arm_is_within_twice_the_least_instructions(target, mnemonic, width, rng):
    data, weight = sample(rng, (1, 64, 14, 14), "uint8"), sample(rng, (64, 64, 3, 3), "int8")
    kernel = check(target, data, weight, stride=2, padding=1)
    loop = inner_loops(kernel)[0]
    assert loop.counts[mnemonic] >= 6
    assert loop.spills == 0
    assert count_instructions(kernel, data) < 2 * 7 * 7 * weight.size / width
