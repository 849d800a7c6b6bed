"""Scripts written for TVM, with only their imports changed."""

import numpy as np
import pytest

import tedsl as tvm
import tedsl.testing
import tedsl.topi.testing
from tedsl import te, topi
from tedsl.topi.utils import get_const_tuple
from tests.support import AARCH64, ARMV7


@pytest.mark.parametrize(("padding", "unipolar"), [(1, False), ("SAME", True)])
def test_a_bitserial_script_finds_its_instructions_and_its_numbers(rng, padding, unipolar):
    with tvm.target.Target(ARMV7):
        data = te.placeholder((1, 8, 8, 32), dtype="uint32", name="A")
        weight = te.placeholder((3, 3, 32, 16), dtype="uint32", name="W")
        out = topi.arm_cpu.bitserial_conv2d_nhwc(
            data, weight, 1, padding, 2, 1, "uint8", "int16", unipolar
        )
        out = topi.nn.relu(out)
        s = topi.arm_cpu.schedule_bitserial_conv2d_nhwc([out])
    func = tvm.build(s, [data, weight, out], ARMV7)
    assert all(each in func.get_source("asm") for each in ("vcnt", "vpadd", "vpadal"))

    dev = tvm.device(ARMV7, 0)
    x = rng.integers(0, 4, get_const_tuple(data.shape), "uint32")
    w = rng.integers(0, 2, get_const_tuple(weight.shape), "uint32")
    result = tvm.nd.array(np.zeros(get_const_tuple(out.shape), dtype=out.dtype), dev)
    func(tvm.nd.array(x, dev), tvm.nd.array(w, dev), result)
    expected = tvm.topi.testing.conv2d_nhwc_python(x, 2.0 * w - 1 if unipolar else w, 1, padding)
    tvm.testing.assert_allclose(result.numpy(), expected.clip(0))


@pytest.mark.parametrize(
    ("algorithm", "target", "dtype", "stride", "dilation"),
    [
        ("spatial_pack", AARCH64, "float32", 2, 2),
        ("spatial_pack", "llvm", "float16", 1, 1),
        pytest.param("winograd", "llvm", "float32", 1, 1, marks=pytest.mark.slow),
    ],
)
def test_float_convolutions_forward(rng, algorithm, target, dtype, stride, dilation):
    x, w = (rng.uniform(-1, 1, shape).astype(dtype) for shape in [(1, 4, 9, 9), (8, 4, 3, 3)])
    with tvm.target.Target(target):
        data, weight = te.placeholder(x.shape, dtype), te.placeholder(w.shape, dtype)
        declare = getattr(topi.arm_cpu, f"conv2d_nchw_{algorithm}")
        out = declare(data, weight, stride, "SAME", dilation, "float32")
        s = getattr(topi.arm_cpu, f"schedule_conv2d_nchw_{algorithm}")(out)
    result = tvm.nd.empty(out.shape, out.dtype, tvm.cpu())
    tvm.build(s, [data, weight, out], target)(x, w, result)
    dilated = np.zeros((8, 4, 2 * dilation + 1, 2 * dilation + 1))
    dilated[..., ::dilation, ::dilation] = w
    expected = topi.testing.conv2d_nchw_python(x, dilated, stride, "SAME")
    tvm.testing.assert_allclose(result.numpy(), expected, atol=1e-4)


def test_pad_takes_widths_before_and_after(tmp_path):
    data = te.placeholder((2, 3), "int32")
    out = topi.nn.pad(data, [1, 0], [0, 2], pad_value=7.0, name="padded")
    assert out.name == "padded"
    tvm.build(te.create_schedule(out.op), [data, out]).export_library(tmp_path / "pad.so")
    x = np.arange(6, dtype="int32").reshape(2, 3)
    result = tvm.runtime.load_module(tmp_path / "pad.so")(tvm.nd.array(x))
    np.testing.assert_array_equal(result, np.pad(x, [(1, 0), (0, 2)], constant_values=7))
    assert topi.nn.pad(data, [1, 2]).shape == (4, 7)
    with pytest.raises(tvm.DeclarationError, match="one width for each dimension"):
        topi.nn.pad(data, [1])


def test_the_numpy_convolution_matches_one_worked_by_hand():
    data = np.arange(6).reshape(1, 2, 3, 1)
    weight = np.array([[1, 10], [100, 1000]]).reshape(2, 2, 1, 1)
    convolve = topi.testing.conv2d_nhwc_python
    assert convolve(data, weight, 1, "VALID").ravel().tolist() == [4310, 5421]
    assert convolve(data, weight, (1, 2), "SAME").ravel().tolist() == [0, 2100, 3000, 5421]


def test_arrays_are_copies():
    source = np.ones(3)
    array = tvm.nd.array(source)
    source[0] = array.numpy()[1] = 5
    assert array.numpy().tolist() == [1, 1, 1]
    assert array.copyfrom(source).numpy().tolist() == [5, 1, 1]
    with pytest.raises(tvm.CallError, match="shape"):
        array.copyfrom(np.ones(1))


def test_assert_allclose_does_not_broadcast():
    with pytest.raises(AssertionError, match="shapes differ"):
        tvm.testing.assert_allclose(np.ones(3), 1.0)


def test_a_gpu_is_refused():
    with pytest.raises(tvm.TargetError):
        tvm.device("cuda", 0)
