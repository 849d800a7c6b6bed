import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tedsl
from tedsl import ops, te
from tedsl.testing import inner_loops
from tests.ops.reference import assert_close, convolve
from tests.support import AARCH64, ARMV7, AVX512, fenced, runnable

AVX2 = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
# The Winograd error that docs/operators.md states, relative to the largest output.
# By the kernel's side, the stride and the tile.
WINOGRAD_ERROR = {
    (3, 1, 2): 3e-6,
    (3, 2, 2): 3e-6,
    (3, 1, 4): 1e-5,
    (5, 1, 4): 4e-5,
    (7, 2, 4): 4e-5,
}


def built(data, weight, target="llvm", constant=True, **options):
    with tedsl.Target(target):
        x = te.placeholder(data.shape, data.dtype, "x")
        w = te.constant(weight) if constant else te.placeholder(weight.shape, weight.dtype, "w")
        y = ops.conv2d(x, w, **options)
        return tedsl.build(ops.schedule(y), [x, y] if constant else [x, w, y])


def operands(data_shape, weight_shape, dtype="float32"):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape).astype(dtype) for shape in (data_shape, weight_shape)]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def convolutions(draw):
    algorithm = draw(st.sampled_from(["direct", "spatial_pack", "winograd", "depthwise"]))
    padding = draw(pairs(0, 2)) + draw(pairs(0, 2))
    depth, filters = draw(st.sampled_from([1, 3, 8, 12, 16])), draw(st.integers(1, 40))
    options = {"algorithm": algorithm, "padding": padding}
    kernel, groups = (3, 3), 1
    if algorithm == "winograd":
        options["tile"] = draw(st.sampled_from([2, 4]))
        if draw(st.booleans()):
            stride = draw(pairs(1, 3))
            kernel = draw(st.integers(1, 5)), draw(st.integers(stride[1] + 1, 5))
            options["stride"] = stride
    else:
        kernel = draw(pairs(1, 4))
        options |= {"stride": draw(pairs(1, 3)), "dilation": draw(pairs(1, 2))}
    if algorithm == "spatial_pack":
        options["tile"] = draw(st.none() | pairs(1, 3).map(lambda tile: (*tile, 4 * tile[0])))
    elif algorithm == "direct":
        groups = draw(st.integers(1, 3))
    elif algorithm == "depthwise":
        options["algorithm"], groups, depth, filters = "auto", filters, 1, 1
    size = draw(pairs(7, 18))
    shapes = (draw(st.integers(1, 2)), depth * groups, *size), (filters * groups, depth, *kernel)
    return shapes, {**options, "groups": groups}, draw(st.booleans())


@pytest.mark.slow
@settings(max_examples=24)
@given(convolutions())
def test_any_convolution_matches_numpy(case):
    shapes, options, constant = case
    data, weight = operands(*shapes)
    kernel = built(data, weight, constant=constant, **options)
    meaning = {key: value for key, value in options.items() if key not in ("algorithm", "tile")}
    expected = convolve(data, weight, **meaning)
    result = fenced(np.zeros(expected.shape, "float32"))
    kernel(fenced(data), *([] if constant else [fenced(weight)]), result)
    assert_close(result, expected, 5e-5)


@pytest.mark.parametrize(("groups", "filters", "stride"), [(1, 1, 1), (3, 6, 2)])
def test_very_few_filters(groups, filters, stride):
    data, weight = operands((2, 2 * groups, 9, 43), (filters, 2, 3, 5))
    expected = convolve(data, weight, (stride,) * 2, (1, 2, 1, 2), groups=groups)
    kernel = built(data, weight, stride=stride, padding=(1, 2), groups=groups)
    assert_close(kernel(fenced(data)), expected)


def test_spatial_pack_ignores_tiles_that_overhang_the_padded_data():
    data, weight = operands((1, 2, 15, 15), (5, 2, 3, 3))
    kernel = built(data, weight, stride=2, padding=1, algorithm="spatial_pack", tile=(7, 3, 4))
    assert_close(kernel(fenced(data)), convolve(data, weight, (2, 2), (1, 1, 1, 1)))


def test_spatial_pack_with_the_classic_tile_has_the_classic_buffers():
    x, w = te.placeholder((1, 3, 224, 224)), te.constant(np.zeros((64, 3, 7, 7), "float32"))
    y = ops.conv2d(x, w, stride=2, padding=3, algorithm="spatial_pack", tile=(2, 2, 8))
    text = str(tedsl.lower(ops.schedule(y), [x, y]))
    assert "kernel_vec" in text
    # Each patch has 9 x 9 values of 3 channels, and a whole number of them is stored at a time.
    patches = int(re.search(r"data_vec = allocate\(float32\[(\d+)\]", text)[1]) / 243
    assert patches in range(1, 56 * 56 + 1)


