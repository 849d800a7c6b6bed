"""Convolutions of images whose height and width are free."""

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.ops.convolution import choose
from tedsl.profiling.explaining import study_of
from tests.ops.reference import convolve
from tests.support import fenced

X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=1"
H, W = te.var("h"), te.var("w")


def weights(*shape):
    return np.random.default_rng(1).standard_normal(shape, "float32")


def layer(sides, weight, target, **options):
    with tedsl.Target(target):
        x = te.placeholder((1, weight.shape[1], *sides), name="x")
        y = ops.conv2d(x, te.constant(weight), **options)
        return tedsl.lower(ops.schedule(y), [x, y])


def seconds(program, side):
    return study_of(program, {H.lowered: side, W.lowered: side}).seconds


@pytest.mark.parametrize("tile", [4, 2])
def test_each_size_of_tile_is_right_and_keeps_an_outlier_in_its_window(tile, rng, monkeypatch):
    monkeypatch.setattr(choose, "possible_tiles", lambda conv: [choose.Tiles(conv, tile)])
    weight = weights(256, 160, 3, 3)
    program = layer((H, W), weight, "llvm", padding=1, algorithm="winograd")
    assert "small_image" in {each.name for each in program.state}
    f = tedsl.build(program)
    for sides in [(1, 1), (4, 3), (5, 8), (8, 8), (3, 16), (9, 8), (3, 17)]:
        given = rng.standard_normal((1, 160, *sides), "float32")
        given[0, 7, 0, 0] = 1e9
        wanted = convolve(given, weight, padding=(1, 1, 1, 1))
        np.testing.assert_allclose(f(fenced(given)), wanted, rtol=2e-3, atol=5e-3)


@pytest.mark.slow
def test_a_small_image_does_not_fetch_the_weights_of_large_tiles():
    weight = weights(256, 256, 3, 3)
    free, large = (
        layer((H, W), weight, X86, padding=1, algorithm="winograd", tile=each) for each in (None, 4)
    )
    assert seconds(free, 4) < 0.7 * seconds(large, 4)
    assert seconds(free, 20) < 1.1 * seconds(large, 20)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_layer_over_short_rows_is_one_product(stride, rng):
    x, weight = te.placeholder((2, 128, H, W), name="x"), weights(136, 128, 1, 1)
    shape = 2, 128, H // 16 - 1, W // 16 - 1
    sampled = te.compute(shape, lambda n, c, h, w: x[n, c, 16 * h, 16 * w])
    y = ops.conv2d(sampled, te.constant(weight), stride=stride)
    program = tedsl.lower(ops.schedule(y), [x, y])
    assert "pixel_rows" in {each.name for each in program.state} and "checked" not in str(program)
    f = tedsl.build(program)
    for sides in [(32, 32), (70, 128), (100, 50)]:
        given = rng.standard_normal((2, 128, *sides), "float32")
        taken = given[..., : sides[0] - 31 : 16, : sides[1] - 31 : 16][..., ::stride, ::stride]
        np.testing.assert_allclose(f(given), convolve(taken, weight), atol=1e-3)


def test_rows_whose_length_is_a_quotient_have_no_masks_inside():
    lines = str(layer((H, W), weights(64, 3, 7, 7), X86, stride=2, padding=3)).splitlines()
    copies = [x for x in lines if x.strip().startswith("data_pad[") and "] = x[" in x]
    assert any("where" not in each for each in copies)
