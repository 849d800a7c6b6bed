"""The operators that take PyTorch's arguments."""

import pytest

from tedsl import ops
from tests.ops.library import applied, assert_like, floats

pytestmark = pytest.mark.slow

IMAGE, GAIN = floats(2, 4, 7, 6), floats(4)


def same(name, other, *arguments, **options):
    """Our operator and `torch.nn.functional`'s, on the same arguments."""
    return (
        lambda *x: getattr(ops, name)(*x, *arguments, **options),
        lambda f, *x: getattr(f, other or name)(*x, *arguments, **options),
    )


def resized(mode, other, **options):
    return (
        lambda x: ops.resize(x, [9, 4], mode=mode, **options),
        lambda f, x: f.interpolate(x, [9, 4], mode=other),
        IMAGE,
    )


CASES = {
    **{
        name: (*same(name, None), IMAGE)
        for name in ("gelu", "elu", "silu", "softplus", "leaky_relu")
    },
    "log_softmax": (*same("log_softmax", None, 2), IMAGE),
    "normalize": (lambda x: ops.normalize(x, 2), lambda f, x: f.normalize(x, dim=2), IMAGE),
    "conv1d": (
        *same("conv", "conv1d", stride=2, padding=1, groups=2),
        floats(2, 4, 7),
        floats(6, 2, 3),
        floats(6),
    ),
    "conv3d": (
        *same("conv", "conv3d", padding=1, dilation=2),
        floats(1, 2, 5, 7, 6),
        floats(3, 2, 2, 3, 3),
    ),
    "conv_transpose": (
        *same(
            "conv_transpose", "conv_transpose2d", stride=2, padding=1, output_padding=1, groups=2
        ),
        IMAGE,
        floats(4, 3, 3, 3),
        floats(6),
    ),
    "max_pool": (*same("max_pool", "max_pool1d", 3, 2, 1, ceil_mode=True), floats(2, 4, 7)),
    "avg_pool": (*same("avg_pool", "avg_pool3d", 2, 1, 1), floats(1, 2, 3, 7, 4)),
    "group_norm": (
        lambda x, g, b: ops.group_norm(x, 2, g, b),
        lambda f, x, g, b: f.group_norm(x, 2, g, b),
        IMAGE,
        GAIN,
        -GAIN,
    ),
    "instance_norm": (*same("instance_norm", None), IMAGE),
    "rms_norm": (ops.rms_norm, lambda f, x, g: f.rms_norm(x, [6], g, 1e-5), IMAGE, floats(6)),
    "local_response_norm": (*same("local_response_norm", None, 3, 0.5), IMAGE),
    "nearest": resized("nearest", "nearest", coordinates="asymmetric", rounding="floor"),
    "linear": resized("linear", "bilinear"),
    "cubic": resized("cubic", "bicubic"),
    "grid_sample": (
        *same("grid_sample", None, padding_mode="reflection", align_corners=True),
        IMAGE,
        floats(2, 3, 5, 2),
    ),
    "depth_to_space": (
        lambda x: ops.depth_to_space(x, 2, "CRD"),
        lambda f, x: f.pixel_shuffle(x, 2),
        IMAGE,
    ),
    "space_to_depth": (
        lambda x: ops.space_to_depth(x, 2, "CRD"),
        lambda f, x: f.pixel_unshuffle(x, 2),
        floats(7, 2, 4, 6),
    ),
    "col2im": (
        lambda x: ops.col2im(x, [4, 5], 2),
        lambda f, x: f.fold(x, [4, 5], 2),
        floats(7, 8, 12),
    ),
}


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_pytorch(name, free):
    torch = pytest.importorskip("torch")
    declare, reference, *arrays = CASES[name]
    expected = reference(torch.nn.functional, *map(torch.from_numpy, arrays))
    assert_like(applied(declare, *arrays, free=free), expected.numpy(), 1e-4)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_takes_pytorch_s_parameters(kind):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, data = getattr(torch.nn, kind)(5, 6).requires_grad_(False), floats(7, 3, 5)
    states, lasts = layer(torch.from_numpy(data))
    expected = [states, *(each[0] for each in (lasts if kind == "LSTM" else [lasts]))]
    parameters = (each.numpy() for each in layer.parameters())
    assert_like(applied(getattr(ops, kind.lower()), data, *parameters, free=True), expected)