@pytest.mark.parametrize(("taps", "stride", "tile"), WINOGRAD_ERROR)
def test_winograd_stays_within_its_stated_error(taps, stride, tile):
    data, weight = operands((1, 512, 8 * stride, 8 * stride), (64, 512, taps, taps))
    options = {"stride": (stride,) * 2, "padding": (taps // 2,) * 4}
    result = built(data, weight, algorithm="winograd", tile=tile, **options)(data)
    assert_close(result, convolve(data, weight, **options), WINOGRAD_ERROR[taps, stride, tile])


def test_winograd_pads_data_whose_last_row_no_window_reaches():
    data, weight = operands((1, 4, 5, 5), (16, 4, 3, 3))
    options = {"stride": (2, 2), "padding": (1, 1, 0, 0)}
    result = built(data, weight, algorithm="winograd", tile=2, **options)(data)
    assert_close(result, convolve(data, weight, **options), 1e-5)


@pytest.mark.parametrize(("taps", "tile"), [(3, 2), (7, 4)])
@pytest.mark.slow
def test_strided_winograd_serves_every_image_size(taps, tile):
    x, weight = (
        te.placeholder((1, 3, te.var("h"), te.var("w"))),
        operands((), (16, 3, taps, taps))[1],
    )
    options = {"stride": (2, 2), "padding": (taps // 2,) * 4}
    y = ops.conv2d(x, te.constant(weight), algorithm="winograd", tile=tile, **options)
    kernel = tedsl.build(ops.schedule(y), [x, y])
    for size in [(1, 1), (2, 9), (16, 17), (31, 130)]:
        data = operands((1, 3, *size), ())[0]
        assert_close(kernel(data), convolve(data, weight, **options), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["direct", "spatial_pack", "winograd"])
@pytest.mark.parametrize("target", [ARMV7, AARCH64, AVX2, AVX512])
def test_each_target_keeps_its_tile_in_registers_and_gets_the_answer(target, algorithm):
    data, weight = operands((1, 32, 12, 12), (32, 32, 3, 3))
    kernel = built(data, weight, target, padding=1, algorithm=algorithm)
    loops = inner_loops(kernel)
    hot = max((loop for loop in loops if loop.multiply_adds >= 8), key=lambda loop: loop.depth)
    assert hot.spills == 0, hot.text
    if tedsl.Target(target).is_foreign and not kernel.emulated:
        # This CPU cannot run it, so the same loops run in narrower registers.
        with tedsl.Target(target):
            x = te.placeholder(data.shape)
            y = ops.conv2d(x, te.constant(weight), padding=1, algorithm=algorithm)
        kernel = runnable(tedsl.lower(ops.schedule(y), [x, y], target=target))
    assert_close(kernel(data), convolve(data, weight, padding=(1,) * 4), 5e-5)


@pytest.mark.parametrize("algorithm", ["direct", "spatial_pack", "winograd"])
def test_one_build_serves_every_batch(algorithm):
    data, weight = operands((3, 8, 8, 8), (16, 8, 3, 3))
    x = te.placeholder((te.var("n"), 8, 8, 8))
    y = ops.conv2d(x, te.constant(weight), algorithm=algorithm)
    kernel = tedsl.build(ops.schedule(y), [x, y])
    for batch in (0, 1, 3):
        assert_close(kernel(data[:batch]), convolve(data, weight)[:batch], 5e-5)


def test_one_build_serves_every_image_size():
    x = te.placeholder((1, 8, te.var("h"), te.var("w")))
    weight = operands((), (8, 8, 3, 3))[1]
    y = ops.conv2d(x, te.constant(weight), stride=2, padding=1)
    kernel = tedsl.build(ops.schedule(y), [x, y])
    for size in [(1, 1), (9, 30)]:
        data = operands((1, 8, *size), ())[0]
        assert_close(kernel(fenced(data)), convolve(data, weight, (2, 2), (1,) * 4))


def test_float64_keeps_its_precision():
    data, weight = operands((1, 8, 9, 9), (12, 8, 3, 3), "float64")
    assert_close(built(data, weight)(data), convolve(data, weight), 1e-13)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_ten_times_the_batch_takes_at_most_ten_times_the_memory(algorithm):
    def peak(batch):
        x = te.placeholder((batch, 64, 28, 28))
        y = ops.conv2d(
            x, te.constant(np.ones((64, 64, 3, 3), "float32")), padding=1, algorithm=algorithm
        )
        memory = tedsl.lower(ops.schedule(y), [x, y]).memory
        return (
            memory.argument_bytes
            + memory.workspace_bytes
            + memory.constant_bytes
            + memory.thread_bytes
        )

    assert peak(10) <= 10 * peak(1)


@pytest.mark.parametrize(
    ("weight_shape", "options", "words"),
    [
        ((8, 5, 3, 3), {}, "does not fit"),
        ((8, 4, 3), {}, "OIHW"),
        ((8, 4, 9, 9), {}, "larger than the padded data"),
        ((8, 4, 3, 3), {"stride": 0}, "stride"),
        ((8, 4, 3, 3), {"padding": (1, 2, 3)}, "padding"),
        ((8, 4, 3, 3), {"algorithm": "winogard"}, "did you mean `winograd`"),
        ((8, 4, 3, 3), {"algorithm": "winograd", "dilation": 2}, "direct"),
        ((8, 4, 3, 3), {"algorithm": "winograd", "stride": 3}, "overlapping"),
        ((8, 4, 7, 7), {"algorithm": "winograd", "tile": 4}, "up to 5"),
        ((8, 4, 3, 3), {"algorithm": "spatial_pack", "tile": (2, 0, 8)}, "tile"),
        ((8, 4, 3, 3), {"bias": np.zeros(8)}, "te.constant"),
    ],
)
def test_a_malformed_convolution_says_what_is_wrong(weight_shape, options, words):
    with pytest.raises(tedsl.DeclarationError, match=words):
        ops.conv2d(te.placeholder((1, 4, 8, 8)), te.placeholder(weight_shape), **options)


@pytest.mark.slow
def test_resnets_first_layer_on_a_photograph_matches_pytorch():
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    from benchmarks.models import photograph

    weight = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))[
        "conv1.weight"
    ]
    data = photograph("chelsea")
    expected = torch.nn.functional.conv2d(torch.tensor(data), torch.tensor(weight), None, 2, 3)
    kernel = built(data, weight, stride=2, padding=3, algorithm="spatial_pack")
    assert_close(kernel(data), expected.numpy())
